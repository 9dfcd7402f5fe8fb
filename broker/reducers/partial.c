/* A parent's side of tiers: sends a leaf the task's options, and validates its partial sum. It
 * applies to every task, since a leaf can become a target after the task has been opened. Its state
 * is the task's info. */
#include "broker/core/reducer.h"

static bool check_tier_support(const fedmq_task_info_t *info, const fedmq_site_info_t *leaf,
                               fedmq_error_t *err)
{
    return fedmq_features_check(info->features | FEDMQ_FEATURE_TIERS, &info->rules, nullptr, err) ||
           fedmq_wrap(err, "%s is a leaf", leaf->name);
}

static void *create_state(fedmq_broker_task_t *, fedmq_task_info_t *info, fedmq_error_t *err)
{
    fedmq_job_site_t *const *sites = fedmq_job_get_info(info->job)->sites;
    for (size_t i = 0; i < info->spec.options.target_count; i++) {
        auto site = fedmq_job_site_get_info(sites[info->spec.options.targets[i]]);
        if (site->connection.is_leaf && !check_tier_support(info, site, err))
            return nullptr;
    }
    return info;
}

static void send_leaf_options(const fedmq_task_info_t *info, const fedmq_job_site_t *leaf)
{
    const fedmq_task_spec_t *spec = &info->spec;
    uint64_t timeout_ms = spec->options.timeout_ms,
             elapsed_ms = info->host->now_ms - info->opened_ms;
    fedmq_site_counts_t counts = fedmq_job_site_get_counts(leaf);
    fedmq_error_t err;
    auto message = fedmq_begin_message("orders");
    if (!check_tier_support(info, fedmq_job_site_get_info(leaf), &err))
        fedmq_put_error(&message, &err);
    if (timeout_ms > 0)
        fedmq_put_uint(&message, "timeout_ms",
                       timeout_ms > elapsed_ms ? timeout_ms - elapsed_ms : 1);
    fedmq_put_uint(&message, "site_timeout_ms", spec->options.site_timeout_ms);
    fedmq_put_uint(&message, "sites", counts.connected_count + counts.disconnected_count);
    fedmq_put_number(&message, "max_weight", spec->max_weight);
    fedmq_put_flag(&message, "mean", spec->is_aggregated);
    fedmq_put_flag(&message, "metrics_only", spec->is_metrics_only);
    fedmq_put_flag(&message, "ignore_errors", spec->ignores_errors && !spec->is_root_strict);
    fedmq_job_site_send(leaf, &message);
}

static bool open_update(void *state, fedmq_incoming_update_t *update, fedmq_error_t *err)
{
    const fedmq_task_info_t *info = state;
    fedmq_response_t *response = update->response;
    const fedmq_site_info_t *site = fedmq_job_site_get_info(response->site);
    bool has_partial = fedmq_has_field(update->fields, "partial");
    if (!site->connection.is_leaf)
        return !has_partial || fedmq_reject(err, "only a leaf may send a partial");
    if (!check_tier_support(info, site, err))
        return false;
    if (!has_partial || response->is_diff)
        return fedmq_reject(err, "a leaf must send \"partial\", and must not set \"diff\"");
    bool is_aggregated = info->spec.is_aggregated;
    if (!is_aggregated && fedmq_as_count(fedmq_get_field(update->fields, "tensors")) > 0)
        return fedmq_reject(err, "its partial has tensors, but the task is not aggregated");
    response->partial = fedmq_get_partial_metadata(
        update->fields, fedmq_job_site_get_counts(response->site).seen_count, info->spec.max_weight,
        err);
    if (!response->partial ||
        (is_aggregated && !fedmq_totals_check(&response->partial->totals, err)))
        return fedmq_wrap(err, "its partial");
    response->is_unchanged = response->partial->is_unchanged;
    return true;
}

/* Each site that the leaf excluded gets its own response, and is thus reported like any other. */
static void add_excluded_sites(const fedmq_job_event_t *event)
{
    const fedmq_partial_metadata_t *partial = event->response->partial;
    fedmq_job_site_drop_unseen_children(event->site);
    for (size_t i = 0; i < partial->excluded_count; i++) {
        auto site = fedmq_job_site_find_or_add_child(event->site, partial->excluded[i].site);
        fedmq_response_t response = {site, event->response->round, .is_missing = true};
        response.error = fedmq_strdup(partial->excluded[i].cause);
        fedmq_task_add_response(event->task, response);
    }
}

static void handle_event(void *state, const fedmq_job_event_t *event)
{
    if (event->kind == FEDMQ_ON_TASK_ASSIGNED &&
        fedmq_job_site_get_info(event->site)->connection.is_leaf)
        send_leaf_options(state, event->site);
    else if (event->kind == FEDMQ_ON_RESPONSE_RECORDED && event->response->partial &&
             fedmq_response_is_accepted(event->response))
        add_excluded_sites(event);
}

const fedmq_reducer_t fedmq_reducer_partial = {.order = 0,
                                               .create_state = create_state,
                                               .open_update = open_update,
                                               .handle_event = handle_event};
