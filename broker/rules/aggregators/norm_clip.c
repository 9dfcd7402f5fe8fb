/* The mean of the clipped Δ (Sun et al. 2019). */
#include "broker/rules/aggregator.h"

const fedmq_aggregation_rule_t fedmq_aggregator_norm_clip = {
    .descriptor.name = "norm_clip",
    .descriptor.features = FEDMQ_FEATURE_AGGREGATOR | FEDMQ_FEATURE_DELTA_AGGREGATOR,
    .descriptor.keys = {{FEDMQ_RULE_KEY("clip_norm", clip_norm, NUMBER), .min = 1e-30, .max = 1e30,
                         .is_required = true}},
};
