/* Adds jobs to the broker's lists, and removes them. */
#include "broker/server/internal.h"

bool fedmq_check_job_addable(fedmq_broker_t *broker, const char *name, fedmq_error_t *err)
{
    if (zhashx_lookup(broker->jobs_by_name, name))
        return fedmq_fail(
            err, FEDMQ_EXISTS,
            "job %s already exists: use another name, resume that job, or run `fedmq delete %s`",
            name, name);
    if (zhashx_size(broker->jobs_by_name) >= FEDMQ_MAX_JOBS)
        return fedmq_reject(err, "the broker has %d jobs, which is the limit: delete a job",
                            FEDMQ_MAX_JOBS);
    return fedmq_store_check_name_unused(broker->host.store, name, err);
}

static void read_settings(fedmq_hosted_job_t *job, const char *text)
{
    json_auto_t *settings = json_loads(text, 0, nullptr);
    const char *workflow = json_string_value(json_object_get(settings, "workflow"));
    snprintf(job->workflow, sizeof job->workflow, "%s", workflow ? workflow : "fedavg");
    job->planned_rounds = (uint64_t)json_number_value(json_object_get(settings, "rounds"));
    job->min_sites = (uint64_t)json_number_value(json_object_get(settings, "min_sites"));
    const json_t *sites = json_object_get(settings, "sites");
    json_t *allowed = job->allowed_sites = sites ? json_object() : nullptr;
    if (json_is_string(sites))
        json_object_set(allowed, json_string_value(sites), json_true());
    for (size_t i = 0; i < json_array_size(sites); i++)
        json_object_set(allowed, json_string_value(json_array_get(sites, i)), json_true());
}

fedmq_hosted_job_t *fedmq_add_job(fedmq_broker_t *broker, fedmq_job_record_t record,
                                  fedmq_job_lifecycle_t lifecycle)
{
    auto job = FEDMQ_NEW(fedmq_hosted_job_t, broker, .inherited_rho = record.privacy.rho);
    TAILQ_INIT(&job->subscribers);
    if (record.settings)
        read_settings(job, record.settings);
    const fedmq_driver_t *driver = fedmq_find_driver(job->workflow);
    if (!driver)
        driver = fedmq_find_driver(broker->upstream && !record.settings ? "leaf" : "controller");
    job->core = fedmq_job_new(&broker->host, record, lifecycle, driver, job);
    job->info = fedmq_job_get_info(job->core);
    zhashx_insert(broker->jobs_by_name, record.name, job);
    TAILQ_INSERT_TAIL(&broker->jobs, job, link);
    if (broker->stats)
        job->stats = fedmq_stats_add_job(broker->stats, record.name,
                                         fedmq_history_get_path(broker->host.store, record.name));
    return job;
}

void fedmq_set_job_pending(fedmq_hosted_job_t *job, bool is_pending)
{
    if (is_pending && !job->is_pending)
        TAILQ_INSERT_TAIL(&job->broker->pending_jobs, job, pending_link);
    if (!is_pending && job->is_pending)
        TAILQ_REMOVE(&job->broker->pending_jobs, job, pending_link);
    job->is_pending = is_pending;
}

void fedmq_remove_job(fedmq_hosted_job_t *job)
{
    fedmq_workflow_thread_stop(job);
    zhashx_delete(job->broker->jobs_by_name, job->info->record.name);
    TAILQ_REMOVE(&job->broker->jobs, job, link);
    job->broker->is_join_queue_pending = true;
    fedmq_job_end_run(job->core);
    fedmq_job_destroy(&job->core);
    fedmq_set_job_pending(job, false);
    if (job->stats)
        fedmq_stats_remove_job(&job->stats);
    fedmq_checkpoint_queue_clear(job);
    fedmq_history_close(&job->history);
    fedmq_requester_release(&job->abort_requester);
    json_decref(job->allowed_sites);
    free(job->last_contact_ms);
    free(job);
}
