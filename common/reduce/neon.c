#if defined(__aarch64__)

#define VECTOR_BYTES 16
#define TARGET
#include "common/reduce/vectors.h"

#include <arm_neon.h>

static bool is_supported(void)
{
    return true;
}

INLINE u32_vector_t load_u8(const uint8_t *values)
{
    uint32_t four;
    memcpy(&four, values, sizeof four);
    return vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(four))));
}

INLINE u32_vector_t load_u16(const uint8_t *values)
{
    return vmovl_u16(vreinterpret_u16_u8(vld1_u8(values)));
}

INLINE f64_pair_t widen_floats(f32_vector_t floats)
{
    return (f64_pair_t){{vcvt_f64_f32(vget_low_f32(floats)), vcvt_high_f64_f32(floats)}};
}

INLINE f64_pair_t load_f32(const uint8_t *values)
{
    return widen_floats((f32_vector_t)vld1q_u8(values));
}

INLINE f64_pair_t load_f16(const uint8_t *values)
{
    return widen_floats(vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(values))));
}

INLINE f64_pair_t load_bf16(const uint8_t *values)
{
    return widen_floats((f32_vector_t)vshll_n_u16(vreinterpret_u16_u8(vld1_u8(values)), 16));
}

INLINE f64_pair_t widen_ints(i32_vector_t ints)
{
    return (f64_pair_t){
        {vcvtq_f64_s64(vmovl_s32(vget_low_s32(ints))), vcvtq_f64_s64(vmovl_high_s32(ints))}};
}

INLINE f32_vector_t narrow_pair(f64_pair_t pair)
{
    return vcvt_high_f32_f64(vcvt_f32_f64(pair.half[0]), pair.half[1]);
}

INLINE u32_vector_t round_to_f16(f32_vector_t floats)
{
    return vmovl_u16(vreinterpret_u16_f16(vcvt_f16_f32(floats)));
}

INLINE u16_vector_t narrow_words(u32_vector_t words)
{
    return vmovn_u32(words);
}

INLINE f64_vector_t add_exact_product(f64_vector_t sum, double weight, f64_vector_t values)
{
    return vfmaq_n_f64(sum, values, weight);
}

INLINE bool is_any_set(u64_vector_t bits)
{
    return vmaxvq_u32((u32_vector_t)bits) != 0;
}

INLINE u64_vector_t min_lanes(size_t width, u64_vector_t a, u64_vector_t b)
{
    if (width == 1)
        return (u64_vector_t)vminq_s8((int8x16_t)a, (int8x16_t)b);
    if (width == 2)
        return (u64_vector_t)vminq_s16((int16x8_t)a, (int16x8_t)b);
    if (width == 4)
        return (u64_vector_t)vminq_s32((int32x4_t)a, (int32x4_t)b);
    return blend(is_less(width, a, b), a, b);
}

#include "common/reduce/kernel_template.h"

const fedmq_kernel_set_t fedmq_kernels_neon = KERNEL_SET("neon");

#endif
