/* The kernels of all_reduce. */
#pragma once

#include "common/reduce/sort_template.h"

INLINE u64_vector_t broadcast_bits(fedmq_dtype_t dtype, uint64_t bits)
{
    return (u64_vector_t){} + repeat_bits(dtype, bits);
}

INLINE u64_vector_t clear_sign(fedmq_dtype_t dtype, u64_vector_t floats)
{
    return floats & broadcast_bits(dtype, fedmq_get_format(dtype).sign - 1);
}

INLINE u64_vector_t is_nan(fedmq_dtype_t dtype, u64_vector_t floats)
{
    fedmq_format_t format = fedmq_get_format(dtype);
    return LANEWISE(format.bytes, int, clear_sign(dtype, floats), >,
                    broadcast_bits(dtype, format.exponent));
}

/* Adds F16 or BF16 as doubles, whose precision makes double rounding equal single rounding. */
INLINE u64_vector_t add_halves(fedmq_dtype_t dtype, u64_vector_t left, u64_vector_t right)
{
    u64_vector_t sums = {};
    UNROLLED
    for (size_t offset = 0; offset < 2 * WORDS; offset += WORDS) {
        f64_pair_t a = load_floats(dtype, (uint8_t *)&left, offset),
                   b = load_floats(dtype, (uint8_t *)&right, offset);
        f64_pair_t sum = {{a.half[0] + b.half[0], a.half[1] + b.half[1]}};
        store_words(dtype, (uint8_t *)&sums, offset, round_floats(dtype, sum));
    }
    return sums;
}

/* CPUs generate different NaNs, so every NaN is canonicalized to all ones. */
INLINE u64_vector_t add_floats(fedmq_dtype_t dtype, u64_vector_t left, u64_vector_t right)
{
    if (dtype == FEDMQ_F64 || dtype == FEDMQ_F32) {
        u64_vector_t sums = dtype == FEDMQ_F64
                                ? (u64_vector_t)((f64_vector_t)left + (f64_vector_t)right)
                                : (u64_vector_t)((f32_vector_t)left + (f32_vector_t)right);
        return sums | is_nan(dtype, sums);
    }
    fedmq_format_t format = fedmq_get_format(dtype);
    u64_vector_t is_inf = LANEWISE(format.bytes, uint, clear_sign(dtype, left), ==,
                                   broadcast_bits(dtype, format.exponent));
    u64_vector_t is_opposite =
        LANEWISE(format.bytes, uint, left ^ right, ==, broadcast_bits(dtype, format.sign));
    return add_halves(dtype, left, right) | is_nan(dtype, left) | is_nan(dtype, right) |
           (is_inf & is_opposite);
}

INLINE u64_vector_t combine_registers(fedmq_reduction_t reduction, fedmq_dtype_t dtype,
                                      u64_vector_t left, u64_vector_t right)
{
    size_t width = fedmq_get_format(dtype).bytes;
    bool is_float = fedmq_get_format(dtype).exponent != 0;
    if (reduction == FEDMQ_REDUCE_SUM)
        return is_float ? add_floats(dtype, left, right) : LANEWISE(width, uint, left, +, right);
    if (reduction >= FEDMQ_REDUCE_AND)
        return reduction == FEDMQ_REDUCE_AND  ? left & right
               : reduction == FEDMQ_REDUCE_OR ? left | right
                                              : left ^ right;
    key_masks_t masks = get_key_masks(dtype);
    u64_vector_t takes_left =
        LANEWISE(width, int, toggle_key(width, masks, left), >, toggle_key(width, masks, right));
    if (reduction == FEDMQ_REDUCE_MIN)
        takes_left = ~takes_left;
    u64_vector_t selected = blend(takes_left, left, right);
    return is_float ? selected | is_nan(dtype, left) | is_nan(dtype, right) : selected;
}

/* `bytes` is at most VECTOR_BYTES. */
INLINE void combine_bytes(fedmq_reduction_t reduction, fedmq_dtype_t dtype, uint8_t *into,
                          const uint8_t *values, size_t bytes)
{
    u64_vector_t left = {}, right = {};
    memcpy(&left, into, bytes);
    memcpy(&right, values, bytes);
    left = combine_registers(reduction, dtype, left, right);
    memcpy(into, &left, bytes);
}

/* The branches on `reduction` stay in the loop, which is memory-bound. */
INLINE void combine_as(fedmq_reduction_t reduction, fedmq_dtype_t dtype, uint8_t *into,
                       const uint8_t *values, size_t bytes)
{
    size_t offset = 0;
    for (; offset + VECTOR_BYTES <= bytes; offset += VECTOR_BYTES) {
        prefetch(into + offset, VECTOR_BYTES);
        combine_bytes(reduction, dtype, into + offset, values + offset, VECTOR_BYTES);
    }
    if (offset < bytes)
        combine_bytes(reduction, dtype, into + offset, values + offset, bytes - offset);
}

static TARGET void combine(fedmq_reduction_t reduction, fedmq_dtype_t dtype, uint8_t *into,
                           const uint8_t *values, size_t bytes)
{
#define COMBINE_CASE(type)                                                                         \
    case FEDMQ_##type:                                                                             \
        combine_as(reduction, FEDMQ_##type, into, values, bytes);                                  \
        break
    switch (dtype) {
        COMBINE_CASE(F64);
        COMBINE_CASE(F32);
        COMBINE_CASE(F16);
        COMBINE_CASE(BF16);
        COMBINE_CASE(I64);
        COMBINE_CASE(I32);
        COMBINE_CASE(I16);
        COMBINE_CASE(I8);
        COMBINE_CASE(U64);
        COMBINE_CASE(U32);
        COMBINE_CASE(U16);
    default:
        combine_as(reduction, FEDMQ_U8, into, values, bytes);
    }
}
