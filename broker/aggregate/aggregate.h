/* Stores updates under one memory budget, and reduces them to the next model.
 *
 * An update is summed only once it is complete and valid, because an upload can fail or end in NaN
 * and a float sum cannot be undone. For the event loop's thread unless stated otherwise. */
#pragma once

#include "broker/rules/rules.h"
#include "common/codec/encoding.h"
#include "common/payload/stream.h"
#include "common/pool.h"
#include "common/reduce/partial.h"
#include "common/secure/masks.h"
#include "common/tensor/params.h"
#include "common/transfer/chunk.h"

static inline size_t fedmq_count_tiles(size_t bytes)
{
    return (bytes + FEDMQ_TILE_BYTES - 1) / FEDMQ_TILE_BYTES;
}

/* The budget that all jobs share. */
typedef struct fedmq_memory_budget fedmq_memory_budget_t;

/* The updates of one task. */
typedef struct fedmq_aggregation fedmq_aggregation_t;

/* One site's values. Its first member is a fedmq_payload_stream_t of the encoded payload, whose
 * reference count it shares, so the two pointers convert by a cast.
 * - `reserve` allocates at once for an inline payload or with `needs_memory`, and otherwise queues
 *   under the budget until the last release. It sets `memory`, and `is_blocking` if it spools.
 * - `write` validates and stores. FEDMQ_SYSTEM is the broker's failure, any other the site's. */
typedef struct fedmq_update fedmq_update_t;

/* With a `budget_bytes` of 0 the budget adapts to the models. Destroy `pool` before the budget. */
fedmq_memory_budget_t *fedmq_memory_budget_new(uint64_t budget_bytes, const char *spool_directory,
                                               fedmq_buffer_pool_t *buffer_pool,
                                               fedmq_buffer_pool_t *state_pool, fedmq_pool_t *pool);
void fedmq_memory_budget_destroy(fedmq_memory_budget_t **self_p);

/* Sets the demand of `owner` on an adaptive budget to at least `model` and its `rules` state. */
void fedmq_memory_budget_allow_for(fedmq_memory_budget_t *self, const void *owner,
                                   const fedmq_layout_t *model, const fedmq_rules_t *rules);
void fedmq_memory_budget_remove_demand(fedmq_memory_budget_t *self, const void *owner);

/* Allocates storage for queued updates, and starts the folds that are due. Call before polling. */
void fedmq_memory_budget_advance(fedmq_memory_budget_t *self);

/* `moved_bytes`, the total of all transfers, shows whether the network links are slow. */
void fedmq_memory_budget_tick(fedmq_memory_budget_t *self, uint64_t moved_bytes, uint64_t now_ms);

void fedmq_memory_budget_get_usage(const fedmq_memory_budget_t *self, uint64_t *used_bytes,
                                   uint64_t *budget_bytes);

/* `base` is the model sent. If it is empty, the first update defines the tensors. `rules` are
 * borrowed for the call, have passed fedmq_features_check, and have their site counts set. */
fedmq_aggregation_t *fedmq_aggregation_new(fedmq_memory_budget_t *budget, fedmq_params_t *base,
                                           size_t site_count, const fedmq_rules_t *rules,
                                           bool is_reproducible, fedmq_error_t *err);

/* Takes a reference to a completely written `update`. */
void fedmq_aggregation_accept(fedmq_aggregation_t *self, fedmq_update_t *update);

/* Computes the mean of the accepted updates. `mean` is borrowed, and nullptr on failure. */
typedef void fedmq_mean_fn(void *owner, fedmq_params_t *mean, const fedmq_error_t *failure);
void fedmq_aggregation_close(fedmq_aggregation_t *self, fedmq_mean_fn *on_mean, void *owner);

/* For a leaf: on_mean receives a partial sum instead, whose totals are then available. */
void fedmq_aggregation_end_in_partial(fedmq_aggregation_t *self);
const fedmq_totals_t *fedmq_aggregation_get_totals(const fedmq_aggregation_t *self);

/* For secure aggregation, with an empty base: updates are summed modulo 2^32. Unmasking replaces
 * closing, takes ownership of `masks`, and subtracts them from the sum. */
void fedmq_aggregation_expect_masked(fedmq_aggregation_t *self);
void fedmq_aggregation_unmask(fedmq_aggregation_t *self, fedmq_masks_t *masks,
                              fedmq_mean_fn *on_sum, void *owner);

/* Cancels any pending callback. */
void fedmq_aggregation_destroy(fedmq_aggregation_t **self_p);

typedef struct {
    const char *site;
    fedmq_layout_t *layout;
    fedmq_params_t *base; /* the model that the site received */
    double weight;
    bool is_diff;
    bool needs_memory;                /* never spooled; implied without an aggregation */
    bool was_unchanged;               /* the site's previous update */
    const fedmq_totals_t *partial;    /* the validated totals of a leaf's partial sum, or nullptr */
    const fedmq_encoding_t *encoding; /* nullptr unless compressed; `layout` is then the base's */
} fedmq_update_header_t;

/* Rejects an update that does not fit `aggregation`. Without an aggregation the update becomes a
 * model: it stays in memory, outside the budget, and a diff is added to its base as it arrives. */
fedmq_update_t *fedmq_update_new(fedmq_memory_budget_t *budget, fedmq_aggregation_t *aggregation,
                                 const fedmq_update_header_t *header, fedmq_error_t *err);
void fedmq_update_release(fedmq_update_t **self_p);

/* True if the completely written update equals its base. */
bool fedmq_update_is_unchanged(const fedmq_update_t *self);

/* Shares the values of an update that is in memory. */
fedmq_params_t *fedmq_update_get_params(const fedmq_update_t *self);

/* One pass over a model's bytes, in equal partitions of whole tiles, on the pool's threads. */
typedef struct {
    size_t index, begin, end;
} fedmq_partition_t;

typedef struct {
    size_t bytes, partition_count;
    /* On any thread. `err` is initially zeroed. */
    bool (*run)(void *user, fedmq_partition_t partition, fedmq_error_t *err);
    /* On the pool's owner thread, after all partitions. `failure` is any of theirs, or nullptr. */
    void (*done)(void *user, const fedmq_error_t *failure);
    void *user;
} fedmq_parallel_for_t;

/* For `input_count` inputs of `bytes` each; 0 if waking a thread costs more than the work. */
size_t fedmq_count_partitions(const fedmq_pool_t *pool, size_t bytes, size_t input_count);

/* With a partition_count of 0, runs synchronously as one partition. */
void fedmq_parallel_for(fedmq_pool_t *pool, fedmq_parallel_for_t loop);
