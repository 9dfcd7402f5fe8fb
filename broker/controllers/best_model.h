/* The model with the best evaluation, and early stopping. All state is saved, so it survives a
 * restart. The functions do nothing in a job without maximize or minimize. */
#pragma once

#include "broker/controllers/run.h"

/* An evaluation has one model's metric at each site, so that two models can be compared over the
 * same sites. It is a JSON object:
 *   round, value   the model's round, and the metric's mean over all sites
 *   sites          site name to [weight, value]; [0, 0] under secure aggregation
 *   dropped        name of each site that failed or omitted the metric, to the cause */

/* nullptr, with the cause logged, if a value is not finite or no weighted site has a value. */
json_t *fedmq_evaluation_read(const fedmq_job_run_t *run, const fedmq_outcome_t *outcome,
                              uint64_t round);

/* True if no result has the job's metric, which suggests a misspelled name. */
bool fedmq_is_metric_unknown(const fedmq_job_run_t *run, const fedmq_outcome_t *outcome);

/* Also false, with the cause logged, if the two are not comparable. `best` may be nullptr. */
bool fedmq_evaluation_is_better(const fedmq_job_run_t *run, json_t *candidate, json_t *best);

typedef struct {
    json_t *evaluation; /* released by the owner */
    uint64_t round;     /* 0 while there is no best model */
} fedmq_best_model_t;

bool fedmq_best_model_load(fedmq_best_model_t *self, fedmq_job_run_t *run, fedmq_error_t *err);

/* A secure sum has no per-site values, so it is comparable only with a sum over the same sites.
 * Targets those sites if all are available. The caller frees the list, which may be nullptr. */
fedmq_sites_t *fedmq_best_model_select_targets(const fedmq_best_model_t *self, fedmq_job_run_t *run,
                                               fedmq_request_t *request);

/* Saves `model` if `outcome` is the best evaluation so far. */
bool fedmq_best_model_offer(fedmq_best_model_t *self, fedmq_job_run_t *run, fedmq_model_t *model,
                            const fedmq_outcome_t *outcome, fedmq_error_t *err);

/* Fails if the completed job has a metric and no best model. */
bool fedmq_best_model_check_exists(const fedmq_best_model_t *self, const fedmq_settings_t *settings,
                                   fedmq_error_t *err);

/* True if the last `patience` evaluations up to `round` brought no improvement. */
bool fedmq_best_model_is_stale(const fedmq_best_model_t *self, const fedmq_settings_t *settings,
                               uint64_t round);
