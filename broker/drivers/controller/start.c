#include "broker/drivers/controller/internal.h"
#include "common/log.h"

static fedmq_site_t *list_connected_sites(const fedmq_job_t *job, size_t *count)
{
    size_t site_count = fedmq_job_get_info(job)->site_count;
    FEDMQ_AUTO_FREE fedmq_job_site_t **sites = fedmq_job_sort_sites(job);
    fedmq_site_t *targets = fedmq_alloc(site_count, sizeof *targets);
    for (size_t i = 0; i < site_count; i++)
        if (fedmq_job_site_get_counts(sites[i]).connected_count > 0)
            targets[(*count)++] = fedmq_job_site_get_info(sites[i])->index;
    return targets;
}

/* A target that is not enrolled cannot connect, so no task waits for it. */
static fedmq_job_site_t *add_target(fedmq_job_t *job, const char *name, fedmq_error_t *err)
{
    const fedmq_job_info_t *info = fedmq_job_get_info(job);
    if (!fedmq_name_check(name, "target", err))
        return nullptr;
    if (info->site_count >= 2 * (size_t)FEDMQ_MAX_SITES)
        return fedmq_reject_null(err, "targets: the job has named too many sites (%zu)",
                                 info->site_count);
    fedmq_job_site_t *site = fedmq_job_find_or_add_site(job, name);
    if (!info->host->transport_ops.is_enrolled(info->host->transport, name)) {
        fedmq_log_rate_limited(FEDMQ_LOG_WARNING,
                               "job %s: the target %s is not a site of this broker",
                               info->record.name, name);
        fedmq_job_site_revoke(site);
    }
    return site;
}

static fedmq_site_t *read_targets(fedmq_job_t *job, fedmq_value_t fields, size_t *count,
                                  fedmq_error_t *err)
{
    if (!fedmq_has_field(fields, "targets"))
        return list_connected_sites(job, count);
    const char **names = fedmq_get_texts(fields, "targets", count);
    fedmq_site_t *targets = fedmq_alloc(*count, sizeof *targets);
    for (size_t i = 0; i < *count; i++) {
        fedmq_job_site_t *site = fedmq_job_find_site(job, names[i]);
        if (!site && !(site = add_target(job, names[i], err))) {
            free(targets);
            return nullptr;
        }
        targets[i] = fedmq_job_site_get_info(site)->index;
    }
    return targets;
}

static fedmq_task_spec_t read_spec(fedmq_value_t fields)
{
    return (fedmq_task_spec_t){
        .options = {.id = fedmq_get_uint(fields, "task"),
                    .pattern = fedmq_get_choice(fields, "pattern", FEDMQ_RELAY),
                    .timeout_ms = fedmq_get_uint(fields, "timeout_ms"),
                    .site_timeout_ms = fedmq_get_uint(fields, "site_timeout_ms"),
                    .min_responses = fedmq_get_uint(fields, "min_responses"),
                    .wait_after_min_ms = fedmq_get_uint(fields, "wait_after_min_ms"),
                    .order = fedmq_get_choice(fields, "order", FEDMQ_ORDER_ANY),
                    .assignment_timeout_ms = fedmq_get_uint(fields, "assignment_timeout_ms"),
                    .result_timeout_ms = fedmq_get_uint(fields, "result_timeout_ms"),
                    .dynamic_targets = fedmq_get_flag(fields, "dynamic_targets")},
        .name = fedmq_get_required_text(fields, "name"),
        .config = fedmq_get_text(fields, "config"),
        .rules = fedmq_get_text(fields, "rules"),
        .round = fedmq_get_uint(fields, "round"),
        .quorum = fedmq_get_uint(fields, "quorum"),
        .max_weight = fedmq_get_number(fields, "max_weight"),
        .is_aggregated = fedmq_get_choice(fields, "aggregate", FEDMQ_AGGREGATE_MEAN),
        .is_reproducible = fedmq_get_flag(fields, "reproducible"),
        .is_metrics_only = fedmq_get_flag(fields, "metrics_only"),
        .ignores_errors = fedmq_get_flag(fields, "ignore_errors"),
        .is_reviewed = fedmq_get_flag(fields, "review"),
        .notifies_responses = fedmq_get_flag(fields, "notify")};
}

static bool open_task(fedmq_job_t *job, fedmq_value_t fields, fedmq_error_t *err)
{
    const fedmq_job_info_t *info = fedmq_job_get_info(job);
    auto input = fedmq_get_uint(fields, "model")
                     ? fedmq_requester_find_handle(info->controller, fields, "model", err)
                     : &(fedmq_handle_t){.model.params = info->host->empty_params};
    if (!input)
        return false;
    fedmq_task_spec_t spec = read_spec(fields);
    spec.input = *input;
    FEDMQ_AUTO_FREE fedmq_site_t *targets =
        read_targets(job, fields, &spec.options.target_count, err);
    spec.options.targets = targets;
    return targets && fedmq_message_check(fields.message, err) && fedmq_task_open(job, &spec, err);
}

void fedmq_handle_start(fedmq_job_t *job, fedmq_value_t fields)
{
    fedmq_error_t err;
    bool is_open = open_task(job, fields, &err);
    if (is_open && !fedmq_get_flag(fields, "confirm"))
        return;
    auto response = fedmq_begin_message(is_open ? "started" : "done");
    fedmq_put_uint(&response, "task", fedmq_get_uint(fields, "task"));
    fedmq_put_error(&response, is_open ? nullptr : &err);
    fedmq_requester_send(fedmq_job_get_info(job)->controller, &response);
}
