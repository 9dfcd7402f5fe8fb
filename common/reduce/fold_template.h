/* The kernels of the mean, and of the check for NaN and Inf. */
#pragma once

#include "common/alloc.h"
#include "common/reduce/vectors.h"

#include <float.h>

#define UNROLLED _Pragma("GCC unroll 32")

/* A block's sums stay in registers while the terms are added. */
enum { MAX_BLOCK_PAIRS = VECTOR_BYTES == 64 ? 8 : 4, MAX_BLOCK_VALUES = MAX_BLOCK_PAIRS * WORDS };

/* Memory bandwidth is highest when the terms alternate at least every MAX_BLOCK_BYTES. */
enum { MAX_BLOCK_BYTES = 256, PREFETCH_BYTES = 1024 };

/* Calls `function` with a constant `dtype`, which is a float type. */
#define DISPATCH_FLOAT(function, dtype, ...)                                                       \
    ((dtype) == FEDMQ_F32    ? function(FEDMQ_F32, __VA_ARGS__)                                    \
     : (dtype) == FEDMQ_F16  ? function(FEDMQ_F16, __VA_ARGS__)                                    \
     : (dtype) == FEDMQ_BF16 ? function(FEDMQ_BF16, __VA_ARGS__)                                   \
                             : function(FEDMQ_F64, __VA_ARGS__))

INLINE size_t get_pair_count(fedmq_dtype_t dtype)
{
    return FEDMQ_MIN(MAX_BLOCK_PAIRS, MAX_BLOCK_BYTES / WORDS / fedmq_get_format(dtype).bytes);
}

INLINE f64_vector_t abs_doubles(f64_vector_t values)
{
    return (f64_vector_t)((u64_vector_t)values & INT64_MAX);
}

INLINE void prefetch(const uint8_t *block, size_t bytes)
{
    UNROLLED
    for (size_t line = 0; line < bytes; line += 64)
        __builtin_prefetch(block + PREFETCH_BYTES + line);
}

INLINE u32_vector_t load_words(fedmq_dtype_t dtype, const uint8_t *values, size_t index)
{
    size_t bytes = fedmq_get_format(dtype).bytes;
    if (bytes < 4)
        return bytes == 1 ? load_u8(values + index) : load_u16(values + 2 * index);
    u32_vector_t words;
    memcpy(&words, values + 4 * index, sizeof words);
    return words;
}

INLINE void store_words(fedmq_dtype_t dtype, uint8_t *values, size_t index, u32_vector_t words)
{
    size_t bytes = fedmq_get_format(dtype).bytes;
    u16_vector_t u16 = narrow_words(words);
    VECTOR(uint8_t, WORDS) u8 = __builtin_convertvector(u16, VECTOR(uint8_t, WORDS));
    if (bytes == 1)
        memcpy(values + index, &u8, sizeof u8);
    else if (bytes == 2)
        memcpy(values + 2 * index, &u16, sizeof u16);
    else
        memcpy(values + 4 * index, &words, sizeof words);
}

/* Repeats the bits of one value across 64. */
INLINE uint64_t repeat_bits(fedmq_dtype_t dtype, uint64_t bits)
{
    return UINT64_MAX / fedmq_format_get_mask(fedmq_get_format(dtype)) * bits;
}

/* Adding 1 to a float's exponent carries into its sign only if the exponent is all ones. */
INLINE u64_vector_t carry_if_not_finite(fedmq_dtype_t dtype, u64_vector_t floats)
{
    fedmq_format_t format = fedmq_get_format(dtype);
    return (floats & repeat_bits(dtype, format.exponent)) +
           repeat_bits(dtype, format.sign - format.exponent);
}

INLINE bool has_carried(fedmq_dtype_t dtype, u64_vector_t carries)
{
    return is_any_set(carries & repeat_bits(dtype, fedmq_get_format(dtype).sign));
}

/* F32, F16 and BF16 */

INLINE f64_pair_t load_floats(fedmq_dtype_t dtype, const uint8_t *values, size_t index)
{
    if (dtype == FEDMQ_F32)
        return load_f32(values + 4 * index);
    return dtype == FEDMQ_F16 ? load_f16(values + 2 * index) : load_bf16(values + 2 * index);
}

INLINE f64_pair_t load_float_term(fedmq_dtype_t dtype, const uint8_t *values, const uint8_t *base,
                                  size_t index)
{
    f64_pair_t pair = load_floats(dtype, values, index);
    if (!base)
        return pair;
    f64_pair_t base_values = load_floats(dtype, base, index);
    return (f64_pair_t){
        {base_values.half[0] - (0 - pair.half[0]), base_values.half[1] - (0 - pair.half[1])}};
}

/* Truncates to 13 significant bits, and sets the last if any were lost. A float holds the result
 * exactly, and rounding that to 11 or 8 bits equals rounding the double itself. */
