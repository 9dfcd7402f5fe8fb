/* From a round's Δ to the next model: privacy's noise, the optimizer, and one rounding.
 *
 * The moments travel with the model, as its rule state. Moments of another optimizer or another
 * layout count as 0. */
#pragma once

#include "broker/rules/blocks.h"
#include "broker/rules/rounding.h"

typedef struct {
    fedmq_segment_map_t segment_map; /* of the model that was sent */
    fedmq_privacy_t privacy;
    fedmq_rounding_t rounding;
    /* Private */
    const fedmq_optimizer_t *optimizer;
    double hyperparameters[FEDMQ_MAX_HYPERPARAMETERS];
    fedmq_params_t *state; /* the next model's */
    const uint8_t *previous_moments;
    size_t moment_offsets[FEDMQ_MAX_MOMENTS][FEDMQ_DTYPE_COUNT];
} fedmq_step_t;

/* With privacy, rules->privacy.sites must be set. */
fedmq_step_t *fedmq_step_new(const fedmq_rules_t *rules, fedmq_params_t *model,
                             fedmq_buffer_pool_t *buffer_pool, fedmq_error_t *err);
void fedmq_step_destroy(fedmq_step_t **self_p);

/* The size of the optimizer's state and the residual for `model`. */
uint64_t fedmq_step_get_state_bytes(const fedmq_rules_t *rules, const fedmq_layout_t *model);

/* Writes the round's Δ for a block of floats: with privacy, already divided by its `sites`. */
typedef void fedmq_delta_fn(const void *source, const fedmq_block_t *block, double *delta);

/* Writes the floats of the next model's bytes from `begin` to `end` into `result`, which points at
 * the first of them. Other tensors are left as they are in `result`, except that privacy freezes
 * them, and buffers too. Threads may work on ranges that do not overlap.
 *
 * A NaN or Inf in the model has no Δ. It is replaced by the mean of the sites' values, which
 * `get_mean` writes for a block, if that is finite. Privacy or a null `get_mean` keeps it. */
bool fedmq_step_take(const fedmq_step_t *self, size_t begin, size_t end, fedmq_delta_fn *get_delta,
                     fedmq_delta_fn *get_mean, const void *source, uint8_t *result,
                     fedmq_error_t *err);

/* The next model, with its state, once fedmq_step_take has written all of `values`. */
fedmq_params_t *fedmq_step_create_model(const fedmq_step_t *self, fedmq_buffer_t *values);

/* ‖Δ‖² of a range of one update, over the floats that are not frozen. */
double fedmq_step_compute_squared_norm(const fedmq_step_t *self, size_t begin, size_t end,
                                       const uint8_t *values, bool is_diff);

typedef struct {
    fedmq_params_t *from, *to; /* with the layout of the step's model */
    double scale;              /* above 0 */
} fedmq_model_delta_t;

/* Steps by Σ scale·(to − from). Buffers and integers become the mean of `to`, weighted by scale. */
fedmq_params_t *fedmq_apply_model_deltas(const fedmq_step_t *step,
                                         const fedmq_model_delta_t *deltas, size_t count,
                                         fedmq_buffer_pool_t *buffer_pool, fedmq_error_t *err);
