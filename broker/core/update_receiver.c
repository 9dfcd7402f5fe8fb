#include "broker/core/internal.h"

/* An inline payload for a blocking stream, which is written on the pool. */
typedef struct fedmq_inline_write {
    fedmq_async_work_t work;
    fedmq_update_receiver_t *receiver; /* nullptr once that has been cleared */
    fedmq_payload_stream_t *stream;
    uint8_t bytes[];
} inline_write_t;

static void complete_reception(void *owner, const fedmq_error_t *failure)
{
    fedmq_update_receiver_t *self = owner;
    self->host->transport_ops.destroy_receiver(&self->chunks);
    self->completion.run(self->completion.owner, failure);
}

static bool write_payload(fedmq_payload_stream_t *stream, const uint8_t *bytes, fedmq_error_t *err)
{
    if (stream->memory)
        bytes = memcpy(stream->memory, bytes, stream->byte_count);
    return !stream->ops->write ||
           stream->ops->write(stream, (fedmq_range_t){0, stream->byte_count}, bytes, err);
}

static bool run_inline_write(fedmq_async_work_t *work, fedmq_error_t *err)
{
    inline_write_t *write = (inline_write_t *)work;
    return write_payload(write->stream, write->bytes, err);
}

static void complete_inline_write(fedmq_async_work_t *work, const fedmq_error_t *failure)
{
    inline_write_t *write = (inline_write_t *)work;
    fedmq_payload_stream_release(&write->stream);
    if (!write->receiver)
        return;
    write->receiver->inline_write = nullptr;
    complete_reception(write->receiver, failure);
}

static void submit_inline_write(fedmq_update_receiver_t *self)
{
    size_t byte_count = self->stream->byte_count;
    inline_write_t *write = self->inline_write =
        fedmq_async_work_new(sizeof *write + byte_count, run_inline_write, complete_inline_write);
    write->receiver = self;
    write->stream = fedmq_payload_stream_retain(self->stream);
    memcpy(write->bytes, self->offer.values, byte_count);
    fedmq_async_work_submit(&write->work, self->host);
}

static void on_reserved(void *owner, const fedmq_error_t *failure)
{
    fedmq_update_receiver_t *self = owner;
    fedmq_host_t *host = self->host;
    fedmq_error_t err;
    self->is_queued = false;
    if (failure) {
        complete_reception(self, failure);
    } else if (!fedmq_is_inline(self->stream->byte_count)) {
        self->chunks =
            host->transport_ops.create_receiver(host->transport, &self->offer, self->stream,
                                                (fedmq_completion_t){complete_reception, self});
        fedmq_update_receiver_resume(self);
    } else if (self->stream->is_blocking) {
        submit_inline_write(self);
    } else {
        bool is_written = write_payload(self->stream, self->offer.values, &err);
        complete_reception(self, is_written ? nullptr : &err);
    }
}

void fedmq_update_receiver_start(fedmq_update_receiver_t *self, fedmq_job_site_t *site,
                                 fedmq_payload_stream_t *stream, fedmq_payload_t offer,
                                 fedmq_completion_t completion)
{
    *self =
        (fedmq_update_receiver_t){stream,     offer,
                                  site,       site->info.job->info.host,
                                  completion, .is_queued = !fedmq_is_inline(stream->byte_count)};
    if (self->is_queued)
        fedmq_job_site_publish(site, FEDMQ_ON_SITE_PHASE_CHANGED);
    if (stream->ops->reserve)
        stream->ops->reserve(stream, (fedmq_completion_t){on_reserved, self});
    else
        on_reserved(self, nullptr);
}

void fedmq_update_receiver_resume(fedmq_update_receiver_t *self)
{
    if (!self->chunks)
        return;
    fedmq_session_t *session = self->site->info.connection.session;
    if (session)
        self->host->transport_ops.attach_receiver(self->chunks, session);
    fedmq_job_site_publish(self->site, FEDMQ_ON_SITE_PHASE_CHANGED);
}

void fedmq_update_receiver_clear(fedmq_update_receiver_t *self)
{
    if (self->inline_write)
        self->inline_write->receiver = nullptr;
    if (self->chunks)
        self->host->transport_ops.destroy_receiver(&self->chunks);
    fedmq_payload_stream_release(&self->stream);
    *self = (fedmq_update_receiver_t){};
}
