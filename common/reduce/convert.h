/* Conversion between any float type and float64, for arithmetic other than the mean. */
#pragma once

#include "fedmq_types.h"

void fedmq_widen(fedmq_dtype_t dtype, const uint8_t *values, size_t count, double *wide);

/* Rounds once, to nearest even. False if any value then is Inf or NaN. */
bool fedmq_narrow(fedmq_dtype_t dtype, const double *wide, size_t count, uint8_t *values);

/* Converts `values` to their differences from `base`, or 0 where `base` has NaN or Inf. */
void fedmq_compute_delta(const double *base, bool is_diff, size_t count, double *values);
