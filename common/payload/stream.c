#include "common/payload/stream.h"

#include "common/alloc.h"

fedmq_payload_stream_t *fedmq_payload_stream_retain(fedmq_payload_stream_t *self)
{
    atomic_fetch_add(&self->references, 1);
    return self;
}

void fedmq_payload_stream_release(fedmq_payload_stream_t **self_p)
{
    fedmq_payload_stream_t *self = FEDMQ_TAKE(self_p);
    if (self && atomic_fetch_sub(&self->references, 1) == 1)
        self->ops->destroy(self);
}

typedef struct {
    fedmq_payload_stream_t stream;
    fedmq_buffer_t *buffer;
} memory_stream_t;

static const uint8_t *read_memory(fedmq_payload_stream_t *self, fedmq_range_t range, uint8_t *,
                                  fedmq_error_t *)
{
    return self->memory + range.offset;
}

static void destroy_memory_stream(fedmq_payload_stream_t *self)
{
    fedmq_buffer_release(&((memory_stream_t *)self)->buffer);
    free(self);
}

fedmq_payload_stream_t *fedmq_memory_stream_new(fedmq_buffer_t *buffer)
{
    static const fedmq_payload_stream_ops_t ops = {.read = read_memory,
                                                   .destroy = destroy_memory_stream};
    memory_stream_t *self = fedmq_alloc(1, sizeof *self);
    *self = (memory_stream_t){{&ops, buffer->bytes, buffer->data, .references = 1},
                              fedmq_buffer_retain(buffer)};
    return &self->stream;
}
