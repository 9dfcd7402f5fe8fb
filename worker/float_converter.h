/* Converts a reply's floats to the types of the task's tensors.
 *
 * Rounding to 16 bits would drop, in every round, each change below half a step. So the rounding
 * error is kept as a residual, and added to the same value of the next reply. */
#pragma once

#include "common/tensor/params.h"

/* Zero-initialize. The owner releases `residuals`. */
typedef struct {
    fedmq_buffer_t *residuals; /* a float for each two bytes of the layout; nullptr until needed */
    uint8_t layout_id[FEDMQ_ID_BYTES];
} fedmq_float_converter_t;

bool fedmq_dtype_is_convertible(fedmq_dtype_t dtype);

/* Writes `source` to the tensor of its name in `target`, which has its shape. Both types are
 * convertible. FEDMQ_REFUSED if a finite value overflows. */
bool fedmq_float_converter_write(fedmq_float_converter_t *self, const fedmq_tensor_t *source,
                                 bool is_diff, fedmq_params_t *target, fedmq_error_t *err);
