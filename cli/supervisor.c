#include "cli/supervisor.h"

#include "cli/existing_job.h"
#include "cli/report.h"
#include "common/alloc.h"
#include "common/log.h"
#include "common/thread.h"

#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

enum {
    CONNECT_TIMEOUT_MS = 24 * 3600 * 1000, /* the broker may first have large models to load */
    POLL_INTERVAL_US = 100 * 1000,
};

typedef enum { NO_JOB, SUBMIT, RESUME, CONTINUE } start_action_t;

typedef struct {
    fedmq_job_file_t *job;
    start_action_t start_action;
    bool exits_when_done;
    json_t *ended_jobs; /* a set of the job names not to wait for */
    atomic_bool has_broker_stopped;
    bool has_seen_end;
    fedmq_error_t failure; /* the first failure, or FEDMQ_OK */
} supervisor_t;

static _Atomic(fedmq_broker_t *) running_broker;

static void log_earlier_end(const fedmq_job_record_t *record)
{
    fedmq_log(FEDMQ_LOG_INFO, "job %s had already %s before this start, and does not run again",
              record->name,
              record->state == FEDMQ_STATE_ABORTED ? "been aborted"
                                                   : fedmq_get_job_state_name(record->state));
}

/* An aborted job stays aborted: a restart must not undo an operator's decision. */
static bool plan_job(supervisor_t *self, fedmq_store_t *store, const char *directory,
                     const fedmq_job_record_t *records, size_t count, fedmq_error_t *err)
{
    const char *name = self->job->settings.name;
    const fedmq_job_record_t *record = records;
    while (record < records + count && strcmp(record->name, name) != 0)
        record++;
    if (record == records + count) {
        self->start_action = SUBMIT;
        return fedmq_store_check_name_unused(store, name, err) &&
               fedmq_job_file_load_models(self->job, err);
    }
    self->start_action = record->state == FEDMQ_STATE_FAILED ? RESUME : CONTINUE;
    if (!fedmq_check_existing_job(store, directory, record, self->job, err))
        return false;
    if (record->state == FEDMQ_STATE_FINISHED || record->state == FEDMQ_STATE_ABORTED)
        log_earlier_end(record);
    return true;
}

/* Jobs that ended before this start affect the exit code only if no job is running, so that
 * repeating the command gives the same exit code. */
static void record_earlier_jobs(supervisor_t *self, const fedmq_job_record_t *records, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (records[i].state != FEDMQ_STATE_RUNNING)
            json_object_set(self->ended_jobs, records[i].name, json_null());
    if (json_object_size(self->ended_jobs) < count)
        return;
    json_object_clear(self->ended_jobs);
    for (size_t i = 0; self->exits_when_done && !self->job->settings.name && i < count; i++)
        log_earlier_end(&records[i]);
}

static bool plan_start(supervisor_t *self, const char *directory, fedmq_error_t *err)
{
    FEDMQ_AUTO(fedmq_store_close) auto store = fedmq_store_open(directory, err);
    size_t count = 0;
    fedmq_job_record_t *records = store ? fedmq_store_load_jobs(store, &count, err) : nullptr;
    if (records)
        record_earlier_jobs(self, records, count);
    bool ok = records &&
              (!self->job->settings.name || plan_job(self, store, directory, records, count, err));
    fedmq_store_free_records(records, count);
    return ok;
}

static void record_failure(supervisor_t *self, const fedmq_error_t *err)
{
    if (self->failure.code == FEDMQ_OK && err->code != FEDMQ_INTERRUPTED)
        self->failure = *err;
}

/* Returns true once the job has ended, successfully or not. */
static bool wait_for_job(supervisor_t *self, fedmq_admin_t *admin, const char *name,
                         bool shows_table, fedmq_error_t *err)
{
    json_t *evaluations = shows_table ? json_object() : nullptr;
    bool has_finished =
        fedmq_admin_history(admin, name, true, fedmq_collect_evaluation, evaluations, err);
    fedmq_print_evaluations(evaluations);
    if (!has_finished)
        record_failure(self, err);
    return has_finished || err->code == FEDMQ_JOB_FAILED;
}

