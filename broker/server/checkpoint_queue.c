/* Saves and loads a job's models. A model stays in `checkpoint_queue` until its write is durable,
 * so a failed write can be retried. A newer model with that `name` replaces the queued model. */
#include "broker/server/internal.h"

/* A save costs several syncs, which very short rounds would otherwise request continuously. */
enum { SAVE_INTERVAL_MS = 50 };

typedef struct fedmq_pending_checkpoint {
    fedmq_name_t name;
    fedmq_snapshot_t model;
    bool is_due, is_being_written;
    LIST_ENTRY(fedmq_pending_checkpoint) link;
} checkpoint_t;

static checkpoint_t *find_checkpoint(const fedmq_hosted_job_t *job, const char *name)
{
    checkpoint_t *checkpoint;
    LIST_FOREACH (checkpoint, &job->checkpoint_queue, link)
        if (strcmp(checkpoint->name, name) == 0)
            break;
    return checkpoint;
}

static void remove_checkpoint(checkpoint_t *checkpoint)
{
    LIST_REMOVE(checkpoint, link);
    fedmq_params_release(&checkpoint->model.params);
    free(checkpoint);
}

void fedmq_checkpoint_queue_clear(fedmq_hosted_job_t *job)
{
    for (checkpoint_t *checkpoint = LIST_FIRST(&job->checkpoint_queue), *next; checkpoint;
         checkpoint = next) {
        next = LIST_NEXT(checkpoint, link);
        remove_checkpoint(checkpoint);
    }
}

/* `work` has written or read its model. */
static void update_saved_round(fedmq_hosted_job_t *job, const fedmq_async_work_t *work)
{
    if (strcmp(work->name, FEDMQ_MAIN_MODEL) != 0)
        return;
    job->has_saved = true;
    job->saved_round = work->model.round;
}

static bool write_model(fedmq_async_work_t *work, fedmq_error_t *err)
{
    return fedmq_store_save_model(work->host->store, fedmq_job_get_info(work->job)->record.name,
                                  work->name, &work->model, err) ||
           fedmq_wrap(err, "cannot save round %" PRIu64, work->model.round);
}

static void on_written(fedmq_async_work_t *work, const fedmq_error_t *failure)
{
    fedmq_hosted_job_t *job = fedmq_get_hosted_job(work->job);
    checkpoint_t *checkpoint = find_checkpoint(job, work->name);
    if (checkpoint && checkpoint->model.params == work->model.params) {
        checkpoint->is_being_written = false;
        if (!failure)
            remove_checkpoint(checkpoint);
    }
    if (!failure)
        update_saved_round(job, work);
    else if (job->broker->is_stopping)
        job->broker->shutdown_failure = *failure;
    if (work->requester)
        fedmq_requester_reply(work->requester, work->request, failure);
    else if (failure)
        fedmq_job_end(job->core, FEDMQ_STATE_FAILED, failure->text);
}

static void enqueue_write(fedmq_hosted_job_t *job, checkpoint_t *checkpoint,
                          fedmq_requester_t *requester, uint64_t request)
{
    fedmq_async_work_t *work = fedmq_async_work_new(sizeof *work, write_model, on_written);
    fedmq_async_work_set_request(work, requester, request);
    memcpy(work->name, checkpoint->name, sizeof work->name);
    work->model = fedmq_snapshot_share(&checkpoint->model);
    checkpoint->is_due = false;
    checkpoint->is_being_written = true;
    job->next_save_ms = job->broker->host.now_ms + SAVE_INTERVAL_MS;
    fedmq_job_enqueue_work(job->core, work);
}

void fedmq_checkpoint_queue_advance(fedmq_hosted_job_t *job)
{
    if (job->info->lifecycle != FEDMQ_JOB_RUNNING || fedmq_job_has_queued_work(job->core) ||
        job->broker->host.now_ms < job->next_save_ms)
        return;
    checkpoint_t *checkpoint;
    LIST_FOREACH (checkpoint, &job->checkpoint_queue, link)
        if (checkpoint->is_due)
            enqueue_write(job, checkpoint, nullptr, 0);
}

void fedmq_checkpoint_queue_flush(fedmq_hosted_job_t *job)
{
    checkpoint_t *checkpoint;
    LIST_FOREACH (checkpoint, &job->checkpoint_queue, link)
        if (!checkpoint->is_being_written)
            enqueue_write(job, checkpoint, nullptr, 0);
}

/* Always returns new params, since on_written identifies the newest model by that pointer. */
static fedmq_params_t *add_metadata(const fedmq_params_t *params, const char *extra,
                                    fedmq_error_t *err)
{
    FEDMQ_AUTO_FREE char *merged = nullptr;
    if (extra && !(merged = fedmq_metadata_merge(params->metadata, extra, err)))
        return nullptr;
    auto copy = fedmq_params_wrap(params->layout, params->values, merged ?: params->metadata);
    fedmq_params_set_state(copy, params->state);
    return copy;
}

