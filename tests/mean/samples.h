/* Seeded inputs for the mean, the same on every processor. Needs only libc. */
#pragma once

#include "common/reduce/kernel.h"

enum { SAMPLE_MAX_TERMS = 40, SAMPLE_SEEDS = 150 };

/* A model of one tensor. Its buffers end where their allocations do, and start at any address. */
typedef struct {
    uint64_t random;
    fedmq_dtype_t dtype;
    size_t count;
    fedmq_entry_t entry;
    fedmq_layout_t layout;
    uint8_t *base;
    fedmq_term_t terms[SAMPLE_MAX_TERMS];
    size_t term_count;
    void *allocations[SAMPLE_MAX_TERMS + 1];
} sample_t;

/* The mean of every sample exists, and is within its type's range. */
sample_t *sample_new(fedmq_dtype_t dtype, uint64_t seed);
void sample_destroy(sample_t *self);

/* From 0 to `limit` - 1. */
uint64_t sample_pick(sample_t *self, uint64_t limit);

/* One fold of the whole sample. The caller frees the result; nullptr if the fold fails. */
uint8_t *sample_fold(const sample_t *self, const fedmq_kernel_set_t *kernels, fedmq_error_t *err);

/* The sample's trimmed mean, as sample_fold gives its mean. */
uint8_t *sample_fold_trimmed(const sample_t *self, const fedmq_kernel_set_t *kernels,
                             double fraction, fedmq_error_t *err);

/* As sample_fold, with the model split into ranges and the terms among folds at random, and the
 * result written over a term. */
uint8_t *sample_fold_partitioned(sample_t *self, const fedmq_kernel_set_t *kernels,
                                 fedmq_error_t *err);

/* All zeros if quantization failed. The struct has no padding. */
typedef struct {
    uint32_t is_encoded;
    float residual[FEDMQ_BLOCK_CODES];
    uint8_t encoded[FEDMQ_MAX_ENCODED_BLOCK_BYTES];
    uint8_t decoded[FEDMQ_BLOCK_CODES * sizeof(double)];
} sample_codes_t;

/* Quantizes a block of the sample twice, the second time with the first's residual, and dequantizes
 * it. */
void sample_quantize(fedmq_dtype_t dtype, uint64_t seed, const fedmq_kernel_set_t *kernels,
                     sample_codes_t *out);
