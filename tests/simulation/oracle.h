/* The reference model: every update that a site has created, and every model derived from them.
 * Values and weights are small integers, so a mean has exactly one correct value. */
#pragma once

#include "tests/simulation/cluster.h"

typedef struct sim_update sim_update_t;

typedef struct sim_model {
    float *values;
    size_t depth;                         /* the number of aggregations that produced it */
    sim_update_t *updates[SIM_MAX_SITES]; /* the inputs of the last one */
    size_t update_count;
    bool is_published;
    struct sim_model *previous;
} sim_model_t;

struct sim_update {
    size_t number, site;
    const sim_process_t *process;
    fedmq_name_t task;
    uint64_t round;
    const sim_model_t *base;
    uint32_t start, stride; /* of its values */
    double weight;
    double clip_factor; /* with privacy */
    bool is_diff;
    bool has_nan;
    bool has_rejection_ack;                 /* the site got FEDMQ_REFUSED */
    size_t counted_in_run, rejected_in_run; /* the controller's run, from 1; or 0 */
};

void sim_oracle_init(void);

/* Checks the invariants that need the complete run. */
void sim_oracle_check_updates(void);

fedmq_params_t *sim_oracle_create_initial_params(void);

/* Returns the number of a new controller run. */
size_t sim_oracle_begin_run(void);

/* Checks the task's values, and replaces them with those of a new update. */
sim_update_t *sim_oracle_create_update(size_t site, fedmq_task_t *task, bool is_diff);

/* The change that the update makes to its base. */
double sim_update_get_delta(const sim_update_t *self, size_t index);

/* A site sends one metric, whose name is the site's and whose value is the update's number. */
sim_update_t *sim_oracle_find_metric_update(const fedmq_metric_t *metric);

/* The update that `result` reports. */
sim_update_t *sim_oracle_find_result_update(const fedmq_result_t *result);

/* The model with `values`, if they are the mean of `updates`, which must share their base; else
 * nullptr. The mean is exact, up to the error bound of lossy compression or privacy noise. */
sim_model_t *sim_oracle_match_mean(sim_update_t *const *updates, size_t count, const float *values);

/* Registers a model that the caller has checked. */
void sim_oracle_publish_model(const fedmq_params_t *params);

/* Checks the size of `params`. */
const float *sim_get_values(const fedmq_params_t *params);

/* Fails unless these values are the initial model, or a mean of updates from different sites and
 * one base. */
sim_model_t *sim_oracle_find_expected_model(const fedmq_params_t *params);

/* compression.c */
void sim_compression_choose_plan(void);
void sim_compression_add_update(const sim_update_t *update);
double sim_compression_get_error_bound(sim_update_t *const *updates, size_t count, size_t index);
void sim_compression_count_model(bool is_exact);

/* privacy.c */
void sim_privacy_choose_plan(void);
void sim_privacy_finish(void);
double sim_privacy_get_clip_factor(const sim_update_t *update);
double sim_privacy_get_error_bound(void);
bool sim_privacy_is_budget_spent(void);

/* For each model that leaves the broker, once. `expected` has its values without noise. */
void sim_privacy_check_release(const sim_model_t *model, const float *expected);

/* For each record, before it replaces the one on disk. */
void sim_privacy_check_record(const fedmq_job_record_t *record);

/* Checks a private task's outcome. `model` is nullptr if it has none. */
void sim_privacy_check_outcome(const fedmq_outcome_t *outcome, const sim_model_t *model);

/* tiers.c: checks the leaves' results, lists the accepted updates and returns their count. */
size_t sim_tiers_list_updates(const fedmq_outcome_t *outcome,
                              sim_update_t *updates[static SIM_MAX_SITES]);
