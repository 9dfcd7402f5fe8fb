#include "broker/controllers/best_model.h"

#define SAVED_NAME "best"
#define METRIC_KEY "best_metric"
#define VALUE_KEY "best_value"

/* A JSON array in a separate model, which keeps the sites' names and values out of `best`. It holds
 * the new and the previous evaluation and is saved first, so one matches `best` after a crash. */
#define EVALUATIONS_NAME "best_evaluation"

static bool save_evaluations(fedmq_job_run_t *run, json_t *newest, json_t *previous,
                             fedmq_error_t *err)
{
    json_auto_t *list = json_pack("[OO*]", newest, previous);
    FEDMQ_AUTO_FREE char *text = json_dumps(list, JSON_COMPACT | JSON_SORT_KEYS);
    return fedmq_save_bytes(run->controller, EVALUATIONS_NAME, "json", text, strlen(text), err);
}

static bool has_equal_field(const json_t *a, const json_t *b, const char *key)
{
    return json_equal(json_object_get(a, key), json_object_get(b, key));
}

/* Adds the saved sites, if any, to an `evaluation` that has only its round and value. */
static bool load_sites(json_t *evaluation, fedmq_job_run_t *run, fedmq_error_t *err)
{
    FEDMQ_AUTO(fedmq_params_release)
    fedmq_params_t *params = fedmq_load_params(run->controller, EVALUATIONS_NAME, err);
    if (!params)
        return err->code == FEDMQ_NOT_FOUND;
    json_auto_t *list =
        json_loadb(fedmq_params_data(params), fedmq_params_bytes(params), 0, nullptr);
    size_t index;
    json_t *saved;
    json_array_foreach (list, index, saved)
        if (has_equal_field(saved, evaluation, "round") &&
            has_equal_field(saved, evaluation, "value"))
            json_object_update_missing(evaluation, saved);
    return true;
}

bool fedmq_best_model_load(fedmq_best_model_t *self, fedmq_job_run_t *run, fedmq_error_t *err)
{
    *self = (fedmq_best_model_t){};
    if (!run->settings->metric)
        return true;
    FEDMQ_AUTO(fedmq_model_release)
    fedmq_model_t *model = fedmq_load_named_model(run->controller, SAVED_NAME, err);
    if (!model)
        return err->code == FEDMQ_NOT_FOUND;
    json_auto_t *metadata = json_loads(fedmq_model_metadata(model), 0, nullptr);
    const char *value = json_string_value(json_object_get(metadata, VALUE_KEY));
    if (!value)
        return true;
    self->round = fedmq_model_round(model);
    self->evaluation =
        json_pack("{sI sf}", "round", (json_int_t)self->round, "value", strtod(value, nullptr));
    return load_sites(self->evaluation, run, err);
}

fedmq_sites_t *fedmq_best_model_select_targets(const fedmq_best_model_t *self, fedmq_job_run_t *run,
                                               fedmq_request_t *request)
{
    const json_t *evaluated = json_object_get(self->evaluation, "sites");
    const json_t *dropped = json_object_get(self->evaluation, "dropped");
    if (!run->settings->rules.secure.threshold || !evaluated)
        return nullptr;
    /* If sampling fails, the task fails with the same cause. */
    fedmq_sites_t *sites = fedmq_sample_sites(run->controller, 0, 0, &(fedmq_error_t){});
    size_t count = 0, evaluated_count = 0;
    for (size_t i = 0; sites && i < sites->count; i++) {
        bool has_evaluated = json_object_get(evaluated, sites->names[i]) != nullptr;
        evaluated_count += has_evaluated;
        if (has_evaluated || json_object_get(dropped, sites->names[i]))
            sites->names[count++] = sites->names[i];
    }
    if (sites && evaluated_count == json_object_size(evaluated)) {
        request->targets = sites->names;
        request->target_count = count;
    }
    return sites;
}

/* Synchronous: if a later checkpoint became durable first, a crash would lose `model`. */
static bool save_best_model(const json_t *evaluation, fedmq_job_run_t *run, fedmq_model_t *model,
                            fedmq_error_t *err)
{
    FEDMQ_AUTO_FREE char *value = fedmq_json_format(json_object_get(evaluation, "value"));
    json_auto_t *metadata =
        json_pack("{ssss}", METRIC_KEY, run->settings->metric, VALUE_KEY, value);
    FEDMQ_AUTO_FREE char *text = fedmq_json_format(metadata);
    fedmq_save_t options = {.mode = FEDMQ_SAVE_NOW, .name = SAVED_NAME, .metadata = text};
    return fedmq_save_model(run->controller, model, &options, err);
}

bool fedmq_best_model_offer(fedmq_best_model_t *self, fedmq_job_run_t *run, fedmq_model_t *model,
                            const fedmq_outcome_t *outcome, fedmq_error_t *err)
{
    const char *metric = run->settings->metric;
    if (!metric)
        return true;
    if (!self->round && fedmq_is_metric_unknown(run, outcome))
        return fedmq_fail(err, FEDMQ_JOB_FAILED,
                          "no site sent the metric \"%s\", by which the best model is chosen",
                          metric);
    json_auto_t *evaluation = fedmq_evaluation_read(run, outcome, fedmq_model_round(model));
    if (!evaluation || !fedmq_evaluation_is_better(run, evaluation, self->evaluation))
        return true;
    json_auto_t *previous = self->evaluation;
    *self = (fedmq_best_model_t){json_incref(evaluation), fedmq_model_round(model)};
    return save_evaluations(run, evaluation, previous, err) &&
           save_best_model(evaluation, run, model, err);
}

bool fedmq_best_model_check_exists(const fedmq_best_model_t *self, const fedmq_settings_t *settings,
                                   fedmq_error_t *err)
{
    return !settings->metric || self->round ||
           fedmq_fail(err, FEDMQ_JOB_FAILED,
                      "there is no best model, since no evaluation had a valid \"%s\"; the "
                      "broker's log has each cause, and the last model is saved",
                      settings->metric);
}

bool fedmq_best_model_is_stale(const fedmq_best_model_t *self, const fedmq_settings_t *settings,
                               uint64_t round)
{
    return settings->patience && self->round && round > self->round &&
           (round - self->round) / settings->evaluate_every >= settings->patience;
}
