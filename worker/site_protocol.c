#include "worker/site_protocol.h"

#include "common/alloc.h"

#include <sodium.h>
#include <stdio.h>

static void clear_update(fedmq_site_protocol_t *self)
{
    fedmq_outgoing_update_t *update = &self->update;
    fedmq_transfer_manager_end_upload(&self->connection.transfers);
    fedmq_secure_context_end_task(&self->secure);
    fedmq_params_release(&update->params);
    fedmq_encoding_destroy(&update->encoding);
    for (size_t i = 0; i < update->metric_count; i++)
        free((char *)update->metrics[i].name);
    free(update->metrics);
    free(update->error);
    *update = (fedmq_outgoing_update_t){};
    fedmq_task_header_destroy(&self->task_header);
    self->state = FEDMQ_SITE_PROTOCOL_IDLE;
}

static void clear_incoming(fedmq_site_protocol_t *self)
{
    fedmq_transfer_manager_end_download(&self->connection.transfers);
    self->connection.transfers.receiver.received_bytes = 0;
    fedmq_task_header_destroy(&self->incoming.task_header);
    fedmq_params_release(&self->incoming.params);
    self->incoming = (fedmq_incoming_task_t){};
}

static void send_update_header(fedmq_site_protocol_t *self)
{
    const fedmq_outgoing_update_t *update = &self->update;
    auto message = fedmq_begin_message("update");
    fedmq_put_assignment_id(&message, self->task_header->id);
    fedmq_put_bytes(&message, "model", self->task_header->model_id, FEDMQ_ID_BYTES);
    fedmq_put_uint(&message, "round", self->task_header->round);
    fedmq_put_text(&message, "error", update->error);
    if (update->params && self->task_header->secure_options.threshold) {
        fedmq_secure_context_put_readiness(&self->secure, &message);
    } else if (update->params) {
        fedmq_put_number(&message, "weight", update->weight);
        fedmq_put_flag(&message, "diff", update->is_diff);
        fedmq_put_metrics(&message, "metrics", update->metrics, update->metric_count);
        if (!fedmq_layout_equal(update->params->layout, self->task_header->layout))
            fedmq_put_layout(&message, update->params->layout);
        fedmq_put_encoding(&message, update->encoding);
        if (self->hooks)
            self->hooks->put_update(self, &message);
        fedmq_transfer_manager_offer(&self->connection.transfers, &message,
                                     fedmq_memory_stream_new(update->params->values),
                                     update->transfer);
    }
    fedmq_client_connection_send(&self->connection, &message);
    self->state = FEDMQ_SITE_PROTOCOL_SENDING;
}

void fedmq_site_protocol_send_update(fedmq_site_protocol_t *self, fedmq_outgoing_update_t update)
{
    self->update = update;
    self->update.transfer = self->task_header->id.assignment << 32 | randombytes_random() | 1;
    self->ack.code = FEDMQ_OK;
    self->is_late = self->is_unchanged = false;
    send_update_header(self);
}

/* The current task was assigned again. Its result is reused, so nothing is trained twice. */
static void on_repeated_task(fedmq_site_protocol_t *self, fedmq_assignment_id_t id)
{
    bool is_sent = self->state == FEDMQ_SITE_PROTOCOL_SENDING &&
                   fedmq_task_header_has_id(self->task_header, id);
    clear_incoming(self);
    self->task_header->id = id;
    self->is_withdrawn = false;
    if (self->state != FEDMQ_SITE_PROTOCOL_WORKING && !is_sent)
        send_update_header(self);
}

static bool check_job(const fedmq_client_connection_t *connection, fedmq_error_t *err)
{
    return fedmq_matches_job_patterns(connection->kit.jobs, connection->job) ||
           fedmq_fail(err, FEDMQ_DENIED,
                      "this kit accepts only the jobs \"%s\", and not %s: name one of them",
                      connection->kit.jobs, connection->job);
}

/* A site's state, such as `update` and the log of unmasked rounds, belongs to one job. */
static bool on_joined(fedmq_site_protocol_t *self, const char *job, fedmq_error_t *err)
{
    fedmq_client_connection_t *connection = &self->connection;
    if (connection->job[0] && strcmp(connection->job, job) != 0)
        return fedmq_reject(err, "the broker assigned another job than %s", connection->job);
    self->has_joined = true;
    snprintf(connection->job, sizeof connection->job, "%s", job);
    if (!check_job(connection, err))
        return false;
    if (self->state == FEDMQ_SITE_PROTOCOL_SENDING)
        send_update_header(self);
    return true;
}

