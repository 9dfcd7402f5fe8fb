/* A built-in workflow is an ordinary controller, on a thread of the broker's process. */
#include "broker/controllers/controllers.h"
#include "broker/server/internal.h"
#include "common/thread.h"

typedef struct fedmq_workflow_thread {
    const char *settings;
    size_t enrolled_site_count;
    pthread_t thread;
    atomic_bool is_stop_requested, has_returned;
    bool has_finished;
    fedmq_error_t error;
} workflow_thread_t;

static void log_line(fedmq_level_t level, const char *text, void *)
{
    fedmq_log(level, "%s", text);
}

static bool is_stop_requested(void *user)
{
    return atomic_load(&((workflow_thread_t *)user)->is_stop_requested);
}

static void *run_workflow(void *user)
{
    workflow_thread_t *self = user;
    fedmq_options_t options = {.kit = FEDMQ_KIT_IN_PROCESS,
                               .connect_timeout_ms = UINT64_MAX,
                               .log = log_line,
                               .interrupted = is_stop_requested,
                               .user = self};
    self->has_finished =
        fedmq_builtin_run(self->settings, &options, self->enrolled_site_count, &self->error);
    atomic_store(&self->has_returned, true);
    return nullptr;
}

void fedmq_workflow_thread_stop(fedmq_hosted_job_t *job)
{
    if (!job->workflow_thread)
        return;
    atomic_store(&job->workflow_thread->is_stop_requested, true);
    pthread_join(job->workflow_thread->thread, nullptr);
    free(job->workflow_thread);
    job->workflow_thread = nullptr;
}

/* SIZE_MAX if the roster is being changed, or has a leaf, which may have any number of sites. */
static size_t count_enrolled_sites(const fedmq_hosted_job_t *job)
{
    if (!STAILQ_EMPTY(&job->broker->roster_queue))
        return SIZE_MAX;
    size_t identity_count, site_count = 0;
    auto roster = fedmq_store_get_identities(job->broker->host.store, &identity_count);
    for (size_t i = 0; i < identity_count; i++) {
        if (job->allowed_sites && !json_object_get(job->allowed_sites, roster[i].name))
            continue;
        if (roster[i].role == FEDMQ_ROLE_LEAF)
            return SIZE_MAX;
        site_count += roster[i].role == FEDMQ_ROLE_SITE;
    }
    return site_count;
}

void fedmq_workflow_thread_start(fedmq_hosted_job_t *job)
{
    fedmq_workflow_thread_stop(job);
    auto self = FEDMQ_NEW(workflow_thread_t, job->info->record.settings,
                          .enrolled_site_count = count_enrolled_sites(job));
    if (fedmq_thread_start(&self->thread, "fedmq-workflow", run_workflow, self, &self->error)) {
        job->workflow_thread = self;
        return;
    }
    fedmq_job_end(job->core, FEDMQ_STATE_FAILED, self->error.text);
    free(self);
}

/* A workflow that failed before it could send "finish" must not leave its job running. */
void fedmq_workflow_thread_reap(fedmq_hosted_job_t *job)
{
    workflow_thread_t *self = job->workflow_thread;
    if (!self || !atomic_load(&self->has_returned))
        return;
    if (!self->has_finished && self->error.code != FEDMQ_INTERRUPTED)
        fedmq_job_end(job->core, FEDMQ_STATE_FAILED, self->error.text);
    fedmq_workflow_thread_stop(job);
}
