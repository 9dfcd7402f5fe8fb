/* The coordinate-wise trimmed mean (Yin et al. 2018). */
#include "broker/rules/aggregators/trimmed_mean.h"

bool fedmq_trim_range(const fedmq_aggregation_rule_t *self, const fedmq_fold_t *fold,
                      double *weight, fedmq_error_t *err)
{
    double fraction = self->options[0].number;
    *weight -= 2 * (double)fedmq_get_trim_count(fraction, (size_t)*weight);
    return fedmq_fold_trimmed(fold, fraction, err);
}

const fedmq_aggregation_rule_t fedmq_aggregator_trimmed_mean = {
    .descriptor = {"trimmed_mean",
                   FEDMQ_FEATURE_AGGREGATOR,
                   {{FEDMQ_RULE_KEY("fraction", options[0], NUMBER),
                     .max = FEDMQ_MEDIAN_FRACTION}}},
    .options[0].number = FEDMQ_DEFAULT_TRIM_FRACTION,
    .reduce_range = fedmq_trim_range,
};
