#if defined(__x86_64__)

#define VECTOR_BYTES 32
#define TARGET __attribute__((target("avx2,f16c,fma")))
#include "common/reduce/vectors.h"

#include <immintrin.h>

static bool is_supported(void)
{
    /* Every CPU with AVX2 and FMA also has F16C. */
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

INLINE u32_vector_t load_u8(const uint8_t *values)
{
    return (u32_vector_t)_mm256_cvtepu8_epi32(_mm_loadu_si64(values));
}

INLINE u32_vector_t load_u16(const uint8_t *values)
{
    return (u32_vector_t)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)values));
}

INLINE f64_pair_t load_f32(const uint8_t *values)
{
    return (f64_pair_t){{_mm256_cvtps_pd(_mm_loadu_ps((const void *)values)),
                         _mm256_cvtps_pd(_mm_loadu_ps((const void *)(values + 16)))}};
}

INLINE f64_pair_t load_f16(const uint8_t *values)
{
    return (f64_pair_t){{_mm256_cvtps_pd(_mm_cvtph_ps(_mm_loadu_si64(values))),
                         _mm256_cvtps_pd(_mm_cvtph_ps(_mm_loadu_si64(values + 8)))}};
}

INLINE f64_pair_t load_bf16(const uint8_t *values)
{
    __m128i bits = _mm_loadu_si128((const void *)values);
    return (f64_pair_t){{_mm256_cvtps_pd((__m128)_mm_unpacklo_epi16(_mm_setzero_si128(), bits)),
                         _mm256_cvtps_pd((__m128)_mm_unpackhi_epi16(_mm_setzero_si128(), bits))}};
}

INLINE f64_pair_t widen_ints(i32_vector_t ints)
{
    return (f64_pair_t){{_mm256_cvtepi32_pd(_mm256_castsi256_si128((__m256i)ints)),
                         _mm256_cvtepi32_pd(_mm256_extracti128_si256((__m256i)ints, 1))}};
}

INLINE f32_vector_t narrow_pair(f64_pair_t pair)
{
    return _mm256_set_m128(_mm256_cvtpd_ps(pair.half[1]), _mm256_cvtpd_ps(pair.half[0]));
}

INLINE u32_vector_t round_to_f16(f32_vector_t floats)
{
    return (u32_vector_t)_mm256_cvtepu16_epi32(_mm256_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT));
}

INLINE u16_vector_t narrow_words(u32_vector_t words)
{
    return (u16_vector_t)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)words),
                                          _mm256_extracti128_si256((__m256i)words, 1));
}

INLINE f64_vector_t add_exact_product(f64_vector_t sum, double weight, f64_vector_t values)
{
    return _mm256_fmadd_pd(_mm256_set1_pd(weight), values, sum);
}

INLINE bool is_any_set(u64_vector_t bits)
{
    return !_mm256_testz_si256((__m256i)bits, (__m256i)bits);
}

INLINE u64_vector_t min_lanes(size_t width, u64_vector_t a, u64_vector_t b)
{
    if (width == 1)
        return (u64_vector_t)_mm256_min_epi8((__m256i)a, (__m256i)b);
    if (width == 2)
        return (u64_vector_t)_mm256_min_epi16((__m256i)a, (__m256i)b);
    if (width == 4)
        return (u64_vector_t)_mm256_min_epi32((__m256i)a, (__m256i)b);
    return blend(is_less(width, a, b), a, b);
}

#include "common/reduce/kernel_template.h"

const fedmq_kernel_set_t fedmq_kernels_avx2 = KERNEL_SET("avx2");

#endif
