/* What the broker keeps with a model from round to round. `fedmq_params_t.state` is a list of up
 * to two parts, linked through their own `state`, which the store saves with the checkpoint:
 *
 * - The rule state: an optimizer's moments, or SCAFFOLD's control variates.
 * - The residual: the accumulated rounding error of the published values. It has an F32 tensor
 *   with the name and shape of each rounded tensor, so it follows tensors by name. */
#pragma once

#include "common/tensor/params.h"

/* Borrowed from `model`; nullptr if it has no such part. */
fedmq_params_t *fedmq_get_rule_state(const fedmq_params_t *model);
fedmq_params_t *fedmq_get_residual(const fedmq_params_t *model);

/* Replaces the state of an unshared `model` with references to the parts, which may be nullptr. */
void fedmq_set_model_state(fedmq_params_t *model, const fedmq_params_t *rule_state,
                           fedmq_params_t *residual);

/* Gives `merged` the state of `part`, completed with the state of `base`. */
bool fedmq_merge_model_states(fedmq_params_t *merged, const fedmq_params_t *base,
                              const fedmq_params_t *part, fedmq_buffer_pool_t *buffer_pool,
                              fedmq_error_t *err);

/* A residual with undefined values, for the tensors of `model` that `has_residual` selects. */
fedmq_params_t *fedmq_create_residual(const fedmq_layout_t *model,
                                      bool (*has_residual)(fedmq_dtype_t),
                                      fedmq_buffer_pool_t *buffer_pool, fedmq_error_t *err);

/* The residual of `count` values of one type, from the byte `offset` of `model`. A tensor without
 * a residual reads as zeros. */
void fedmq_read_residual(const fedmq_params_t *model, size_t offset, size_t count, double *values);

/* The reverse, into a `residual` that has those tensors. Threads may write disjoint ranges. */
void fedmq_write_residual(fedmq_params_t *residual, const fedmq_layout_t *model, size_t offset,
                          size_t count, const double *values);
