/* The weighted mean of models that share a layout. It keeps no state: threads work on ranges of
 * bytes that do not overlap, and the bits depend only on the terms and their order, not on the
 * ranges, the kernel set, or how the terms are divided among folds.
 *
 * A range starts at a multiple of 64, and ends at one or at the layout's end. Every pointer below
 * points at the range's first byte, not the model's, so a tile read from disk suffices. */
#pragma once

#include "common/tensor/layout.h"

typedef struct {
    const uint8_t *values;
    double weight; /* from 0 to FEDMQ_MAX_WEIGHT */
    bool is_diff;  /* the values are to be added to the base */
} fedmq_term_t;

enum { FEDMQ_WEIGHT_LIMBS = 19 };

/* The count and weights of the terms folded so far. Zero-initialize before use. */
typedef struct {
    size_t count; /* of terms whose weight is not 0 */
    double weight;
    double diff_weight;
    /* Private: the exact weight, for integers, and the number of its fraction bits. */
    uint64_t limbs[FEDMQ_WEIGHT_LIMBS];
    size_t fraction_bits;
} fedmq_totals_t;

typedef struct {
    const fedmq_layout_t *layout;
    size_t begin, end;
    const uint8_t *base; /* the model that was sent; nullptr if none, and then no term is a diff */
    const fedmq_term_t *terms;
    size_t term_count;
    fedmq_totals_t previous_totals; /* of the terms that are in `sums` already */
    uint8_t *sums;   /* any alignment; read if there are previous terms, written if !result */
    uint8_t *result; /* nullptr until the last terms. May alias one term's `values`. */
    bool keeps_narrow_sums; /* F32, F16 and BF16 go into `sums` even though there is a result */
} fedmq_fold_t;

static inline bool fedmq_fold_keeps_sums(const fedmq_fold_t *fold, fedmq_dtype_t dtype)
{
    return fold->keeps_narrow_sums &&
           (dtype == FEDMQ_F32 || dtype == FEDMQ_F16 || dtype == FEDMQ_BF16);
}

/* Rejects, by name, a tensor of an opaque type that differs from `base`, whose diff is not all zero
 * bytes, or that has no base. */
bool fedmq_values_check_opaque(const fedmq_layout_t *layout, size_t begin, size_t end,
                               const uint8_t *values, const uint8_t *base, bool is_diff,
                               fedmq_error_t *err);

/* The same for each of the fold's terms. */
bool fedmq_fold_check_opaque(const fedmq_fold_t *fold, fedmq_error_t *err);

/* Rejects a `weight` that is negative, NaN, or above `max_weight`. */
bool fedmq_weight_check(double weight, double max_weight, fedmq_error_t *err);

/* Rejects NaN and Inf, naming tensor and index, except where `base`, which may be nullptr, has the
 * same value; there a diff may also be NaN, as Inf - Inf is. Opaque types pass. */
bool fedmq_values_check(const fedmq_layout_t *layout, size_t begin, size_t end,
                        const uint8_t *values, const uint8_t *base, bool is_diff,
                        fedmq_error_t *err);

void fedmq_totals_add(fedmq_totals_t *self, const fedmq_term_t *term);

/* The offset in the sums for the model's byte `offset`; for layout->bytes, their total size. A
 * value takes 8 bytes, or 24 if it is F64, or 160 if it is an integer or BOOL. */
size_t fedmq_get_sums_offset(const fedmq_layout_t *layout, size_t offset);

/* Adds checked terms to the sums, or finishes into `result`. Unless an opaque tensor has changed,
 * only finishing can fail: if the weights sum to zero, or a value is out of its type's range. */
bool fedmq_fold(const fedmq_fold_t *fold, fedmq_error_t *err);
