#pragma once

#include "broker/rules/aggregator.h"

enum { FEDMQ_KRUM_BYZANTINE, FEDMQ_KRUM_KEEP };

/* The default of `byzantine`: the maximum that the number of updates allows. */
constexpr uint64_t FEDMQ_KRUM_MAX_BYZANTINE = UINT64_MAX;

bool fedmq_krum_validate(const fedmq_aggregation_rule_t *self, size_t site_count,
                         fedmq_error_t *err);
bool fedmq_krum_compute_weights(const fedmq_aggregation_rule_t *self, const double *distances,
                                size_t count, double *weights, fedmq_error_t *err);

/* A `default_keep` of 0 selects all updates except `byzantine`. */
#define FEDMQ_KRUM_RULE(rule_name, default_keep)                                                   \
    .descriptor.name = (rule_name),                                                                \
    .descriptor.features = FEDMQ_FEATURE_AGGREGATOR | FEDMQ_FEATURE_DELTA_AGGREGATOR,              \
    .descriptor.keys = {{FEDMQ_RULE_KEY("byzantine", options[FEDMQ_KRUM_BYZANTINE], COUNT),        \
                         .max = FEDMQ_MAX_COMPARED_UPDATES},                                       \
                        {FEDMQ_RULE_KEY("keep", options[FEDMQ_KRUM_KEEP], COUNT), .min = 1}},      \
    .options = {{.count = FEDMQ_KRUM_MAX_BYZANTINE}, {.count = (default_keep)}},                   \
    .validate = fedmq_krum_validate, .compute_weights = fedmq_krum_compute_weights
