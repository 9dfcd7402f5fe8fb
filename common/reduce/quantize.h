/* The unit of compression: a float32 scale, and a code for each value. The value's difference from
 * the model that was sent is the scale times the code. */
#pragma once

#include "fedmq_types.h"

enum {
    FEDMQ_BLOCK_CODES = 256,
    FEDMQ_MAX_ENCODED_BLOCK_BYTES = 4 + 2 * FEDMQ_BLOCK_CODES,
};

/* Describes the values of one full block. Pointers to values and codes need no alignment. */
typedef struct {
    fedmq_dtype_t code_dtype; /* FEDMQ_I8, FEDMQ_F16 or FEDMQ_BF16 */
    fedmq_dtype_t dtype;      /* a float that can be averaged */
    const uint8_t *base;      /* nullptr if the values are differences already */
} fedmq_quantizer_options_t;
