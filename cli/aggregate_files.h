/* Aggregates model files on all CPUs, in memory that does not grow with the model size. */
#pragma once

#include "common/error.h"

/* Writes the weighted mean or, if `fraction` is not 0, the trimmed mean, and shows progress.
 * `output` is unchanged after a failure or a fatal signal. The caller has validated `weights`, and
 * passes at least one path. */
bool fedmq_aggregate_files(char *const *paths, const double *weights, size_t input_count,
                           double fraction, const char *output, fedmq_error_t *err);
