/* A payload's bytes, as a transfer reads or writes them. An implementation embeds the stream as its
 * first member, and may store, decode, validate or reduce what it receives. */
#pragma once

#include "common/buffer.h"

#include <stdatomic.h>

typedef struct {
    size_t offset, byte_count;
} fedmq_range_t;

/* A callback on the event loop. `failure` is nullptr on success. */
typedef struct {
    void (*run)(void *owner, const fedmq_error_t *failure);
    void *owner;
} fedmq_completion_t;

typedef struct fedmq_payload_stream fedmq_payload_stream_t;

/* An operation that a stream does not support is nullptr. */
typedef struct {
    /* Obtains storage before the first write, possibly within the call. On the event loop. */
    void (*reserve)(fedmq_payload_stream_t *self, fedmq_completion_t completion);
    /* Consumes the next range, which is already in `memory` if that is set. On any thread. */
    bool (*write)(fedmq_payload_stream_t *self, fedmq_range_t range, const uint8_t *bytes,
                  fedmq_error_t *err);
    /* Returns the stream's own memory, or fills and returns `scratch`. On any thread. */
    const uint8_t *(*read)(fedmq_payload_stream_t *self, fedmq_range_t range, uint8_t *scratch,
                           fedmq_error_t *err);
    void (*destroy)(fedmq_payload_stream_t *self);
} fedmq_payload_stream_ops_t;

struct fedmq_payload_stream {
    const fedmq_payload_stream_ops_t *ops;
    size_t byte_count;
    uint8_t *memory;  /* the payload as transferred; nullptr if that is not kept in memory */
    bool is_blocking; /* its operations use the disk, so the event loop must not call them */
    atomic_size_t references;
};

fedmq_payload_stream_t *fedmq_payload_stream_retain(fedmq_payload_stream_t *self);
void fedmq_payload_stream_release(fedmq_payload_stream_t **self_p);

/* A stream over `buffer`, to which it takes a reference. */
fedmq_payload_stream_t *fedmq_memory_stream_new(fedmq_buffer_t *buffer);
