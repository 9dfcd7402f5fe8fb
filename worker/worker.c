/* The worker API: blocking calls over the site's state machine. */
#include "worker/worker.h"

#include "common/alloc.h"
#include "common/tensor/change.h"

#include <inttypes.h>
#include <jansson.h>
#include <math.h>

enum { CLOSE_TIMEOUT_MS = 1000, MAX_REASON_BYTES = 900 };

fedmq_worker_t *fedmq_worker_new(const fedmq_options_t *options, fedmq_error_t *err)
{
    fedmq_worker_t *self = fedmq_alloc(1, sizeof *self);
    if (!fedmq_site_protocol_open(&self->protocol, options, err) ||
        !fedmq_sent_log_open(&self->sent_log, &self->protocol.connection, err))
        fedmq_worker_destroy(&self);
    return self;
}

static bool is_disconnected(void *subject)
{
    const fedmq_client_connection_t *connection = subject;
    return connection->state != FEDMQ_CONNECTION_UP;
}

/* The broker responds by closing, so "bye" is delivered before the process can exit. */
static void close_gracefully(fedmq_client_connection_t *connection)
{
    fedmq_error_t ignored;
    fedmq_client_connection_lock(connection, &ignored);
    auto bye = fedmq_begin_message("bye");
    fedmq_client_connection_send(connection, &bye);
    connection->options.log = nullptr;
    fedmq_wait_t wait = {is_disconnected, connection, CLOSE_TIMEOUT_MS, .is_uninterruptible = true};
    fedmq_client_connection_wait(connection, wait, &ignored);
    fedmq_client_connection_unlock(connection);
}

void fedmq_worker_destroy(fedmq_worker_t **self_p)
{
    fedmq_worker_t *self = FEDMQ_TAKE(self_p);
    if (!self || fedmq_client_connection_is_inherited(&self->protocol.connection))
        return;
    const fedmq_options_t *options = &self->protocol.connection.options;
    bool is_interrupted = options->interrupted && options->interrupted(options->user);
    if (!is_interrupted && self->protocol.connection.reconnect.has_connected)
        close_gracefully(&self->protocol.connection);
    fedmq_params_release(&self->task.params);
    fedmq_buffer_release(&self->adapter.converter.residuals);
    fedmq_compressor_destroy(&self->compressor);
    fedmq_site_protocol_destroy(&self->protocol);
    fedmq_sent_log_close(&self->sent_log);
    fedmq_encoding_destroy(&self->header.encoding);
    free(self->header.config);
    free(self);
}

const char *fedmq_worker_site(const fedmq_worker_t *self)
{
    return self->protocol.connection.kit.name;
}

static bool wait_until(fedmq_site_protocol_t *protocol, bool (*is_satisfied)(void *),
                       fedmq_error_t *err)
{
    fedmq_wait_t wait = {is_satisfied, .subject = protocol};
    return fedmq_client_connection_wait(&protocol->connection, wait, err);
}

static bool has_task(void *protocol)
{
    return fedmq_site_protocol_advance(protocol);
}

static void open_task(fedmq_worker_t *self, fedmq_params_t *params)
{
    fedmq_encoding_destroy(&self->header.encoding);
    free(self->header.config);
    self->header = *self->protocol.task_header;
    self->header.config = fedmq_strdup(self->header.config);
    self->header.encoding = fedmq_encoding_copy(self->header.encoding);
    memcpy(self->job, self->protocol.connection.job, sizeof self->job);
    self->is_task_open = true;
    self->task = (fedmq_task_t){.job = self->job,
                                .name = self->header.name,
                                .round = self->header.round,
                                .config = self->header.config,
                                .model_id = self->header.model_id,
                                .params = params,
                                .job_id = self->header.job_id,
                                .is_masked = self->header.secure_options.threshold > 0};
}

static bool skip_task(fedmq_worker_t *self, fedmq_error_t *err)
{
    fedmq_client_connection_warn(&self->protocol.connection,
                                 "the task %s got no reply, so this site is left out of its round: "
                                 "call reply before taking the next",
                                 self->task.name);
    return fedmq_task_fail(&self->task, "it skipped the task", err);
}