/* Also waits for jobs that are submitted meanwhile, and for a first job if there is none. */
static bool wait_for_all_jobs(supervisor_t *self, fedmq_admin_t *admin, fedmq_error_t *err)
{
    for (;;) {
        FEDMQ_AUTO_FREE char *text = fedmq_admin_status(admin, nullptr, err);
        if (!text)
            return false;
        json_auto_t *status = json_loads(text, 0, nullptr);
        size_t previous_count = json_object_size(self->ended_jobs);
        const json_t *jobs = json_object_get(status, "jobs");
        for (size_t i = 0; i < json_array_size(jobs); i++) {
            const char *name = fedmq_get_json_text(json_array_get(jobs, i), "name");
            if (!json_object_get(self->ended_jobs, name) &&
                !wait_for_job(self, admin, name, false, err))
                return false;
            json_object_set(self->ended_jobs, name, json_null());
        }
        if (previous_count && json_object_size(self->ended_jobs) == previous_count)
            return true;
        if (json_object_size(self->ended_jobs) == 0)
            usleep(POLL_INTERVAL_US);
    }
}

static bool supervise_job(supervisor_t *self, fedmq_admin_t *admin, fedmq_error_t *err)
{
    const fedmq_settings_t *job = &self->job->settings;
    if (self->start_action == SUBMIT && !fedmq_job_file_submit(self->job, admin, err))
        return false;
    if (self->start_action == RESUME && !fedmq_admin_resume(admin, job->name, err))
        return false;
    if (!self->exits_when_done)
        return true;
    return self->start_action == NO_JOB
               ? wait_for_all_jobs(self, admin, err)
               : wait_for_job(self, admin, job->name, job->features & FEDMQ_FEATURE_METRICS_ONLY,
                              err);
}

static bool has_broker_stopped(void *user)
{
    supervisor_t *self = user;
    return atomic_load(&self->has_broker_stopped);
}

static void *run_admin(void *user)
{
    supervisor_t *self = user;
    fedmq_options_t options = {.kit = FEDMQ_KIT_IN_PROCESS,
                               .connect_timeout_ms = CONNECT_TIMEOUT_MS,
                               .interrupted = has_broker_stopped,
                               .user = self};
    fedmq_error_t err;
    fedmq_admin_t *admin = fedmq_admin_new(&options, &err);
    bool ok = admin && supervise_job(self, admin, &err);
    fedmq_admin_destroy(&admin);
    self->has_seen_end = ok && self->exits_when_done;
    if (!ok)
        record_failure(self, &err);
    if (!ok || self->exits_when_done)
        fedmq_broker_stop(running_broker);
    return nullptr;
}

static bool run_with_supervisor(supervisor_t *self, fedmq_error_t *err)
{
    pthread_t thread;
    if (!fedmq_thread_start(&thread, "supervisor", run_admin, self, err))
        return false;
    bool ok = fedmq_broker_run(running_broker, err);
    atomic_store(&self->has_broker_stopped, true);
    pthread_join(thread, nullptr);
    if (!ok)
        return false;
    *err = self->failure;
    if (err->code == FEDMQ_OK && self->exits_when_done && !self->has_seen_end)
        fedmq_fail(err, FEDMQ_INTERRUPTED,
                   "stopped before the job had ended; start again to resume");
    return err->code == FEDMQ_OK;
}

static void stop_broker(int)
{
    fedmq_broker_stop(running_broker);
}

/* The signals are unblocked only while the broker exists. An earlier signal stays pending. */
static bool run_until_stopped(supervisor_t *self, const fedmq_broker_settings_t *settings,
                              fedmq_error_t *err)
{
    struct sigaction action = {.sa_handler = stop_broker, .sa_flags = SA_RESTART};
    sigemptyset(&action.sa_mask);
    sigaddset(&action.sa_mask, SIGINT);
    sigaddset(&action.sa_mask, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &action.sa_mask, nullptr);
    fedmq_broker_t *broker = fedmq_broker_new(settings, err);
    if (!broker)
        return false;
    running_broker = broker;
    sigaction(SIGINT, &action, nullptr);
    sigaction(SIGTERM, &action, nullptr);
    pthread_sigmask(SIG_UNBLOCK, &action.sa_mask, nullptr);
    bool ok = run_with_supervisor(self, err);
    pthread_sigmask(SIG_BLOCK, &action.sa_mask, nullptr);
    fedmq_broker_destroy(&broker);
    return ok;
}

bool fedmq_run_broker(const fedmq_broker_settings_t *settings, fedmq_job_file_t *job,
                      bool exits_when_done, fedmq_error_t *err)
{
    json_auto_t *ended_jobs = json_object();
    supervisor_t self = {.job = job, .exits_when_done = exits_when_done, .ended_jobs = ended_jobs};
    return plan_start(&self, settings->directory, err) && run_until_stopped(&self, settings, err);
}
