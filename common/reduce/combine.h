/* The reductions of all_reduce, which docs/collectives.md specifies. Thread-safe. */
#pragma once

#include "fedmq_types.h"

/* into[i] = into[i] OP values[i], for a `reduction` and `dtype` that fedmq_collective_call_check
 * accepts. The pointers need no alignment. */
void fedmq_combine(fedmq_reduction_t reduction, fedmq_dtype_t dtype, uint8_t *into,
                   const uint8_t *values, size_t bytes);
