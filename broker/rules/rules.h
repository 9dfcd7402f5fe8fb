/* How a round's updates become the next model, as set by a job file or a controller's request.
 * docs/algorithms.md explains each rule. */
#pragma once

#include "broker/rules/aggregator.h"
#include "broker/rules/optimizer.h"
#include "common/alloc.h"
#include "common/codec/codec.h"

typedef struct {
    double clip_norm; /* 0 if there is no privacy */
    double noise_multiplier;
    double delta;
    double max_epsilon;         /* 0: no budget */
    uint64_t sites;             /* the divisor; 0: the task's targets */
    fedmq_texts_t frozen, tied; /* patterns */
    bool has_tied;              /* `tied` is given, although it may be empty */
} fedmq_privacy_t;

typedef struct {
    uint64_t threshold;  /* 0 if there is no secure aggregation */
    double range;        /* 0: determined in each round */
    uint64_t neighbours; /* 0: the minimum that is safe */
} fedmq_secure_rule_t;

/* Zeroed rules give the weighted mean. */
struct fedmq_rules {
    fedmq_aggregation_rule_t aggregator;
    const fedmq_optimizer_t *optimizer; /* or nullptr */
    double hyperparameters[FEDMQ_MAX_HYPERPARAMETERS];
    fedmq_privacy_t privacy;
    fedmq_secure_rule_t secure;
    const fedmq_codec_t *compression; /* or nullptr */
    fedmq_texts_t buffers;            /* patterns, in addition to the known names */
    json_t *masks;                    /* names as keys; nullptr until fedmq_rules_find_masks */
    json_t *json;                     /* owns the strings */
};

/* Takes a reference to `json`, and sets *invalid_key on failure. After this or fedmq_rules_parse,
 * the caller clears the rules, also on failure. fedmq_features_check validates combinations. */
bool fedmq_rules_read(fedmq_rules_t *self, json_t *json, const char **invalid_key,
                      fedmq_error_t *err);

/* A `text` of nullptr gives the weighted mean. */
bool fedmq_rules_parse(fedmq_rules_t *self, const char *text, fedmq_error_t *err);
void fedmq_rules_clear(fedmq_rules_t *self);

/* Rejects rules that a round of `site_count` sites with weights up to `max_weight` cannot apply. */
bool fedmq_rules_validate(const fedmq_rules_t *self, size_t site_count, double max_weight,
                          const char **invalid_key, fedmq_error_t *err);

static inline bool fedmq_rules_are_private(const fedmq_rules_t *self)
{
    return self->privacy.clip_norm > 0;
}

bool fedmq_patterns_match(const fedmq_texts_t *patterns, const char *name);

/* True if the tensor is a mask or is listed as frozen, so privacy must leave it unchanged. */
bool fedmq_rules_is_frozen_tensor(const fedmq_rules_t *self, const char *name);

/* True if a float tensor of this name is a statistic, which no optimizer changes. */
bool fedmq_rules_is_buffer_tensor(const fedmq_rules_t *self, const char *name);
