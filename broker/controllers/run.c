#include "broker/controllers/run.h"

#include "common/round_seed.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

void fedmq_run_begin(fedmq_job_run_t *self, fedmq_controller_t *controller)
{
    const fedmq_settings_t *settings = self->settings;
    const char *key = "secure_aggregation";
    json_auto_t *subset = json_pack("{sO*}", key, json_object_get(settings->rules.json, key));
    self->controller = controller;
    self->secure_rules = settings->rules.secure.threshold ? fedmq_json_format(subset) : nullptr;
    self->config = settings->config ? fedmq_json_format(settings->config) : nullptr;
}

void fedmq_run_end(fedmq_job_run_t *self)
{
    free(self->config);
    free(self->error_detail);
    free(self->rules);
    free(self->site_rules);
    free(self->secure_rules);
    free(self->pinned_sites.names);
    free(self->pinned_sites.sampled_names);
    fedmq_params_release(&self->pinned_sites.saved);
}

void fedmq_run_log(const fedmq_job_run_t *self, fedmq_level_t level, const char *format, ...)
{
    char line[1024];
    int length = snprintf(line, sizeof line, "job %s: ", self->settings->name);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line + length, sizeof line - (size_t)length, format, arguments);
    va_end(arguments);
    if (self->options->log)
        self->options->log(level, line, self->options->user);
}

fedmq_request_t fedmq_run_make_request(const fedmq_job_run_t *self, const char *task,
                                       fedmq_model_t *model, uint64_t round)
{
    fedmq_request_t request = fedmq_request(task, model);
    request.round = round;
    request.config = self->config;
    request.rules = self->secure_rules;
    request.timeout_ms = self->settings->round_timeout_ms;
    request.site_timeout_ms = self->settings->site_timeout_ms;
    request.max_weight = self->settings->max_weight;
    return request;
}

/* The default is at least that of the planned round size, so it does not fall as sites leave. */
size_t fedmq_get_quorum(const fedmq_settings_t *settings, size_t selected_count)
{
    size_t size = FEDMQ_MAX(selected_count, fedmq_settings_get_round_size(settings));
    if (settings->quorum == FEDMQ_QUORUM_ALL || (!settings->quorum && settings->reproducible))
        return size;
    size_t quorum = settings->quorum ? settings->quorum : size / 2 + 1;
    return FEDMQ_MAX(quorum, settings->rules.secure.threshold);
}

/* Waits for `expected_count` sites. After the timeout, `quorum` sites suffice. */
static fedmq_sites_t *wait_for_quorum(fedmq_job_run_t *self, size_t expected_count, size_t quorum,
                                      uint64_t timeout_ms, fedmq_error_t *err)
{
    fedmq_sites_t *sites = fedmq_wait_for_sites(self->controller, expected_count, timeout_ms, err);
    if (sites || err->code != FEDMQ_TIMED_OUT)
        return sites;
    sites = fedmq_wait_for_sites(self->controller, 0, 0, err);
    if (sites && sites->site_count < quorum) {
        fedmq_fail(
            err, FEDMQ_JOB_FAILED,
            "after %g s of waiting, the sites connected (%zu) are fewer than the quorum (%zu)",
            (double)timeout_ms / 1e3, sites->site_count, quorum);
        fedmq_sites_destroy(&sites);
    }
    return sites;
}

/* The site counts in the rules are the job's, independent of the sites of a round. */
static void serialize_rules(fedmq_job_run_t *self)
{
    const fedmq_settings_t *settings = self->settings;
    json_auto_t *rules = json_deep_copy(settings->rules.json);
    if (settings->features & FEDMQ_FEATURE_SCAFFOLD)
        json_object_set_new(json_object_get(rules, "aggregator"), "sites",
                            json_integer((json_int_t)self->pinned_sites.count));
    if (fedmq_rules_are_private(&settings->rules) && !settings->rules.privacy.sites)
        json_object_set_new(json_object_get(rules, "privacy"), "sites",
                            json_integer((json_int_t)settings->sites_per_round));
    self->rules = json_object_size(rules) ? fedmq_json_format(rules) : nullptr;
    json_object_del(rules, "optimizer");
    self->site_rules = json_object_size(rules) ? fedmq_json_format(rules) : nullptr;
}

