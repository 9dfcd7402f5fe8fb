/* The broker's state of one task: what is sent to its targets, their responses, and its result. */
#pragma once

#include "broker/core/site.h"
#include "broker/rules/rules.h"
#include "common/codec/encoding.h"

/* The outcome for one target. */
struct fedmq_response {
    fedmq_job_site_t *site;
    uint64_t round, review_id;
    double weight;
    fedmq_metric_t *metrics; /* one allocation, with the names */
    size_t metric_count;
    char *error;
    bool is_late, is_missing, is_diff, is_unchanged;
    fedmq_partial_metadata_t *partial; /* nullptr unless the site is a leaf */
    fedmq_snapshot_t model;            /* `params` is nullptr unless the values are kept */
};

/* What a driver requests. fedmq_task_open copies the texts, and takes a model reference. */
typedef struct {
    fedmq_task_options_t options;      /* the core sets `user` and `stop_on_error` */
    const char *name, *config, *rules; /* the last two are JSON, or nullptr */
    fedmq_handle_t input;              /* the model to send, which each step of a relay replaces */
    uint64_t round;                    /* 0: the one after the model's */
    size_t quorum;
    double max_weight;
    bool is_aggregated, is_reproducible, is_metrics_only;
    bool ignores_errors, is_reviewed, notifies_responses;
    /* At a leaf */
    bool is_partial;            /* the result is the unrounded sum, for the parent */
    bool is_root_strict;        /* a site's error fails the job at the root */
    fedmq_encoding_t *encoding; /* that the parent requests of updates, or nullptr */
} fedmq_task_spec_t;

typedef struct {
    fedmq_status_t status;
    fedmq_snapshot_t model;  /* `params` may be nullptr */
    char *cause, *detail;    /* of a failure, or nullptr; only `detail` quotes sites' errors */
    fedmq_metric_t *metrics; /* weighted means; a reducer may replace the array, from malloc */
    fedmq_metric_totals_t *metric_totals;
    size_t metric_count;
    bool is_unchanged;            /* no accepted update changed a value */
    const fedmq_totals_t *totals; /* of a partial */
} fedmq_task_result_t;

/* Only the task's reducers have write access. */
typedef struct {
    fedmq_job_t *job;
    fedmq_host_t *host;
    fedmq_task_spec_t spec; /* `targets` and `encoding` are valid through FEDMQ_ON_TASK_OPENED */
    fedmq_rules_t rules;
    fedmq_features_t features; /* in addition to the features of `rules` */
    uint64_t opened_ms, result_round;
    size_t site_count;       /* that the targets represent */
    size_t update_capacity;  /* memory for all updates, in units of the model's size */
    const char *quorum_name; /* the setting that gave spec.quorum */
    bool has_site_messages;  /* the task message differs between sites */
    bool hides_responses;    /* from the history */
    bool is_private;         /* weights and metrics are dropped, since they have no noise */
    fedmq_response_t *responses;
    size_t response_count, accepted_count;
    fedmq_task_result_t result;
    /* The host's */
    uint64_t started_us, monitoring_id;
} fedmq_task_info_t;

/* Only during a run. */
fedmq_broker_task_t *fedmq_task_open(fedmq_job_t *job, const fedmq_task_spec_t *spec,
                                     fedmq_error_t *err);
const fedmq_task_info_t *fedmq_task_get_info(const fedmq_broker_task_t *self);
void fedmq_task_set_monitoring(fedmq_broker_task_t *self, uint64_t started_us, uint64_t id);

/* Iterates from the oldest task, starting with a `previous` of nullptr. */
fedmq_broker_task_t *fedmq_job_get_next_task(const fedmq_job_t *job,
                                             const fedmq_broker_task_t *previous);
void fedmq_job_cancel_task(fedmq_job_t *job, uint64_t id);

bool fedmq_response_is_accepted(const fedmq_response_t *self);
/* nullptr for an accepted response. */
const char *fedmq_response_get_exclusion_cause(const fedmq_response_t *self);

/* One allocation, with the names; nullptr if `count` is 0. */
fedmq_metric_t *fedmq_metrics_copy(const fedmq_metric_t *metrics, size_t count);