fedmq_task_t *fedmq_worker_next(fedmq_worker_t *self, fedmq_error_t *err)
{
    fedmq_site_protocol_t *protocol = &self->protocol;
    if ((self->is_task_open && !skip_task(self, err)) ||
        !fedmq_client_connection_lock(&protocol->connection, err))
        return nullptr;
    fedmq_params_t *params = nullptr;
    if (wait_until(protocol, has_task, err)) {
        params = fedmq_site_protocol_take_task(protocol);
        if (params)
            open_task(self, params);
        else if (protocol->has_job_ended)
            *err = protocol->job_result;
        else
            fedmq_reject(err, "a collective job has no tasks");
    }
    bool was_rejected = protocol->ack.code != FEDMQ_OK;
    fedmq_client_connection_unlock(&protocol->connection);
    if (!params || !fedmq_compressor_begin_task(&self->compressor, &self->header, params,
                                                was_rejected, protocol->buffer_pool, err))
        return nullptr;
    bool ok = !self->header.secure_options.threshold ||
              fedmq_secure_context_begin(&protocol->secure, protocol->task_header, self->job,
                                         params, protocol->buffer_pool, err);
    return ok ? &self->task : nullptr;
}

static bool has_ack(void *subject)
{
    const fedmq_site_protocol_t *protocol = subject;
    return protocol->state != FEDMQ_SITE_PROTOCOL_SENDING || protocol->has_job_ended;
}

static bool report_late_reply(fedmq_worker_t *self, const char *cause, fedmq_error_t *err)
{
    self->task.is_late = true;
    fedmq_client_connection_warn(&self->protocol.connection,
                                 "round %" PRIu64 ": the result of %s was not counted: %s",
                                 self->task.round, self->task.name, cause);
    return fedmq_fail(err, FEDMQ_REFUSED, "%s", cause);
}

/* If the job has failed in the meantime, fedmq_worker_next reports that. */
static bool read_ack(fedmq_worker_t *self, fedmq_error_t *err)
{
    const fedmq_site_protocol_t *protocol = &self->protocol;
    if (protocol->ack.code != FEDMQ_OK && protocol->is_late)
        return report_late_reply(self, protocol->ack.text, err);
    if (protocol->ack.code != FEDMQ_OK)
        return fedmq_fail(err, FEDMQ_REFUSED, "%s", protocol->ack.text);
    if (protocol->state == FEDMQ_SITE_PROTOCOL_SENDING && protocol->is_withdrawn &&
        protocol->job_result.code == FEDMQ_OK)
        return report_late_reply(self, "late: the job has finished", err);
    return true;
}

static bool send_update(fedmq_worker_t *self, fedmq_outgoing_update_t update, fedmq_error_t *err)
{
    fedmq_site_protocol_t *protocol = &self->protocol;
    bool has_values = update.params && update.params->layout->bytes > 0 && update.weight > 0;
    /* `base` is set for a masked update. For any other, the broker makes this comparison. */
    const fedmq_params_t *base = protocol->secure.base;
    bool is_unchanged = has_values && base &&
                        !fedmq_values_have_change(update.params->values->data,
                                                  update.is_diff ? nullptr : base->values->data,
                                                  base->layout->bytes);
    self->is_task_open = false;
    fedmq_params_release(&self->task.params);
    fedmq_client_connection_lock(&protocol->connection, err);
    if (!fedmq_sent_log_add(&self->sent_log, &self->task, &update, err))
        fedmq_client_connection_close(&protocol->connection, err); /* so nothing unlogged is sent */
    fedmq_site_protocol_send_update(protocol, update);
    bool is_accepted = wait_until(protocol, has_ack, err) && (update.error || read_ack(self, err));
    if (is_accepted && has_values) {
        is_unchanged |= protocol->is_unchanged;
        if (is_unchanged && !self->was_unchanged)
            fedmq_client_connection_warn(
                &protocol->connection,
                "round %ju: the result of %s has not changed any value of the model: check the "
                "learning rate, and that the reply has the trained tensors",
                (uintmax_t)self->task.round, self->task.name);
        self->was_unchanged = is_unchanged;
    }
    fedmq_client_connection_unlock(&protocol->connection);
    return is_accepted;
}

static bool check_task_open(fedmq_worker_t *self, fedmq_error_t *err)
{
    if (!fedmq_client_connection_lock(&self->protocol.connection, err))
        return false;
    fedmq_client_connection_unlock(&self->protocol.connection);
    return self->is_task_open || fedmq_reject(err, "this task already has a reply");
}

static bool check_metrics(const fedmq_reply_t *reply, fedmq_error_t *err)
{
    if (reply->metric_count > FEDMQ_MAX_METRICS)
        return fedmq_reject(err, "metrics: %zu are more than the limit of %d", reply->metric_count,
                            FEDMQ_MAX_METRICS);
    for (size_t i = 0; i < reply->metric_count; i++) {
        const char *name = reply->metrics[i].name;
        if (!name || strlen(name) > FEDMQ_MAX_METRIC_NAME_BYTES ||
            !fedmq_text_is_valid(name, strlen(name)))
            return fedmq_reject(err, "metrics: a name must be UTF-8, of at most %d bytes",
                                FEDMQ_MAX_METRIC_NAME_BYTES);
    }
    return true;
}

