/* Sends frames, and limits the bytes that libzmq queues for a client that does not read. */
#include "broker/transport/state.h"

enum {
    FRAME_OVERHEAD_BYTES = 512,  /* about the memory of the smallest message */
    SITE_SLACK_BYTES = 32 << 20, /* beyond the transfer window */
    SITE_LIMIT_BYTES = 64 << 20,
    REDUCED_SLACK_BYTES = 1 << 20,
    ADMIN_SLACK_BYTES = 1 << 30, /* a controller receives every result of every site */
};

struct fedmq_send_queue {
    atomic_size_t bytes; /* plus 1 for the owner, so that it is freed at 0 */
};

typedef struct {
    fedmq_send_queue_t *send_queue, *site_send_queue;
    size_t bytes;
    /* The owner of the frame's memory. If both are nullptr, the memory is from malloc. */
    fedmq_buffer_t *buffer;
    zmq_msg_t *shared;
} queued_frame_t;

fedmq_send_queue_t *fedmq_send_queue_new(void)
{
    return FEDMQ_NEW(fedmq_send_queue_t, .bytes = 1);
}

static void subtract_queued_bytes(fedmq_send_queue_t *self, size_t bytes)
{
    if (atomic_fetch_sub(&self->bytes, bytes) == bytes)
        free(self);
}

void fedmq_send_queue_release(fedmq_send_queue_t **self_p)
{
    subtract_queued_bytes(*self_p, 1);
    *self_p = nullptr;
}

size_t fedmq_send_queue_get_bytes(const fedmq_send_queue_t *self)
{
    return atomic_load(&self->bytes);
}

bool fedmq_session_is_site_over_limit(const fedmq_session_t *self)
{
    size_t own_bytes = fedmq_send_queue_get_bytes(self->send_queue);
    return fedmq_send_queue_get_bytes(self->account->send_queue) > own_bytes + SITE_LIMIT_BYTES;
}

static size_t get_slack_bytes(const fedmq_session_t *self)
{
    if (fedmq_role_manages_jobs(self->account->role))
        return ADMIN_SLACK_BYTES;
    return fedmq_session_is_site_over_limit(self) ? REDUCED_SLACK_BYTES : SITE_SLACK_BYTES;
}

static void on_sent(void *memory, void *user)
{
    queued_frame_t *queued = user;
    if (queued->shared)
        zmq_msg_close(queued->shared);
    if (queued->buffer)
        fedmq_buffer_release(&queued->buffer);
    else
        free(queued->shared ? queued->shared : memory);
    subtract_queued_bytes(queued->send_queue, queued->bytes);
    subtract_queued_bytes(queued->site_send_queue, queued->bytes);
    free(queued);
}

static void send_frame(fedmq_session_t *self, fedmq_connection_t *connection, void *memory,
                       size_t bytes, queued_frame_t storage)
{
    auto queued = FEDMQ_NEW(queued_frame_t, self->send_queue, self->account->send_queue,
                            FRAME_OVERHEAD_BYTES + bytes, storage.buffer, storage.shared);
    size_t queued_bytes = atomic_fetch_add(&self->send_queue->bytes, queued->bytes);
    atomic_fetch_add(&self->account->send_queue->bytes, queued->bytes);
    zmq_msg_t frame;
    fedmq_init_borrowed_frame(&frame, memory, bytes, on_sent, queued);
    size_t limit_bytes = self->sender.window_bytes + get_slack_bytes(self);
    if (!connection) {
        zmq_msg_close(&frame);
    } else if (queued_bytes > limit_bytes) {
        zmq_msg_close(&frame);
        fedmq_error_t cause;
        fedmq_reject(&cause, "send queue limit exceeded: queued_bytes=%zu, limit_bytes=%zu",
                     queued_bytes, limit_bytes);
        fedmq_session_disconnect(self, &cause);
    } else if (!fedmq_connection_send(connection, &frame) && connection == self->control) {
        fedmq_session_close(self, nullptr);
    }
}

void fedmq_session_send_buffer(fedmq_session_t *self, fedmq_connection_t *connection,
                               fedmq_buffer_t *buffer, size_t bytes)
{
    send_frame(self, connection, buffer->data, bytes, (queued_frame_t){.buffer = buffer});
}

void fedmq_session_send(fedmq_session_t *self, fedmq_message_builder_t *builder)
{
    fedmq_finish_message(builder);
    send_frame(self, self->control, builder->bytes.data, builder->bytes.size, (queued_frame_t){});
}

void fedmq_session_send_shared(fedmq_session_t *self, zmq_msg_t *frame)
{
    zmq_msg_t *shared = fedmq_alloc(1, sizeof *shared);
    zmq_msg_init(shared);
    zmq_msg_copy(shared, frame);
    send_frame(self, self->control, zmq_msg_data(shared), zmq_msg_size(shared),
               (queued_frame_t){.shared = shared});
}
