/* Validation of weights and values before a fold. */
#include "common/alloc.h"
#include "common/reduce/format.h"
#include "common/reduce/kernel.h"

#include <math.h>

/* The index of the first byte that differs from `base`, or from 0 if that is nullptr; else `bytes`.
 */
static size_t find_difference(const uint8_t *values, const uint8_t *base, size_t bytes)
{
    if (base && memcmp(values, base, bytes) == 0)
        return bytes;
    size_t index = 0;
    while (index < bytes && values[index] == (base ? base[index] : 0))
        index++;
    return index;
}

static bool reject_opaque(const fedmq_layout_t *layout, size_t offset, const char *reason,
                          fedmq_error_t *err)
{
    const fedmq_entry_t *entry = fedmq_layout_locate(layout, offset);
    fedmq_fail(err, FEDMQ_INVALID,
               "%s cannot be averaged, %s; to train it, store it as F64, F32, F16 or BF16",
               fedmq_dtype_name(entry->declared_dtype), reason);
    return fedmq_add_tensor_context(entry->name, err);
}

bool fedmq_values_check_opaque(const fedmq_layout_t *layout, size_t begin, size_t end,
                               const uint8_t *values, const uint8_t *base, bool is_diff,
                               fedmq_error_t *err)
{
    for (auto range = layout->ranges; range < layout->ranges + layout->range_count; range++) {
        size_t first = FEDMQ_MAX(begin, range->offset);
        size_t limit = FEDMQ_MIN(end, range->offset + range->bytes);
        if (first >= limit || !fedmq_dtype_is_opaque(range->declared_dtype))
            continue;
        if (!base)
            return reject_opaque(layout, first, "and no initial model was sent to supply it", err);
        size_t changed =
            first + find_difference(values + (first - begin),
                                    is_diff ? nullptr : base + (first - begin), limit - first);
        if (changed < limit)
            return reject_opaque(layout, changed, "so it must be returned unchanged", err);
    }
    return true;
}

bool fedmq_fold_check_opaque(const fedmq_fold_t *fold, fedmq_error_t *err)
{
    for (auto term = fold->terms; term < fold->terms + fold->term_count; term++) {
        if (term->weight > 0 &&
            !fedmq_values_check_opaque(fold->layout, fold->begin, fold->end, term->values,
                                       fold->base, term->is_diff, err))
            return false;
    }
    return true;
}

bool fedmq_weight_check(double weight, double max_weight, fedmq_error_t *err)
{
    return (weight >= 0 && weight <= max_weight) ||
           fedmq_fail(err, FEDMQ_INVALID, "the weight is %.16g; it must be from 0 to %.16g",
                      isnan(weight) ? NAN : weight, max_weight);
}

static bool is_nan(fedmq_format_t format, uint64_t bits)
{
    return (bits & ~format.sign) > format.exponent;
}

/* Whether the NaN or Inf in `bits` leaves the base's value unchanged. All NaNs are equivalent,
 * since conversions change their bits. */
static bool keeps_base(fedmq_format_t format, uint64_t bits, uint64_t base_bits, bool is_diff)
{
    if (!is_nan(format, bits))
        return bits == base_bits;
    return is_diff ? !fedmq_format_is_finite(format, base_bits) : is_nan(format, base_bits);
}

/* The offset of the first invalid value from `position` to `end`, or `end`. */
static size_t find_invalid_value(const fedmq_kernel_set_t *kernels, fedmq_dtype_t dtype,
                                 size_t position, size_t end, const uint8_t *values,
                                 const uint8_t *base, bool is_diff)
{
    fedmq_format_t format = fedmq_get_format(dtype);
    while ((position += kernels->skip_finite(values + position, end - position, dtype)) < end) {
        size_t block_end = FEDMQ_MIN(end, position + FEDMQ_CHECK_BLOCK_BYTES);
        if (base && memcmp(values + position, base + position, block_end - position) == 0)
            position = block_end;
        for (; position < block_end; position += format.bytes) {
            uint64_t bits = fedmq_format_load(format, values + position, 0);
            if (!fedmq_format_is_finite(format, bits) &&
                !(base &&
                  keeps_base(format, bits, fedmq_format_load(format, base + position, 0), is_diff)))
                return position;
        }
    }
    return end;
}

static bool reject_value(const fedmq_layout_t *layout, size_t offset, const uint8_t *value,
                         fedmq_error_t *err)
{
    const fedmq_entry_t *entry = fedmq_layout_locate(layout, offset);
    fedmq_format_t format = fedmq_get_format(entry->dtype);
    uint64_t bits = fedmq_format_load(format, value, 0);
    const char *infinity = bits & format.sign ? "-Inf" : "Inf";
    fedmq_fail(err, FEDMQ_INVALID, "value %zu is %s",
               (offset - entry->offset) / fedmq_dtype_bytes(entry->declared_dtype),
               is_nan(format, bits) ? "NaN" : infinity);
    return fedmq_add_tensor_context(entry->name, err);
}

bool fedmq_values_check_with_kernels(const fedmq_kernel_set_t *kernels,
                                     const fedmq_layout_t *layout, size_t begin, size_t end,
                                     const uint8_t *values, const uint8_t *base, bool is_diff,
                                     fedmq_error_t *err)
{
    for (auto range = layout->ranges; range < layout->ranges + layout->range_count; range++) {
        size_t first = FEDMQ_MAX(begin, range->offset);
        size_t limit = FEDMQ_MIN(end, range->offset + range->bytes);
        if (first >= limit || fedmq_get_format(range->dtype).exponent == 0)
            continue;
        size_t position = find_invalid_value(kernels, range->dtype, first - begin, limit - begin,
                                             values, base, is_diff);
        if (begin + position < limit)
            return reject_value(layout, begin + position, values + position, err);
    }
    return true;
}

bool fedmq_values_check(const fedmq_layout_t *layout, size_t begin, size_t end,
                        const uint8_t *values, const uint8_t *base, bool is_diff,
                        fedmq_error_t *err)
{
    return fedmq_values_check_with_kernels(fedmq_get_kernel_set(0), layout, begin, end, values,
                                           base, is_diff, err);
}
