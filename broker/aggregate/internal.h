/* Private to broker/aggregate. */
#pragma once

#include "broker/aggregate/aggregate.h"
#include "broker/aggregate/spool.h"
#include "broker/rules/step.h"
#include "common/codec/decoder.h"
#include "common/text.h"

struct fedmq_update {
    fedmq_payload_stream_t stream;
    fedmq_memory_budget_t *budget;
    fedmq_aggregation_t *aggregation; /* a reference, or nullptr */
    fedmq_name_t site;
    fedmq_layout_t *layout;
    fedmq_params_t *base; /* nullptr if its layout differs */
    double weight;
    bool is_diff, needs_memory;
    fedmq_totals_t *partial;   /* nullptr unless from a leaf */
    fedmq_decoder_t *decoder;  /* nullptr unless compressed */
    fedmq_rounding_t rounding; /* has a residual only for a diff outside an aggregation */
    bool is_sampled;           /* only a sample of the values is compared with `base` */
    atomic_bool has_change;
    double *squared_norms; /* ‖Δ‖² of each tile; nullptr without clipping */

    fedmq_buffer_t *buffer;
    fedmq_region_t region; /* if `stream.is_blocking` */
    fedmq_work_t discard_work;
    bool is_accepted;

    fedmq_completion_t on_allocated; /* set only while queued */
    TAILQ_ENTRY(fedmq_update) link;
};

typedef struct {
    fedmq_update_t **items;
    size_t count, capacity;
} fedmq_updates_t;

struct fedmq_aggregation {
    fedmq_memory_budget_t *budget;
    size_t references;
    fedmq_params_t *base;
    fedmq_layout_t *layout; /* the base's, or that of the first update if the base is empty */
    size_t site_count;
    bool is_reproducible, ends_in_partial, is_masked;
    fedmq_masks_t masks;

    fedmq_aggregation_rule_t rule;
    fedmq_step_t *step;      /* nullptr unless the rules work on Δ or the model has a residual */
    double clip_norm;        /* 0: none */
    size_t weighted_count;   /* with `is_unweighted`, the updates whose weight was not 0 */
    double **unclipped_sums; /* per tile, each possibly nullptr; nullptr unless `rule` clips */
    bool is_unweighted, takes_step;

    TAILQ_HEAD(, fedmq_update) waiting;
    size_t update_count;
    size_t arriving_count;             /* updates that have a buffer and are not accepted yet */
    fedmq_updates_t buffered, spooled; /* accepted, and not folded yet */
    fedmq_spool_t spool;
    fedmq_work_t close_work;

    size_t sums_bytes; /* reserved in the budget for early folds; 0 without them */
    fedmq_buffer_t *sums;
    fedmq_totals_t folded_totals;
    bool is_folding;
    fedmq_error_t failure; /* of an early fold */

    fedmq_mean_fn *on_mean; /* set while closing */
    void *owner;
    bool is_scheduled;
    TAILQ_ENTRY(fedmq_aggregation) link;
};

/* The memory that a job or an aggregation needs outside the budget. */
typedef struct {
    const void *owner;
    uint64_t model_bytes, rules_bytes;
} fedmq_memory_demand_t;

struct fedmq_memory_budget {
    uint64_t budget_bytes, used_bytes;
    uint64_t memory_bytes; /* the limit of an adaptive budget; 0 for a fixed budget */
    fedmq_memory_demand_t *demands;
    size_t demand_count, demand_capacity;
    char *spool_directory;
    fedmq_buffer_pool_t *buffer_pool, *state_pool;
    fedmq_pool_t *pool;
    TAILQ_HEAD(, fedmq_aggregation) pending_list; /* with queued updates, or a fold due */
    bool is_pending, are_links_slow;
    size_t fold_count;
    uint64_t window_start_ms, window_start_bytes;
};

/* A Δ taken from a rounded mean would lose most of its digits, and a residual all of them. */
static inline bool fedmq_aggregation_needs_unrounded_mean(const fedmq_aggregation_t *self)
{
    return self->takes_step || (self->step && self->step->rounding.residual);
}

/* Decrypts at most one tile of a spooled update into `record`. nullptr on failure. */
static inline const uint8_t *fedmq_update_read(const fedmq_update_t *self, size_t begin, size_t end,
                                               uint8_t *record, fedmq_error_t *err)
{
    return self->buffer ? self->buffer->data + begin
                        : fedmq_region_read(&self->region, begin, end - begin, record, err);
}

/* memory_budget.c. Decides whether `aggregation`, whose layout is known, will fold early. */
void fedmq_memory_budget_plan(fedmq_aggregation_t *aggregation);
void fedmq_memory_budget_release(fedmq_memory_budget_t *self, size_t bytes);

/* Has the next fedmq_memory_budget_advance examine `aggregation`. */
void fedmq_memory_budget_schedule(fedmq_aggregation_t *aggregation);

void fedmq_reserve_update_storage(fedmq_payload_stream_t *stream, fedmq_completion_t completion);

/* aggregation.c */
void fedmq_aggregation_release(fedmq_aggregation_t **self_p);
bool fedmq_aggregation_admit(fedmq_aggregation_t *self, const fedmq_update_header_t *header,
                             fedmq_error_t *err);
void fedmq_updates_add(fedmq_updates_t *self, fedmq_update_t *update); /* takes its reference */
void fedmq_updates_clear(fedmq_updates_t *self);

/* finalize.c */
bool fedmq_aggregation_apply_rules(fedmq_aggregation_t *self, const fedmq_rules_t *rules,
                                   fedmq_error_t *err);
void fedmq_update_measure(fedmq_update_t *self, size_t offset, const uint8_t *values, size_t bytes);
void fedmq_aggregation_assign_weight(fedmq_aggregation_t *self, fedmq_update_t *update);

/* Writes fold->result. `weight` is the total of all updates. */
bool fedmq_aggregation_finalize(const fedmq_aggregation_t *self, fedmq_fold_t *fold, double weight,
                                fedmq_error_t *err);

/* masked.c: adds into the sums, or unmasks the total into `result` */
bool fedmq_aggregation_add_masked(const fedmq_aggregation_t *self, const fedmq_updates_t *updates,
                                  size_t begin, size_t end, uint8_t *record, fedmq_buffer_t *result,
                                  fedmq_error_t *err);

/* unclipped_sums.c: whole tiles. `means` are the fold's, for a block within one tile. */
bool fedmq_aggregation_add_unclipped(const fedmq_aggregation_t *self,
                                     const fedmq_updates_t *updates, size_t begin, size_t end,
                                     uint8_t *record, fedmq_error_t *err);
void fedmq_aggregation_unclip_means(const fedmq_aggregation_t *self, const fedmq_block_t *block,
                                    double *means);

/* distances.c: replaces the nonzero weights of the sorted `updates` by rule.compute_weights */
void fedmq_aggregation_compute_weights(const fedmq_aggregation_t *self,
                                       const fedmq_updates_t *updates,
                                       fedmq_completion_t completion);

/* partials.c */
bool fedmq_aggregation_expect_partial(const fedmq_aggregation_t *self,
                                      const fedmq_update_header_t *header, fedmq_error_t *err);
bool fedmq_update_add_partial(const fedmq_update_t *self, fedmq_fold_t *fold, fedmq_error_t *err);

/* fold.c: folds the buffered updates into the sums or, when closing, all updates into the mean */
void fedmq_aggregation_fold(fedmq_aggregation_t *self);
