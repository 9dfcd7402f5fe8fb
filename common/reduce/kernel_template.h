/* All kernels. Each kernel set includes this after defining the functions declared in vectors.h.
 * Every function is inlined with a constant type, which leaves one plain loop for each type. */
#pragma once

#include "common/reduce/combine_template.h"
#include "common/reduce/convert_template.h"
#include "common/reduce/fold_template.h"
#include "common/reduce/quantize_template.h"
#include "common/reduce/sort_template.h"

#define KERNEL_SET(name)                                                                           \
    {name, is_supported, MAX_BLOCK_VALUES, fold,       skip_finite, apply_diff,                    \
     sort, combine,      quantize,         dequantize, widen,       narrow}
