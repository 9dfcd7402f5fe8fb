/* Whether an update changes the model that it was trained from. Each function stops at the first
 * difference, so a trained update costs almost nothing. */
#pragma once

#include "common/tensor/layout.h"

/* `base` is nullptr for a diff, whose values are compared with zeros. */
bool fedmq_values_have_change(const uint8_t *values, const uint8_t *base, size_t bytes);

/* The same for the bytes of `layout` from `offset`, where both pointers start, but reads only a
 * sample of each tensor. */
bool fedmq_sample_has_change(const fedmq_layout_t *layout, size_t offset, const uint8_t *values,
                             const uint8_t *base, size_t bytes);
