#pragma once

#include "broker/rules/aggregator.h"
#include "common/reduce/trimmed.h"

/* options[0] is the fraction that is dropped at each end. */
bool fedmq_trim_range(const fedmq_aggregation_rule_t *self, const fedmq_fold_t *fold,
                      double *weight, fedmq_error_t *err);
