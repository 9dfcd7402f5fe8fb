/* The receiving half of a transfer, in either direction. It does no I/O and reads no clock.
 *
 * A pull starts a stream, with a new number and key, at `received_bytes`, so resuming equals
 * starting. Chunks are admitted in order, opened on any thread, and then confirmed, which grants
 * the sender credit. */
#pragma once

#include "common/transfer/chunk.h"
#include "common/wire/message_builder.h"

enum {
    FEDMQ_MIN_WINDOW_BYTES = 2 * FEDMQ_TILE_BYTES,
    FEDMQ_MAX_WINDOW_BYTES = 64 << 20,
};

/* Shared by the transfers of one connection. */
typedef struct {
    const fedmq_cipher_t *cipher;
    uint32_t last_stream;
    uint64_t round_trip_us; /* the minimum observed */
    double bytes_per_us;
} fedmq_link_estimate_t;

typedef struct {
    uint64_t transfer;
    uint64_t total_bytes;
    uint64_t window_bytes; /* the maximum in flight; the owner may change it */
    uint64_t received_bytes;
    uint64_t progress_us; /* of the last pull or chunk */
    /* Private */
    fedmq_chunk_t next; /* stream 0: not pulled, or stopped */
    uint64_t limit, granted_us;
    uint64_t sample_us, sample_offset;
} fedmq_receiver_t;

typedef enum {
    FEDMQ_CHUNK_NEXT,  /* to be opened */
    FEDMQ_CHUNK_STALE, /* of an earlier stream, to be dropped */
    FEDMQ_CHUNK_BAD,   /* malformed, out of order or beyond the credit */
} fedmq_chunk_status_t;

fedmq_receiver_t fedmq_make_receiver(uint64_t transfer, uint64_t total_bytes,
                                     uint64_t window_bytes);

/* Returns the "pull" to send. Every admitted chunk must have been confirmed or discarded. */
fedmq_message_builder_t fedmq_receiver_pull(fedmq_receiver_t *self, fedmq_link_estimate_t *link,
                                            uint64_t now_us);

/* `self` is nullptr if no transfer is active. */
fedmq_chunk_status_t fedmq_receiver_admit(fedmq_receiver_t *self, fedmq_link_estimate_t *link,
                                          const uint8_t *frame, size_t frame_bytes, uint64_t now_us,
                                          fedmq_chunk_t *chunk);

/* Counts the oldest admitted `bytes` as stored. True if `credit` has been set to a message to send.
 * `link` may be nullptr while the stream is stopped. */
bool fedmq_receiver_confirm(fedmq_receiver_t *self, const fedmq_link_estimate_t *link, size_t bytes,
                            fedmq_message_builder_t *credit);

/* Admits no chunk until the next pull. */
void fedmq_receiver_stop_stream(fedmq_receiver_t *self);

static inline bool fedmq_receiver_is_pulling(const fedmq_receiver_t *self)
{
    return self->next.stream != 0;
}

static inline bool fedmq_receiver_is_done(const fedmq_receiver_t *self)
{
    return self->received_bytes == self->total_bytes;
}