/* Returns values that the caller cannot modify, since they may have to be sent again. */
static fedmq_params_t *copy_reply_values(fedmq_worker_t *self, const fedmq_reply_t *reply,
                                         const char **cause, fedmq_error_t *err)
{
    fedmq_params_t *params = reply->params;
    fedmq_layout_t *layout = self->task.params->layout;
    if (params && reply->tensor_count > 0)
        return fedmq_reject_null(err, "a reply has params or tensors, not both");
    if ((self->header.has_fixed_layout || reply->is_diff) &&
        !(params && fedmq_layout_equal(params->layout, layout)))
        return fedmq_adapter_copy_reply(&self->adapter, &self->protocol, reply, cause, err);
    if (!params)
        return fedmq_params_copy_tensors(reply->tensors, reply->tensor_count, layout,
                                         self->protocol.buffer_pool, err);
    if (params == self->task.params && atomic_load(&params->references) == 1)
        return fedmq_params_retain(params);
    return fedmq_create_payload_params(&(fedmq_payload_t){.values = params->values->data},
                                       params->layout, nullptr, self->protocol.buffer_pool, err);
}

/* The broker gets only `cause`, since `err` may contain one of the site's values. */
static bool reject_reply(fedmq_task_t *task, const char *cause, fedmq_error_t *err)
{
    fedmq_error_t rejection = *err;
    if (fedmq_task_fail(task, cause, err))
        *err = rejection;
    return false;
}

static void warn_of_non_finite_metrics(fedmq_worker_t *self, const fedmq_reply_t *reply)
{
    for (size_t i = 0; i < reply->metric_count; i++)
        if (!isfinite(reply->metrics[i].value))
            fedmq_client_connection_warn(
                &self->protocol.connection,
                "round %ju: metric \"%s\" is not a finite number, and is omitted from the mean",
                (uintmax_t)self->task.round, reply->metrics[i].name);
}

bool fedmq_task_reply(fedmq_task_t *task, const fedmq_reply_t *reply, fedmq_error_t *err)
{
    fedmq_worker_t *self = (fedmq_worker_t *)task;
    if (!check_task_open(self, err) || !check_metrics(reply, err))
        return false;
    const char *cause = nullptr;
    fedmq_outgoing_update_t update = {.params = copy_reply_values(self, reply, &cause, err),
                                      .weight = reply->weight,
                                      .is_diff = reply->is_diff,
                                      .metric_count = reply->metric_count};
    if (!update.params)
        return err->code == FEDMQ_REFUSED && reject_reply(task, cause, err);
    if (!fedmq_compressor_encode_update(&self->compressor, &update, self->protocol.buffer_pool,
                                        err)) {
        fedmq_params_release(&update.params);
        return false;
    }
    warn_of_non_finite_metrics(self, reply);
    update.metrics = fedmq_alloc(reply->metric_count, sizeof *update.metrics);
    for (size_t i = 0; i < reply->metric_count; i++)
        update.metrics[i] =
            (fedmq_metric_t){fedmq_strdup(reply->metrics[i].name), reply->metrics[i].value};
    /* The broker cannot validate masked values, so the site validates the update itself. */
    fedmq_error_t error;
    if (!self->header.secure_options.threshold ||
        fedmq_secure_context_set_input(&self->protocol.secure, &update, &cause, &error))
        return send_update(self, update, err);
    fedmq_params_release(&update.params);
    update.error = fedmq_strdup(cause);
    return send_update(self, update, err) && fedmq_fail(err, FEDMQ_REFUSED, "%s", error.text);
}

bool fedmq_task_fail(fedmq_task_t *task, const char *reason, fedmq_error_t *err)
{
    fedmq_worker_t *self = (fedmq_worker_t *)task;
    if (!check_task_open(self, err))
        return false;
    char *error =
        fedmq_format("%.*s", MAX_REASON_BYTES, reason && *reason ? reason : "the task failed");
    return send_update(self, (fedmq_outgoing_update_t){.error = fedmq_sanitize_text(error)}, err);
}

double fedmq_task_config_number(const fedmq_task_t *task, const char *key, double fallback)
{
    json_auto_t *config = json_loads(task->config, JSON_DECODE_INT_AS_REAL, nullptr);
    const json_t *value = json_object_get(config, key);
    return json_is_number(value) ? json_number_value(value) : fallback;
}
