/* A site's update: validated, received, reviewed if the task says so, and only then counted. */
#include "broker/core/internal.h"

typedef struct fedmq_upload {
    fedmq_response_t response;
    uint64_t assignment;
    fedmq_update_receiver_t receiver;
    bool is_in_review;
} upload_t;

static void destroy_upload(upload_t *self, fedmq_job_site_t *site)
{
    site->upload = nullptr;
    fedmq_job_site_publish(site, FEDMQ_ON_SITE_PHASE_CHANGED);
    fedmq_update_receiver_clear(&self->receiver);
    fedmq_response_clear(&self->response);
    free(self);
}

/* *task is nullptr if the assignment is closed. */
static bool is_assignment_open(const fedmq_job_site_t *site, uint64_t assignment,
                               fedmq_broker_task_t **task)
{
    void *user = nullptr;
    auto state = fedmq_scheduler_get_assignment_state(site->info.job->scheduler, site->info.index,
                                                      assignment, &user);
    *task = user;
    return state == FEDMQ_ASSIGNMENT_OPEN && user;
}

static void publish_update(upload_t *self, fedmq_broker_task_t *task, fedmq_job_event_kind_t kind)
{
    fedmq_job_publish(task->info.job, (fedmq_job_event_t){kind, .site = self->response.site,
                                                          .task = task, .response = &self->response,
                                                          .stream = self->receiver.stream});
}

static void release_site(fedmq_job_site_t *site, uint64_t assignment, bool is_accepted)
{
    fedmq_job_t *job = site->info.job;
    site->pending_response_count -= site->pending_response_count > 0;
    if (site->info.assignment == assignment)
        site->info.assignment = 0;
    fedmq_job_site_publish(site, FEDMQ_ON_SITE_PHASE_CHANGED);
    fedmq_scheduler_record_response(job->scheduler, site->info.index, assignment, is_accepted,
                                    job->info.host->now_ms);
    fedmq_job_schedule(job);
}

/* Other sites must not read this site's error. */
static void fail_job(const fedmq_broker_task_t *task, const fedmq_response_t *response)
{
    FEDMQ_AUTO_FREE char *cause =
        fedmq_format("round %" PRIu64 ": a site failed", task->info.spec.round);
    FEDMQ_AUTO_FREE char *private_text =
        fedmq_format("%s; left out %s: %s", cause, response->site->info.name, response->error);
    fedmq_job_fail(task->info.job, FEDMQ_JOB_FAILED, cause, private_text);
}

/* Counts the update, unless it is rejected, reports an error, or has become late. */
static void complete_upload(upload_t *self, const char *rejection_reason)
{
    fedmq_response_t *response = &self->response;
    fedmq_job_site_t *site = response->site;
    fedmq_broker_task_t *task;
    bool is_open = is_assignment_open(site, self->assignment, &task);
    response->is_late = !is_open;
    if (!is_open)
        rejection_reason = "late: the task has continued without this result";
    else if (rejection_reason)
        response->error = fedmq_sanitize_text(fedmq_strdup(rejection_reason));
    bool is_accepted = is_open && !response->error;
    response->is_unchanged &= is_accepted;
    if (is_accepted)
        publish_update(self, task, FEDMQ_ON_UPDATE_ACCEPTED);
    else
        fedmq_params_release(&response->model.params);
    if (is_open && !is_accepted && !task->info.spec.ignores_errors && !self->is_in_review)
        fail_job(task, response);

    site->last_ack.assignment = self->assignment;
    site->last_ack.is_late = response->is_late;
    site->last_ack.is_unchanged = response->is_unchanged;
    fedmq_job_site_record_ack(site, self->assignment, rejection_reason);
    if (task || site->pending_response_count > 0) {
        fedmq_task_add_response(task, *response);
        *response = (fedmq_response_t){};
    }
    release_site(site, self->assignment, is_accepted);
    destroy_upload(self, site);
}

