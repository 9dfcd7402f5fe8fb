/* The arithmetic of the mean, one value at a time. docs/algorithms.md states its rules. */
#pragma once

#include "common/reduce/mean.h"

/* Multiplies the weights for every type but F64. It is exact, and it keeps any weight times any
 * value, and their sum, far from both ends of a double's range. */
#define FEDMQ_WEIGHT_SCALE 0x1p512

enum { FEDMQ_INTEGER_SUM_BYTES = (FEDMQ_WEIGHT_LIMBS + 1) * sizeof(uint64_t) };

/* Values of one type within a fold's range. */
typedef struct {
    const fedmq_fold_t *fold;
    const fedmq_totals_t *totals; /* of the previous terms and the fold's terms */
    fedmq_dtype_t dtype;
    size_t offset;      /* in bytes, into the fold's base, terms and result */
    size_t sums_offset; /* in bytes, into the fold's sums */
    size_t count;
} fedmq_span_t;

/* Each folds `span` and returns the number of values done, which is less than span->count if the
 * next mean is out of its type's range. */
size_t fedmq_fold_floats(const fedmq_span_t *span); /* F32, F16 and BF16 */
size_t fedmq_fold_doubles(const fedmq_span_t *span);
size_t fedmq_fold_integers(const fedmq_span_t *span); /* BOOL too */

/* Stores the `bits` of a float mean. If they are NaN or Inf, copies the base's NaN or Inf instead,
 * or returns false if the base is finite. */
bool fedmq_span_store(const fedmq_span_t *span, size_t index, uint64_t bits);

/* The intersection of `range` with the fold's range, which may be empty. */
fedmq_span_t fedmq_get_span(const fedmq_fold_t *fold, const fedmq_totals_t *totals,
                            const fedmq_dtype_range_t *range);

/* How a partial serializes the sums of one class of types. */
typedef struct {
    size_t (*get_sum_bytes)(const fedmq_totals_t *totals); /* a power of two, up to 256 */
    void (*write)(const fedmq_span_t *span, uint8_t *partial);
    /* The number of leading sums that values of `dtype` can produce. */
    size_t (*skip_valid)(fedmq_dtype_t dtype, const fedmq_totals_t *totals, const uint8_t *partial,
                         size_t count);
    /* `totals` are the partial's; span->totals include them. */
    void (*add)(const fedmq_span_t *span, const uint8_t *partial, const fedmq_totals_t *totals);
} fedmq_partial_format_t;

extern const fedmq_partial_format_t fedmq_partial_format_floats, fedmq_partial_format_doubles,
    fedmq_partial_format_integers;
