/* Moves a job through fedmq_job_lifecycle_t, and writes its record on the way. */
#include "broker/core/internal.h"

typedef struct {
    fedmq_async_work_t work;
    fedmq_job_record_t record;
    fedmq_work_done_fn *done;
} record_write_t;

static bool write_record(fedmq_async_work_t *work, fedmq_error_t *err)
{
    return work->host->save_record(work->host->store, &((record_write_t *)work)->record, err) ||
           fedmq_wrap(err, "cannot save the job's record");
}

static void on_record_written(fedmq_async_work_t *work, const fedmq_error_t *failure)
{
    const record_write_t *write = (record_write_t *)work;
    fedmq_job_t *job = work->job;
    if (failure) {
        fedmq_log(FEDMQ_LOG_ERROR, "job %s: %s", write->record.name, failure->text);
    } else {
        job->info.durable_rho = write->record.privacy.rho;
        fedmq_job_publish(job, (fedmq_job_event_t){.kind = FEDMQ_ON_RECORD_SAVED});
    }
    if (write->done)
        write->done(work, failure);
}

/* A job's end is recorded only after its last model. From then on its strings do not change. */
static fedmq_async_work_t *save_record(fedmq_job_t *self, fedmq_work_done_fn *done)
{
    record_write_t *write = fedmq_async_work_new(sizeof *write, write_record, on_record_written);
    write->done = done;
    write->record = self->info.record;
    if (self->info.lifecycle < FEDMQ_JOB_CLOSING) {
        write->record.state = FEDMQ_STATE_RUNNING;
        write->record.error = nullptr;
        write->record.public_error[0] = '\0';
    }
    fedmq_job_enqueue_work(self, &write->work);
    return &write->work;
}

fedmq_async_work_t *fedmq_job_save_privacy_spend(fedmq_job_t *self, double rho, double delta,
                                                 fedmq_work_done_fn *done)
{
    self->info.record.privacy.rho = rho;
    self->info.record.privacy.delta = delta;
    return save_record(self, done);
}

void fedmq_job_start(fedmq_job_t *self)
{
    fedmq_job_info_t *info = &self->info;
    info->lifecycle = FEDMQ_JOB_RUNNING;
    /* No site could connect before now. */
    self->resumed_ms = info->round > 0 ? info->host->now_ms : 0;
    for (size_t i = 0; i < info->site_count; i++) {
        info->sites[i]->absent_since_ms = info->host->now_ms;
        info->sites[i]->info.has_left = false;
    }
    fedmq_job_event_t event = {FEDMQ_ON_JOB_STARTED, .job = self};
    info->host->handle_event(&event);
    if (info->lifecycle == FEDMQ_JOB_RUNNING)
        info->driver->handle_event(info->driver_state, &event);
}

/* If the write has failed, the record still says "running", and the next start resumes the job. */
static void complete_job(fedmq_async_work_t *work, const fedmq_error_t *)
{
    fedmq_job_t *self = work->job;
    self->info.lifecycle = FEDMQ_JOB_ENDED;
    fedmq_job_publish(self, (fedmq_job_event_t){.kind = FEDMQ_ON_JOB_ENDED});
    self->failure_code = FEDMQ_OK;
    for (size_t i = 0; i < self->info.site_count; i++)
        fedmq_job_site_set_state(self->info.sites[i], FEDMQ_SITE_REMOVED);
}

static void on_opened(fedmq_async_work_t *work, const fedmq_error_t *failure)
{
    if (failure) {
        fedmq_job_set_state(work->job, FEDMQ_STATE_FAILED, failure->text, failure->text);
        complete_job(work, failure);
    } else {
        fedmq_job_start(work->job);
    }
    fedmq_requester_reply(work->requester, work->request, failure);
}

void fedmq_job_open(fedmq_job_t *self, fedmq_requester_t *requester, uint64_t request)
{
    self->info.lifecycle = FEDMQ_JOB_OPENING;
    fedmq_job_set_state(self, FEDMQ_STATE_RUNNING, nullptr, nullptr);
    fedmq_async_work_set_request(save_record(self, on_opened), requester, request);
}

void fedmq_job_advance(fedmq_job_t *self)
{
    fedmq_job_info_t *info = &self->info;
    self->is_pending = false;
    if (info->lifecycle == FEDMQ_JOB_RUNNING)
        fedmq_job_perform_actions(self);
    if (info->lifecycle == FEDMQ_JOB_ENDING) {
        fedmq_job_end_run(self);
        info->lifecycle = FEDMQ_JOB_FLUSHING;
        fedmq_job_publish(self, (fedmq_job_event_t){.kind = FEDMQ_ON_JOB_ENDING});
    }
    if (info->lifecycle == FEDMQ_JOB_FLUSHING && !fedmq_job_has_queued_work(self)) {
        info->lifecycle = FEDMQ_JOB_CLOSING;
        save_record(self, complete_job);
    }
}

void fedmq_job_destroy(fedmq_job_t **self_p)
{
    fedmq_job_t *self = *self_p;
    assert(TAILQ_EMPTY(&self->tasks));
    self->info.driver->destroy_state(self->info.driver_state);
    *self_p = nullptr;
    for (size_t i = 0; i < self->info.site_count; i++) {
        free(self->info.sites[i]->last_ack.rejection_reason);
        free(self->info.sites[i]->info.exclusion_cause);
        free(self->info.sites[i]);
    }
    free(self->info.sites);
    zhashx_destroy(&self->sites_by_name);
    fedmq_name_set_clear(&self->info.model_names);
    free(self->info.record.settings);
    free(self->info.record.error);
    free(self);
}
