/* The mean of the updates with the lowest Krum scores. */
#include "broker/rules/aggregators/krum.h"

const fedmq_aggregation_rule_t fedmq_aggregator_multi_krum = {FEDMQ_KRUM_RULE("multi_krum", 0)};
