/* A partial: the unrounded sums of some terms, serialized as a leaf sends them. Adding a partial to
 * other sums is equivalent to folding its terms there. docs/protocol.md specifies the bytes, whose
 * count depends on the terms' totals. Ranges are as in mean.h. */
#pragma once

#include "common/reduce/mean.h"

void fedmq_totals_merge(fedmq_totals_t *self, const fedmq_totals_t *other);

/* Rejects inconsistent totals. The functions below require totals that pass. */
bool fedmq_totals_check(const fedmq_totals_t *self, fedmq_error_t *err);

/* The offset in a partial for the model's byte `offset`; for layout->bytes, its total size. */
size_t fedmq_get_partial_offset(const fedmq_layout_t *layout, const fedmq_totals_t *totals,
                                size_t offset);

/* A partial's wire layout: one U8 tensor, or no tensor if all weights are 0. */
fedmq_layout_t *fedmq_create_partial_layout(const fedmq_layout_t *layout,
                                            const fedmq_totals_t *totals, fedmq_error_t *err);

/* Writes the fold's sums, which hold its `previous_totals` terms, as that range of a partial. */
void fedmq_partial_write(const fedmq_fold_t *fold, uint8_t *partial);

/* Rejects a sum that checked terms cannot have, naming tensor and index. Here the range is in the
 * partial's own bytes, from a multiple of 256, and `base` is the whole model. */
bool fedmq_partial_check(const fedmq_layout_t *layout, const fedmq_totals_t *totals, size_t begin,
                         size_t end, const uint8_t *partial, const uint8_t *base,
                         fedmq_error_t *err);

/* Adds that range of a checked partial to the fold's sums, and its totals to `previous_totals`. */
void fedmq_partial_add(fedmq_fold_t *fold, const uint8_t *partial, const fedmq_totals_t *totals);
