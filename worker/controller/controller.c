/* A controller's lifecycle: attach to the job, run the flow, report its result, and restart if the
 * connection was lost. */
#include "worker/controller/controller.h"

#include "common/alloc.h"

static void put_hello(void *owner, fedmq_message_builder_t *hello)
{
    const fedmq_controller_t *self = owner;
    fedmq_put_flag(hello, "rejoining", self->rpc.connection.reconnect.was_attached);
}

static void on_idle(void *owner)
{
    fedmq_controller_t *self = owner;
    if (!atomic_load(&self->released))
        return;
    auto release = fedmq_begin_message("release");
    fedmq_models_collect(self, &release);
    fedmq_client_connection_send(&self->rpc.connection, &release);
}

static bool on_message(void *owner, fedmq_received_message_t **message_p, fedmq_error_t *err)
{
    fedmq_controller_t *self = owner;
    fedmq_message_t *message = &(*message_p)->message;
    if (fedmq_rpc_client_take_reply(&self->rpc, message_p))
        return true;
    if (strcmp(message->type, "sites") == 0) {
        self->is_attached = self->rpc.connection.reconnect.was_attached = true;
        fedmq_sites_on_change(self, message->fields);
        return fedmq_message_check(message, err);
    }
    if (strcmp(message->type, "waiting") == 0) {
        fedmq_client_connection_warn(&self->rpc.connection, "%s",
                                     fedmq_get_required_text(message->fields, "text"));
        return fedmq_message_check(message, err);
    }
    if (strcmp(message->type, "end") == 0) {
        self->has_finished = fedmq_get_success(message->fields, err);
        return self->has_finished && fedmq_reject(err, "the job has finished");
    }
    fedmq_callbacks_post(self, message_p);
    return true;
}

static bool has_no_open_task(void *subject)
{
    const fedmq_controller_t *self = subject;
    return !self->open_tasks;
}

static bool wait_until(fedmq_controller_t *self, fedmq_wait_t wait, fedmq_error_t *err)
{
    FEDMQ_AUTO_UNLOCK auto connection = fedmq_controller_lock(self, err);
    return connection && fedmq_client_connection_wait(connection, wait, err);
}

/* The broker responds with "end" once the job's last model and its state are durable. */
static bool finish_job(fedmq_controller_t *self, const char *public_cause, const char *failure,
                       fedmq_error_t *err)
{
    if (!fedmq_client_connection_lock(&self->rpc.connection, err))
        return false;
    auto finish = fedmq_begin_message("finish");
    fedmq_error_t error;
    if (failure) {
        fedmq_fail(&error, FEDMQ_JOB_FAILED, "%s", failure);
        fedmq_put_error(&finish, &error);
    }
    if (public_cause) {
        fedmq_fail(&error, FEDMQ_JOB_FAILED, "%s", public_cause);
        fedmq_put_text(&finish, "public_cause", fedmq_sanitize_text(error.text));
    }
    fedmq_client_connection_send(&self->rpc.connection, &finish);
    fedmq_client_connection_unlock(&self->rpc.connection);
    return wait_until(self, fedmq_until_set(&self->has_finished), err);
}

void fedmq_controller_fail(fedmq_controller_t *self, const char *public_cause,
                           const char *private_text)
{
    const char *text = private_text ? private_text : public_cause;
    finish_job(self, public_cause, text ? text : "the controller panicked", &(fedmq_error_t){});
}

void fedmq_controller_panic(fedmq_controller_t *self, const char *reason)
{
    fedmq_controller_fail(self, reason, reason);
}

static bool attach_to_job(fedmq_controller_t *self, fedmq_error_t *err)
{
    if (!wait_until(self, fedmq_until_set(&self->is_attached), err))
        return false;
    if (!fedmq_controller_subscribes_to(self, FEDMQ_EVENT_BEFORE_ACCEPT) &&
        !fedmq_controller_subscribes_to(self, FEDMQ_EVENT_AFTER_ACCEPT) &&
        !fedmq_controller_subscribes_to(self, FEDMQ_EVENT_LATE_RESULT))
        return true;
    FEDMQ_AUTO_UNLOCK auto connection = fedmq_controller_lock(self, err);
    return connection && fedmq_callbacks_start(self, err);
}

static bool run_flow(fedmq_controller_t *self, fedmq_error_t *err)
{
    fedmq_controller_emit(self, &(fedmq_event_t){.kind = FEDMQ_EVENT_STARTED});
    fedmq_fail(err, FEDMQ_JOB_FAILED, "the controller's run function returned false");
    if (self->flow.run(self, self->flow.user, err))
        return wait_until(self, (fedmq_wait_t){has_no_open_task, .subject = self}, err) &&
               finish_job(self, nullptr, nullptr, err);
    if (err->code != FEDMQ_INTERRUPTED && err->code != FEDMQ_RESTARTED)
        fedmq_controller_fail(self, nullptr, err->text);
    return false;
}

bool fedmq_controller_run(const fedmq_options_t *options, const fedmq_flow_t *flow,
                          fedmq_error_t *err)
{
    static const fedmq_connection_callbacks_t callbacks = {
        .kind = "controller", .put_hello = put_hello, .on_message = on_message, .on_idle = on_idle};
    if (!options->job)
        return fedmq_reject(err, "a controller needs the name of its job");
    for (fedmq_reconnect_state_t reconnect = {};;) {
        fedmq_controller_t *self = fedmq_alloc(1, sizeof *self);
        auto connection = &self->rpc.connection;
        self->flow = *flow;
        self->reference_count = 1;
        STAILQ_INIT(&self->callback_queue);
        bool is_finished =
            fedmq_client_connection_open(connection, options, &callbacks, self, reconnect, err) &&
            attach_to_job(self, err) && run_flow(self, err);
        if (fedmq_client_connection_is_inherited(connection))
            return false;
        fedmq_client_connection_shutdown(connection);
        fedmq_callbacks_finish(self);
        /* If the "end" message was lost, the next connection receives only that message. */
        is_finished |= self->has_finished;
        bool is_lost = !is_finished && err->code == FEDMQ_RESTARTED;
        if (is_lost)
            fedmq_client_connection_warn(connection, "%s; resuming from the saved model",
                                         err->text);
        reconnect = connection->reconnect;
        fedmq_controller_release(&self);
        if (!is_lost)
            return is_finished;
    }
}
