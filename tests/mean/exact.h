/* Checks a mean against exact GMP sums. Shares no code with the product. */
#pragma once

#include "tests/mean/samples.h"

/* Compares two values of one type, as qsort requires. -0.0 is less than 0.0. */
int exact_compare(fedmq_dtype_t dtype, uint64_t left, uint64_t right);

/* The index of the first value of `result` that violates the specification, or sample->count. */
size_t exact_find_first_error(const sample_t *sample, const uint8_t *result);
