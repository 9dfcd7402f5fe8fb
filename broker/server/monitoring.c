/* Updates the statistics that the HTTP server reads, if there is one. */
#include "broker/server/internal.h"
#include "common/clock.h"

/* Summaries of jobs are copied at this interval, and the rest at each event. */
enum { SUMMARY_INTERVAL_MS = 100 };

fedmq_address_t fedmq_broker_get_http_address(const fedmq_broker_settings_t *settings)
{
    if (settings->http.port)
        return settings->http;
    fedmq_address_t address = fedmq_address_is_loopback(&settings->listen)
                                  ? settings->listen
                                  : (fedmq_address_t){.host = "127.0.0.1"};
    address.port = settings->listen.port + 2;
    return address;
}

bool fedmq_monitoring_start(fedmq_broker_t *broker, const fedmq_broker_settings_t *settings,
                            fedmq_error_t *err)
{
    if (!settings->has_http)
        return true;
    fedmq_http_settings_t http = {fedmq_broker_get_http_address(settings), settings->directory,
                                  settings->has_public_metrics};
    broker->stats = fedmq_stats_registry_new();
    broker->http = fedmq_http_new(&http, broker->stats, err);
    return broker->http != nullptr;
}

static void update_summary(const fedmq_hosted_job_t *job)
{
    const fedmq_job_info_t *info = job->info;
    const fedmq_broker_task_t *oldest = fedmq_job_get_next_task(job->core, nullptr);
    fedmq_job_summary_t summary = {
        .state = fedmq_is_job_listed(job) ? fedmq_get_job_state(job) : nullptr,
        .round = info->round,
        .planned_rounds = job->planned_rounds,
        .saved_round = job->saved_round,
        .oldest_task_us = oldest ? fedmq_task_get_info(oldest)->started_us : 0,
        .history_generation = info->has_opened_task ? info->run : 0};
    memcpy(summary.workflow, job->workflow, sizeof summary.workflow);
    if (info->lifecycle == FEDMQ_JOB_ENDED && info->record.error)
        snprintf(summary.error, sizeof summary.error, "%s", info->record.error);
    fedmq_stats_set_summary(job->stats, &summary);
}

void fedmq_monitoring_tick(fedmq_broker_t *broker)
{
    const fedmq_host_t *host = &broker->host;
    if (!broker->stats || host->now_ms < broker->next_stats_ms)
        return;
    broker->next_stats_ms = host->now_ms + SUMMARY_INTERVAL_MS;
    const fedmq_hosted_job_t *job;
    TAILQ_FOREACH (job, &broker->jobs, link)
        update_summary(job);
    fedmq_broker_stats_t stats = {.now_us = fedmq_get_time_us(),
                                  .is_stopping = broker->is_stopping,
                                  .moved_bytes = fedmq_transport_get_moved_bytes(host->transport)};
    fedmq_memory_budget_get_usage(host->memory_budget, &stats.staged_bytes,
                                  &stats.stage_budget_bytes);
    fedmq_stats_update_broker(broker->stats, stats);
}

void fedmq_monitoring_update_site(const fedmq_job_site_t *site)
{
    const fedmq_site_info_t *info = fedmq_job_site_get_info(site);
    fedmq_stats_entry_t *stats = fedmq_get_hosted_job(info->job)->stats;
    if (stats)
        fedmq_stats_set_phase(stats, info->index,
                              info->state == FEDMQ_SITE_CONNECTED ? fedmq_get_site_phase(site)
                              : info->state == FEDMQ_SITE_REMOVED ? FEDMQ_PHASE_REMOVED
                                                                  : FEDMQ_PHASE_DISCONNECTED);
}

/* Returns the task's monitoring_id. */
static uint64_t begin_task(const fedmq_hosted_job_t *job, const fedmq_task_spec_t *spec)
{
    const fedmq_task_options_t *options = &spec->options;
    uint64_t id =
        fedmq_stats_begin_task(job->stats, spec->name, spec->round, options->target_count);
    /* A broadcast also waits for the targets that are disconnected or busy. */
    for (size_t i = 0; options->pattern == FEDMQ_BROADCAST && i < options->target_count; i++) {
        auto site = fedmq_job_site_get_info(job->info->sites[options->targets[i]]);
        if (!site->connection.session || site->assignment)
            fedmq_stats_begin_span(job->stats, id, site->index);
    }
    return id;
}

static void end_span(fedmq_stats_entry_t *stats, uint64_t task_id, const fedmq_response_t *response)
{
    const fedmq_site_info_t *site = fedmq_job_site_get_info(response->site);
    fedmq_result_status_t status = fedmq_response_is_accepted(response) ? FEDMQ_RESULT_ACCEPTED
                                   : response->is_missing               ? FEDMQ_RESULT_MISSING
                                   : response->is_late                  ? FEDMQ_RESULT_LATE
                                                                        : FEDMQ_RESULT_FAILED;
    fedmq_stats_end_span(stats, task_id, site->index, status,
                         status == FEDMQ_RESULT_ACCEPTED ? nullptr : site->exclusion_cause);
}

void fedmq_monitoring_handle_event(const fedmq_hosted_job_t *job, const fedmq_job_event_t *event)
{
    fedmq_job_event_kind_t kind = event->kind;
    const fedmq_task_info_t *task = event->task ? fedmq_task_get_info(event->task) : nullptr;
    /* The history needs `started_us` even without monitoring. */
    if (task && kind == FEDMQ_ON_TASK_OPENED)
        fedmq_task_set_monitoring(event->task, fedmq_get_time_us(),
                                  job->stats ? begin_task(job, &task->spec) : 0);
    if (!job->stats)
        return;
    if (kind == FEDMQ_ON_SITE_ADDED)
        fedmq_stats_add_site(job->stats, fedmq_job_site_get_info(event->site)->name);
    if (kind == FEDMQ_ON_SITE_STATE_CHANGED || kind == FEDMQ_ON_SITE_PHASE_CHANGED)
        fedmq_monitoring_update_site(event->site);
    if (!task)
        return;
    if (kind == FEDMQ_ON_TASK_ASSIGNED)
        fedmq_stats_begin_span(job->stats, task->monitoring_id,
                               fedmq_job_site_get_info(event->site)->index);
    if (kind == FEDMQ_ON_RESPONSE_RECORDED)
        end_span(job->stats, task->monitoring_id, event->response);
    if (kind == FEDMQ_ON_TASK_ENDED || kind == FEDMQ_ON_TASK_INTERRUPTED)
        fedmq_stats_end_task(job->stats, task->monitoring_id,
                             kind == FEDMQ_ON_TASK_ENDED ? fedmq_status_name(task->result.status)
                                                         : "interrupted",
                             task->started_us);
}
