/* The thread that runs a controller's callbacks, one at a time and in the broker's order. It also
 * polls the connection, so callbacks run even while the flow's own thread is busy. */
#include "common/thread.h"
#include "worker/controller/controller.h"

static thread_local const fedmq_controller_t *current_controller;

bool fedmq_is_callback_thread(const fedmq_controller_t *self)
{
    return current_controller == self;
}

void fedmq_controller_emit(fedmq_controller_t *self, fedmq_event_t *event)
{
    event->controller = self;
    if (fedmq_controller_subscribes_to(self, event->kind))
        self->flow.on_event(event, self->flow.user);
}

static void complete_task(fedmq_pending_t *pending, fedmq_received_message_t **message_p)
{
    auto connection = &pending->controller->rpc.connection;
    if (pending->on_done) {
        pthread_mutex_unlock(&connection->lock);
        pending->on_done(pending->user);
        pthread_mutex_lock(&connection->lock);
    }
    fedmq_pending_complete(pending, message_p);
}

static void review_result(fedmq_controller_t *self, fedmq_event_t *event, fedmq_value_t fields)
{
    event->kind = FEDMQ_EVENT_BEFORE_ACCEPT;
    fedmq_controller_emit(self, event);
    event->refusal[sizeof event->refusal - 1] = '\0';

    auto connection = &self->rpc.connection;
    auto response = fedmq_begin_message("review");
    fedmq_put_uint(&response, "review", fedmq_get_uint(fields, "review"));
    fedmq_put_text(&response, "site", event->result->site);
    fedmq_put_text(&response, "refusal",
                   event->refusal[0] ? fedmq_sanitize_text(event->refusal) : nullptr);
    pthread_mutex_lock(&connection->lock);
    fedmq_client_connection_send(connection, &response);
    pthread_mutex_unlock(&connection->lock);
}

static void report_result(fedmq_controller_t *self, const fedmq_pending_t *pending,
                          const fedmq_message_t *message, const fedmq_result_t *result)
{
    fedmq_event_t event = {FEDMQ_EVENT_LATE_RESULT, pending ? pending->name : nullptr,
                           .result = result};
    if (!pending) {
        fedmq_controller_emit(self, &event);
    } else if (strcmp(message->type, "review") == 0) {
        review_result(self, &event, message->fields);
    } else {
        event.kind = FEDMQ_EVENT_AFTER_ACCEPT;
        if (!result->error && !result->late)
            fedmq_controller_emit(self, &event);
        if (pending->on_result)
            pending->on_result(result, pending->user);
    }
}

/* The lock is released around the user's code. */
static void dispatch_message(fedmq_controller_t *self, fedmq_received_message_t **message_p)
{
    const fedmq_message_t *message = &(*message_p)->message;
    fedmq_pending_t *pending = fedmq_pending_find(self, message->fields);
    if (strcmp(message->type, "done") == 0) {
        if (pending)
            complete_task(pending, message_p);
        return;
    }
    auto connection = &self->rpc.connection;
    fedmq_result_t result = fedmq_result_read(self, fedmq_get_field(message->fields, "result"));
    pthread_mutex_unlock(&connection->lock);
    report_result(self, pending, message, &result);
    fedmq_model_release(&result.model);
    pthread_mutex_lock(&connection->lock);
}

void fedmq_callbacks_post(fedmq_controller_t *self, fedmq_received_message_t **message_p)
{
    const fedmq_message_t *message = &(*message_p)->message;
    fedmq_pending_t *pending = fedmq_pending_find(self, message->fields);
    bool is_done = strcmp(message->type, "done") == 0;
    if (pending && !pending->is_acknowledged) {
        pending->is_acknowledged = true;
        fedmq_get_success(message->fields, &pending->failure);
    }
    bool has_callback = is_done || fedmq_has_field(message->fields, "result");
    if (pending && strcmp(message->type, "page") == 0) {
        STAILQ_INSERT_TAIL(&pending->pages, *message_p, entry);
        *message_p = nullptr;
    } else if (has_callback && self->has_callback_thread) {
        STAILQ_INSERT_TAIL(&self->callback_queue, *message_p, entry);
        *message_p = nullptr;
    } else if (pending && is_done) {
        fedmq_pending_complete(pending, message_p);
    }
}

static bool has_queued_message(void *subject)
{
    const fedmq_controller_t *self = subject;
    return !STAILQ_EMPTY(&self->callback_queue);
}

static void *run_callback_thread(void *argument)
{
    fedmq_controller_t *self = argument;
    auto connection = &self->rpc.connection;
    current_controller = self;
    pthread_mutex_lock(&connection->lock);
    fedmq_wait_t wait = {has_queued_message, self, .is_uninterruptible = true};
    while (fedmq_client_connection_wait(connection, wait, &(fedmq_error_t){})) {
        fedmq_received_message_t *message = STAILQ_FIRST(&self->callback_queue);
        STAILQ_REMOVE_HEAD(&self->callback_queue, entry);
        dispatch_message(self, &message);
        fedmq_received_message_destroy(&message);
    }
    pthread_mutex_unlock(&connection->lock);
    return nullptr;
}

bool fedmq_callbacks_start(fedmq_controller_t *self, fedmq_error_t *err)
{
    auto connection = &self->rpc.connection;
    if (connection->state == FEDMQ_CONNECTION_CLOSED)
        return fedmq_fail(err, connection->failure.code, "%s", connection->failure.text);
    if (!self->has_callback_thread)
        self->has_callback_thread = fedmq_thread_start(&self->callback_thread, "fedmq-callback",
                                                       run_callback_thread, self, err);
    return self->has_callback_thread;
}

void fedmq_callbacks_finish(fedmq_controller_t *self)
{
    if (self->has_callback_thread)
        pthread_join(self->callback_thread, nullptr);
    auto connection = &self->rpc.connection;
    pthread_mutex_lock(&connection->lock);
    while (self->open_tasks) /* a tsearch node starts with its key */
        complete_task(*(fedmq_pending_t **)self->open_tasks, nullptr);
    pthread_mutex_unlock(&connection->lock);
}
