/* Uploads: chunks are admitted as they arrive, and opened on the pool in batches. A new stream
 * starts only between batches, so no byte is written twice or by two threads. */
#include "broker/transport/state.h"
#include "common/clock.h"

#include <sodium.h>

constexpr uint64_t IN_FLIGHT_BYTES_PER_THREAD = 16 << 20; /* over all transfers of one direction */

typedef struct received {
    zmq_msg_t frame;
    fedmq_chunk_t chunk;
    bool is_from_bulk;
    STAILQ_ENTRY(received) link;
} received_chunk_t;

STAILQ_HEAD(chunk_queue, received);

struct fedmq_chunk_receiver {
    fedmq_transport_t *transport;
    fedmq_session_t *session; /* nullptr between sessions */
    fedmq_payload_stream_t *stream;
    fedmq_completion_t completion;
    void (*on_progress)(void *owner);
    fedmq_receiver_t receiver;
    uint64_t offered_window_bytes, allowed_bytes;
    uint64_t checked_progress_us; /* receiver.progress_us at the previous check */
    uint64_t active_ms;           /* on the transport's clock, unlike `progress_us` */
    struct chunk_queue queue;
    bool is_opening, needs_pull, is_destroyed;

    /* Owned by the pool while `is_opening` */
    fedmq_work_t work;
    struct chunk_queue batch;
    size_t written_bytes;
    const received_chunk_t *corrupt_chunk;
    fedmq_error_t failure;
};

static void clear_queue(struct chunk_queue *queue)
{
    for (received_chunk_t *received; (received = STAILQ_FIRST(queue));) {
        STAILQ_REMOVE_HEAD(queue, link);
        zmq_msg_close(&received->frame);
        sodium_memzero(&received->chunk, sizeof received->chunk);
        free(received);
    }
}

/* Up to about a window of the stopped stream's chunks may still be in flight. */
static void stop_stream(fedmq_chunk_receiver_t *self)
{
    if (self->session && fedmq_receiver_is_pulling(&self->receiver) &&
        !fedmq_receiver_is_done(&self->receiver))
        self->session->stale_allowance_bytes = 2 * (uint64_t)FEDMQ_MAX_WINDOW_BYTES;
    fedmq_receiver_stop_stream(&self->receiver);
    clear_queue(&self->queue);
}

uint64_t fedmq_transport_get_window_bytes(const fedmq_transport_t *self, size_t transfer_count)
{
    size_t thread_count = fedmq_pool_get_thread_count(self->settings.pool);
    uint64_t share_bytes = IN_FLIGHT_BYTES_PER_THREAD * thread_count / FEDMQ_MAX(transfer_count, 1);
    return FEDMQ_MAX(FEDMQ_MIN(share_bytes, FEDMQ_MAX_WINDOW_BYTES), FEDMQ_MIN_WINDOW_BYTES);
}

static void update_window(fedmq_chunk_receiver_t *self)
{
    uint64_t share_bytes =
        fedmq_transport_get_window_bytes(self->transport, self->transport->chunk_receiver_count);
    self->receiver.window_bytes = FEDMQ_MIN(share_bytes, self->offered_window_bytes);
}

static void send_pull(fedmq_chunk_receiver_t *self)
{
    stop_stream(self);
    self->needs_pull = self->is_opening;
    if (self->is_opening || !self->session)
        return;
    update_window(self);
    fedmq_message_builder_t builder =
        fedmq_receiver_pull(&self->receiver, &self->session->link_estimate, fedmq_get_time_us());
    fedmq_session_send(self->session, &builder);
}

static void reject_chunk(fedmq_session_t *session, bool is_from_bulk, const fedmq_error_t *cause)
{
    if (session->chunk_receiver)
        stop_stream(session->chunk_receiver);
    if (is_from_bulk)
        fedmq_session_disconnect_bulk(session, cause->text);
    else
        fedmq_session_disconnect(session, cause);
}

