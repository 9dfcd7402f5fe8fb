/* The trimmed mean and the median of models that share a layout: value by value, and unweighted.
 * Like the mean, it keeps no state and works on ranges; see mean.h. Its bits do not depend even on
 * the order of the terms. */
#pragma once

#include "common/reduce/mean.h"

/* Keeps the middle value, or the middle two. */
constexpr double FEDMQ_MEDIAN_FRACTION = 0.5;

/* For an unset fraction: a fifth of the values, and at least one. */
constexpr double FEDMQ_DEFAULT_TRIM_FRACTION = -1;

/* The number of values dropped at each end: floor(fraction * count), limited so that at least one
 * value remains. `fraction` is from 0 to 0.5, and `count` is at least 1. */
size_t fedmq_get_trim_count(double fraction, size_t count);

/* As fedmq_fold, but needs all terms at once: `result` is required, and `previous_totals` must be
 * empty. Terms of weight 0 are ignored, and the others count equally. Uses about 1 KiB per term. */
bool fedmq_fold_trimmed(const fedmq_fold_t *fold, double fraction, fedmq_error_t *err);
