/* The sending half of a transfer, in either direction. It does no I/O. The receiver chooses the
 * offset, the key, the limit and the chunk size. */
#pragma once

#include "common/transfer/chunk.h"
#include "common/wire/message.h"

typedef struct {
    uint64_t transfer;
    uint64_t total_bytes;
    uint64_t window_bytes;
    uint64_t received_bytes; /* as last reported */
    uint64_t ready_bytes;    /* `total_bytes`, or whole tiles while the owner produces the rest */
    /* Private */
    fedmq_chunk_t next; /* stream 0: not pulled, or stopped */
    uint64_t limit;
} fedmq_sender_t;

fedmq_sender_t fedmq_make_sender(uint64_t transfer, uint64_t total_bytes, uint64_t window_bytes);

/* Applies a "pull" or a "credit". Ignores a message for another transfer or stream. */
bool fedmq_sender_pull(fedmq_sender_t *self, const fedmq_cipher_t *cipher, fedmq_value_t fields,
                       fedmq_error_t *err);
bool fedmq_sender_credit(fedmq_sender_t *self, fedmq_value_t fields, fedmq_error_t *err);

/* False if there is no credit for another chunk. */
bool fedmq_sender_take_chunk(fedmq_sender_t *self, fedmq_chunk_t *chunk);

/* Yields no chunk until the next pull. */
void fedmq_sender_stop_stream(fedmq_sender_t *self);

/* True if a chunk has been taken since the last pull. */
static inline bool fedmq_sender_has_begun(const fedmq_sender_t *self)
{
    return self->next.serial > 0;
}

/* True if `ready_bytes` have been sent, but not `total_bytes`. */
static inline bool fedmq_sender_is_waiting_for_data(const fedmq_sender_t *self)
{
    return self->next.stream != 0 && self->next.offset >= self->ready_bytes &&
           self->ready_bytes < self->total_bytes;
}
