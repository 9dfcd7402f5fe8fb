/* Requests that submit, abort, resume or delete a job. */
#include "broker/controllers/controllers.h"
#include "broker/server/internal.h"

/* record->settings points into `fields`. */
static bool read_submission(fedmq_client_t *client, fedmq_value_t fields,
                            fedmq_job_record_t *record, fedmq_error_t *err)
{
    const char *text = fedmq_get_required_text(fields, "settings");
    size_t leaf_count;
    FEDMQ_AUTO_FREE const char **leaves =
        fedmq_transport_list_leaves(client->broker->host.transport, &leaf_count);
    if (!fedmq_message_check(fields.message, err) ||
        !fedmq_builtin_check(text, leaves, leaf_count, err))
        return false;
    json_auto_t *settings = json_loads(text, 0, nullptr);
    *record = (fedmq_job_record_t){.settings = (char *)text};
    snprintf(record->name, sizeof record->name, "%s",
             json_string_value(json_object_get(settings, "name")));
    snprintf(record->owner, sizeof record->owner, "%s", fedmq_client_get_name(client));
    return fedmq_check_job_addable(client->broker, record->name, err);
}

bool fedmq_on_check(fedmq_client_t *client, fedmq_value_t fields, fedmq_error_t *err)
{
    if (!read_submission(client, fields, &(fedmq_job_record_t){}, err))
        return false;
    fedmq_requester_reply(client->requester, fedmq_get_uint(fields, "request"), nullptr);
    return true;
}

typedef struct {
    fedmq_async_work_t work;
    size_t model_count;
    fedmq_named_snapshot_t models[];
} submission_t;

static bool write_submission(fedmq_async_work_t *work, fedmq_error_t *err)
{
    auto self = (const submission_t *)work;
    return fedmq_store_create_job(work->host->store, &fedmq_job_get_info(work->job)->record,
                                  self->models, self->model_count, err);
}

static void on_submitted(fedmq_async_work_t *work, const fedmq_error_t *failure)
{
    auto self = (submission_t *)work;
    fedmq_hosted_job_t *job = fedmq_get_hosted_job(work->job);
    for (size_t i = 0; i < self->model_count; i++) {
        job->has_saved |= strcmp(self->models[i].name, FEDMQ_MAIN_MODEL) == 0;
        fedmq_params_release(&self->models[i].snapshot.params);
    }
    if (failure)
        fedmq_job_set_lifecycle(work->job, FEDMQ_JOB_DELETED);
    else
        fedmq_job_start(work->job);
    fedmq_requester_reply(work->requester, work->request, failure);
}

bool fedmq_on_submit(fedmq_client_t *client, fedmq_value_t fields, fedmq_error_t *err)
{
    fedmq_value_t list = fedmq_get_field(fields, "models");
    size_t count = fedmq_as_count(list);
    const fedmq_handle_t *main_model = nullptr, *handle;
    for (size_t i = 0; i < count; i++) {
        fedmq_value_t item = fedmq_get_item(list, i);
        const char *name = fedmq_get_required_text(item, "name");
        if (!fedmq_name_check(name, "model name", err) ||
            !(handle = fedmq_requester_find_handle(client->requester, item, "model", err)))
            return false;
        if (!main_model && strcmp(name, FEDMQ_MAIN_MODEL) == 0)
            main_model = handle;
    }
    fedmq_job_record_t record;
    if (!read_submission(client, fields, &record, err) ||
        (main_model && !fedmq_builtin_check_model(record.settings, main_model->model.params, err)))
        return false;

    submission_t *self =
        fedmq_client_create_work(client, fields, sizeof *self + count * sizeof *self->models,
                                 write_submission, on_submitted);
    self->model_count = count;
    for (size_t i = 0; i < count; i++) {
        fedmq_value_t item = fedmq_get_item(list, i);
        handle = fedmq_requester_find_handle(client->requester, item, "model", err);
        self->models[i].snapshot = fedmq_snapshot_share(&handle->model);
        snprintf(self->models[i].name, sizeof self->models[i].name, "%s",
                 fedmq_get_required_text(item, "name"));
    }
    fedmq_write_audit(client->broker, record.owner, "submit", record.name, nullptr);
    record.settings = fedmq_strdup(record.settings);
    fedmq_hosted_job_t *job = fedmq_add_job(client->broker, record, FEDMQ_JOB_SUBMITTING);
    fedmq_job_enqueue_work(job->core, &self->work);
    return true;
}

