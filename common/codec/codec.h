/* A codec converts blocks of a float tensor to bytes and back. It has no state, and any thread may
 * call it. codecs/NAME.c defines `fedmq_codec_NAME`, and the build registers it. */
#pragma once

#include "common/error.h"

constexpr size_t FEDMQ_CODEC_BLOCK_VALUES = 4096;

typedef struct fedmq_codec fedmq_codec_t;

/* `base` and the values are aligned for `dtype`. Encoded bytes have no alignment. */
typedef struct {
    const fedmq_codec_t *codec;
    fedmq_dtype_t dtype; /* F64, F32, F16 or BF16 */
    size_t value_count;  /* FEDMQ_CODEC_BLOCK_VALUES, or fewer in a tensor's last block */
    const uint8_t *base; /* the model's values in this range; nullptr if the values are a diff */
} fedmq_codec_block_t;

struct fedmq_codec {
    const char *name;
    const void *parameters;  /* for the functions below */
    bool has_error_feedback; /* a site adds each residual to its next update */
    /* Must not depend on `base`. A tensor that would not shrink is not encoded. */
    size_t (*get_max_encoded_bytes)(const fedmq_codec_block_t *block);
    /* Encodes values - base + residual, and leaves the error in `residual`, which has the size of a
     * full block. Returns the encoded size, or 0 to send the tensor unencoded, as for NaN or Inf.
     */
    size_t (*encode)(const fedmq_codec_block_t *block, const uint8_t *values, float *residual,
                     uint8_t *encoded);
    /* Writes base + the difference to `values`. `encoded` is untrusted, and may be zero-padded. */
    bool (*decode)(const fedmq_codec_block_t *block, const uint8_t *encoded, size_t encoded_bytes,
                   uint8_t *values, fedmq_error_t *err);
};

/* The name "none" sets *codec to nullptr. */
[[nodiscard]] bool fedmq_find_codec(const char *name, const fedmq_codec_t **codec,
                                    fedmq_error_t *err);
