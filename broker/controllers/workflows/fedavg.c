/* Federated averaging: in each round the sites train the model, and the job's rules aggregate their
 * updates into the next model. */
#include "broker/controllers/workflow.h"

#include "broker/controllers/best_model.h"

#include <inttypes.h>

/* An empty model whose round is the last that was evaluated. */
#define MARKER_NAME "evaluated"

typedef struct {
    fedmq_job_run_t *run;
    fedmq_model_t *full_model;
    fedmq_model_t *trainable; /* the tensors that sites receive; by default all */
    fedmq_best_model_t best;
    uint64_t evaluated_round; /* by an earlier run */
} fedavg_t;

/* Always selected from `full_model`, so that its id is the same after a restart. */
static bool select_trainable(fedavg_t *self, fedmq_error_t *err)
{
    const fedmq_texts_t *patterns = &self->run->settings->trainable;
    fedmq_model_release(&self->trainable);
    self->trainable = patterns->count ? fedmq_model_select(self->full_model, patterns->items,
                                                           patterns->count, err)
                                      : fedmq_model_retain(self->full_model);
    return self->trainable != nullptr;
}

/* Evaluating again after a restart would make the sites discard the updates trained since. */
static bool mark_evaluated(fedavg_t *self, uint64_t round, fedmq_save_mode_t mode,
                           fedmq_error_t *err)
{
    fedmq_controller_t *controller = self->run->controller;
    FEDMQ_AUTO(fedmq_params_release) fedmq_params_t *no_params = fedmq_params_new(nullptr, 0, err);
    FEDMQ_AUTO(fedmq_model_release)
    fedmq_model_t *marker =
        no_params ? fedmq_put_model(controller, no_params, round, nullptr, err) : nullptr;
    fedmq_save_t options = {.mode = mode, .name = MARKER_NAME};
    return marker && fedmq_save_model(controller, marker, &options, err);
}

/* A marker ahead of the checkpoint belongs to a lost model, and must not match its replacement. */
static bool load_evaluated_round(fedavg_t *self, fedmq_error_t *err)
{
    fedmq_model_t *marker = fedmq_load_named_model(self->run->controller, MARKER_NAME, err);
    if (!marker)
        return err->code == FEDMQ_NOT_FOUND;
    uint64_t marked_round = fedmq_model_round(marker),
             saved_round = fedmq_model_round(self->full_model);
    fedmq_model_release(&marker);
    self->evaluated_round = marked_round == saved_round ? saved_round : 0;
    return marked_round <= saved_round || mark_evaluated(self, 0, FEDMQ_SAVE_NOW, err);
}

static bool load_state(fedavg_t *self, fedmq_error_t *err)
{
    self->full_model = fedmq_load_model(self->run->controller, nullptr, err);
    return self->full_model && select_trainable(self, err) &&
           fedmq_best_model_load(&self->best, self->run, err) &&
           (!self->run->settings->evaluate_every || load_evaluated_round(self, err));
}

static bool train_round(fedavg_t *self, uint64_t round, fedmq_error_t *err)
{
    const fedmq_settings_t *settings = self->run->settings;
    fedmq_model_t **model = &self->trainable;
    bool has_variates = settings->features & FEDMQ_FEATURE_SCAFFOLD;
    if (has_variates && !fedmq_replace_model(model, fedmq_model_with_control(*model, err)))
        return false;
    fedmq_request_t request = fedmq_run_make_request(self->run, "train", *model, round);
    request.aggregate = FEDMQ_AGGREGATE_MEAN;
    request.reproducible = settings->reproducible;
    if (!fedmq_run_train_round(self->run, fedmq_broadcast_model, request, model, err) ||
        (has_variates && !fedmq_replace_model(model, fedmq_model_without_control(*model, err))))
        return false;
    fedmq_model_t *merged = settings->trainable.count
                                ? fedmq_model_merge(self->full_model, *model, err)
                                : fedmq_model_retain(*model);
    return fedmq_replace_model(&self->full_model, merged) &&
           fedmq_run_save_checkpoint(self->run, merged, err) && select_trainable(self, err);
}

/* On all sites, not only those that trained, so that evaluations are comparable. */
static bool evaluate_if_due(fedavg_t *self, uint64_t round, fedmq_error_t *err)
{
    uint64_t every = self->run->settings->evaluate_every;
    if (!every || round == self->evaluated_round || round == 0 ||
        (round % every != 0 && round != self->run->settings->rounds))
        return true;
    fedmq_request_t request = fedmq_run_make_request(self->run, "evaluate", self->trainable, round);
    request.metrics_only = true;
    FEDMQ_AUTO(fedmq_sites_destroy)
    fedmq_sites_t *targets = fedmq_best_model_select_targets(&self->best, self->run, &request);
    FEDMQ_AUTO(fedmq_outcome_destroy)
    fedmq_outcome_t *outcome =
        fedmq_run_execute_task(self->run, fedmq_broadcast_model, request, 0, err);
    return (outcome &&
            fedmq_best_model_offer(&self->best, self->run, self->full_model, outcome, err) &&
            mark_evaluated(self, round, FEDMQ_SAVE_BACKGROUND, err)) ||
           fedmq_wrap(err, "evaluating round %" PRIu64, round);
}

/* A round is saved before it is evaluated, so a resumed run may begin with an evaluation. */
static bool run_rounds(fedavg_t *self, fedmq_error_t *err)
{
    const fedmq_settings_t *settings = self->run->settings;
    for (uint64_t round = fedmq_model_round(self->full_model);; round++) {
        if (!evaluate_if_due(self, round, err))
            return false;
        if (round >= settings->rounds)
            return true;
        if (fedmq_best_model_is_stale(&self->best, settings, round)) {
            fedmq_run_log(self->run, FEDMQ_LOG_INFO,
                          "stopping early: nothing better since round %" PRIu64, self->best.round);
            return true;
        }
        if (train_round(self, round + 1, err))
            continue;
        if (err->code == FEDMQ_BUDGET_SPENT)
            fedmq_run_log(self->run, FEDMQ_LOG_INFO, "stopping before %s", err->text);
        return err->code == FEDMQ_BUDGET_SPENT;
    }
}

bool fedmq_fedavg_run(fedmq_job_run_t *run, fedmq_error_t *err)
{
    fedavg_t self = {.run = run};
    bool ok = load_state(&self, err) && run_rounds(&self, err) &&
              fedmq_best_model_check_exists(&self.best, run->settings, err);
    json_decref(self.best.evaluation);
    fedmq_model_release(&self.trainable);
    fedmq_model_release(&self.full_model);
    return ok;
}

const fedmq_workflow_t fedmq_workflow_fedavg = {
    .descriptor = {"fedavg", .features = FEDMQ_FEATURE_FEDAVG | FEDMQ_FEATURE_AGGREGATION},
    .shared_keys = FEDMQ_SHARED_KEYS(FEDMQ_AVERAGING_KEYS, "allow_empty_model", "aggregator",
                                     "optimizer", "privacy", "secure_aggregation"),
    .run = fedmq_fedavg_run,
};
