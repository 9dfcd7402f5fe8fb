#include "broker/controllers/controllers.h"

#include "broker/controllers/workflow.h"
#include "broker/rules/model_check.h"
#include "broker/rules/structure.h"

/* These conflict with tiers only when a leaf actually joins the job. */
constexpr fedmq_features_t CHECKED_AT_RUN_TIME = FEDMQ_FEATURE_CYCLIC | FEDMQ_FEATURE_COLLECTIVE |
                                                 FEDMQ_FEATURE_REPRODUCIBLE |
                                                 FEDMQ_FEATURE_EMPTY_MODEL;

static bool check_leaf(const fedmq_settings_t *settings, const char *leaf, fedmq_error_t *err)
{
    bool may_join = settings->sites.count == 0;
    for (size_t i = 0; i < settings->sites.count; i++)
        may_join |= strcmp(settings->sites.items[i], leaf) == 0;
    fedmq_features_t features = (settings->features & ~CHECKED_AT_RUN_TIME) | FEDMQ_FEATURE_TIERS;
    return !may_join || fedmq_features_check(features, &settings->rules, nullptr, err) ||
           fedmq_wrap(err, "%s is a leaf (to exclude it, list the other sites under sites)", leaf);
}

bool fedmq_builtin_check(const char *settings, const char *const *leaves, size_t leaf_count,
                         fedmq_error_t *err)
{
    FEDMQ_AUTO(fedmq_settings_clear) fedmq_settings_t parsed;
    bool ok = fedmq_settings_parse(&parsed, settings, err);
    for (size_t i = 0; ok && i < leaf_count; i++)
        ok = check_leaf(&parsed, leaves[i], err);
    return ok;
}

/* A `trainable` that matches nothing is reported when the job starts. */
bool fedmq_builtin_check_model(const char *settings, fedmq_params_t *model, fedmq_error_t *err)
{
    FEDMQ_AUTO(fedmq_settings_clear) fedmq_settings_t parsed;
    if (!fedmq_settings_parse(&parsed, settings, err))
        return false;
    bool adds_deltas = parsed.features & FEDMQ_FEATURE_APPLY;
    if (!fedmq_rules_find_extrapolating(&parsed.rules, adds_deltas))
        return true;
    fedmq_texts_t patterns = parsed.trainable;
    FEDMQ_AUTO(fedmq_params_release)
    fedmq_params_t *trained =
        patterns.count
            ? fedmq_params_select(model, patterns.items, patterns.count, &(fedmq_error_t){})
            : fedmq_params_retain(model);
    if (!trained)
        return true;
    fedmq_rules_find_masks(&parsed.rules, trained);
    return fedmq_rules_check_model(&parsed.rules, &(fedmq_snapshot_t){.params = trained},
                                   adds_deltas, err);
}

/* Every site receives `err`, so an individual site's error belongs in `error_detail`. */
static void report_failure(const fedmq_job_run_t *run, const fedmq_error_t *err)
{
    if (err->code == FEDMQ_INTERRUPTED || err->code == FEDMQ_RESTARTED)
        return;
    FEDMQ_AUTO_FREE char *private_text =
        run->error_detail ? fedmq_format("%s; %s", err->text, run->error_detail) : nullptr;
    fedmq_controller_fail(run->controller, err->text, private_text);
}

static bool run_workflow(fedmq_controller_t *controller, void *user, fedmq_error_t *err)
{
    FEDMQ_AUTO(fedmq_run_end) fedmq_job_run_t run = *(const fedmq_job_run_t *)user;
    fedmq_run_begin(&run, controller);
    bool ok = run.settings->builtin->run(&run, err);
    if (!ok)
        report_failure(&run, err);
    return ok;
}

bool fedmq_builtin_run(const char *settings, const fedmq_options_t *options,
                       size_t enrolled_site_count, fedmq_error_t *err)
{
    FEDMQ_AUTO(fedmq_settings_clear) fedmq_settings_t parsed;
    if (!fedmq_settings_parse(&parsed, settings, err))
        return false;
    fedmq_options_t job_options = *options;
    job_options.job = parsed.name;
    fedmq_job_run_t initial_run = {
        .settings = &parsed, .options = options, .enrolled_site_count = enrolled_site_count};
    fedmq_flow_t flow = {.run = run_workflow,
                         .user = &initial_run,
                         .ignore_result_error = true,
                         .allow_empty_model = parsed.allow_empty_model};
    return fedmq_controller_run(&job_options, &flow, err);
}
