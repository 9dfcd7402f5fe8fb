#include "common/reduce/convert.h"

#include "common/reduce/kernel.h"
#include "common/reduce/vectorised.h"

#include <float.h>
#include <math.h>

void fedmq_widen(fedmq_dtype_t dtype, const uint8_t *values, size_t count, double *wide)
{
    fedmq_get_kernel_set(0)->widen(dtype, values, count, wide);
}

bool fedmq_narrow(fedmq_dtype_t dtype, const double *wide, size_t count, uint8_t *values)
{
    return fedmq_get_kernel_set(0)->narrow(dtype, wide, count, values);
}

/* `factor` is 1 to subtract `base`, or 0. */
FEDMQ_VECTORISED static void subtract_base(const double *restrict base, double factor, size_t count,
                                           double *restrict values)
{
    for (size_t i = 0; i < count; i++)
        values[i] = fabs(base[i]) <= DBL_MAX ? values[i] - factor * base[i] : 0;
}

void fedmq_compute_delta(const double *base, bool is_diff, size_t count, double *values)
{
    subtract_base(base, !is_diff, count, values);
}
