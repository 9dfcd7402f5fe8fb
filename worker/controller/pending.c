/* Starting tasks, and waiting for their completion. */
#include "common/alloc.h"
#include "worker/controller/controller.h"

#include <search.h>
#include <stdio.h>

enum { DEFAULT_SITE_TIMEOUT_MS = 10 * 60 * 1000, DEFAULT_WAIT_AFTER_MIN_MS = 10 * 1000 };

fedmq_request_t fedmq_request(const char *name, fedmq_model_t *model)
{
    return (fedmq_request_t){.name = name ? name : "train",
                             .model = model,
                             .site_timeout_ms = DEFAULT_SITE_TIMEOUT_MS,
                             .max_weight = FEDMQ_MAX_WEIGHT,
                             .wait_after_min_ms = DEFAULT_WAIT_AFTER_MIN_MS};
}

fedmq_pending_t *fedmq_pending_find(fedmq_controller_t *self, fedmq_value_t fields)
{
    uint64_t task = fedmq_get_uint(fields, "task");
    fedmq_pending_t **found = tfind(&task, &self->open_tasks, fedmq_compare_uint64);
    return found ? *found : nullptr;
}

void fedmq_pending_destroy(fedmq_pending_t **self_p)
{
    fedmq_pending_t *self = FEDMQ_TAKE(self_p);
    if (!self || fedmq_client_connection_is_inherited(&self->controller->rpc.connection) ||
        --self->reference_count > 0)
        return;
    fedmq_outcome_destroy(&self->outcome);
    fedmq_message_queue_clear(&self->pages);
    fedmq_controller_release(&self->controller);
    free(self);
}

void fedmq_pending_complete(fedmq_pending_t *self, fedmq_received_message_t **message_p)
{
    fedmq_controller_t *controller = self->controller;
    if (!message_p)
        self->failure = controller->rpc.connection.failure;
    else if (fedmq_get_success((*message_p)->message.fields, &self->failure))
        self->outcome = fedmq_outcome_read(controller, message_p, &self->pages);
    self->is_done = true;
    tdelete(self, &controller->open_tasks, fedmq_compare_uint64);
    fedmq_client_connection_wake(&controller->rpc.connection);
    fedmq_pending_destroy(&self);
}

static fedmq_message_builder_t build_start_message(fedmq_controller_t *self,
                                                   fedmq_pattern_t pattern,
                                                   const fedmq_request_t *request)
{
    auto message = fedmq_begin_message("start");
    fedmq_models_collect(self, &message);
    fedmq_put_uint(&message, "task", ++self->last_task_id);
    fedmq_put_uint(&message, "pattern", pattern);
    fedmq_put_text(&message, "name", request->name);
    fedmq_put_uint(&message, "model", request->model ? request->model->handle : 0);
    fedmq_put_text(&message, "config", request->config);
    if (request->targets)
        fedmq_put_texts(&message, "targets", request->targets, request->target_count);
    fedmq_put_uint(&message, "round", request->round);
    fedmq_put_uint(&message, "timeout_ms", request->timeout_ms);
    fedmq_put_uint(&message, "site_timeout_ms", request->site_timeout_ms);
    fedmq_put_uint(&message, "quorum", request->quorum);
    fedmq_put_number(&message, "max_weight", request->max_weight);
    fedmq_put_flag(&message, "metrics_only", request->metrics_only);
    fedmq_put_uint(&message, "aggregate", request->aggregate);
    fedmq_put_text(&message, "rules", request->rules);
    fedmq_put_flag(&message, "reproducible", request->reproducible);
    fedmq_put_uint(&message, "min_responses", request->min_responses);
    fedmq_put_uint(&message, "wait_after_min_ms", request->wait_after_min_ms);
    fedmq_put_uint(&message, "order", request->order);
    fedmq_put_uint(&message, "assignment_timeout_ms", request->assignment_timeout_ms);
    fedmq_put_uint(&message, "result_timeout_ms", request->result_timeout_ms);
    fedmq_put_flag(&message, "dynamic_targets", request->dynamic_targets);
    fedmq_put_flag(&message, "ignore_errors", self->flow.ignore_result_error);
    fedmq_put_flag(&message, "review",
                   fedmq_controller_subscribes_to(self, FEDMQ_EVENT_BEFORE_ACCEPT));
    fedmq_put_flag(&message, "notify",
                   request->on_result ||
                       fedmq_controller_subscribes_to(self, FEDMQ_EVENT_AFTER_ACCEPT));
    return message;
}

static fedmq_pending_t *add_open_task(fedmq_controller_t *self, const fedmq_request_t *request)
{
    /* The references are the caller's and the tree's. */
    auto pending = FEDMQ_NEW(fedmq_pending_t, .task = self->last_task_id,
                             .controller = fedmq_controller_retain(self), .reference_count = 2,
                             .on_result = request->on_result, .on_done = request->on_done,
                             .user = request->user);
    STAILQ_INIT(&pending->pages);
    snprintf(pending->name, sizeof pending->name, "%s", request->name);
    if (!tsearch(pending, &self->open_tasks, fedmq_compare_uint64))
        fedmq_abort_out_of_memory();
    return pending;
}

static bool wait_for_confirmation(fedmq_pending_t *self, fedmq_error_t *err)
{
    fedmq_wait_t wait = fedmq_until_set(&self->is_acknowledged);
    wait.is_uninterruptible = true;
    if (!fedmq_client_connection_wait(&self->controller->rpc.connection, wait, err))
        return false;
    return self->failure.code == FEDMQ_OK ||
           fedmq_fail(err, self->failure.code, "%s", self->failure.text);
}