static fedmq_hosted_job_t *find_job_in_state(fedmq_client_t *client, fedmq_value_t fields,
                                             fedmq_job_lifecycle_t expected, const char *hint,
                                             fedmq_error_t *err)
{
    fedmq_hosted_job_t *job = fedmq_find_job(client, fedmq_get_required_text(fields, "job"), err);
    if (!job || job->info->lifecycle == expected)
        return job;
    const fedmq_job_info_t *info = job->info;
    bool is_stable = info->lifecycle == FEDMQ_JOB_RUNNING || info->lifecycle == FEDMQ_JOB_ENDED;
    fedmq_reject(err, "job %s is %s: %s", info->record.name,
                 is_stable ? fedmq_get_job_state_name(info->record.state) : "starting or stopping",
                 is_stable ? hint : "retry the request");
    return nullptr;
}

bool fedmq_on_abort(fedmq_client_t *client, fedmq_value_t fields, fedmq_error_t *err)
{
    fedmq_hosted_job_t *job = find_job_in_state(client, fields, FEDMQ_JOB_RUNNING,
                                                "only a running job can be aborted", err);
    if (!job)
        return false;
    FEDMQ_AUTO_FREE char *reason = fedmq_format("requested by %s", fedmq_client_get_name(client));
    fedmq_job_end(job->core, FEDMQ_STATE_ABORTED, reason);
    job->abort_requester = fedmq_requester_retain(client->requester);
    job->abort_request = fedmq_get_uint(fields, "request");
    return true;
}

bool fedmq_on_resume(fedmq_client_t *client, fedmq_value_t fields, fedmq_error_t *err)
{
    fedmq_hosted_job_t *job = find_job_in_state(client, fields, FEDMQ_JOB_ENDED,
                                                "only a failed or aborted job can be resumed", err);
    if (!job)
        return false;
    const fedmq_job_record_t *record = &job->info->record;
    if (record->state == FEDMQ_STATE_FINISHED)
        return fedmq_reject(err, "job %s is finished: there is nothing to resume", record->name);
    if (record->is_corrupt)
        return fedmq_reject(err, "job %s cannot be resumed: %s", record->name, record->error);
    fedmq_adopt_orphaned_job(job, client);
    fedmq_job_open(job->core, client->requester, fedmq_get_uint(fields, "request"));
    return true;
}

static bool delete_directory(fedmq_async_work_t *work, fedmq_error_t *err)
{
    return fedmq_store_delete_job(work->host->store, fedmq_job_get_info(work->job)->record.name,
                                  err);
}

static void on_deleted(fedmq_async_work_t *work, const fedmq_error_t *failure)
{
    fedmq_job_set_lifecycle(work->job, failure ? FEDMQ_JOB_ENDED : FEDMQ_JOB_DELETED);
    fedmq_requester_reply(work->requester, work->request, failure);
}

bool fedmq_on_delete(fedmq_client_t *client, fedmq_value_t fields, fedmq_error_t *err)
{
    auto job = find_job_in_state(client, fields, FEDMQ_JOB_ENDED, "abort it first", err);
    if (!job)
        return false;
    fedmq_job_set_lifecycle(job->core, FEDMQ_JOB_DELETING);
    fedmq_history_close(&job->history);
    fedmq_async_work_t *work =
        fedmq_client_create_work(client, fields, sizeof *work, delete_directory, on_deleted);
    fedmq_job_enqueue_work(job->core, work);
    return true;
}
