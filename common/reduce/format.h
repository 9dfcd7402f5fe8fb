/* The bit layouts of the types that can be averaged. Inline, so that they are constants in a kernel
 * for one type. */
#pragma once

#include "fedmq_types.h"

#include <string.h>

typedef struct {
    size_t bytes;      /* 0 for a type that cannot be averaged */
    uint64_t exponent; /* the mask of a float's exponent, and so the bits of its Inf; else 0 */
    uint64_t sign;     /* the mask of the sign; 0 if there is none */
} fedmq_format_t;

static inline fedmq_format_t fedmq_get_format(fedmq_dtype_t dtype)
{
    static const fedmq_format_t formats[FEDMQ_DTYPE_COUNT] = {
        [FEDMQ_F64] = {8, 0x7FF0000000000000, 0x8000000000000000},
        [FEDMQ_F32] = {4, 0x7F800000, 0x80000000},
        [FEDMQ_F16] = {2, 0x7C00, 0x8000},
        [FEDMQ_BF16] = {2, 0x7F80, 0x8000},
        [FEDMQ_I64] = {8, 0, 0x8000000000000000},
        [FEDMQ_I32] = {4, 0, 0x80000000},
        [FEDMQ_I16] = {2, 0, 0x8000},
        [FEDMQ_I8] = {1, 0, 0x80},
        [FEDMQ_U64] = {8, 0, 0},
        [FEDMQ_U32] = {4, 0, 0},
        [FEDMQ_U16] = {2, 0, 0},
        [FEDMQ_U8] = {1, 0, 0},
        [FEDMQ_BOOL] = {1, 0, 0},
    };
    return formats[dtype];
}

static inline uint64_t fedmq_format_get_mask(fedmq_format_t format)
{
    return format.bytes < 8 ? (UINT64_C(1) << 8 * format.bytes) - 1 : UINT64_MAX;
}

static inline bool fedmq_format_is_finite(fedmq_format_t format, uint64_t bits)
{
    return (bits & format.exponent) != format.exponent;
}

/* Each branch has a constant size, so its copy is one instruction. */
static inline void fedmq_format_copy(fedmq_format_t format, void *to, const void *from)
{
    if (format.bytes == 8)
        memcpy(to, from, 8);
    else if (format.bytes == 4)
        memcpy(to, from, 4);
    else if (format.bytes == 2)
        memcpy(to, from, 2);
    else
        memcpy(to, from, 1);
}

static inline uint64_t fedmq_format_load(fedmq_format_t format, const uint8_t *values, size_t index)
{
    uint64_t bits = 0;
    fedmq_format_copy(format, &bits, values + index * format.bytes);
    return bits;
}

static inline void fedmq_format_store(fedmq_format_t format, uint8_t *values, size_t index,
                                      uint64_t bits)
{
    fedmq_format_copy(format, values + index * format.bytes, &bits);
}
