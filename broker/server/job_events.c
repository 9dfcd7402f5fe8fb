/* The host's reactions to the core's events. */
#include "broker/server/internal.h"

#include <malloc.h>

void fedmq_release_free_memory(fedmq_broker_t *broker)
{
    fedmq_buffer_pool_trim(broker->host.buffer_pool);
    fedmq_buffer_pool_trim(broker->host.state_pool);
    malloc_trim(0);
}

static void on_job_started(fedmq_hosted_job_t *job)
{
    job->broker->is_join_queue_pending = true;
    bool needs_thread = job->info->record.settings && !fedmq_find_driver(job->workflow);
    if (!fedmq_abort_orphaned_job(job) && needs_thread && !job->broker->is_stopping)
        fedmq_workflow_thread_start(job);
}

static void log_job_end(const fedmq_hosted_job_t *job)
{
    const char *name = job->info->record.name;
    FEDMQ_AUTO_FREE fedmq_job_site_t **sites = fedmq_job_sort_sites(job->core);
    for (size_t i = 0; i < job->info->site_count; i++) {
        const fedmq_site_info_t *site = fedmq_job_site_get_info(sites[i]);
        if (site->exclusion_cause)
            fedmq_log(FEDMQ_LOG_WARNING, "job %s: %s was left out %" PRIu64 " time%s, last in %s",
                      name, site->name, site->exclusion_count,
                      site->exclusion_count == 1 ? "" : "s", site->exclusion_cause);
    }
    fedmq_error_t error;
    uint64_t round = job->info->round;
    if (fedmq_job_get_failure(job->core, false, &error))
        fedmq_log(FEDMQ_LOG_ERROR, "%s", error.text);
    else if (job->info->driver->get_phase) /* it has no tasks, and so no rounds */
        fedmq_log(FEDMQ_LOG_INFO, "job %s finished after %" PRIu64 " operations", name, round);
    else
        fedmq_log(FEDMQ_LOG_INFO, "job %s finished after round %" PRIu64, name, round);
}

static void on_job_ended(fedmq_hosted_job_t *job)
{
    fedmq_broker_t *broker = job->broker;
    log_job_end(job);
    job->ended_ms = broker->host.now_ms;
    fedmq_error_t error;
    const fedmq_error_t *failure = fedmq_job_get_failure(job->core, true, &error);
    for (size_t i = 0; i < job->info->site_count; i++) {
        const fedmq_site_info_t *site = fedmq_job_site_get_info(job->info->sites[i]);
        if (site->state == FEDMQ_SITE_DISCONNECTED)
            broker->reconnect_deadline_ms = broker->host.now_ms + FEDMQ_RECONNECT_MS;
        if (site->connection.owner)
            fedmq_client_send_job_end(site->connection.owner, failure);
    }
    if (job->controller)
        fedmq_client_send_job_end(job->controller, fedmq_job_get_failure(job->core, false, &error));
    fedmq_requester_reply(job->abort_requester, job->abort_request, nullptr);
    fedmq_requester_release(&job->abort_requester);
    fedmq_job_history_notify(job);
    fedmq_release_free_memory(broker);
    broker->is_join_queue_pending = true;
}

void fedmq_handle_job_event(const fedmq_job_event_t *event)
{
    fedmq_hosted_job_t *job = fedmq_get_hosted_job(event->job);
    fedmq_monitoring_handle_event(job, event);
    if (event->kind == FEDMQ_ON_TASK_ENDED ||
        (event->kind == FEDMQ_ON_TASK_INTERRUPTED && job->info->lifecycle == FEDMQ_JOB_ENDING))
        fedmq_job_history_append(job, fedmq_task_get_info(event->task));
    if (event->task)
        return;
    switch (event->kind) {
    case FEDMQ_ON_JOB_PENDING:
        fedmq_set_job_pending(job, true);
        break;
    case FEDMQ_ON_JOB_STARTED:
        on_job_started(job);
        break;
    case FEDMQ_ON_JOB_ENDING:
        fedmq_checkpoint_queue_flush(job);
        break;
    case FEDMQ_ON_JOB_ENDED:
        on_job_ended(job);
        break;
    case FEDMQ_ON_RECORD_SAVED:
        for (size_t i = 0; i < job->info->site_count; i++)
            fedmq_receipts_send_budget(fedmq_get_site_client(job->info->sites[i]), job);
        break;
    case FEDMQ_ON_RUN_ENDED:
        fedmq_memory_budget_remove_demand(job->broker->host.memory_budget, job->core);
        break;
    case FEDMQ_ON_TICK:
        fedmq_workflow_thread_reap(job);
        if (job->has_unread_history)
            fedmq_job_history_notify(job);
        [[fallthrough]];
    case FEDMQ_ON_ADVANCE:
        fedmq_checkpoint_queue_advance(job);
        break;
    case FEDMQ_ON_SITE_ADDED:
        job->last_contact_ms = fedmq_grow(job->last_contact_ms, &job->last_contact_capacity,
                                          job->info->site_count, sizeof *job->last_contact_ms);
        break;
    case FEDMQ_ON_SITE_REJECTED:
        fedmq_client_send_job_end(fedmq_get_site_client(event->site), event->error);
        break;
    default:
        break;
    }
}
