/* The features of a task or a job, and the one table that decides which of them combine. */
#pragma once

#include "common/error.h"

#include <stdint.h>

typedef uint32_t fedmq_features_t;

enum : fedmq_features_t {
    /* Rules */
    FEDMQ_FEATURE_AGGREGATOR = 1 << 0,       /* any but the mean: needs each site's update */
    FEDMQ_FEATURE_DELTA_AGGREGATOR = 1 << 1, /* the aggregator works on Δ from the model sent */
    FEDMQ_FEATURE_SCAFFOLD = 1 << 2,
    FEDMQ_FEATURE_OPTIMIZER = 1 << 3,
    FEDMQ_FEATURE_PRIVACY = 1 << 4,
    FEDMQ_FEATURE_SECURE_AGGREGATION = 1 << 5,
    FEDMQ_FEATURE_SECURE_RANGE = 1 << 6,
    FEDMQ_FEATURE_COMPRESSION = 1 << 7,
    FEDMQ_FEATURE_ERROR_FEEDBACK = 1 << 8, /* sites keep a compression residual between rounds */
    /* Tasks and model requests */
    FEDMQ_FEATURE_TIERS = 1 << 9,          /* a target is a leaf */
    FEDMQ_FEATURE_SEND_OR_RELAY = 1 << 10, /* the pattern is not a broadcast */
    FEDMQ_FEATURE_AGGREGATION = 1 << 11,
    FEDMQ_FEATURE_METRICS_ONLY = 1 << 12,
    FEDMQ_FEATURE_EMPTY_MODEL = 1 << 13, /* aggregated, and the model sent has 0 bytes */
    FEDMQ_FEATURE_REVIEW = 1 << 14,
    FEDMQ_FEATURE_REPRODUCIBLE = 1 << 15,
    FEDMQ_FEATURE_MIN_RESPONSES = 1 << 16,
    FEDMQ_FEATURE_APPLY = 1 << 17, /* fedmq_model_apply */
    /* Built-in workflows */
    FEDMQ_FEATURE_FEDAVG = 1 << 18,
    FEDMQ_FEATURE_FEDBUFF = 1 << 19,
    FEDMQ_FEATURE_CYCLIC = 1 << 20,
    FEDMQ_FEATURE_COLLECTIVE = 1 << 21,
    FEDMQ_FEATURE_EVALUATION = 1 << 22, /* between training rounds */
    FEDMQ_FEATURE_SITES_PER_ROUND = 1 << 23,
    FEDMQ_FEATURE_ORDER = 1 << 24,
    FEDMQ_FEATURE_SPARSE_CHECKPOINTS = 1 << 25,
};

typedef struct fedmq_rules fedmq_rules_t;

fedmq_features_t fedmq_rules_get_features(const fedmq_rules_t *rules);

/* Checks `features` together with those of `rules`. Fails with FEDMQ_INVALID, naming both features
 * and the reason, and sets the optional *invalid_key to the job file's key for the first. */
[[nodiscard]] bool fedmq_features_check(fedmq_features_t features, const fedmq_rules_t *rules,
                                        const char **invalid_key, fedmq_error_t *err);

/* Each of `subjects` excludes each of `objects`, or requires one of at most two `objects`. */
typedef struct {
    fedmq_features_t subjects;
    enum { FEDMQ_EXCLUDES, FEDMQ_REQUIRES } relation;
    fedmq_features_t objects;
    const char *reason;
} fedmq_constraint_t;

/* Ends with an entry without `subjects`. */
extern const fedmq_constraint_t fedmq_feature_constraints[];

/* The name of the lowest flag in `features`. */
const char *fedmq_features_get_name(fedmq_features_t features);
