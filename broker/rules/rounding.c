#include "broker/rules/rounding.h"

#include "broker/rules/blocks.h"
#include "broker/rules/model_state.h"
#include "common/reduce/convert.h"
#include "common/reduce/format.h"
#include "common/reduce/scalar.h"

#include <float.h>

typedef struct {
    double epsilon, min_ulp;
} precision_t;

/* A smaller rounding error is float64's own, from a weighted sum of equal values. */
static constexpr double MIN_ERROR_ULPS = 0x1p-20;

/* The residual exceeds half an ulp only when its value has shrunk. Without a limit, that of a large
 * value would bias the rounding of a small one that replaces it for many rounds. */
static constexpr double MAX_RESIDUAL_ULPS = 2;

static bool is_half_float(fedmq_dtype_t dtype)
{
    return dtype == FEDMQ_F16 || dtype == FEDMQ_BF16;
}

static precision_t get_precision(fedmq_dtype_t dtype)
{
    return dtype == FEDMQ_F16 ? (precision_t){0x1p-10, 0x1p-24} : (precision_t){0x1p-7, 0x1p-133};
}

static inline double get_ulp(precision_t precision, double value)
{
    union {
        double value;
        uint64_t bits;
    } power_of_two = {value};
    power_of_two.bits &= fedmq_get_format(FEDMQ_F64).exponent;
    return FEDMQ_MAX(power_of_two.value * precision.epsilon, precision.min_ulp);
}

uint64_t fedmq_get_residual_bytes(const fedmq_layout_t *model)
{
    uint64_t bytes = 0;
    for (auto range = model->ranges; range < model->ranges + model->range_count; range++)
        if (is_half_float(range->dtype))
            bytes += range->bytes / fedmq_dtype_bytes(range->dtype) * sizeof(float);
    return bytes;
}

bool fedmq_init_rounding(fedmq_rounding_t *self, const fedmq_params_t *base,
                         fedmq_buffer_pool_t *buffer_pool, fedmq_error_t *err)
{
    *self = (fedmq_rounding_t){.base = base};
    if (fedmq_get_residual_bytes(base->layout) == 0)
        return true;
    self->residual = fedmq_create_residual(base->layout, is_half_float, buffer_pool, err);
    return self->residual != nullptr;
}

/* With a residual of 0 this rounds to nearest, ties to even. */
FEDMQ_VECTORISED static void choose_neighbours(precision_t precision, size_t count,
                                               double *restrict values, double *restrict residuals)
{
    for (size_t i = 0; i < count; i++) {
        double value = values[i], ulp = get_ulp(precision, value);
        double shift = ulp * 0x1.8p52; /* a sum with this has no bits below `ulp` */
        double nearest = (value + shift) - shift, error = value - nearest;
        double direction = fabs(error) > MIN_ERROR_ULPS * ulp ? copysign(1, error) : 0;
        double step = direction * (error + residuals[i]) > ulp / 2 ? direction * ulp : 0;
        double residual = residuals[i] + (error - step), limit = MAX_RESIDUAL_ULPS * ulp;
        residual = FEDMQ_MIN(FEDMQ_MAX(residual, -limit), limit);
        values[i] = copysign(nearest + step, value);
        residuals[i] = fabs(error) <= DBL_MAX ? residual : 0;
    }
}

static bool restore_masks(const fedmq_params_t *base, fedmq_dtype_t dtype, size_t offset,
                          size_t count, const double *values, uint8_t *result, fedmq_error_t *err)
{
    fedmq_format_t format = fedmq_get_format(dtype);
    for (size_t i = 0; i < count; i++) {
        if (!isnan(values[i]) &&
            fedmq_format_is_finite(format, fedmq_format_load(format, result, i)))
            continue;
        uint64_t base_bits = fedmq_format_load(format, base->values->data + offset, i);
        if (fedmq_format_is_finite(format, base_bits)) {
            size_t value_offset = offset + i * format.bytes;
            const fedmq_entry_t *entry = fedmq_layout_locate(base->layout, value_offset);
            fedmq_reject(err, "the new value at index %zu is out of the range of %s",
                         (value_offset - entry->offset) / fedmq_dtype_bytes(entry->declared_dtype),
                         fedmq_dtype_name(entry->declared_dtype));
            return fedmq_add_tensor_context(entry->name, err);
        }
        fedmq_format_store(format, result, i, base_bits);
    }
    return true;
}

