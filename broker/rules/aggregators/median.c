/* The coordinate-wise median: a trimmed mean of the middle value or the middle two. */
#include "broker/rules/aggregators/trimmed_mean.h"

const fedmq_aggregation_rule_t fedmq_aggregator_median = {
    .descriptor = {"median", .features = FEDMQ_FEATURE_AGGREGATOR},
    .options[0].number = FEDMQ_MEDIAN_FRACTION,
    .reduce_range = fedmq_trim_range,
};
