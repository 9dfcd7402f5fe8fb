/* An aggregation rule. Each file in aggregators/ defines one, as fedmq_aggregator_FILE, with the
 * defaults of its options. A task has a copy that holds the given values. */
#pragma once

#include "broker/rules/descriptor.h"
#include "common/reduce/mean.h"

typedef enum {
    FEDMQ_PARAMETER,
    FEDMQ_BUFFER,  /* a running statistic, which no optimizer changes */
    FEDMQ_CONTROL, /* a SCAFFOLD control variate */
    FEDMQ_NOT_FLOAT,
} fedmq_tensor_role_t;

/* Bounds the memory for the distances of compute_weights. */
enum { FEDMQ_MAX_COMPARED_UPDATES = 1000 };

typedef struct fedmq_aggregation_rule fedmq_aggregation_rule_t;

/* Zeroed members behave as the weighted mean. Under FEDMQ_FEATURE_AGGREGATOR each nonzero weight
 * counts as 1. Every member that works on Δ also needs FEDMQ_FEATURE_DELTA_AGGREGATOR. */
struct fedmq_aggregation_rule {
    fedmq_descriptor_t descriptor;
    fedmq_option_value_t options[FEDMQ_MAX_OWN_KEYS];
    double clip_norm;     /* each update's Δ is clipped to this norm */
    double learning_rate; /* the factor by which get_divisor scales the parameters' Δ */
    uint64_t sites;       /* SCAFFOLD's minimum N; 0: the task's target count */

    /* Rejects options with which a round of `site_count` sites cannot succeed. */
    bool (*validate)(const fedmq_aggregation_rule_t *self, size_t site_count, fedmq_error_t *err);
    /* Sets the zeroed `weights` of `count` updates, in site-name order, from the squared distances
     * between their Δ, which fedmq_get_pair_index indexes. On the event loop. */
    bool (*compute_weights)(const fedmq_aggregation_rule_t *self, const double *distances,
                            size_t count, double *weights, fedmq_error_t *err);
    /* Replaces fedmq_fold, with all terms at once. Subtracts the terms that it drops from *weight.
     * On any thread. */
    bool (*reduce_range)(const fedmq_aggregation_rule_t *self, const fedmq_fold_t *fold,
                         double *weight, fedmq_error_t *err);
    /* The divisor of Σ weight·Δ, in place of the total `weight`. On any thread. */
    double (*get_divisor)(const fedmq_aggregation_rule_t *self, fedmq_tensor_role_t role,
                          double weight);
};

/* Initializes a key that sets `member`, such as options[0], to a NUMBER or a COUNT. */
#define FEDMQ_RULE_KEY(key, member, type)                                                          \
    .name = (key), .offset = offsetof(fedmq_aggregation_rule_t, member), .kind = FEDMQ_KIND_##type

/* For a ≠ b. The pair (count, 0) gives the number of pairs. */
static inline size_t fedmq_get_pair_index(size_t a, size_t b)
{
    return a > b ? a * (a - 1) / 2 + b : b * (b - 1) / 2 + a;
}
