/* A job's state, and the delivery of its events. This file calls nothing else in the core. */
#include "broker/core/internal.h"

#include <sodium.h>

fedmq_job_t *fedmq_job_new(fedmq_host_t *host, fedmq_job_record_t record,
                           fedmq_job_lifecycle_t lifecycle, const fedmq_driver_t *driver,
                           void *owner)
{
    if (!record.id) {
        randombytes_buf(&record.id, sizeof record.id);
        record.id = record.id >> 11 | 1; /* 53 bits, which JSON holds exactly */
    }
    fedmq_job_t *self = FEDMQ_NEW(fedmq_job_t, .sites_by_name = zhashx_new());
    self->info = (fedmq_job_info_t){host, owner, driver, .record = record, .lifecycle = lifecycle};
    self->info.durable_rho = record.privacy.rho;
    STAILQ_INIT(&self->work_queue);
    TAILQ_INIT(&self->tasks);
    self->info.driver_state = driver->create_state(self);
    return self;
}

const fedmq_job_info_t *fedmq_job_get_info(const fedmq_job_t *self)
{
    return &self->info;
}

void fedmq_job_publish(fedmq_job_t *self, fedmq_job_event_t event)
{
    event.job = self;
    if (event.task)
        FEDMQ_FOR_EACH_REDUCER (reducer, event.task)
            if (reducer->ops->handle_event)
                reducer->ops->handle_event(reducer->state, &event);
    self->info.driver->handle_event(self->info.driver_state, &event);
    self->info.host->handle_event(&event);
}

void fedmq_job_schedule(fedmq_job_t *self)
{
    if (self->is_pending)
        return;
    self->is_pending = true;
    self->info.host->handle_event(&(fedmq_job_event_t){FEDMQ_ON_JOB_PENDING, .job = self});
}

void fedmq_job_set_state(fedmq_job_t *self, fedmq_job_state_t state, const char *public_cause,
                         const char *private_text)
{
    fedmq_job_record_t *record = &self->info.record;
    record->state = state;
    free(record->error);
    record->error =
        private_text ? fedmq_sanitize_text(fedmq_format("%.900s", private_text)) : nullptr;
    snprintf(record->public_error, sizeof record->public_error, "%.900s", public_cause ?: "");
    fedmq_sanitize_text(record->public_error);
}

static void request_end(fedmq_job_t *self, fedmq_job_state_t state, fedmq_code_t code,
                        const char *public_cause, const char *private_text)
{
    fedmq_job_info_t *info = &self->info;
    bool is_finishing =
        (info->lifecycle == FEDMQ_JOB_ENDING || info->lifecycle == FEDMQ_JOB_FLUSHING) &&
        info->record.state == FEDMQ_STATE_FINISHED;
    if (info->lifecycle == FEDMQ_JOB_RUNNING)
        info->lifecycle = FEDMQ_JOB_ENDING;
    else if (!is_finishing || state != FEDMQ_STATE_FAILED)
        return;
    self->failure_code = code;
    fedmq_job_set_state(self, state, public_cause, private_text);
    fedmq_job_schedule(self);
}

void fedmq_job_end(fedmq_job_t *self, fedmq_job_state_t state, const char *reason)
{
    request_end(self, state, FEDMQ_JOB_FAILED, reason, reason);
}

void fedmq_job_fail(fedmq_job_t *self, fedmq_code_t code, const char *public_cause,
                    const char *private_text)
{
    request_end(self, FEDMQ_STATE_FAILED, code, public_cause, private_text ?: public_cause);
}

const fedmq_error_t *fedmq_job_get_failure(const fedmq_job_t *self, bool is_for_site,
                                           fedmq_error_t *error)
{
    const fedmq_job_record_t *record = &self->info.record;
    if (record->state == FEDMQ_STATE_FINISHED)
        return nullptr;
    const char *cause = record->error ? record->error : "no cause was recorded";
    if (is_for_site)
        cause = *record->public_error ? record->public_error
                                      : "`fedmq status` shows an admin the cause";
    fedmq_fail(error, is_for_site && self->failure_code ? self->failure_code : FEDMQ_JOB_FAILED,
               "job %s %s: %s", record->name,
               record->state == FEDMQ_STATE_ABORTED ? "was aborted" : "failed", cause);
    return error;
}

void fedmq_job_set_lifecycle(fedmq_job_t *self, fedmq_job_lifecycle_t lifecycle)
{
    assert(lifecycle >= FEDMQ_JOB_ENDED);
    self->info.lifecycle = lifecycle;
}

void fedmq_job_set_round(fedmq_job_t *self, uint64_t round)
{
    self->info.round = round;
}

void fedmq_job_set_owner_name(fedmq_job_t *self, const char *name)
{
    snprintf(self->info.record.owner, sizeof self->info.record.owner, "%s", name);
}

void fedmq_job_set_model_names(fedmq_job_t *self, fedmq_name_set_t names)
{
    fedmq_name_set_clear(&self->info.model_names);
    self->info.model_names = names;
}

uint64_t *fedmq_job_get_run_value(fedmq_job_t *job, const fedmq_reducer_t *reducer)
{
    return &job->run_values[reducer->order];
}
