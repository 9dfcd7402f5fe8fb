/* The definition of fedmq_params_t, whose public functions are in fedmq_types.h. */
#pragma once

#include "common/buffer.h"
#include "common/tensor/layout.h"

struct fedmq_params {
    fedmq_layout_t *layout;
    fedmq_buffer_t *values;
    char *metadata;        /* a JSON object of strings, or nullptr */
    fedmq_params_t *state; /* in the broker, the optimizer state for the next round */
    atomic_size_t references;
};

/* A model at one point of a job. The id is random, since a round that is replayed after a restart
 * can start from another model. */
typedef struct {
    fedmq_params_t *params;
    uint8_t id[FEDMQ_ID_BYTES];
    uint64_t round;
} fedmq_snapshot_t;

/* Retains `layout` and `values`, and copies `metadata`. */
fedmq_params_t *fedmq_params_wrap(fedmq_layout_t *layout, fedmq_buffer_t *values,
                                  const char *metadata);

/* Gives new params a reference to `state`, which may be nullptr. */
void fedmq_params_set_state(fedmq_params_t *self, fedmq_params_t *state);

/* Params whose values are undefined, in a buffer from `buffer_pool`, which may be nullptr. */
fedmq_params_t *fedmq_params_allocate(fedmq_layout_t *layout, const char *metadata,
                                      fedmq_buffer_pool_t *buffer_pool, fedmq_error_t *err);

/* As fedmq_params_new, with a buffer from `buffer_pool`. If `tensors` match `cached_layout`, in any
 * order, that layout is shared. Either may be nullptr. */
fedmq_params_t *fedmq_params_copy_tensors(const fedmq_tensor_t *tensors, size_t count,
                                          fedmq_layout_t *cached_layout,
                                          fedmq_buffer_pool_t *buffer_pool, fedmq_error_t *err);

/* Copies the tensors whose names match any of the fnmatch patterns, each of which must match. */
fedmq_params_t *fedmq_params_select(const fedmq_params_t *self, const char *const *patterns,
                                    size_t count, fedmq_error_t *err);

/* Copies `self`, replacing the tensors in `subset`, whose types and shapes must match. */
fedmq_params_t *fedmq_params_merge(const fedmq_params_t *self, const fedmq_params_t *subset,
                                   fedmq_buffer_pool_t *buffer_pool, fedmq_error_t *err);

/* `metadata` with the keys of `extra` added or replaced; either may be nullptr. Fails unless both
 * are JSON objects of strings and the result is within FEDMQ_MAX_JSON_BYTES. The result is compact,
 * with sorted keys, and "{}" if empty. The caller frees it. */
char *fedmq_metadata_merge(const char *metadata, const char *extra, fedmq_error_t *err);
