/* The kernels of compression. docs/algorithms.md defines their arithmetic. */
#pragma once

#include "common/reduce/fold_template.h"

enum { BLOCK_VECTORS = FEDMQ_BLOCK_CODES / WORDS, F32_EXPONENT = 0x7F800000 };

INLINE f64_pair_t load_reals(fedmq_dtype_t dtype, const uint8_t *values, size_t index)
{
    if (dtype == FEDMQ_F64)
        return (f64_pair_t){{load_doubles(values, index), load_doubles(values, index + DOUBLES)}};
    return load_floats(dtype, values, index);
}

INLINE void store_reals(fedmq_dtype_t dtype, uint8_t *values, size_t index, f64_pair_t reals)
{
    if (dtype == FEDMQ_F64) {
        store_doubles(values, index, reals.half[0]);
        store_doubles(values, index + DOUBLES, reals.half[1]);
    } else {
        store_words(dtype, values, index, round_floats(dtype, reals));
    }
}

INLINE f32_vector_t load_delta(fedmq_dtype_t dtype, const uint8_t *values, const uint8_t *base,
                               size_t index)
{
    f64_pair_t to = load_reals(dtype, values, index);
    if (!base)
        return narrow_pair(to);
    f64_pair_t from = load_reals(dtype, base, index);
    return narrow_pair((f64_pair_t){{to.half[0] - from.half[0], to.half[1] - from.half[1]}});
}

INLINE f64_pair_t load_codes(fedmq_dtype_t code_dtype, const uint8_t *codes, size_t index)
{
    if (code_dtype == FEDMQ_I8)
        return widen_ints((i32_vector_t)(load_u8(codes + index) << 24) >> 24);
    return load_floats(code_dtype == FEDMQ_F16 ? FEDMQ_F16 : FEDMQ_BF16, codes, index);
}

INLINE void store_codes(fedmq_dtype_t code_dtype, uint8_t *codes, size_t index, f32_vector_t exact)
{
    /* Adding this rounds to an integer, which ends up in the low bits. */
    if (code_dtype == FEDMQ_I8)
        store_words(FEDMQ_I8, codes, index, (u32_vector_t)(exact + 0x1.8p23F) & 0xFF);
    else if (code_dtype == FEDMQ_F16)
        store_words(FEDMQ_F16, codes, index, round_to_f16(exact));
    else
        store_words(FEDMQ_BF16, codes, index, round_to_bf16(exact));
}

INLINE void dequantize_as(fedmq_dtype_t dtype, fedmq_quantizer_options_t options,
                          const uint8_t *encoded, uint8_t *values)
{
    float scale;
    memcpy(&scale, encoded, sizeof scale);
    for (size_t index = 0; index < FEDMQ_BLOCK_CODES; index += WORDS) {
        f64_pair_t reals = load_codes(options.code_dtype, encoded + sizeof scale, index);
        reals = (f64_pair_t){{reals.half[0] * scale, reals.half[1] * scale}};
        if (options.base) { /* this form preserves the sign of a zero */
            f64_pair_t from = load_reals(dtype, options.base, index);
            reals = (f64_pair_t){
                {from.half[0] - (0 - reals.half[0]), from.half[1] - (0 - reals.half[1])}};
        }
        store_reals(dtype, values, index, reals);
    }
}

/* The bits of the largest magnitude, among which NaN is larger than Inf. */
INLINE uint32_t get_max_bits(const f32_vector_t *deltas)
{
    u64_vector_t minimum = {};
    for (size_t v = 0; v < BLOCK_VECTORS; v++)
        minimum = min_lanes(4, minimum, (u64_vector_t)(0 - ((i32_vector_t)deltas[v] & INT32_MAX)));
    int32_t min_lane = 0;
    for (size_t lane = 0; lane < WORDS; lane++)
        min_lane = FEDMQ_MIN(min_lane, ((i32_vector_t)minimum)[lane]);
    return (uint32_t)-min_lane;
}

/* For float codes the scale is a power of two, which only shifts their exponent range. */
INLINE float get_scale(fedmq_dtype_t code_dtype, uint32_t max_bits)
{
    uint32_t bits = code_dtype == FEDMQ_I8 ? max_bits : max_bits & F32_EXPONENT;
    float scale;
    memcpy(&scale, &bits, sizeof scale);
    if (code_dtype == FEDMQ_I8)
        scale /= INT8_MAX;
    return FEDMQ_MAX(scale, FLT_MIN);
}

/* The error is measured against the broker's decoded block, including its rounding. */
INLINE bool quantize_as(fedmq_dtype_t dtype, fedmq_quantizer_options_t options,
                        const uint8_t *values, float *residual, uint8_t *encoded)
{
    f32_vector_t deltas[BLOCK_VECTORS];
    for (size_t v = 0; v < BLOCK_VECTORS; v++)
        deltas[v] = load_delta(dtype, values, options.base, v * WORDS) +
                    (f32_vector_t)load_words(FEDMQ_F32, (const uint8_t *)residual, v * WORDS);
    uint32_t max_bits = get_max_bits(deltas);
    if (max_bits >= F32_EXPONENT)
        return false;
    float scale = get_scale(options.code_dtype, max_bits);
    memcpy(encoded, &scale, sizeof scale);
    for (size_t v = 0; v < BLOCK_VECTORS; v++)
        store_codes(options.code_dtype, encoded + sizeof scale, v * WORDS, deltas[v] / scale);

    uint8_t decoded[FEDMQ_BLOCK_CODES * sizeof(double)];
    dequantize_as(dtype, options, encoded, decoded);
    u64_vector_t carries = {};
    for (size_t v = 0; v < BLOCK_VECTORS; v++) {
        f32_vector_t error = deltas[v] - load_delta(dtype, decoded, options.base, v * WORDS);
        carries |= carry_if_not_finite(FEDMQ_F32, (u64_vector_t)error);
        memcpy(residual + v * WORDS, &error, sizeof error);
    }
    return !has_carried(FEDMQ_F32, carries);
}

static TARGET bool quantize(fedmq_quantizer_options_t options, const uint8_t *values,
                            float *residual, uint8_t *encoded)
{
    return DISPATCH_FLOAT(quantize_as, options.dtype, options, values, residual, encoded);
}

static TARGET void dequantize(fedmq_quantizer_options_t options, const uint8_t *encoded,
                              uint8_t *values)
{
    DISPATCH_FLOAT(dequantize_as, options.dtype, options, encoded, values);
}