/* A new job waits for min_sites without a timeout. A resumed job may have lost a site permanently,
 * and waits at most site_timeout. */
bool fedmq_run_wait_for_sites(fedmq_job_run_t *self, const fedmq_model_t *model, fedmq_error_t *err)
{
    if (self->has_waited_for_sites)
        return true;
    const fedmq_settings_t *settings = self->settings;
    bool is_new = fedmq_model_round(model) == 0;
    size_t quorum = fedmq_get_quorum(settings, 0), awaited_count = settings->min_sites;
    /* A resumed job waits for no more sites than are still enrolled, except to reach the quorum. */
    if (!is_new)
        awaited_count = FEDMQ_MIN(awaited_count, FEDMQ_MAX(self->enrolled_site_count, quorum));
    fedmq_run_log(self, FEDMQ_LOG_INFO, "waiting for %zu site%s", awaited_count,
                  awaited_count == 1 ? "" : "s");
    FEDMQ_AUTO(fedmq_sites_destroy)
    fedmq_sites_t *sites =
        wait_for_quorum(self, awaited_count, quorum, is_new ? 0 : settings->site_timeout_ms, err);
    if (!sites)
        return false;
    if (sites->site_count < settings->min_sites)
        fedmq_run_log(self, FEDMQ_LOG_WARNING, "going on with %zu of its %" PRIu64 " sites",
                      sites->site_count, settings->min_sites);
    bool is_pinned = settings->features & FEDMQ_FEATURE_SCAFFOLD ||
                     (settings->reproducible && !settings->order.count);
    fedmq_features_t features = settings->features | (sites->leaf_count ? FEDMQ_FEATURE_TIERS : 0);
    if (is_pinned && !(fedmq_features_check(features, &settings->rules, nullptr, err) &&
                       fedmq_pinned_sites_load(&self->pinned_sites, self->controller, sites, err)))
        return false;
    serialize_rules(self);
    return self->has_waited_for_sites = true;
}

/* With fewer sites than the quorum, waits for more as long as for a selected site. */
static fedmq_sites_t *sample_sites(fedmq_job_run_t *self, size_t count, uint64_t seed,
                                   fedmq_error_t *err)
{
    const fedmq_settings_t *settings = self->settings;
    size_t quorum = fedmq_get_quorum(settings, 0);
    uint64_t timeout_ms = settings->site_timeout_ms;
    if (!timeout_ms || (settings->round_timeout_ms && settings->round_timeout_ms < timeout_ms))
        timeout_ms = settings->round_timeout_ms;
    for (;;) {
        fedmq_sites_t *sites = fedmq_sample_sites(self->controller, count, seed, err);
        if (!sites || sites->site_count >= quorum)
            return sites;
        fedmq_run_log(self, FEDMQ_LOG_WARNING,
                      "the sites left (%zu) are fewer than the quorum (%zu); waiting",
                      sites->site_count, quorum);
        fedmq_sites_destroy(&sites);
        sites = wait_for_quorum(self, quorum, quorum, timeout_ms, err);
        if (!sites)
            return nullptr;
        fedmq_sites_destroy(&sites);
    }
}

/* The caller frees *sampled, which owns the targets if they were sampled. */
static bool choose_targets(fedmq_job_run_t *self, fedmq_request_t *request, size_t count,
                           fedmq_sites_t **sampled, fedmq_error_t *err)
{
    const fedmq_settings_t *settings = self->settings;
    if (!fedmq_run_wait_for_sites(self, request->model, err))
        return false;
    uint64_t seed = fedmq_derive_round_seed(settings->seed, request->round);
    if (settings->order.count) {
        request->targets = settings->order.items;
        request->target_count = settings->order.count;
    } else if (self->pinned_sites.saved && settings->reproducible) {
        fedmq_pinned_sites_sample(&self->pinned_sites, count, seed, request);
    } else if (!request->targets) {
        *sampled = sample_sites(self, count, seed, err);
        if (!*sampled)
            return false;
        request->targets = (*sampled)->names;
        request->target_count = (*sampled)->count;
        self->has_leaves = (*sampled)->leaf_count > 0;
    }
    request->quorum =
        fedmq_get_quorum(settings, *sampled ? (*sampled)->site_count : request->target_count);
    return true;
}

