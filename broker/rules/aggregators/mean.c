/* The weighted mean (McMahan et al. 2017). */
#include "broker/rules/aggregator.h"

const fedmq_aggregation_rule_t fedmq_aggregator_mean = {.descriptor.name = "mean"};
