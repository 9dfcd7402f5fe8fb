/* The settings of a job that runs a built-in workflow. docs/job-file.md explains each key. */
#pragma once

#include "broker/rules/rules.h"

typedef struct fedmq_workflow fedmq_workflow_t;

#define FEDMQ_QUORUM_ALL UINT64_MAX

/* The name under which `model` is submitted. */
#define FEDMQ_INITIAL_MODEL "model"

typedef struct {
    const char *name;
    const char *workflow;
    const fedmq_workflow_t *builtin;
    fedmq_features_t features; /* of the workflow and its keys, without those of `rules` */
    fedmq_option_value_t options[FEDMQ_MAX_OWN_KEYS]; /* the values of the workflow's own keys */
    const char *model;
    json_t *models; /* name to path, including `model`; never nullptr */
    bool allow_empty_model;
    json_t *config;
    uint64_t rounds;
    uint64_t checkpoint_every;

    fedmq_texts_t sites; /* the allow list, which the broker enforces */
    uint64_t min_sites;
    uint64_t sites_per_round; /* 0: all */
    uint64_t quorum;          /* 0: the default */
    uint64_t seed;
    uint64_t round_timeout_ms;
    uint64_t site_timeout_ms;
    bool reproducible;
    double max_weight;
    fedmq_rules_t rules;

    fedmq_texts_t trainable;
    uint64_t evaluate_every;
    const char *maximize;
    const char *minimize;
    const char *metric; /* `maximize` or `minimize`; nullptr if the job has no best model */
    uint64_t patience;
    double min_delta;

    double learning_rate;

    fedmq_texts_t order;
    uint64_t turn_timeout_ms;

    uint64_t start_timeout_ms;
    uint64_t max_call_interval_ms;
    uint64_t progress_timeout_ms;

    json_t *json; /* the given keys, normalized; owns the strings */
} fedmq_settings_t;

/* The keys that workflows share. */
extern const fedmq_schema_t fedmq_settings_schema;

/* Takes a reference to `json`, and sets *invalid_key on failure. After either function, the caller
 * clears the settings, also on failure. */
bool fedmq_settings_read(fedmq_settings_t *self, json_t *json, const char **invalid_key,
                         fedmq_error_t *err);
bool fedmq_settings_parse(fedmq_settings_t *self, const char *text, fedmq_error_t *err);
void fedmq_settings_clear(fedmq_settings_t *self);

/* The planned number of sites in a round. */
static inline uint64_t fedmq_settings_get_round_size(const fedmq_settings_t *self)
{
    if (self->order.count)
        return self->order.count;
    return self->sites_per_round ? self->sites_per_round : self->min_sites;
}