static void open_batch(void *user)
{
    fedmq_chunk_receiver_t *self = user;
    fedmq_payload_stream_t *stream = self->stream;
    received_chunk_t *received;
    STAILQ_FOREACH (received, &self->batch, link) {
        const fedmq_chunk_t *chunk = &received->chunk;
        auto plaintext = fedmq_chunk_open_into(chunk, zmq_msg_data(&received->frame), stream);
        if (!plaintext) {
            self->corrupt_chunk = received;
            return;
        }
        fedmq_range_t range = {chunk->offset, chunk->bytes};
        if (stream->ops->write && !stream->ops->write(stream, range, plaintext, &self->failure))
            return;
        self->written_bytes += chunk->bytes;
    }
}

static void free_chunk_receiver(fedmq_chunk_receiver_t *self)
{
    clear_queue(&self->batch);
    fedmq_payload_stream_release(&self->stream);
    self->transport->chunk_receiver_count--;
    free(self);
}

static void submit_batch(fedmq_chunk_receiver_t *self)
{
    if (self->is_opening)
        return;
    for (received_chunk_t *next; (next = STAILQ_FIRST(&self->queue)) &&
                                 next->chunk.offset + next->chunk.bytes <= self->allowed_bytes;) {
        STAILQ_REMOVE_HEAD(&self->queue, link);
        STAILQ_INSERT_TAIL(&self->batch, next, link);
    }
    if (STAILQ_EMPTY(&self->batch))
        return;
    self->is_opening = true;
    self->written_bytes = 0;
    self->corrupt_chunk = nullptr;
    fedmq_pool_submit(self->transport->settings.pool, &self->work);
}

static void confirm_batch(fedmq_chunk_receiver_t *self)
{
    fedmq_session_t *session = self->session;
    if (session && self->corrupt_chunk && !self->needs_pull)
        reject_chunk(session, self->corrupt_chunk->is_from_bulk,
                     &(fedmq_error_t){FEDMQ_INVALID, "a chunk failed authentication"});
    clear_queue(&self->batch);
    self->transport->moved_bytes += self->written_bytes;
    if (session && self->written_bytes > 0)
        session->last_contact_ms = self->transport->now_ms;
    if (self->failure.code != FEDMQ_OK)
        stop_stream(self);
    update_window(self);
    fedmq_message_builder_t credit;
    if (fedmq_receiver_confirm(&self->receiver, session ? &session->link_estimate : nullptr,
                               self->written_bytes, &credit))
        fedmq_session_send(session, &credit);
}

static void on_batch_opened(void *user)
{
    fedmq_chunk_receiver_t *self = user;
    self->is_opening = false;
    if (self->is_destroyed) {
        free_chunk_receiver(self);
        return;
    }
    confirm_batch(self);
    if (self->failure.code != FEDMQ_OK) {
        fedmq_error_t failure = self->failure; /* the completion destroys `self` */
        self->completion.run(self->completion.owner, &failure);
    } else if (fedmq_receiver_is_done(&self->receiver)) {
        fedmq_chunk_receiver_detach(self);
        self->completion.run(self->completion.owner, nullptr);
    } else {
        if (self->needs_pull)
            send_pull(self);
        else
            submit_batch(self);
        if (self->on_progress)
            self->on_progress(self->completion.owner);
    }
}

void fedmq_chunk_receiver_on_chunk(fedmq_session_t *session, bool is_from_bulk, zmq_msg_t *frame)
{
    fedmq_chunk_receiver_t *self = session->chunk_receiver;
    fedmq_chunk_t chunk;
    size_t frame_bytes = zmq_msg_size(frame);
    fedmq_chunk_status_t status =
        fedmq_receiver_admit(self ? &self->receiver : nullptr, &session->link_estimate,
                             zmq_msg_data(frame), frame_bytes, fedmq_get_time_us(), &chunk);
    size_t cost_bytes = FEDMQ_MAX(frame_bytes, FEDMQ_TILE_BYTES); /* limits their count too */
    if (status == FEDMQ_CHUNK_STALE && cost_bytes <= session->stale_allowance_bytes) {
        session->stale_allowance_bytes -= cost_bytes;
    } else if (!self || status != FEDMQ_CHUNK_NEXT) {
        reject_chunk(
            session, is_from_bulk,
            &(fedmq_error_t){FEDMQ_INVALID, "a chunk is out of order or beyond its credit"});
    } else {
        received_chunk_t *received = fedmq_alloc(1, sizeof *received);
        received->chunk = chunk;
        received->is_from_bulk = is_from_bulk;
        zmq_msg_init(&received->frame);
        zmq_msg_move(&received->frame, frame);
        STAILQ_INSERT_TAIL(&self->queue, received, link);
        submit_batch(self);
    }
}

