/* Decodes a payload that arrives in order, in pieces of any size, into tiles of values. One thread
 * at a time. */
#pragma once

#include "common/codec/encoding.h"

typedef struct fedmq_decoder fedmq_decoder_t;

/* Must be the same for every piece of a payload. */
typedef struct {
    const uint8_t *base; /* nullptr if the values are a diff */
    uint8_t *memory;     /* for all values; with nullptr, a tile is valid only during `take` */
    bool (*take)(void *sink, size_t offset, const uint8_t *values, size_t bytes,
                 fedmq_error_t *err);
    void *sink;
} fedmq_decoder_output_t;

fedmq_decoder_t *fedmq_decoder_new(const fedmq_encoding_t *encoding);
void fedmq_decoder_destroy(fedmq_decoder_t **self_p);

/* The pieces must not exceed `encoding->bytes` in total. Fails if the codec or `take` does. */
[[nodiscard]] bool fedmq_decoder_feed(fedmq_decoder_t *self, const uint8_t *piece, size_t bytes,
                                      const fedmq_decoder_output_t *output, fedmq_error_t *err);