fedmq_outcome_t *fedmq_run_execute_task(fedmq_job_run_t *self, fedmq_pattern_fn *pattern,
                                        fedmq_request_t request, size_t site_count,
                                        fedmq_error_t *err)
{
    FEDMQ_AUTO(fedmq_sites_destroy) fedmq_sites_t *sampled = nullptr;
    if (!choose_targets(self, &request, site_count, &sampled, err))
        return nullptr;
    fedmq_outcome_t *outcome = pattern(self->controller, &request, err);
    if (outcome && outcome->error) {
        fedmq_fail(err, FEDMQ_JOB_FAILED, "%s", outcome->error_cause);
        free(self->error_detail);
        self->error_detail = fedmq_strdup(outcome->error_detail);
        fedmq_outcome_destroy(&outcome);
    }
    return outcome;
}

bool fedmq_run_train_round(fedmq_job_run_t *self, fedmq_pattern_fn *pattern,
                           fedmq_request_t request, fedmq_model_t **model, fedmq_error_t *err)
{
    if (!fedmq_run_wait_for_sites(self, request.model, err))
        return fedmq_wrap(err, "round %" PRIu64, request.round);
    request.rules = self->rules;
    FEDMQ_AUTO(fedmq_outcome_destroy)
    fedmq_outcome_t *outcome =
        fedmq_run_execute_task(self, pattern, request, self->settings->sites_per_round, err);
    if (!outcome || !(outcome->model || fedmq_fail(err, FEDMQ_JOB_FAILED, "no site sent a model")))
        return fedmq_wrap(err, "round %" PRIu64, request.round);
    return fedmq_replace_model(model, fedmq_model_retain(outcome->model));
}

bool fedmq_run_save_checkpoint(fedmq_job_run_t *self, fedmq_model_t *model, fedmq_error_t *err)
{
    uint64_t every = self->settings->checkpoint_every;
    bool is_due = every && fedmq_model_round(model) % every == 0;
    fedmq_save_t options = {.mode = is_due ? FEDMQ_SAVE_BACKGROUND : FEDMQ_SAVE_AT_END};
    return fedmq_save_model(self->controller, model, &options, err);
}

bool fedmq_replace_model(fedmq_model_t **model, fedmq_model_t *replacement)
{
    fedmq_model_release(model);
    *model = replacement;
    return replacement != nullptr;
}

bool fedmq_save_bytes(fedmq_controller_t *controller, const char *name, const char *tensor_name,
                      void *data, uint64_t byte_count, fedmq_error_t *err)
{
    fedmq_tensor_t tensor = {tensor_name, FEDMQ_U8, .rank = 1, .shape = &byte_count, .data = data};
    FEDMQ_AUTO(fedmq_params_release) fedmq_params_t *params = fedmq_params_new(&tensor, 1, err);
    FEDMQ_AUTO(fedmq_model_release)
    fedmq_model_t *model = params ? fedmq_put_model(controller, params, 0, nullptr, err) : nullptr;
    fedmq_save_t options = {.mode = FEDMQ_SAVE_NOW, .name = name};
    return model && fedmq_save_model(controller, model, &options, err);
}

fedmq_params_t *fedmq_load_params(fedmq_controller_t *controller, const char *name,
                                  fedmq_error_t *err)
{
    FEDMQ_AUTO(fedmq_model_release)
    fedmq_model_t *model = fedmq_load_named_model(controller, name, err);
    return model ? fedmq_model_params(model, err) : nullptr;
}
