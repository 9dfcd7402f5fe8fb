#if defined(__x86_64__)

#define VECTOR_BYTES 64
#define TARGET __attribute__((target("f16c,avx512f,avx512bw,avx512dq,avx512vl")))
#include "common/reduce/vectors.h"

#include <immintrin.h>

static bool is_supported(void)
{
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

INLINE u32_vector_t load_u8(const uint8_t *values)
{
    return (u32_vector_t)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)values));
}

INLINE u32_vector_t load_u16(const uint8_t *values)
{
    return (u32_vector_t)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)values));
}

INLINE f64_vector_t widen_bf16(const uint8_t *values)
{
    /* Shuffle indices: each value goes above two zero bytes, which 0x80 selects. */
    __m256i order = _mm256_setr_epi32(0x01008080, 0x03028080, 0x05048080, 0x07068080, 0x09088080,
                                      0x0B0A8080, 0x0D0C8080, 0x0F0E8080);
    __m256i broadcast = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)values));
    return _mm512_cvtps_pd((__m256)_mm256_shuffle_epi8(broadcast, order));
}

INLINE f64_pair_t load_f32(const uint8_t *values)
{
    return (f64_pair_t){{_mm512_cvtps_pd(_mm256_loadu_ps((const void *)values)),
                         _mm512_cvtps_pd(_mm256_loadu_ps((const void *)(values + 32)))}};
}

INLINE f64_pair_t load_f16(const uint8_t *values)
{
    return (f64_pair_t){
        {_mm512_cvtps_pd(_mm256_cvtph_ps(_mm_loadu_si128((const void *)values))),
         _mm512_cvtps_pd(_mm256_cvtph_ps(_mm_loadu_si128((const void *)(values + 16))))}};
}

INLINE f64_pair_t load_bf16(const uint8_t *values)
{
    return (f64_pair_t){{widen_bf16(values), widen_bf16(values + 16)}};
}

INLINE f64_pair_t widen_ints(i32_vector_t ints)
{
    return (f64_pair_t){{_mm512_cvtepi32_pd(_mm512_castsi512_si256((__m512i)ints)),
                         _mm512_cvtepi32_pd(_mm512_extracti32x8_epi32((__m512i)ints, 1))}};
}

INLINE f32_vector_t narrow_pair(f64_pair_t pair)
{
    return _mm512_insertf32x8(_mm512_castps256_ps512(_mm512_cvtpd_ps(pair.half[0])),
                              _mm512_cvtpd_ps(pair.half[1]), 1);
}

INLINE u32_vector_t round_to_f16(f32_vector_t floats)
{
    return (u32_vector_t)_mm512_cvtepu16_epi32(_mm512_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT));
}

INLINE u16_vector_t narrow_words(u32_vector_t words)
{
    return (u16_vector_t)_mm512_cvtepi32_epi16((__m512i)words);
}

INLINE f64_vector_t add_exact_product(f64_vector_t sum, double weight, f64_vector_t values)
{
    return _mm512_fmadd_pd(_mm512_set1_pd(weight), values, sum);
}

INLINE bool is_any_set(u64_vector_t bits)
{
    return _mm512_test_epi64_mask((__m512i)bits, (__m512i)bits) != 0;
}

INLINE u64_vector_t min_lanes(size_t width, u64_vector_t a, u64_vector_t b)
{
    if (width == 1)
        return (u64_vector_t)_mm512_min_epi8((__m512i)a, (__m512i)b);
    if (width == 2)
        return (u64_vector_t)_mm512_min_epi16((__m512i)a, (__m512i)b);
    if (width == 4)
        return (u64_vector_t)_mm512_min_epi32((__m512i)a, (__m512i)b);
    return (u64_vector_t)_mm512_min_epi64((__m512i)a, (__m512i)b);
}

#include "common/reduce/kernel_template.h"

const fedmq_kernel_set_t fedmq_kernels_avx512 = KERNEL_SET("avx512");

#endif
