/* The kernels of convert.h. A tail is padded to a full vector on the stack. */
#pragma once

#include "common/reduce/fold_template.h"

INLINE void widen_as(fedmq_dtype_t dtype, const uint8_t *values, size_t count, double *wide)
{
    size_t index = 0, bytes = fedmq_get_format(dtype).bytes;
    for (; index + WORDS <= count; index += WORDS) {
        __builtin_prefetch(values + index * bytes + 2 * PREFETCH_BYTES);
        f64_pair_t pair = load_floats(dtype, values, index);
        store_doubles((uint8_t *)wide, index, pair.half[0]);
        store_doubles((uint8_t *)wide, index + DOUBLES, pair.half[1]);
    }
    if (index == count)
        return;
    uint8_t tail[VECTOR_BYTES] = {};
    f64_pair_t pair =
        load_floats(dtype, memcpy(tail, values + index * bytes, (count - index) * bytes), 0);
    memcpy(wide + index, &pair, (count - index) * sizeof *wide);
}

static TARGET void widen(fedmq_dtype_t dtype, const uint8_t *values, size_t count, double *wide)
{
    if (dtype == FEDMQ_F32)
        widen_as(FEDMQ_F32, values, count, wide);
    else if (dtype == FEDMQ_F16)
        widen_as(FEDMQ_F16, values, count, wide);
    else if (dtype == FEDMQ_BF16)
        widen_as(FEDMQ_BF16, values, count, wide);
    else
        memcpy(wide, values, count * sizeof *wide);
}

INLINE u64_vector_t narrow_vector(fedmq_dtype_t dtype, const double *wide, uint8_t *values)
{
    const uint8_t *from = (const uint8_t *)wide;
    f64_pair_t pair = {{load_doubles(from, 0), load_doubles(from, DOUBLES)}};
    if (dtype == FEDMQ_F64) {
        memcpy(values, &pair, sizeof pair);
        return carry_if_not_finite(dtype, (u64_vector_t)pair.half[0]) |
               carry_if_not_finite(dtype, (u64_vector_t)pair.half[1]);
    }
    u32_vector_t words = round_floats(dtype, pair);
    store_words(dtype, values, 0, words);
    return carry_if_not_finite(dtype, (u64_vector_t)words);
}

INLINE bool narrow_as(fedmq_dtype_t dtype, const double *wide, size_t count, uint8_t *values)
{
    size_t index = 0, bytes = fedmq_get_format(dtype).bytes;
    u64_vector_t carries = {};
    for (; index + WORDS <= count; index += WORDS) {
        __builtin_prefetch(values + index * bytes + 2 * PREFETCH_BYTES, true);
        carries |= narrow_vector(dtype, wide + index, values + index * bytes);
    }
    if (index < count) {
        double tail[WORDS] = {};
        memcpy(tail, wide + index, (count - index) * sizeof *wide);
        carries |= narrow_vector(dtype, tail, (uint8_t *)tail);
        memcpy(values + index * bytes, tail, (count - index) * bytes);
    }
    return !has_carried(dtype, carries);
}

static TARGET bool narrow(fedmq_dtype_t dtype, const double *wide, size_t count, uint8_t *values)
{
    return DISPATCH_FLOAT(narrow_as, dtype, wide, count, values);
}