static void on_received(void *owner, const fedmq_error_t *failure)
{
    upload_t *self = owner;
    fedmq_job_site_t *site = self->response.site;
    fedmq_broker_task_t *task;
    if (failure && failure->code == FEDMQ_SYSTEM) {
        /* Excluding the site would hide the broker's own failure. */
        fedmq_job_end(site->info.job, FEDMQ_STATE_FAILED, failure->text);
        return;
    }
    if (!failure && is_assignment_open(site, self->assignment, &task)) {
        publish_update(self, task, FEDMQ_ON_UPDATE_RECEIVED);
        self->is_in_review = task->info.spec.is_reviewed;
        if (self->is_in_review) {
            publish_update(self, task, FEDMQ_ON_UPDATE_REVIEW);
            return;
        }
    }
    complete_upload(self, failure ? failure->text : nullptr);
}

void fedmq_job_site_complete_review(fedmq_job_site_t *self, uint64_t review_id,
                                    const char *rejection_reason)
{
    if (self->upload && self->upload->is_in_review && self->upload->response.review_id == review_id)
        complete_upload(self->upload, rejection_reason);
}

/* Everything that can be rejected before the payload is transferred. */
static bool open_update(fedmq_broker_task_t *task, fedmq_incoming_update_t *update,
                        fedmq_error_t *err)
{
    const fedmq_task_spec_t *spec = &task->info.spec;
    const uint8_t *model_id = fedmq_get_required_bytes(update->fields, "model", FEDMQ_ID_BYTES);
    if (!model_id || memcmp(model_id, spec->input.model.id, FEDMQ_ID_BYTES) != 0)
        return fedmq_reject(err, "it was trained from another model than this task's");
    bool is_leaf = update->response->site->info.connection.is_leaf;
    if (!is_leaf && !fedmq_weight_check(update->response->weight, spec->max_weight, err))
        return false;
    FEDMQ_FOR_EACH_REDUCER (reducer, task)
        if (reducer->ops->open_update && !reducer->ops->open_update(reducer->state, update, err))
            return false;
    return true;
}

static void receive_update(upload_t *self, fedmq_broker_task_t *task, fedmq_value_t fields)
{
    fedmq_job_site_t *site = self->response.site;
    fedmq_incoming_update_t update = {fields, &self->response, self->assignment,
                                      .was_unchanged = site->last_ack.is_unchanged};
    fedmq_error_t err;
    bool is_open = open_update(task, &update, &err);
    if (update.deferred_state) {
        site->deferring_task = task;
        site->deferred_assignment = self->assignment;
        site->info.deferred_state = update.deferred_state;
    }
    if (is_open && update.stream) {
        fedmq_update_receiver_start(&self->receiver, site, update.stream, update.offer,
                                    (fedmq_completion_t){on_received, self});
        return;
    }
    fedmq_payload_stream_release(&update.stream);
    on_received(self, is_open ? nullptr : &err);
}

static upload_t *create_upload(fedmq_job_site_t *site, fedmq_value_t fields)
{
    size_t metric_count;
    const fedmq_metric_t *metrics = fedmq_get_metrics(fields, "metrics", &metric_count);
    const char *error = fedmq_get_text(fields, "error");
    fedmq_response_t response = {.site = site,
                                 .round = fedmq_get_uint(fields, "round"),
                                 .review_id = ++site->info.job->info.host->last_transfer,
                                 .weight = fedmq_get_number(fields, "weight"),
                                 .metrics = fedmq_metrics_copy(metrics, metric_count),
                                 .metric_count = metric_count,
                                 .error = error ? fedmq_sanitize_text(fedmq_format("%.900s", error))
                                                : nullptr,
                                 .is_diff = fedmq_get_flag(fields, "diff")};
    return FEDMQ_NEW(upload_t, response, .assignment = fedmq_get_uint(fields, "assignment"));
}

