/* From the scheduler's end of a task, through each reducer's step, to FEDMQ_ON_TASK_ENDED. */
#include "broker/core/internal.h"

/* `cause` is nullptr on success. */
static void end_task(fedmq_broker_task_t *self, const char *cause)
{
    fedmq_task_result_t *result = &self->info.result;
    fedmq_job_t *job = self->info.job;
    if (cause) {
        result->cause = fedmq_sanitize_text(fedmq_strdup(cause));
        fedmq_params_release(&result->model.params);
        if (result->status == FEDMQ_STATUS_OK)
            result->status = FEDMQ_STATUS_ERROR;
    }
    if (result->model.params)
        job->info.round = FEDMQ_MAX(job->info.round, result->model.round);
    fedmq_job_publish(job, (fedmq_job_event_t){FEDMQ_ON_TASK_ENDED, .task = self});
    fedmq_task_destroy(self);
}

void fedmq_task_complete_failure(fedmq_broker_task_t *self, const char *cause)
{
    char detail[sizeof((fedmq_error_t){}.text)] = "";
    for (size_t i = 0; i < self->info.response_count; i++) {
        const fedmq_response_t *response = &self->info.responses[i];
        const char *exclusion = fedmq_response_get_exclusion_cause(response);
        size_t length = strlen(detail);
        if (exclusion)
            snprintf(detail + length, sizeof detail - length, "%sleft out %s: %s",
                     length ? "; " : "", response->site->info.name, exclusion);
    }
    self->info.result.detail = *detail ? fedmq_sanitize_text(fedmq_strdup(detail)) : nullptr;
    end_task(self, cause);
}

void fedmq_task_complete_cancellation(fedmq_broker_task_t *self)
{
    self->info.result.status = FEDMQ_STATUS_CANCELLED;
    end_task(self, "the task was cancelled");
}

static void run_next_step(fedmq_broker_task_t *self)
{
    for (; self->completed_step_count < self->reducer_count; self->completed_step_count++) {
        auto reducer = &self->reducers[self->completed_step_count];
        if (reducer->ops->compute_result) {
            reducer->ops->compute_result(reducer->state);
            return;
        }
    }
    end_task(self, nullptr);
}

void fedmq_task_complete_step(void *task, fedmq_params_t *model, const fedmq_error_t *failure)
{
    fedmq_broker_task_t *self = task;
    fedmq_snapshot_t *result = &self->info.result.model;
    if (failure) {
        end_task(self, failure->text);
        return;
    }
    if (model && model != result->params) {
        fedmq_params_release(&result->params);
        *result = fedmq_snapshot_new(fedmq_params_retain(model), self->info.result_round);
    }
    self->completed_step_count++;
    run_next_step(self);
}

static int compare_sites(const void *left, const void *right)
{
    const fedmq_response_t *a = left, *b = right;
    return strcmp(a->site->info.name, b->site->info.name);
}

static bool is_unchanged(const fedmq_task_info_t *info)
{
    bool has_unchanged_update = false;
    for (size_t i = 0; i < info->response_count; i++) {
        const fedmq_response_t *response = &info->responses[i];
        if (fedmq_response_is_accepted(response) && !response->is_unchanged && response->weight > 0)
            return false;
        has_unchanged_update |= response->is_unchanged;
    }
    return has_unchanged_update;
}

/* The result of a relay or a send, or nullptr. */
static const fedmq_snapshot_t *find_last_model(const fedmq_task_info_t *info)
{
    fedmq_pattern_t pattern = info->spec.options.pattern;
    if (pattern == FEDMQ_RELAY && info->spec.input.model.round == info->result_round)
        return &info->spec.input.model;
    for (size_t i = 0; pattern == FEDMQ_SEND && i < info->response_count; i++)
        if (info->responses[i].model.params)
            return &info->responses[i].model;
    return nullptr;
}

void fedmq_task_close(fedmq_broker_task_t *self, fedmq_status_t status)
{
    fedmq_task_info_t *info = &self->info;
    self->is_reopened = false;
    if (status != FEDMQ_STATUS_CANCELLED)
        fedmq_job_publish(info->job, (fedmq_job_event_t){FEDMQ_ON_TASK_CLOSING, .task = self});
    if (self->is_reopened)
        return;
    if (info->spec.options.pattern != FEDMQ_RELAY && info->response_count > 0)
        qsort(info->responses, info->response_count, sizeof *info->responses, compare_sites);
    info->result.status = status;
    info->result.is_unchanged = is_unchanged(info);
    fedmq_task_average_metrics(info);

    size_t quorum = FEDMQ_MAX(info->spec.quorum, 1);
    if (status == FEDMQ_STATUS_CANCELLED) {
        fedmq_task_complete_cancellation(self);
    } else if (info->accepted_count < quorum) {
        FEDMQ_AUTO_FREE char *cause =
            fedmq_format("%zu of %zu results were accepted, fewer than the %s of %zu",
                         info->accepted_count, info->site_count, info->quorum_name, quorum);
        fedmq_task_complete_failure(self, cause);
    } else {
        const fedmq_snapshot_t *model = find_last_model(info);
        if (model)
            info->result.model = fedmq_snapshot_share(model);
        self->is_reducing = true;
        LIST_INSERT_HEAD(&info->job->reducing_tasks, self, reducing_link);
        run_next_step(self);
    }
}