/* With `will_wait`, a rejection arrives with the "done" message, which saves a round trip. Once the
 * request is sent, only that message or the end of the run completes the task. */
static fedmq_pending_t *start_task(fedmq_controller_t *self, fedmq_pattern_t pattern,
                                   const fedmq_request_t *request, bool will_wait,
                                   fedmq_error_t *err)
{
    if (!fedmq_name_check(request->name ? request->name : "", "task name", err) ||
        (request->model && !fedmq_model_check(self, request->model, err)))
        return nullptr;
    fedmq_controller_emit(
        self, &(fedmq_event_t){FEDMQ_EVENT_BEFORE_TASK, request->name, .model = request->model});

    FEDMQ_AUTO_UNLOCK auto connection = fedmq_controller_lock(self, err);
    bool has_callbacks = request->on_result || request->on_done;
    if (!connection || (has_callbacks && !fedmq_callbacks_start(self, err)))
        return nullptr;
    fedmq_message_builder_t builder = build_start_message(self, pattern, request);
    fedmq_put_flag(&builder, "confirm", !will_wait);
    if (!fedmq_client_connection_send_checked(connection, &builder, err))
        return nullptr;
    fedmq_pending_t *pending = add_open_task(self, request);
    if (!will_wait && !wait_for_confirmation(pending, err))
        fedmq_pending_destroy(&pending);
    return pending;
}

fedmq_pending_t *fedmq_start_task(fedmq_controller_t *self, fedmq_pattern_t pattern,
                                  const fedmq_request_t *request, fedmq_error_t *err)
{
    return start_task(self, pattern, request, false, err);
}

bool fedmq_pending_is_done(fedmq_pending_t *self)
{
    FEDMQ_AUTO_UNLOCK auto connection = fedmq_controller_lock(self->controller, &(fedmq_error_t){});
    return !connection || self->is_done || connection->state == FEDMQ_CONNECTION_CLOSED;
}

void fedmq_pending_cancel(fedmq_pending_t *self)
{
    FEDMQ_AUTO_UNLOCK auto connection = fedmq_controller_lock(self->controller, &(fedmq_error_t){});
    if (!connection)
        return;
    auto cancel = fedmq_begin_message("cancel");
    fedmq_put_uint(&cancel, "task", self->task);
    fedmq_client_connection_send(connection, &cancel);
}

static bool check_can_wait(const fedmq_controller_t *self, fedmq_error_t *err)
{
    return !fedmq_is_callback_thread(self) ||
           fedmq_reject(err, "a callback cannot wait for a task: start it without blocking");
}

fedmq_outcome_t *fedmq_pending_wait(fedmq_pending_t *self, fedmq_error_t *err)
{
    FEDMQ_AUTO_UNLOCK auto connection = fedmq_controller_lock(self->controller, err);
    if (!connection)
        return nullptr;
    fedmq_wait_t wait = fedmq_until_set(&self->is_done);
    if (!self->is_done && (!check_can_wait(self->controller, err) ||
                           !fedmq_client_connection_wait(connection, wait, err)))
        return nullptr;
    if (self->outcome)
        fedmq_reject(&self->failure, "this task's outcome has been taken");
    else
        *err = self->failure;
    return FEDMQ_TAKE(&self->outcome);
}

typedef struct {
    fedmq_pending_t *const *pendings;
    size_t count, index;
} wait_any_state_t;

static bool is_any_done(void *subject)
{
    wait_any_state_t *state = subject;
    for (state->index = 0; state->index < state->count; state->index++)
        if (state->pendings[state->index]->is_done)
            return true;
    return false;
}

bool fedmq_pending_wait_any(fedmq_pending_t *const *pendings, size_t count, uint64_t timeout_ms,
                            size_t *index, fedmq_error_t *err)
{
    bool is_one_run = count > 0;
    for (size_t i = 1; i < count; i++)
        is_one_run &= pendings[i]->controller == pendings[0]->controller;
    if (!is_one_run)
        return fedmq_reject(err, "tasks: pass one or more, all of the same run");
    FEDMQ_AUTO_UNLOCK auto connection = fedmq_controller_lock(pendings[0]->controller, err);
    if (!connection)
        return false;
    wait_any_state_t state = {pendings, count, 0};
    fedmq_wait_t wait = {is_any_done, &state, .timeout_ms = timeout_ms};
    bool ok = is_any_done(&state) || (check_can_wait(pendings[0]->controller, err) &&
                                      fedmq_client_connection_wait(connection, wait, err));
    *index = state.index;
    return ok;
}

static fedmq_outcome_t *run_task(fedmq_controller_t *self, fedmq_pattern_t pattern,
                                 const fedmq_request_t *request, fedmq_error_t *err)
{
    if (!check_can_wait(self, err))
        return nullptr;
    FEDMQ_AUTO(fedmq_pending_destroy) auto pending = start_task(self, pattern, request, true, err);
    return pending ? fedmq_pending_wait(pending, err) : nullptr;
}

fedmq_outcome_t *fedmq_broadcast_model(fedmq_controller_t *self, const fedmq_request_t *request,
                                       fedmq_error_t *err)
{
    return run_task(self, FEDMQ_BROADCAST, request, err);
}

fedmq_outcome_t *fedmq_send_model(fedmq_controller_t *self, const fedmq_request_t *request,
                                  fedmq_error_t *err)
{
    return run_task(self, FEDMQ_SEND, request, err);
}

fedmq_outcome_t *fedmq_relay_model(fedmq_controller_t *self, const fedmq_request_t *request,
                                   fedmq_error_t *err)
{
    return run_task(self, FEDMQ_RELAY, request, err);
}
