/* A job whose tasks come from a controller: a user's process, or a built-in workflow's thread. */
#include "broker/drivers/controller/internal.h"

typedef struct {
    fedmq_job_t *job;
    const fedmq_job_info_t *info;
    /* The sites whose state the controller has not been sent yet */
    const fedmq_job_site_t **changed_sites;
    bool *is_changed; /* by site index */
    size_t changed_count, changed_capacity, flag_capacity;
} driver_state_t;

static void *create_state(fedmq_job_t *job)
{
    return FEDMQ_NEW(driver_state_t, job, .info = fedmq_job_get_info(job));
}

static void destroy_state(void *state)
{
    driver_state_t *self = state;
    free(self->changed_sites);
    free(self->is_changed);
    free(self);
}

static void mark_changed(driver_state_t *self, const fedmq_job_site_t *site)
{
    size_t index = fedmq_job_site_get_info(site)->index;
    self->is_changed = fedmq_grow(self->is_changed, &self->flag_capacity, index + 1, sizeof(bool));
    if (self->is_changed[index])
        return;
    self->is_changed[index] = true;
    self->changed_sites = fedmq_grow(self->changed_sites, &self->changed_capacity,
                                     self->changed_count + 1, sizeof site);
    self->changed_sites[self->changed_count++] = site;
}

static void send_changed_sites(driver_state_t *self)
{
    static const char *const keys[] = {[FEDMQ_SITE_REMOVED] = "gone",
                                       [FEDMQ_SITE_DISCONNECTED] = "away",
                                       [FEDMQ_SITE_CONNECTED] = "connected"};
    auto message = fedmq_begin_message("sites");
    for (size_t state = 0; state < FEDMQ_COUNT(keys); state++) {
        fedmq_put_list(&message, keys[state]);
        for (size_t i = 0; i < self->changed_count; i++) {
            const fedmq_site_info_t *site = fedmq_job_site_get_info(self->changed_sites[i]);
            if (site->state == state && !site->connection.is_leaf)
                fedmq_put_text(&message, nullptr, site->name);
        }
        fedmq_put_end(&message);
    }
    fedmq_put_list(&message, "leaves");
    for (size_t i = 0; i < self->changed_count; i++) {
        const fedmq_site_info_t *site = fedmq_job_site_get_info(self->changed_sites[i]);
        self->is_changed[site->index] = false;
        if (!site->connection.is_leaf)
            continue;
        fedmq_put_map(&message, nullptr);
        fedmq_put_text(&message, "name", site->name);
        fedmq_put_site_counts(&message, fedmq_job_site_get_counts(self->changed_sites[i]));
        fedmq_put_end(&message);
    }
    fedmq_put_end(&message);
    self->changed_count = 0;
    fedmq_requester_send(self->info->controller, &message);
}

static void handle_event(void *state, const fedmq_job_event_t *event)
{
    driver_state_t *self = state;
    switch (event->kind) {
    case FEDMQ_ON_RUN_STARTED:
        for (size_t i = 0; i < self->info->site_count; i++)
            mark_changed(self, self->info->sites[i]);
        send_changed_sites(self);
        break;
    case FEDMQ_ON_SITE_STATE_CHANGED:
        mark_changed(self, event->site);
        break;
    case FEDMQ_ON_UPDATE_REVIEW:
    case FEDMQ_ON_RESPONSE_RECEIVED:
        fedmq_send_response(self->info->controller, event);
        break;
    case FEDMQ_ON_ADVANCE:
    case FEDMQ_ON_TASK_ENDED:
        /* Before the result, so that the next task does not target a site that this task lost. */
        if (self->changed_count > 0)
            send_changed_sites(self);
        if (event->task)
            fedmq_send_task_result(self->info->controller, fedmq_task_get_info(event->task));
        break;
    default:
        break;
    }
}

static void finish_job(fedmq_job_t *job, fedmq_value_t fields)
{
    const char *public_cause = fedmq_get_text(fields, "public_cause");
    fedmq_error_t failure;
    if (fedmq_get_success(fields, &failure))
        fedmq_job_end(job, FEDMQ_STATE_FINISHED, nullptr);
    else
        fedmq_job_fail(job, FEDMQ_JOB_FAILED, public_cause ? public_cause : "its controller failed",
                       failure.text);
}

static bool complete_review(const fedmq_job_t *job, fedmq_value_t fields, fedmq_error_t *err)
{
    fedmq_job_site_t *site = fedmq_job_find_site(job, fedmq_get_required_text(fields, "site"));
    uint64_t review_id = fedmq_get_uint(fields, "review");
    const char *rejection_reason = fedmq_get_text(fields, "refusal");
    if (!fedmq_message_check(fields.message, err))
        return false;
    if (site)
        fedmq_job_site_complete_review(site, review_id, rejection_reason);
    return true;
}

static bool handle_message(void *state, fedmq_job_site_t *site, fedmq_value_t fields,
                           fedmq_error_t *err)
{
    fedmq_job_t *job = ((driver_state_t *)state)->job;
    const char *type = fields.message->type;
    if (site)
        return fedmq_reject(err, "\"%s\" needs a rank in a collective job", type);
    if (strcmp(type, "review") == 0)
        return complete_review(job, fields, err);
    if (strcmp(type, "cancel") == 0) {
        fedmq_job_cancel_task(job, fedmq_get_uint(fields, "task"));
        return fedmq_message_check(fields.message, err);
    }
    (strcmp(type, "start") == 0 ? fedmq_handle_start : finish_job)(job, fields);
    return true;
}

const fedmq_driver_t fedmq_driver_controller = {.name = "controller",
                                                .create_state = create_state,
                                                .handle_event = handle_event,
                                                .destroy_state = destroy_state,
                                                .handle_message = handle_message};