static bool on_task(fedmq_site_protocol_t *self, fedmq_value_t fields, fedmq_error_t *err)
{
    FEDMQ_AUTO(fedmq_task_header_destroy)
    auto header = fedmq_task_header_read(fields, self->cached_layout, err);
    fedmq_payload_t offer;
    if (!header || !fedmq_get_values(fields, header->layout->bytes, &offer, err))
        return false;
    fedmq_layout_release(&self->cached_layout);
    self->cached_layout = fedmq_layout_retain(header->layout);
    bool is_accepted = fedmq_secure_context_accepts_task(&self->secure, header);
    if (!is_accepted || fedmq_task_header_is_same_task(self->task_header, header)) {
        if (offer.transfer)
            fedmq_transfer_manager_decline(&self->connection.transfers, offer.transfer);
        if (is_accepted)
            on_repeated_task(self, header->id);
        return true;
    }
    if (self->state == FEDMQ_SITE_PROTOCOL_ACKED)
        clear_update(self);

    fedmq_incoming_task_t *incoming = &self->incoming;
    if (offer.values || !fedmq_task_header_is_same_task(incoming->task_header, header))
        clear_incoming(self);
    fedmq_task_header_destroy(&incoming->task_header);
    *incoming =
        (fedmq_incoming_task_t){FEDMQ_TAKE(&header), offer, incoming->params, .is_offered = true};
    if (offer.values)
        incoming->params = fedmq_create_payload_params(&offer, self->cached_layout, nullptr,
                                                       self->buffer_pool, err);
    return !offer.values || incoming->params;
}

static void on_ack(fedmq_site_protocol_t *self, fedmq_value_t fields)
{
    if (self->state != FEDMQ_SITE_PROTOCOL_SENDING ||
        !fedmq_task_header_has_id(self->task_header, fedmq_get_assignment_id(fields)))
        return;
    fedmq_transfer_manager_end_upload(&self->connection.transfers);
    fedmq_secure_context_clear_secrets(&self->secure);
    self->state = FEDMQ_SITE_PROTOCOL_ACKED;
    self->is_late = fedmq_get_flag(fields, "late");
    self->is_unchanged = fedmq_get_flag(fields, "unchanged");
    if (!fedmq_get_success(fields, &self->ack) || self->update.error)
        clear_update(self);
}

static void on_withdraw(fedmq_site_protocol_t *self, fedmq_value_t fields)
{
    fedmq_assignment_id_t id = fedmq_get_assignment_id(fields);
    self->is_withdrawn |= fedmq_task_header_has_id(self->task_header, id);
    if (!fedmq_task_header_has_id(self->incoming.task_header, id))
        return;
    clear_incoming(self);
    auto idle = fedmq_begin_message("idle");
    fedmq_put_assignment_id(&idle, id);
    fedmq_client_connection_send(&self->connection, &idle);
}

/* Returns false, since "end" is the connection's last message. */
static bool on_end(fedmq_site_protocol_t *self, fedmq_value_t fields, fedmq_error_t *err)
{
    self->has_job_ended = true;
    fedmq_get_success(fields, &self->job_result);
    clear_incoming(self);
    return fedmq_fail(err, FEDMQ_JOB_FAILED, "the job has ended");
}

static bool on_message(void *owner, fedmq_received_message_t **message_p, fedmq_error_t *err)
{
    fedmq_site_protocol_t *self = owner;
    fedmq_message_t *message = &(*message_p)->message;
    const char *type = message->type;
    if (strcmp(type, "end") == 0)
        return on_end(self, message->fields, err);
    if (strcmp(type, "waiting") == 0) {
        snprintf(self->wait_message, sizeof self->wait_message, "%s",
                 fedmq_get_required_text(message->fields, "text"));
        fedmq_client_connection_warn(&self->connection, "%s",
                                     fedmq_sanitize_text(self->wait_message));
        return fedmq_message_check(message, err);
    }
    if (!self->has_joined && strcmp(type, "joined") != 0)
        return fedmq_reject(err, "protocol error: expected \"joined\" first");
    if (self->hooks)
        self->hooks->on_message(self, message);
    if (strcmp(type, "task") == 0)
        return on_task(self, message->fields, err);
    if (strcmp(type, "verdict") == 0) {
        on_ack(self, message->fields);
    } else if (strcmp(type, "secure") == 0) {
        bool is_ready = self->state == FEDMQ_SITE_PROTOCOL_SENDING && self->update.params;
        fedmq_secure_context_on_request(&self->secure, is_ready ? self->task_header : nullptr,
                                        message->fields);
    } else if (strcmp(type, "withdraw") == 0) {
        on_withdraw(self, message->fields);
    } else if (strcmp(type, "joined") == 0) {
        if (!on_joined(self, fedmq_get_required_text(message->fields, "job"), err))
            return false;
    } else if ((strcmp(type, "configure") == 0 &&
                !fedmq_secure_context_check_collective(&self->secure, err)) ||
               !fedmq_rank_on_message(&self->rank, message, err)) {
        return false;
    }
    return fedmq_message_check(message, err);
}

