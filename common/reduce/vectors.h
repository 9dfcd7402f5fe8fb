/* The vector types of one kernel set, whose source file first defines VECTOR_BYTES and TARGET. */
#pragma once

#include "common/reduce/format.h"
#include "common/reduce/kernel.h"

#define INLINE static inline __attribute__((always_inline)) TARGET
#define VECTOR(type, lanes) type __attribute__((vector_size((lanes) * sizeof(type))))
#define LANES(type) VECTOR(type, VECTOR_BYTES / sizeof(type))

/* A register of 32-bit words widens into a pair of registers of doubles. */
enum { WORDS = VECTOR_BYTES / 4, DOUBLES = VECTOR_BYTES / 8 };

typedef VECTOR(uint16_t, WORDS) u16_vector_t;
typedef VECTOR(uint32_t, WORDS) u32_vector_t;
typedef VECTOR(int32_t, WORDS) i32_vector_t;
typedef VECTOR(float, WORDS) f32_vector_t;
typedef VECTOR(uint64_t, DOUBLES) u64_vector_t;
typedef VECTOR(double, DOUBLES) f64_vector_t;

typedef struct {
    f64_vector_t half[2];
} f64_pair_t;

INLINE u64_vector_t blend(u64_vector_t where, u64_vector_t if_set, u64_vector_t if_clear)
{
    return (if_set & where) | (if_clear & ~where);
}

/* `left OP right` on lanes of `width` bytes. `prefix` is int or uint. */
#define LANEWISE_AS(type, left, OP, right) (u64_vector_t)((LANES(type))(left)OP(LANES(type))(right))
#define LANEWISE(width, prefix, ...)                                                               \
    ((width) == 1   ? LANEWISE_AS(prefix##8_t, __VA_ARGS__)                                        \
     : (width) == 2 ? LANEWISE_AS(prefix##16_t, __VA_ARGS__)                                       \
     : (width) == 4 ? LANEWISE_AS(prefix##32_t, __VA_ARGS__)                                       \
                    : LANEWISE_AS(prefix##64_t, __VA_ARGS__))

/* Compares signed integers of `width` bytes. */
INLINE u64_vector_t is_less(size_t width, u64_vector_t a, u64_vector_t b)
{
    return LANEWISE(width, int, a, <, b);
}

/* Each kernel set defines these: mostly width conversions, and min, which compilers translate
 * poorly. */
INLINE u32_vector_t load_u8(const uint8_t *values);
INLINE u32_vector_t load_u16(const uint8_t *values);
INLINE f64_pair_t load_f32(const uint8_t *values);
INLINE f64_pair_t load_f16(const uint8_t *values);
INLINE f64_pair_t load_bf16(const uint8_t *values);
INLINE f64_pair_t widen_ints(i32_vector_t ints);
INLINE f32_vector_t narrow_pair(f64_pair_t pair);
INLINE u32_vector_t round_to_f16(f32_vector_t floats);
INLINE u16_vector_t narrow_words(u32_vector_t words); /* each word fits in 16 bits */
INLINE f64_vector_t add_exact_product(f64_vector_t sum, double weight, f64_vector_t values);
INLINE bool is_any_set(u64_vector_t bits);
INLINE u64_vector_t min_lanes(size_t width, u64_vector_t a, u64_vector_t b); /* signed */
