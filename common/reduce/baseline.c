/* For any CPU: the compiler's generic vectors, which are SSE2 on x86-64. */
#define VECTOR_BYTES 16
#define TARGET
#include "common/reduce/vectors.h"

/* A float has this many more bits of fraction than an F16. */
enum { F16_SHIFT = 13 };

static bool is_supported(void)
{
    return true;
}

INLINE u32_vector_t load_u8(const uint8_t *values)
{
    return (u32_vector_t){values[0], values[1], values[2], values[3]};
}

INLINE u32_vector_t load_u16(const uint8_t *values)
{
    u16_vector_t narrow;
    memcpy(&narrow, values, sizeof narrow);
    return __builtin_convertvector(narrow, u32_vector_t);
}

typedef union {
    VECTOR(double, WORDS) vector;
    f64_pair_t pair;
} widened_t;

INLINE f64_pair_t widen_floats(f32_vector_t floats)
{
    return (widened_t){__builtin_convertvector(floats, VECTOR(double, WORDS))}.pair;
}

INLINE f64_pair_t widen_ints(i32_vector_t ints)
{
    return (widened_t){__builtin_convertvector(ints, VECTOR(double, WORDS))}.pair;
}

INLINE f32_vector_t narrow_pair(f64_pair_t pair)
{
    return __builtin_convertvector((widened_t){.pair = pair}.vector, f32_vector_t);
}

INLINE u32_vector_t select_words(i32_vector_t condition, u32_vector_t if_true,
                                 u32_vector_t if_false)
{
    return ((u32_vector_t)condition & if_true) | (~(u32_vector_t)condition & if_false);
}

INLINE f32_vector_t decode_f16(u32_vector_t bits)
{
    i32_vector_t magnitude = (i32_vector_t)(bits & 0x7FFF);
    u32_vector_t normal = (u32_vector_t)(magnitude + ((127 - 15) << 10)) << F16_SHIFT;
    u32_vector_t subnormal =
        (u32_vector_t)(__builtin_convertvector(magnitude, f32_vector_t) * 0x1p-24F);
    u32_vector_t not_finite = (u32_vector_t)(magnitude >= 0x7C00) & 0x7F800000;
    return (f32_vector_t)(select_words(magnitude < 0x400, subnormal, normal) | not_finite |
                          (bits & 0x8000) << 16);
}

INLINE f64_pair_t load_f32(const uint8_t *values)
{
    f32_vector_t floats;
    memcpy(&floats, values, sizeof floats);
    return widen_floats(floats);
}

INLINE f64_pair_t load_f16(const uint8_t *values)
{
    return widen_floats(decode_f16(load_u16(values)));
}

INLINE f64_pair_t load_bf16(const uint8_t *values)
{
    return widen_floats((f32_vector_t)(load_u16(values) << 16));
}

INLINE u32_vector_t round_to_f16(f32_vector_t floats)
{
    u32_vector_t magnitude = (u32_vector_t)floats & 0x7FFFFFFF;
    u32_vector_t normal =
        ((magnitude + 0xFFF + (magnitude >> F16_SHIFT & 1)) >> F16_SHIFT) - ((127 - 15) << 10);
    /* One ulp of 0.5 equals the smallest F16 subnormal, so the addition does the rounding. */
    u32_vector_t subnormal = (u32_vector_t)((f32_vector_t)magnitude + 0.5F) & 0x7FF;
    u32_vector_t finite = select_words((f32_vector_t)magnitude < 0x1p-14F, subnormal, normal);
    return select_words((f32_vector_t)magnitude < 0x1p16F, finite, (u32_vector_t){} + 0x7C00) |
           ((u32_vector_t)floats >> 16 & 0x8000);
}

INLINE u16_vector_t narrow_words(u32_vector_t words)
{
    return __builtin_convertvector(words, u16_vector_t);
}

INLINE f64_vector_t add_exact_product(f64_vector_t sum, double weight, f64_vector_t values)
{
    return sum + weight * values;
}

INLINE bool is_any_set(u64_vector_t bits)
{
    return (bits[0] | bits[1]) != 0;
}

INLINE u64_vector_t min_lanes(size_t width, u64_vector_t a, u64_vector_t b)
{
    return blend(is_less(width, a, b), a, b);
}

#include "common/reduce/kernel_template.h"

const fedmq_kernel_set_t fedmq_kernels_baseline = KERNEL_SET("baseline");