INLINE f64_vector_t round_to_odd(f64_vector_t values)
{
    uint64_t lost = (UINT64_C(1) << (DBL_MANT_DIG - 13)) - 1;
    u64_vector_t bits = (u64_vector_t)values;
    return (f64_vector_t)((bits | ((bits & lost) + lost)) & ~lost);
}

INLINE u32_vector_t round_to_bf16(f32_vector_t floats)
{
    u32_vector_t bits = (u32_vector_t)floats;
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

INLINE u32_vector_t round_floats(fedmq_dtype_t dtype, f64_pair_t means)
{
    if (dtype == FEDMQ_F32)
        return (u32_vector_t)narrow_pair(means);
    f32_vector_t floats =
        narrow_pair((f64_pair_t){{round_to_odd(means.half[0]), round_to_odd(means.half[1])}});
    return dtype == FEDMQ_F16 ? round_to_f16(floats) : round_to_bf16(floats);
}

INLINE u32_vector_t is_not_finite(fedmq_dtype_t dtype, u32_vector_t bits)
{
    uint32_t exponent = (uint32_t)fedmq_get_format(dtype).exponent;
    return (u32_vector_t)((bits & exponent) == exponent);
}

/* Replaces NaN and Inf with the base's value. False if that value is finite. */
INLINE bool copy_non_finite(fedmq_dtype_t dtype, const fedmq_pass_t *pass, size_t index,
                            u32_vector_t *results)
{
    u32_vector_t is_invalid = {};
    UNROLLED
    for (size_t p = 0; p < get_pair_count(dtype); p++) {
        u32_vector_t is_masked = is_not_finite(dtype, results[p]);
        u32_vector_t base = load_words(dtype, pass->base, index + p * WORDS);
        is_invalid |= is_masked & ~is_not_finite(dtype, base);
        results[p] = (base & is_masked) | (results[p] & ~is_masked);
    }
    return !is_any_set((u64_vector_t)is_invalid);
}

INLINE bool finish_floats(fedmq_dtype_t dtype, const fedmq_pass_t *pass, size_t index,
                          const f64_pair_t *means, u32_vector_t *results)
{
    u64_vector_t carries = {};
    UNROLLED
    for (size_t p = 0; p < get_pair_count(dtype); p++) {
        results[p] = round_floats(dtype, means[p]);
        carries |= carry_if_not_finite(dtype, (u64_vector_t)results[p]);
    }
    if (__builtin_expect(!has_carried(dtype, carries), true))
        return true;
    return pass->base && copy_non_finite(dtype, pass, index, results);
}

/* Integers of up to 32 bits, and BOOL */

/* Flipping these bits adds an even number, and brings any value into the range of an int32_t. */
INLINE uint32_t get_bias(fedmq_dtype_t dtype)
{
    fedmq_format_t format = fedmq_get_format(dtype);
    return (uint32_t)format.sign ^ (format.bytes == 4 ? 0x80000000 : 0);
}

INLINE f64_pair_t load_integer_term(fedmq_dtype_t dtype, const uint8_t *values, const uint8_t *base,
                                    size_t index)
{
    u32_vector_t words = load_words(dtype, values, index);
    u32_vector_t base_values = base ? load_words(dtype, base, index) : (u32_vector_t){};
    if (dtype == FEDMQ_BOOL)
        return widen_ints(((words == 0) ^ (base_values == 0)) & 1);
    if (base)
        words = (words + base_values) & (uint32_t)fedmq_format_get_mask(fedmq_get_format(dtype));
    return widen_ints((i32_vector_t)(words ^ get_bias(dtype)));
}

/* False if an estimate is too near a tie to determine the rounding of the exact mean. */
INLINE bool finish_integers(fedmq_dtype_t dtype, const fedmq_pass_t *pass, const f64_pair_t *means,
                            u32_vector_t *results)
{
    /* Adding this rounds to an integer, which ends up in the low bits. */
    double shift = 0x1.8p52;
    u64_vector_t is_near_tie = {};
    UNROLLED
    for (size_t p = 0; p < get_pair_count(dtype); p++) {
        union {
            VECTOR(uint32_t, DOUBLES) half[2];
            u32_vector_t vector;
        } words;
        UNROLLED
        for (size_t h = 0; h < 2; h++) {
            f64_vector_t shifted = means[p].half[h] + shift;
            f64_vector_t distance = abs_doubles(means[p].half[h] - (shifted - shift));
            is_near_tie |= (u64_vector_t)(distance > 0.5 - pass->tie_margin);
            words.half[h] =
                __builtin_convertvector((u64_vector_t)shifted, VECTOR(uint32_t, DOUBLES));
        }
        results[p] = words.vector ^ get_bias(dtype);
    }
    return !is_any_set(is_near_tie);
}

/* All types except F64 and 64-bit integers */

INLINE void add_block(fedmq_dtype_t dtype, f64_pair_t *sums, const fedmq_pass_term_t *term,
                      const uint8_t *base, bool is_exact, size_t index)
{
    UNROLLED
    for (size_t p = 0; p < get_pair_count(dtype); p++) {
        f64_pair_t pair = fedmq_get_format(dtype).exponent
                              ? load_float_term(dtype, term->values, base, index + p * WORDS)
                              : load_integer_term(dtype, term->values, base, index + p * WORDS);
        UNROLLED
        for (size_t h = 0; h < 2; h++)
            sums[p].half[h] = is_exact
                                  ? add_exact_product(sums[p].half[h], term->weight, pair.half[h])
                                  : sums[p].half[h] + term->weight * pair.half[h];
    }
}

/* Branches once per block, so that each case compiles without branches. */
INLINE void add_term(fedmq_dtype_t dtype, const fedmq_pass_t *pass, f64_pair_t *sums,
                     const fedmq_pass_term_t *term, size_t index)
{
    size_t bytes = fedmq_get_format(dtype).bytes;
    prefetch(term->values + index * bytes, get_pair_count(dtype) * WORDS * bytes);
    if (term->is_exact)
        add_block(dtype, sums, term, nullptr, true, index);
    else if (term->is_diff && pass->base)
        add_block(dtype, sums, term, pass->base, false, index);
    else
        add_block(dtype, sums, term, nullptr, false, index);
}

INLINE bool finish_block(fedmq_dtype_t dtype, const fedmq_pass_t *pass, size_t index,
                         const f64_pair_t *sums)
{
    fedmq_format_t format = fedmq_get_format(dtype);
    uint8_t *result = pass->result;
    prefetch(result + index * format.bytes, get_pair_count(dtype) * WORDS * format.bytes);
    f64_pair_t means[MAX_BLOCK_PAIRS];
    UNROLLED
    for (size_t p = 0; p < get_pair_count(dtype); p++)
        means[p] = (f64_pair_t){{sums[p].half[0] / pass->weight, sums[p].half[1] / pass->weight}};
    u32_vector_t results[MAX_BLOCK_PAIRS];
    if (format.exponent ? !finish_floats(dtype, pass, index, means, results)
                        : !finish_integers(dtype, pass, means, results))
        return false;
    UNROLLED
    for (size_t p = 0; p < get_pair_count(dtype); p++)
        store_words(dtype, result, index + p * WORDS, results[p]);
    return true;
}

INLINE f64_vector_t load_doubles(const uint8_t *values, size_t index)
{
    f64_vector_t doubles;
    memcpy(&doubles, values + index * sizeof(double), sizeof doubles);
    return doubles;
}

INLINE void store_doubles(uint8_t *values, size_t index, f64_vector_t doubles)
{
    memcpy(values + index * sizeof(double), &doubles, sizeof doubles);
}

INLINE size_t fold_narrow(fedmq_dtype_t dtype, const fedmq_pass_t *pass, size_t index)
{
    for (; index + get_pair_count(dtype) * WORDS <= pass->count;
         index += get_pair_count(dtype) * WORDS) {
        f64_pair_t sums[MAX_BLOCK_PAIRS];
        UNROLLED
        for (size_t v = 0; v < 2 * get_pair_count(dtype); v++)
            sums[v / 2].half[v % 2] = pass->previous_sums
                                          ? load_doubles(pass->previous_sums, index + v * DOUBLES)
                                          : -(f64_vector_t){};
        for (size_t t = 0; t < pass->term_count; t++)
            add_term(dtype, pass, sums, &pass->terms[t], index);
        if (!pass->result) {
            UNROLLED
            for (size_t v = 0; v < 2 * get_pair_count(dtype); v++)
                store_doubles(pass->sums, index + v * DOUBLES, sums[v / 2].half[v % 2]);
        } else if (!finish_block(dtype, pass, index, sums)) {
            break;
        }
    }
    return index;
}

/* F64. Where plain doubles would differ from doubles.c, the sum is Inf or is set to NaN. */

enum { F64_VECTORS = 4 };

typedef struct {
    f64_vector_t sum;
    f64_vector_t common;
} f64_sums_t;

INLINE f64_vector_t load_f64_term(const fedmq_pass_t *pass, const fedmq_pass_term_t *term,
                                  size_t index)
{
    f64_vector_t values = load_doubles(term->values, index);
    return term->is_diff ? load_doubles(pass->base, index) - (0 - values) : values;
}

/* All ones is a NaN. */
INLINE f64_vector_t set_nan(f64_vector_t values, u64_vector_t where)
{
    return (f64_vector_t)((u64_vector_t)values | where);
}

INLINE f64_sums_t start_f64(const fedmq_pass_t *pass, size_t index)
{
    if (!pass->previous_sums)
        return (f64_sums_t){-(f64_vector_t){}, load_f64_term(pass, pass->terms, index)};
    f64_vector_t fractions =
        load_doubles(pass->previous_sums + FEDMQ_F64_SUM_OFFSET(fraction, index), 0);
    f64_vector_t exponents =
        load_doubles(pass->previous_sums + FEDMQ_F64_SUM_OFFSET(exponent, index), 0);
    return (f64_sums_t){set_nan(fractions, (u64_vector_t)(exponents != 0)),
                        load_doubles(pass->previous_sums + FEDMQ_F64_SUM_OFFSET(common, index), 0)};
}

INLINE void add_f64(f64_sums_t *sums, double weight, f64_vector_t values)
{
    f64_vector_t products = weight * values;
    u64_vector_t is_tiny = (u64_vector_t)(abs_doubles(products) <= DBL_MIN);
    u64_vector_t has_underflowed =
        (u64_vector_t)((f64_vector_t)((u64_vector_t)values & is_tiny) != 0);
    sums->sum += set_nan(products, has_underflowed);
    sums->common = set_nan(sums->common, (u64_vector_t)(sums->common != values));
}

INLINE void store_f64(const fedmq_pass_t *pass, size_t index, f64_sums_t sums)
{
    if (pass->result) {
        u64_vector_t are_equal = (u64_vector_t)(abs_doubles(sums.common) <= DBL_MAX);
        store_doubles(
            pass->result, index,
            (f64_vector_t)blend(are_equal, (u64_vector_t)sums.common, (u64_vector_t)sums.sum));
    } else {
        store_doubles(pass->sums + FEDMQ_F64_SUM_OFFSET(fraction, index), 0, sums.sum);
        store_doubles(pass->sums + FEDMQ_F64_SUM_OFFSET(exponent, index), 0, (f64_vector_t){});
        store_doubles(pass->sums + FEDMQ_F64_SUM_OFFSET(common, index), 0, sums.common);
    }
}

INLINE size_t fold_f64(const fedmq_pass_t *pass, size_t index)
{
    for (; index + F64_VECTORS * DOUBLES <= pass->count; index += F64_VECTORS * DOUBLES) {
        f64_sums_t sums[F64_VECTORS];
        UNROLLED
        for (size_t v = 0; v < F64_VECTORS; v++)
            sums[v] = start_f64(pass, index + v * DOUBLES);
        for (size_t t = 0; t < pass->term_count; t++) {
            const fedmq_pass_term_t *term = &pass->terms[t];
            prefetch(term->values + index * sizeof(double), sizeof(f64_vector_t[F64_VECTORS]));
            UNROLLED
            for (size_t v = 0; v < F64_VECTORS; v++)
                add_f64(&sums[v], term->weight, load_f64_term(pass, term, index + v * DOUBLES));
        }
        u64_vector_t carries = {};
        UNROLLED
        for (size_t v = 0; v < F64_VECTORS; v++) {
            if (pass->result)
                sums[v].sum /= pass->weight;
            carries |= carry_if_not_finite(FEDMQ_F64, (u64_vector_t)sums[v].sum);
        }
        if (pass->is_last && has_carried(FEDMQ_F64, carries))
            break;
        UNROLLED
        for (size_t v = 0; v < F64_VECTORS; v++)
            store_f64(pass, index + v * DOUBLES, sums[v]);
    }
    return index;
}

static TARGET size_t fold(const fedmq_pass_t *pass, size_t index)
{
#define CASE(dtype)                                                                                \
    case dtype:                                                                                    \
        return fold_narrow(dtype, pass, index)
    switch (pass->dtype) {
        CASE(FEDMQ_F32);
        CASE(FEDMQ_F16);
        CASE(FEDMQ_BF16);
        CASE(FEDMQ_I32);
        CASE(FEDMQ_I16);
        CASE(FEDMQ_I8);
        CASE(FEDMQ_U32);
        CASE(FEDMQ_U16);
        CASE(FEDMQ_U8);
        CASE(FEDMQ_BOOL);
    default:
        return fold_f64(pass, index);
    }
}

static TARGET size_t skip_finite(const uint8_t *values, size_t bytes, fedmq_dtype_t dtype)
{
    size_t offset = 0;
    for (; offset + FEDMQ_CHECK_BLOCK_BYTES <= bytes; offset += FEDMQ_CHECK_BLOCK_BYTES) {
        u64_vector_t carries = {};
        UNROLLED
        for (size_t i = 0; i < FEDMQ_CHECK_BLOCK_BYTES / sizeof(double); i += DOUBLES)
            carries |= carry_if_not_finite(dtype, (u64_vector_t)load_doubles(values + offset, i));
        if (has_carried(dtype, carries))
            break;
    }
    return offset;
}