static const char *read_model_name(fedmq_value_t fields, fedmq_error_t *err)
{
    const char *name = fedmq_get_text(fields, "name");
    if (!fedmq_message_check(fields.message, err) ||
        (name && !fedmq_name_check(name, "model name", err)))
        return nullptr;
    return name ? name : FEDMQ_MAIN_MODEL;
}

bool fedmq_on_save(fedmq_client_t *client, fedmq_value_t fields, fedmq_error_t *err)
{
    fedmq_hosted_job_t *job = client->job;
    fedmq_save_mode_t mode = fedmq_get_choice(fields, "mode", FEDMQ_SAVE_AT_END);
    const char *extra = fedmq_get_text(fields, "metadata"), *name = read_model_name(fields, err);
    const fedmq_handle_t *handle =
        name ? fedmq_requester_find_handle(client->requester, fields, "model", err) : nullptr;
    fedmq_params_t *params = handle ? add_metadata(handle->model.params, extra, err) : nullptr;
    if (!params)
        return false;

    checkpoint_t *checkpoint = find_checkpoint(job, name);
    if (!checkpoint) {
        checkpoint = fedmq_alloc(1, sizeof *checkpoint);
        snprintf(checkpoint->name, sizeof checkpoint->name, "%s", name);
        LIST_INSERT_HEAD(&job->checkpoint_queue, checkpoint, link);
    }
    fedmq_params_release(&checkpoint->model.params);
    checkpoint->model = handle->model;
    checkpoint->model.params = params;
    checkpoint->is_being_written = false;
    checkpoint->is_due |= mode == FEDMQ_SAVE_BACKGROUND;
    if (strcmp(name, FEDMQ_MAIN_MODEL) == 0)
        fedmq_job_set_round(job->core, checkpoint->model.round);
    if (mode == FEDMQ_SAVE_NOW)
        enqueue_write(job, checkpoint, client->requester, fedmq_get_uint(fields, "request"));
    fedmq_job_schedule(job->core);
    return true;
}

/* `warning` may be nullptr. */
static void send_model(const fedmq_hosted_job_t *job, fedmq_requester_t *requester,
                       uint64_t request, const fedmq_snapshot_t *model, const char *name,
                       const char *warning)
{
    bool is_main = strcmp(name, FEDMQ_MAIN_MODEL) == 0;
    if (is_main && requester == job->info->controller && !job->info->has_opened_task) {
        fedmq_job_set_round(job->core, model->round);
        if (model->round > 0)
            fedmq_log(FEDMQ_LOG_INFO, "job %s: resuming after round %" PRIu64,
                      job->info->record.name, model->round);
    }
    fedmq_message_builder_t reply = fedmq_begin_reply(request);
    fedmq_requester_put_handle(requester, &reply, model, is_main ? nullptr : name);
    fedmq_put_text(&reply, "warning", warning);
    fedmq_requester_send(requester, &reply);
}

typedef struct {
    fedmq_async_work_t work;
    bool is_in_process;
    char *fallback_warning; /* nullptr if the latest checkpoint was loaded */
} model_load_t;

static bool read_model(fedmq_async_work_t *work, fedmq_error_t *err)
{
    const char *job_name = fedmq_job_get_info(work->job)->record.name;
    if (!fedmq_store_load_model(work->host->store, job_name, work->name, &work->model, err))
        return false;
    if (err->code != FEDMQ_OK)
        ((model_load_t *)work)->fallback_warning =
            fedmq_sanitize_text(fedmq_format("job %s: %s", job_name, err->text));
    return true;
}

static void on_read(fedmq_async_work_t *work, const fedmq_error_t *failure)
{
    auto self = (const model_load_t *)work;
    fedmq_hosted_job_t *job = fedmq_get_hosted_job(work->job);
    if (failure) {
        fedmq_requester_reply(work->requester, work->request, failure);
        return;
    }
    update_saved_round(job, work);
    if (self->fallback_warning)
        fedmq_log(FEDMQ_LOG_WARNING, "%s", self->fallback_warning);
    /* A built-in workflow would write the warning to the same log again. */
    send_model(job, work->requester, work->request, &work->model, work->name,
               self->is_in_process ? nullptr : self->fallback_warning);
    free(self->fallback_warning);
}

bool fedmq_on_load(fedmq_client_t *client, fedmq_value_t fields, fedmq_error_t *err)
{
    auto job = client->job ?: fedmq_find_job(client, fedmq_get_required_text(fields, "job"), err);
    const char *name = job ? read_model_name(fields, err) : nullptr;
    if (!name)
        return false;
    const checkpoint_t *checkpoint = find_checkpoint(job, name);
    if (checkpoint) {
        send_model(job, client->requester, fedmq_get_uint(fields, "request"), &checkpoint->model,
                   name, nullptr);
        return true;
    }
    model_load_t *load =
        fedmq_client_create_work(client, fields, sizeof *load, read_model, on_read);
    load->is_in_process = fedmq_session_get_info(client->session).is_in_process;
    snprintf(load->work.name, sizeof load->work.name, "%s", name);
    fedmq_job_enqueue_work(job->core, &load->work);
    return true;
}