static void put_hello(void *owner, fedmq_message_builder_t *hello)
{
    fedmq_site_protocol_t *self = owner;
    fedmq_put_flag(hello, "rejoining", self->has_joined);
    fedmq_put_flag(hello, "unnamed", self->is_job_unnamed);
    fedmq_rank_put_hello(&self->rank, hello);
    if (self->hooks)
        self->hooks->put_hello(self, hello);
    fedmq_layout_release(&self->cached_layout);
    self->incoming.is_offered = self->incoming.is_requested = false;
}

static bool on_kit(void *owner, fedmq_error_t *err)
{
    fedmq_site_protocol_t *self = owner;
    return fedmq_secure_context_open(&self->secure, &self->connection, err);
}

bool fedmq_site_protocol_open(fedmq_site_protocol_t *self, const fedmq_options_t *options,
                              fedmq_error_t *err)
{
    static const fedmq_connection_callbacks_t callbacks = {.kind = "worker",
                                                           .reconnects = true,
                                                           .on_kit = on_kit,
                                                           .put_hello = put_hello,
                                                           .on_message = on_message};
    self->is_job_unnamed = !options->job;
    self->buffer_pool = fedmq_buffer_pool_new();
    self->rank = (fedmq_rank_t){.connection = &self->connection, .buffer_pool = self->buffer_pool};
    return fedmq_client_connection_open(&self->connection, options, &callbacks, self,
                                        (fedmq_reconnect_state_t){}, err) &&
           (!options->job || check_job(&self->connection, err));
}

void fedmq_site_protocol_destroy(fedmq_site_protocol_t *self)
{
    fedmq_client_connection_shutdown(&self->connection);
    clear_incoming(self);
    clear_update(self);
    fedmq_secure_context_destroy(&self->secure);
    fedmq_client_connection_destroy(&self->connection);
    fedmq_layout_release(&self->cached_layout);
    fedmq_rank_destroy(&self->rank);
    fedmq_buffer_pool_destroy(&self->buffer_pool);
}

static bool is_task_received(const fedmq_site_protocol_t *self)
{
    const fedmq_incoming_task_t *incoming = &self->incoming;
    return incoming->params &&
           (fedmq_is_inline(incoming->params->layout->bytes) ||
            self->connection.transfers.receiver.received_bytes == incoming->params->layout->bytes);
}

/* Deferred until the user requests a task, so that the previous task's memory can be reused. */
static void request_values(fedmq_site_protocol_t *self)
{
    fedmq_incoming_task_t *incoming = &self->incoming;
    auto transfers = &self->connection.transfers;
    fedmq_error_t err;
    if (!incoming->params)
        incoming->params = fedmq_create_payload_params(
            &incoming->offer, incoming->task_header->layout, nullptr, self->buffer_pool, &err);
    incoming->is_requested = true;
    if (incoming->params)
        fedmq_transfer_manager_download(transfers, &incoming->offer,
                                        fedmq_memory_stream_new(incoming->params->values),
                                        transfers->receiver.received_bytes);
    else
        fedmq_client_connection_close(&self->connection, &err);
}

bool fedmq_site_protocol_advance(fedmq_site_protocol_t *self)
{
    if (self->has_job_ended || fedmq_rank_is_active(&self->rank))
        return true;
    if (self->state == FEDMQ_SITE_PROTOCOL_SENDING || !self->incoming.is_offered ||
        self->connection.state != FEDMQ_CONNECTION_UP)
        return false;
    if (self->state != FEDMQ_SITE_PROTOCOL_IDLE)
        clear_update(self);
    if (!is_task_received(self) && !self->incoming.is_requested)
        request_values(self);
    return is_task_received(self);
}

fedmq_params_t *fedmq_site_protocol_take_task(fedmq_site_protocol_t *self)
{
    fedmq_params_t *params = self->incoming.params;
    if (!params)
        return nullptr;
    self->task_header = self->incoming.task_header;
    self->incoming = (fedmq_incoming_task_t){};
    clear_incoming(self);
    self->state = FEDMQ_SITE_PROTOCOL_WORKING;
    self->is_withdrawn = false;
    return params;
}
