/* Large reference-counted buffers, and a pool that reuses them: faulting in new pages costs more
 * than encrypting them. Thread-safe. */
#pragma once

#include "common/error.h"

#include <stdatomic.h>

typedef struct fedmq_buffer_pool fedmq_buffer_pool_t;

typedef struct fedmq_buffer {
    uint8_t *data; /* aligned to 64 bytes */
    size_t bytes;
    /* Private */
    size_t capacity_bytes;
    atomic_size_t references;
    fedmq_buffer_pool_t *buffer_pool;
    size_t trim_count; /* the pool's `trim_count` when this buffer was acquired */
    struct fedmq_buffer *next_free;
} fedmq_buffer_t;

/* The contents are undefined. If `buffer_pool` is not nullptr, the buffer may be a reused buffer,
 * and returns to the pool on release. */
fedmq_buffer_t *fedmq_buffer_new(fedmq_buffer_pool_t *buffer_pool, size_t bytes,
                                 fedmq_error_t *err);
fedmq_buffer_t *fedmq_buffer_retain(fedmq_buffer_t *self);
void fedmq_buffer_release(fedmq_buffer_t **self_p);
bool fedmq_buffer_is_shared(const fedmq_buffer_t *self);

/* Makes *self_p, which may be nullptr, an unshared buffer of `bytes`. The buffer is reused if its
 * capacity suffices, so varying sizes cause no page faults. */
[[nodiscard]] bool fedmq_buffer_reserve(fedmq_buffer_t **self_p, size_t bytes, fedmq_error_t *err);

/* Wraps the caller's memory in a buffer whose first reference is never released. */
static inline fedmq_buffer_t fedmq_buffer_borrow(void *data, size_t bytes)
{
    return (fedmq_buffer_t){.data = data, .bytes = bytes, .references = 1};
}

/* Caches released buffers. A request that no cached buffer fits evicts as many bytes, so the total
 * stays at the peak of concurrent use. */
fedmq_buffer_pool_t *fedmq_buffer_pool_new(void);

/* Frees the cached buffers now, and each buffer in use when it is released. */
void fedmq_buffer_pool_trim(fedmq_buffer_pool_t *self);

/* Buffers still in use stay valid. */
void fedmq_buffer_pool_destroy(fedmq_buffer_pool_t **self_p);
