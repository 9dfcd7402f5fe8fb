/* The one rounding of a model's new values, from float64 to their type.
 *
 * A round's change to an F16 or BF16 value is often below half an ulp, where rounding to nearest
 * would drop it in every round. So their rounding errors accumulate in the model's residual, which
 * chooses between the two neighbours of each new value. A value that the type holds exactly has no
 * such choice: unchanged values and zeros keep their bits, and no value changes its sign. */
#pragma once

#include "common/reduce/mean.h"
#include "common/tensor/params.h"

typedef struct {
    const fedmq_params_t *base; /* borrowed: the previous model, with its residual */
    fedmq_params_t *residual;   /* the new model's; nullptr if it has no F16 or BF16 values */
} fedmq_rounding_t;

/* 0 if `model` has no F16 or BF16 values. */
uint64_t fedmq_get_residual_bytes(const fedmq_layout_t *model);

/* The caller releases `residual`. */
bool fedmq_init_rounding(fedmq_rounding_t *self, const fedmq_params_t *base,
                         fedmq_buffer_pool_t *buffer_pool, fedmq_error_t *err);

/* Rounds `count` floats, at most FEDMQ_BLOCK_VALUES, that replace those from the byte `offset` of
 * the base. It overwrites `values`. Where a value and the base are both NaN or Inf, `result` gets
 * the base; any other NaN, Inf or overflow fails. Threads may work on disjoint ranges. */
bool fedmq_round_values(const fedmq_rounding_t *self, fedmq_dtype_t dtype, size_t offset,
                        size_t count, double *values, uint8_t *result, fedmq_error_t *err);

/* The unrounded means of `count` values from the model's byte `offset`, which `fold` has kept in
 * its sums. `weight` is the total of its terms. */
void fedmq_read_means(const fedmq_fold_t *fold, double weight, size_t offset, size_t count,
                      double *means);

/* Completes the result of a fold that `keeps_narrow_sums`. */
bool fedmq_round_means(const fedmq_rounding_t *self, const fedmq_fold_t *fold, double weight,
                       fedmq_error_t *err);

/* Adds to the `values` of `model` the rounding error of its derivation from `base`. */
void fedmq_restore_unrounded(const fedmq_params_t *model, const fedmq_params_t *base,
                             fedmq_dtype_t dtype, size_t offset, size_t count, double *values);
