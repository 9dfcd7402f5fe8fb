/* The format of a compressed payload: each tensor in layout order, either unencoded or as blocks
 * that are padded to their maximum size. A task carries the requested encoding, and an update the
 * actual encoding. */
#pragma once

#include "common/codec/codec.h"
#include "common/wire/tensors.h"

typedef struct {
    const fedmq_codec_t *codec;
    fedmq_layout_t *layout;
    size_t bytes;     /* of the payload; at most the layout's */
    uint8_t bitmap[]; /* bit i is set if tensor i is encoded */
} fedmq_encoding_t;

/* Selects every tensor that `codec` makes smaller. */
fedmq_encoding_t *fedmq_encoding_new(const fedmq_codec_t *codec, fedmq_layout_t *layout);

/* nullptr gives nullptr. */
fedmq_encoding_t *fedmq_encoding_copy(const fedmq_encoding_t *self);
void fedmq_encoding_destroy(fedmq_encoding_t **self_p);

bool fedmq_encoding_is_encoded(const fedmq_encoding_t *self, size_t index);

void fedmq_encoding_skip_tensor(fedmq_encoding_t *self, size_t index);

static inline const fedmq_codec_t *fedmq_get_codec(const fedmq_encoding_t *encoding)
{
    return encoding ? encoding->codec : nullptr;
}

/* 0 unless the tensor has a dtype that a codec takes. */
size_t fedmq_count_floats(const fedmq_entry_t *entry);

/* The block of `entry` at `offset` in the layout. `base` is nullptr or a whole model. */
fedmq_codec_block_t fedmq_get_codec_block(const fedmq_codec_t *codec, const fedmq_entry_t *entry,
                                          size_t offset, const uint8_t *base);

/* nullptr stands for a message without compression. */
void fedmq_put_encoding(fedmq_message_builder_t *builder, const fedmq_encoding_t *self);
bool fedmq_get_encoding(fedmq_value_t map, fedmq_layout_t *layout, fedmq_encoding_t **self_p,
                        fedmq_error_t *err);

typedef struct {
    const uint8_t *values;
    const uint8_t *base; /* nullptr if `values` is a diff */
    /* Error feedback. Each is nullptr, or has fedmq_count_residual_values floats. */
    const float *previous_residual;
    float *next_residual;
    uint8_t *payload; /* with capacity for the layout's bytes */
} fedmq_encode_job_t;

size_t fedmq_count_residual_values(const fedmq_layout_t *layout);

/* Skips in `encoding` each tensor that the codec declines. A skipped tensor's residual is zero. */
void fedmq_encode(fedmq_encoding_t *encoding, fedmq_encode_job_t job);
