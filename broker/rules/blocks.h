/* A model's float values, split into blocks that stay in the first-level cache as doubles. */
#pragma once

#include "broker/rules/rules.h"
#include "common/tensor/params.h"

/* SCAFFOLD's control variate of the tensor NAME is the tensor control/NAME. */
#define FEDMQ_CONTROL_PREFIX "control/"

enum { FEDMQ_BLOCK_VALUES = 512 };

/* Adjacent tensors with the same dtype and role. */
typedef struct {
    fedmq_tensor_role_t role;
    const fedmq_dtype_range_t *range;
    size_t begin, end;
} fedmq_segment_t;

/* Immutable, so any thread may read it. */
typedef struct {
    fedmq_params_t *model;
    fedmq_segment_t *segments;
    size_t count;
} fedmq_segment_map_t;

/* The dtype of the moments and variates of a float `dtype`. */
static inline fedmq_dtype_t fedmq_get_state_dtype(fedmq_dtype_t dtype)
{
    return dtype == FEDMQ_F64 || dtype == FEDMQ_C64 ? dtype : FEDMQ_F32;
}

bool fedmq_is_variate_name(const char *name);
fedmq_tensor_role_t fedmq_get_tensor_role(const fedmq_entry_t *entry, const fedmq_rules_t *rules);

/* Takes a reference to the model. */
fedmq_segment_map_t fedmq_segment_map_new(fedmq_params_t *model, const fedmq_rules_t *rules);
void fedmq_segment_map_clear(fedmq_segment_map_t *self);

typedef struct {
    fedmq_tensor_role_t role;
    fedmq_dtype_t declared_dtype, dtype; /* of the segment */
    size_t offset, bytes, count;
    size_t index;                                /* of the first value within its dtype range */
    alignas(64) double base[FEDMQ_BLOCK_VALUES]; /* the model's values, if they are floats */
    /* Private */
    const fedmq_segment_map_t *segment_map;
    const fedmq_segment_t *segment;
    size_t end;
} fedmq_block_t;

/* Begins an iteration over the model's bytes from `begin` to `end`. */
void fedmq_block_start(fedmq_block_t *self, const fedmq_segment_map_t *segment_map, size_t begin,
                       size_t end);
bool fedmq_block_next(fedmq_block_t *self);

/* An update's Δ, from its values for this block. It is 0 where the model has NaN or Inf. */
void fedmq_block_compute_delta(const fedmq_block_t *self, const uint8_t *values, bool is_diff,
                               double *delta);

/* Σ(a − b)², with the same bits on every processor. */
double fedmq_compute_squared_distance(const double *a, const double *b, size_t count);
