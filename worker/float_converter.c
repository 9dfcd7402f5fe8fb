#include "worker/float_converter.h"

#include "common/alloc.h"
#include "common/reduce/convert.h"

#include <math.h>
#include <string.h>

enum { BLOCK_VALUES = 512, HALF_BYTES = 2 };

/* One step of bfloat16. A residual from a round in which the value was far larger must not change
 * its sign: it may be a variance. */
static constexpr double MAX_RELATIVE_RESIDUAL = 0x1p-7;

bool fedmq_dtype_is_convertible(fedmq_dtype_t dtype)
{
    return dtype == FEDMQ_F64 || dtype == FEDMQ_F32 || dtype == FEDMQ_F16 || dtype == FEDMQ_BF16;
}

static float *get_residuals(fedmq_float_converter_t *self, const fedmq_layout_t *layout,
                            const fedmq_entry_t *entry, fedmq_error_t *err)
{
    if (!self->residuals || memcmp(self->layout_id, layout->id, FEDMQ_ID_BYTES) != 0) {
        fedmq_buffer_release(&self->residuals);
        self->residuals =
            fedmq_buffer_new(nullptr, layout->bytes / HALF_BYTES * sizeof(float), err);
        if (!self->residuals)
            return nullptr;
        memset(self->residuals->data, 0, self->residuals->bytes);
        memcpy(self->layout_id, layout->id, FEDMQ_ID_BYTES);
    }
    return (float *)self->residuals->data + entry->offset / HALF_BYTES;
}

/* A value that `dtype` represents exactly, such as an unchanged one, gets no residual. */
static void round_with_residuals(fedmq_dtype_t dtype, const double *values, size_t count,
                                 float *residuals, uint8_t *output)
{
    double rounded[BLOCK_VALUES], corrected[BLOCK_VALUES];
    fedmq_widen(dtype, output, count, rounded);
    for (size_t i = 0; i < count; i++) {
        double limit = fabs(values[i]) * MAX_RELATIVE_RESIDUAL;
        corrected[i] = values[i];
        if (isfinite(values[i]) && rounded[i] != values[i]) {
            corrected[i] += FEDMQ_MIN(FEDMQ_MAX(residuals[i], -limit), limit);
            residuals[i] = 0;
        }
    }
    fedmq_narrow(dtype, corrected, count, output);
    fedmq_widen(dtype, output, count, rounded);
    for (size_t i = 0; i < count; i++) {
        if (isfinite(rounded[i]))
            residuals[i] += (float)(corrected[i] - rounded[i]);
        else /* a residual must not cause an overflow */
            fedmq_narrow(dtype, &values[i], 1, output + i * HALF_BYTES);
    }
}

/* The index of the first finite value that is not finite in `output`, or `count`. */
static size_t find_overflow(fedmq_dtype_t dtype, const double *values, size_t count,
                            const uint8_t *output)
{
    double rounded[BLOCK_VALUES];
    fedmq_widen(dtype, output, count, rounded);
    size_t index = 0;
    while (index < count && isfinite(values[index]) == isfinite(rounded[index]))
        index++;
    return index;
}

bool fedmq_float_converter_write(fedmq_float_converter_t *self, const fedmq_tensor_t *source,
                                 bool is_diff, fedmq_params_t *target, fedmq_error_t *err)
{
    const fedmq_entry_t *entry = fedmq_layout_find(target->layout, source->name);
    size_t source_width = fedmq_dtype_bytes(source->dtype), width = fedmq_dtype_bytes(entry->dtype);
    size_t value_count = entry->bytes / width;
    bool has_residuals = width == HALF_BYTES && !is_diff && value_count > 0;
    float *residuals = has_residuals ? get_residuals(self, target->layout, entry, err) : nullptr;
    if (has_residuals && !residuals)
        return false;
    for (size_t first = 0; first < value_count; first += BLOCK_VALUES) {
        size_t count = FEDMQ_MIN(value_count - first, BLOCK_VALUES);
        uint8_t *output = target->values->data + entry->offset + first * width;
        double values[BLOCK_VALUES];
        fedmq_widen(source->dtype, (const uint8_t *)source->data + first * source_width, count,
                    values);
        size_t index = fedmq_narrow(entry->dtype, values, count, output)
                           ? count
                           : find_overflow(entry->dtype, values, count, output);
        if (index < count) {
            fedmq_fail(err, FEDMQ_REFUSED, "value %zu is %g, which overflows the model's type %s",
                       first + index, values[index], fedmq_dtype_name(entry->dtype));
            return fedmq_add_tensor_context(entry->name, err);
        }
        if (residuals)
            round_with_residuals(entry->dtype, values, count, residuals + first, output);
    }
    return true;
}
