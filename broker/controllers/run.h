/* Site selection, quorums and checkpoints for the built-in workflows. A run lasts until the job
 * ends or the controller's connection is lost. */
#pragma once

#include "broker/controllers/settings.h"

#include <fedmq.h>

/* A fixed set of sites, for a job whose rounds must not depend on which sites are connected. */
typedef struct {
    size_t count;
    const char **names, **sampled_names; /* both point into `saved` */
    fedmq_params_t *saved;               /* nullptr unless the sites are pinned */
} fedmq_pinned_sites_t;

/* Loads the job's saved set. A job without one first saves `connected`. */
bool fedmq_pinned_sites_load(fedmq_pinned_sites_t *self, fedmq_controller_t *controller,
                             const fedmq_sites_t *connected, fedmq_error_t *err);

/* Sets the targets of `request` to `count` sites (0: all), in order, which depend only on `seed`.
 * They are valid until the next call. */
void fedmq_pinned_sites_sample(fedmq_pinned_sites_t *self, size_t count, uint64_t seed,
                               fedmq_request_t *request);

typedef struct {
    fedmq_controller_t *controller;
    const fedmq_settings_t *settings;
    const fedmq_options_t *options;
    size_t enrolled_site_count; /* see fedmq_builtin_run */
    char *rules;                /* set by fedmq_run_wait_for_sites */
    char *site_rules;           /* the subset for a task that is not aggregated */
    char *secure_rules;         /* the subset for an evaluation */
    bool has_leaves;            /* among the targets of the latest task */
    /* Private */
    char *config;
    bool has_waited_for_sites;
    fedmq_pinned_sites_t pinned_sites; /* with reproducible or scaffold */
    char *error_detail;                /* of the last failed task; not for sites */
} fedmq_job_run_t;

/* The caller sets `settings`, `options` and `enrolled_site_count`, and zeroes the rest. */
void fedmq_run_begin(fedmq_job_run_t *self, fedmq_controller_t *controller);
void fedmq_run_end(fedmq_job_run_t *self);

/* The minimum number of results of a round with `selected_count` sites; 0: the planned size. */
size_t fedmq_get_quorum(const fedmq_settings_t *settings, size_t selected_count);

/* A request with the job's config, timeouts and limits. */
fedmq_request_t fedmq_run_make_request(const fedmq_job_run_t *self, const char *task,
                                       fedmq_model_t *model, uint64_t round);

/* Waits for the job's sites, once per run. */
bool fedmq_run_wait_for_sites(fedmq_job_run_t *self, const fedmq_model_t *model,
                              fedmq_error_t *err);

typedef fedmq_outcome_t *fedmq_pattern_fn(fedmq_controller_t *, const fedmq_request_t *,
                                          fedmq_error_t *);

/* Sends `request` to its own targets, or else to `site_count` sampled sites (0: all). `pattern` is
 * fedmq_broadcast_model or fedmq_relay_model. Fails unless a quorum of results is accepted. */
fedmq_outcome_t *fedmq_run_execute_task(fedmq_job_run_t *self, fedmq_pattern_fn *pattern,
                                        fedmq_request_t request, size_t site_count,
                                        fedmq_error_t *err);

/* As fedmq_run_execute_task, for a training round whose result replaces *model. */
bool fedmq_run_train_round(fedmq_job_run_t *self, fedmq_pattern_fn *pattern,
                           fedmq_request_t request, fedmq_model_t **model, fedmq_error_t *err);

/* Call after every round: a `model` that is not due is still saved if it is the job's last. */
bool fedmq_run_save_checkpoint(fedmq_job_run_t *self, fedmq_model_t *model, fedmq_error_t *err);

/* Logs the message after the job's name. */
void fedmq_run_log(const fedmq_job_run_t *self, fedmq_level_t level, const char *format, ...)
    FEDMQ_PRINTF(3);

/* Releases *model, and stores `replacement` there. False if that is nullptr. */
bool fedmq_replace_model(fedmq_model_t **model, fedmq_model_t *replacement);

/* Durably saves a workflow's own state, as the model `name` with one U8 tensor. */
bool fedmq_save_bytes(fedmq_controller_t *controller, const char *name, const char *tensor_name,
                      void *data, uint64_t byte_count, fedmq_error_t *err);

/* The values of the saved model `name`. Fails with FEDMQ_NOT_FOUND if there is none. */
fedmq_params_t *fedmq_load_params(fedmq_controller_t *controller, const char *name,
                                  fedmq_error_t *err);