void fedmq_chunk_receiver_on_offer(fedmq_session_t *session, uint64_t transfer)
{
    if (session->chunk_receiver && session->chunk_receiver->receiver.transfer == transfer)
        send_pull(session->chunk_receiver);
}

void fedmq_chunk_receiver_check(fedmq_session_t *session, bool is_receiving)
{
    fedmq_chunk_receiver_t *self = session->chunk_receiver;
    if (!self)
        return;
    uint64_t now_ms = session->transport->now_ms;
    bool has_advanced = self->receiver.progress_us != self->checked_progress_us;
    self->checked_progress_us = self->receiver.progress_us;
    bool is_delayed_locally = self->is_opening || !STAILQ_EMPTY(&self->queue);
    if (has_advanced || is_receiving || is_delayed_locally)
        self->active_ms = now_ms;
    else if (now_ms > self->active_ms + fedmq_session_get_timeout_ms(session))
        send_pull(self);
}

void fedmq_chunk_receiver_detach(fedmq_chunk_receiver_t *self)
{
    if (!self || !self->session)
        return;
    stop_stream(self);
    self->session->chunk_receiver = nullptr;
    self->session = nullptr;
}

void fedmq_chunk_receiver_attach(fedmq_chunk_receiver_t *self, fedmq_session_t *session)
{
    fedmq_chunk_receiver_detach(self);
    fedmq_chunk_receiver_detach(session->chunk_receiver);
    if (fedmq_receiver_is_done(&self->receiver))
        return;
    self->session = session;
    session->chunk_receiver = self;
    send_pull(self);
}

fedmq_chunk_receiver_t *fedmq_chunk_receiver_new(fedmq_transport_t *transport,
                                                 const fedmq_payload_t *offer,
                                                 fedmq_payload_stream_t *stream,
                                                 fedmq_completion_t completion)
{
    auto self =
        FEDMQ_NEW(fedmq_chunk_receiver_t, transport, .stream = fedmq_payload_stream_retain(stream),
                  .completion = completion, .offered_window_bytes = offer->window_bytes,
                  .allowed_bytes = stream->byte_count);
    self->receiver = fedmq_make_receiver(offer->transfer, stream->byte_count, offer->window_bytes);
    self->work = (fedmq_work_t){.run = open_batch, .done = on_batch_opened, .user = self};
    STAILQ_INIT(&self->queue);
    STAILQ_INIT(&self->batch);
    transport->chunk_receiver_count++;
    return self;
}

void fedmq_chunk_receiver_watch_progress(fedmq_chunk_receiver_t *self,
                                         void (*on_progress)(void *owner))
{
    self->on_progress = on_progress;
}

void fedmq_chunk_receiver_destroy(fedmq_chunk_receiver_t **self_p)
{
    fedmq_chunk_receiver_t *self = *self_p;
    *self_p = nullptr;
    if (!self)
        return;
    fedmq_chunk_receiver_detach(self);
    self->is_destroyed = true;
    if (!self->is_opening)
        free_chunk_receiver(self);
}

uint64_t fedmq_chunk_receiver_get_received_bytes(const fedmq_chunk_receiver_t *self)
{
    return self->receiver.received_bytes;
}

void fedmq_chunk_receiver_set_byte_limit(fedmq_chunk_receiver_t *self, uint64_t allowed_bytes)
{
    self->allowed_bytes = allowed_bytes;
    submit_batch(self);
}
