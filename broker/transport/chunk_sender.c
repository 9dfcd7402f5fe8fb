/* Downloads: chunks are sealed on the pool in batches, as the client grants credit. */
#include "broker/transport/state.h"

#include <sodium.h>

enum { BATCH_CHUNKS = 16, BATCH_BYTES = 2 << 20 };

struct fedmq_encryption_batch {
    fedmq_work_t work;
    fedmq_session_t *session; /* nullptr once the session is freed */
    fedmq_payload_stream_t *source;
    fedmq_error_t failure; /* of a read from `source` */
    size_t count;
    fedmq_chunk_t chunks[BATCH_CHUNKS];
    fedmq_buffer_t *frames[BATCH_CHUNKS];
};

static void submit_batch(fedmq_session_t *session);

static void seal_batch(void *user)
{
    struct fedmq_encryption_batch *self = user;
    for (size_t i = 0; i < self->count; i++)
        if (!fedmq_chunk_seal_from(&self->chunks[i], self->source, self->frames[i]->data,
                                   &self->failure))
            return;
}

static void send_batch(void *user)
{
    struct fedmq_encryption_batch *self = user;
    fedmq_session_t *session = self->session;
    bool is_sealed = self->failure.code == FEDMQ_OK;
    if (session && !is_sealed)
        fedmq_session_close(session, &self->failure);
    for (size_t i = 0; i < self->count; i++) {
        if (!session || !is_sealed) {
            fedmq_buffer_release(&self->frames[i]);
            continue;
        }
        session->transport->moved_bytes += self->chunks[i].bytes;
        fedmq_session_send_buffer(session,
                                  session->pulls_on_bulk ? session->bulk : session->control,
                                  self->frames[i], fedmq_chunk_get_frame_bytes(&self->chunks[i]));
    }
    fedmq_payload_stream_release(&self->source);
    sodium_memzero(self->chunks, self->count * sizeof *self->chunks);
    free(self);
    if (session) {
        session->encryption_batch = nullptr;
        submit_batch(session);
    }
}

static void submit_batch(fedmq_session_t *session)
{
    fedmq_chunk_t chunk;
    if (session->encryption_batch || session->is_closed ||
        (session->pulls_on_bulk && !session->bulk) ||
        !fedmq_sender_take_chunk(&session->sender, &chunk))
        return;
    struct fedmq_encryption_batch *self = session->encryption_batch = fedmq_alloc(1, sizeof *self);
    self->work = (fedmq_work_t){.run = seal_batch, .done = send_batch, .user = self};
    self->session = session;
    self->source = fedmq_payload_stream_retain(session->offered);
    size_t bytes = 0;
    do {
        fedmq_error_t err;
        self->frames[self->count] =
            fedmq_buffer_new(nullptr, fedmq_chunk_get_frame_bytes(&chunk), &err);
        if (!self->frames[self->count]) {
            err.code = FEDMQ_RESTARTED;
            fedmq_session_close(session, &err);
            break;
        }
        self->chunks[self->count++] = chunk;
        bytes += chunk.bytes;
    } while (self->count < BATCH_CHUNKS && bytes < BATCH_BYTES &&
             fedmq_sender_take_chunk(&session->sender, &chunk));
    fedmq_pool_submit(session->transport->settings.pool, &self->work);
}

void fedmq_chunk_sender_end(fedmq_session_t *session)
{
    if (session->encryption_batch)
        session->encryption_batch->session = nullptr;
    fedmq_session_offer(session, 0, nullptr, 0);
}

/* A batch that is being sealed is still sent. The client drops it by its stream number. */
void fedmq_session_offer(fedmq_session_t *self, uint64_t transfer, fedmq_payload_stream_t *stream,
                         uint64_t window_bytes)
{
    fedmq_sender_stop_stream(&self->sender);
    fedmq_payload_stream_release(&self->offered);
    self->sender.transfer = 0;
    if (!stream)
        return;
    self->offered = fedmq_payload_stream_retain(stream);
    self->sender = fedmq_make_sender(transfer, stream->byte_count, window_bytes);
}

void fedmq_session_set_byte_limit(fedmq_session_t *self, uint64_t ready_bytes)
{
    bool is_complete = ready_bytes == self->sender.total_bytes;
    self->sender.ready_bytes = ready_bytes - (is_complete ? 0 : ready_bytes % FEDMQ_TILE_BYTES);
    submit_batch(self);
}

bool fedmq_chunk_sender_on_message(fedmq_session_t *session, fedmq_message_t *message,
                                   fedmq_error_t *err)
{
    fedmq_value_t fields = message->fields;
    bool matches_offer = fedmq_get_uint(fields, "transfer") == session->sender.transfer;
    if (strcmp(message->type, "credit") == 0) {
        if (!fedmq_sender_credit(&session->sender, fields, err))
            return false;
    } else if (matches_offer && strcmp(message->type, "pull") == 0) {
        session->pulls_on_bulk = fedmq_get_flag(fields, "bulk");
        if (!fedmq_sender_pull(&session->sender, session->link_estimate.cipher, fields, err))
            return false;
    } else if (matches_offer) {
        fedmq_session_offer(session, 0, nullptr, 0);
        session->transport->settings.events.on_pulled(session->owner);
    }
    submit_batch(session);
    return true;
}