bool fedmq_round_values(const fedmq_rounding_t *self, fedmq_dtype_t dtype, size_t offset,
                        size_t count, double *values, uint8_t *result, fedmq_error_t *err)
{
    if (is_half_float(dtype)) {
        alignas(64) double residuals[FEDMQ_BLOCK_VALUES];
        fedmq_read_residual(self->base, offset, count, residuals);
        choose_neighbours(get_precision(dtype), count, values, residuals);
        fedmq_write_residual(self->residual, self->base->layout, offset, count, residuals);
    }
    return fedmq_narrow(dtype, values, count, result) ||
           restore_masks(self->base, dtype, offset, count, values, result, err);
}

FEDMQ_VECTORISED static void divide_sums(const uint8_t *restrict sums, size_t count, double divisor,
                                         double *restrict means)
{
    for (size_t i = 0; i < count; i++) {
        double sum;
        memcpy(&sum, sums + i * sizeof sum, sizeof sum);
        means[i] = sum / divisor;
    }
}

void fedmq_read_means(const fedmq_fold_t *fold, double weight, size_t offset, size_t count,
                      double *means)
{
    size_t sums_offset = fedmq_get_sums_offset(fold->layout, offset) -
                         fedmq_get_sums_offset(fold->layout, fold->begin);
    divide_sums(fold->sums + sums_offset, count, weight * FEDMQ_WEIGHT_SCALE, means);
}

bool fedmq_round_means(const fedmq_rounding_t *self, const fedmq_fold_t *fold, double weight,
                       fedmq_error_t *err)
{
    alignas(64) double means[FEDMQ_BLOCK_VALUES];
    const fedmq_layout_t *layout = fold->layout;
    for (auto range = layout->ranges; range < layout->ranges + layout->range_count; range++) {
        if (!fedmq_fold_keeps_sums(fold, range->dtype))
            continue;
        size_t width = fedmq_dtype_bytes(range->dtype);
        size_t end = FEDMQ_MIN(fold->end, range->offset + range->bytes);
        for (size_t offset = FEDMQ_MAX(fold->begin, range->offset); offset < end;
             offset += FEDMQ_BLOCK_VALUES * width) {
            size_t count = FEDMQ_MIN((end - offset) / width, (size_t)FEDMQ_BLOCK_VALUES);
            fedmq_read_means(fold, weight, offset, count, means);
            if (!fedmq_round_values(self, range->dtype, offset, count, means,
                                    fold->result + (offset - fold->begin), err))
                return false;
        }
    }
    return true;
}

void fedmq_restore_unrounded(const fedmq_params_t *model, const fedmq_params_t *base,
                             fedmq_dtype_t dtype, size_t offset, size_t count, double *values)
{
    const fedmq_params_t *residual = fedmq_get_residual(model);
    if (!is_half_float(dtype) || !residual || residual == fedmq_get_residual(base))
        return;
    alignas(64) double before[FEDMQ_BLOCK_VALUES], after[FEDMQ_BLOCK_VALUES];
    fedmq_read_residual(base, offset, count, before);
    fedmq_read_residual(model, offset, count, after);
    for (size_t i = 0; i < count; i++) {
        /* A change above an ulp comes from MAX_RESIDUAL_ULPS, and is no rounding error. */
        double error = after[i] - before[i];
        values[i] += fabs(error) <= get_ulp(get_precision(dtype), values[i]) ? error : 0;
    }
}
