/* A task's list of responses: one for each target, whether it was accepted or excluded. */
#include "broker/core/internal.h"

void fedmq_response_clear(fedmq_response_t *self)
{
    free(self->metrics);
    free(self->error);
    fedmq_partial_metadata_destroy(&self->partial);
    fedmq_params_release(&self->model.params);
}

bool fedmq_response_is_accepted(const fedmq_response_t *self)
{
    return !self->error && !self->is_late;
}

const char *fedmq_response_get_exclusion_cause(const fedmq_response_t *self)
{
    return self->is_late ? "its update was late" : self->error;
}

static void publish_response(fedmq_broker_task_t *self, fedmq_response_t copy)
{
    fedmq_site_info_t *site = &copy.site->info;
    const char *cause = fedmq_response_get_exclusion_cause(&copy);
    if (cause) {
        free(site->exclusion_cause);
        site->exclusion_cause = fedmq_format("round %" PRIu64 ": %s", self->info.spec.round, cause);
        site->exclusion_count++;
        fedmq_log(FEDMQ_LOG_WARNING, "job %s: round %" PRIu64 ": left out %s: %s",
                  site->job->info.record.name, self->info.spec.round, site->name, cause);
    }
    fedmq_job_publish(site->job, (fedmq_job_event_t){FEDMQ_ON_RESPONSE_RECORDED, .site = copy.site,
                                                     .task = self, .response = &copy});
}

static void record_response(fedmq_broker_task_t *self, fedmq_response_t response)
{
    fedmq_task_info_t *info = &self->info;
    if (fedmq_response_is_accepted(&response))
        info->accepted_count += response.partial ? response.partial->site_count : 1;
    if (info->spec.options.pattern == FEDMQ_RELAY && response.model.params) {
        fedmq_params_release(&info->spec.input.model.params);
        info->spec.input.model = response.model;
        response.model.params = nullptr;
    }
    info->responses = fedmq_grow(info->responses, &self->response_capacity,
                                 info->response_count + 1, sizeof response);
    info->responses[info->response_count++] = response;
    publish_response(self, response);
}

/* `self` is nullptr for a task that has ended. The response then only reaches the driver. */
void fedmq_task_add_response(fedmq_broker_task_t *self, fedmq_response_t response)
{
    fedmq_job_t *job = response.site->info.job;
    response.is_diff = false;
    if (self ? self->info.is_private : job->info.has_private_tasks)
        response.weight = response.metric_count = 0;
    fedmq_job_publish(job, (fedmq_job_event_t){FEDMQ_ON_RESPONSE_RECEIVED, .site = response.site,
                                               .task = self, .response = &response});
    if (!self) {
        fedmq_response_clear(&response);
        return;
    }
    record_response(self, response);
    fedmq_limiter_advance(self);
}

void fedmq_task_add_missing_response(fedmq_broker_task_t *self, fedmq_job_site_t *site,
                                     fedmq_no_response_reason_t reason)
{
    static const char *const causes[] = {
        [FEDMQ_NO_RESPONSE_TIMEOUT] = "it timed out",
        [FEDMQ_NO_RESPONSE_SKIPPED] = "it was not ready in its turn",
        [FEDMQ_NO_RESPONSE_ENDED] = "the task ended before it responded"};
    bool is_lost = reason == FEDMQ_NO_RESPONSE_LOST;
    if (is_lost && !site->info.connection.session)
        fedmq_job_site_remove(site);
    /* A send needs only one of its targets. */
    if (self->info.spec.options.pattern == FEDMQ_SEND && reason == FEDMQ_NO_RESPONSE_ENDED &&
        self->info.response_count > 0)
        return;
    const char *cause =
        is_lost || site->info.is_revoked ? fedmq_job_site_get_absence_cause(site) : causes[reason];
    record_response(self,
                    (fedmq_response_t){site, .error = fedmq_strdup(cause), .is_missing = true});
}

void fedmq_task_retract_response(fedmq_broker_task_t *self, const fedmq_job_site_t *site,
                                 const char *cause)
{
    fedmq_response_t *response = self->info.responses;
    while (response->site != site)
        response++;
    response->error = fedmq_strdup(cause);
    self->info.accepted_count--;
    publish_response(self, *response);
}

bool fedmq_task_reopen(fedmq_broker_task_t *self, const fedmq_site_t *targets, size_t target_count)
{
    fedmq_task_info_t *info = &self->info;
    const fedmq_task_options_t *original = &info->spec.options;
    fedmq_task_options_t options = {.id = original->id,
                                    .user = self,
                                    .pattern = FEDMQ_BROADCAST,
                                    .targets = targets,
                                    .target_count = target_count,
                                    .timeout_ms = original->timeout_ms,
                                    .site_timeout_ms = original->site_timeout_ms};
    if (target_count == 0 || !fedmq_scheduler_open_task(info->job->scheduler, &options,
                                                        info->host->now_ms, &(fedmq_error_t){}))
        return false;
    FEDMQ_AUTO_FREE bool *is_target = fedmq_alloc(info->job->info.site_count, sizeof *is_target);
    for (size_t i = 0; i < target_count; i++)
        is_target[targets[i]] = true;
    size_t count = 0;
    for (size_t i = 0; i < info->response_count; i++)
        if (is_target[info->responses[i].site->info.index])
            fedmq_response_clear(&info->responses[i]);
        else
            info->responses[count++] = info->responses[i];
    info->response_count = self->limiter.sent_count = self->limiter.previous_response_count = count;
    info->site_count = count + target_count;
    return self->is_reopened = true;
}