/* True if the message repeats the upload in progress. Any other message replaces that upload. */
static bool resume_upload(upload_t *self, fedmq_value_t fields)
{
    if (fedmq_get_uint(fields, "assignment") != self->assignment) {
        complete_upload(self, "it was replaced by another update");
    } else if (self->is_in_review ||
               fedmq_get_uint(fields, "transfer") == self->receiver.offer.transfer) {
        fedmq_update_receiver_resume(&self->receiver);
        return true;
    } else {
        destroy_upload(self, self->response.site);
    }
    return false;
}

bool fedmq_job_site_handle_update(fedmq_job_site_t *self, fedmq_value_t fields, fedmq_error_t *err)
{
    uint64_t run = fedmq_get_uint(fields, "run"), assignment = fedmq_get_uint(fields, "assignment");
    if (!fedmq_message_check(fields.message, err))
        return false;
    if (run == 0 || assignment == 0)
        return fedmq_reject(err, "an update needs the \"run\" and \"assignment\" of its task");
    bool is_current_run = run == self->info.job->info.run;
    if (is_current_run && fedmq_job_site_is_ack_deferred(self, assignment))
        return true;
    if (!is_current_run || assignment == self->last_ack.assignment) {
        fedmq_job_site_send_ack(self, run, assignment,
                                is_current_run ? self->last_ack.rejection_reason : nullptr);
        return true;
    }
    if (assignment == self->info.assignment)
        fedmq_job_site_withdraw_offer(self);
    if (self->upload && resume_upload(self->upload, fields))
        return true;

    upload_t *upload = self->upload = create_upload(self, fields);
    if (!fedmq_message_check(fields.message, err)) {
        destroy_upload(upload, self);
        return false;
    }
    fedmq_broker_task_t *task;
    bool is_open = is_assignment_open(self, assignment, &task);
    if (task)
        upload->response.round = task->info.spec.round;
    if (is_open && !upload->response.error)
        receive_update(upload, task, fields);
    else
        complete_upload(upload, nullptr);
    return true;
}

static bool is_assignment_closed(const fedmq_job_site_t *site, uint64_t assignment)
{
    fedmq_broker_task_t *task;
    return !is_assignment_open(site, assignment, &task) && !task;
}

/* The site has dropped a task that was withdrawn before its user received it. */
bool fedmq_job_site_handle_idle(fedmq_job_site_t *self, fedmq_value_t fields, fedmq_error_t *err)
{
    uint64_t run = fedmq_get_uint(fields, "run"), assignment = fedmq_get_uint(fields, "assignment");
    if (run && run == self->info.job->info.run && assignment &&
        is_assignment_closed(self, assignment))
        release_site(self, assignment, false);
    return fedmq_message_check(fields.message, err);
}

void fedmq_job_site_reject_closed_upload(fedmq_job_site_t *self)
{
    if (self->upload && is_assignment_closed(self, self->upload->assignment))
        complete_upload(self->upload, nullptr);
}

/* The run has ended. After an ack without a rejection, the site keeps its update for the next. */
void fedmq_job_site_abandon_upload(fedmq_job_site_t *self)
{
    const fedmq_job_info_t *job = &self->info.job->info;
    if (!self->upload)
        return;
    if (job->lifecycle == FEDMQ_JOB_RUNNING)
        fedmq_job_site_send_ack(self, job->run, self->upload->assignment, nullptr);
    destroy_upload(self->upload, self);
}

bool fedmq_job_site_get_upload_progress(const fedmq_job_site_t *self,
                                        fedmq_upload_progress_t *progress)
{
    if (!self->upload)
        return false;
    const fedmq_update_receiver_t *receiver = &self->upload->receiver;
    *progress = (fedmq_upload_progress_t){.is_queued = receiver->is_queued};
    progress->total_bytes = receiver->stream ? receiver->stream->byte_count : 0;
    if (self->upload->is_in_review)
        progress->received_bytes = progress->total_bytes;
    else if (receiver->chunks)
        progress->received_bytes =
            receiver->host->transport_ops.get_received_bytes(receiver->chunks);
    return true;
}
