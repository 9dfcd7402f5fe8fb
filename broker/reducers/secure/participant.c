/* Relays the secure server's requests to each participant, and receives its responses and masked
 * values until its timeout. */
#include "broker/reducers/secure/internal.h"

void fedmq_participant_release(fedmq_participant_t *self, const char *rejection_reason)
{
    if (self->is_released)
        return;
    self->is_released = true;
    fedmq_update_receiver_clear(&self->receiver);
    fedmq_job_site_send_deferred_ack(self->site, rejection_reason, self->is_late);
}

void fedmq_participant_drop(fedmq_participant_t *self, const char *cause)
{
    const fedmq_secure_task_t *secure = self->secure;
    if (fedmq_secure_is_in_step(secure))
        fedmq_secure_server_drop(secure->server, self->index);
    bool is_in_sum = secure->server && !secure->parameters.is_sizing &&
                     fedmq_secure_server_has_counted(secure->server, self->index);
    if (!is_in_sum)
        fedmq_task_retract_response(secure->task, self->site, cause);
    fedmq_participant_release(self, is_in_sum ? nullptr : cause);
    fedmq_job_schedule(secure->info->job);
}

static bool is_awaited(const fedmq_participant_t *self)
{
    return fedmq_secure_is_in_step(self->secure) &&
           fedmq_secure_server_awaits(self->secure->server, self->index);
}

void fedmq_participant_send_request(const fedmq_participant_t *self)
{
    if (!self->site_info->connection.session || !is_awaited(self))
        return;
    fedmq_message_builder_t request = fedmq_begin_message("secure");
    fedmq_put_uint(&request, "run", self->secure->job->run);
    fedmq_put_uint(&request, "assignment", self->assignment);
    fedmq_secure_server_put_request(self->secure->server, self->index, &request);
    fedmq_job_site_send(self->site, &request);
}

/* Returns the cause for dropping the participant, or nullptr. */
static const char *check_timeout(const fedmq_participant_t *self)
{
    const fedmq_task_options_t *options = &self->secure->info->spec.options;
    uint64_t now_ms = self->secure->info->host->now_ms;
    /* A site that has sent "bye" has discarded its secrets. */
    if (self->site_info->state == FEDMQ_SITE_REMOVED)
        return self->site_info->is_revoked ? fedmq_job_site_get_absence_cause(self->site)
                                           : "it left before the secure sum was complete";
    if (self->site_info->state == FEDMQ_SITE_DISCONNECTED && options->site_timeout_ms &&
        now_ms - self->disconnected_ms >= options->site_timeout_ms) {
        fedmq_job_site_remove(self->site);
        return fedmq_job_site_get_absence_cause(self->site);
    }
    return options->timeout_ms && now_ms - self->secure->step_started_ms >= options->timeout_ms
               ? "it timed out"
               : nullptr;
}

void fedmq_secure_check_timeouts(const fedmq_secure_task_t *self)
{
    for (size_t i = 0; fedmq_secure_is_in_step(self) && i < self->participant_count; i++) {
        fedmq_participant_t *participant = self->participants[i];
        const char *cause = is_awaited(participant) ? check_timeout(participant) : nullptr;
        if (cause) {
            participant->is_late = true;
            fedmq_participant_drop(participant, cause);
        }
    }
}

static void on_masked_values_received(void *owner, const fedmq_error_t *failure)
{
    fedmq_participant_t *self = owner;
    const fedmq_secure_task_t *secure = self->secure;
    if (failure && failure->code == FEDMQ_SYSTEM)
        fedmq_job_end(secure->info->job, FEDMQ_STATE_FAILED, failure->text);
    if (failure) {
        fedmq_participant_drop(self, failure->text);
        return;
    }
    fedmq_aggregation_accept(secure->aggregation, (fedmq_update_t *)self->receiver.stream);
    fedmq_secure_server_mark_counted(secure->server, self->index);
    fedmq_update_receiver_clear(&self->receiver);
    fedmq_job_schedule(secure->info->job);
}

static bool receive_masked_values(fedmq_participant_t *self, fedmq_value_t fields,
                                  fedmq_error_t *err)
{
    const fedmq_secure_task_t *secure = self->secure;
    const fedmq_host_t *host = secure->info->host;
    if (self->receiver.stream) {
        fedmq_update_receiver_resume(&self->receiver);
        return true;
    }
    fedmq_payload_t offer;
    if (!fedmq_get_values(fields, secure->masked_layout->bytes, &offer, err))
        return false;
    fedmq_update_header_t header = {self->site_info->name, secure->masked_layout,
                                    host->empty_params, .weight = 1};
    auto update = fedmq_update_new(host->memory_budget, secure->aggregation, &header, err);
    if (update)
        fedmq_update_receiver_start(&self->receiver, self->site, (fedmq_payload_stream_t *)update,
                                    offer, (fedmq_completion_t){on_masked_values_received, self});
    return update != nullptr;
}

static bool receive_response(fedmq_participant_t *self, fedmq_value_t fields, fedmq_error_t *err)
{
    fedmq_secure_server_t *server = self->secure->server;
    if (!is_awaited(self) || !fedmq_secure_server_expects_response(server, self->index, fields))
        return true;
    if (!fedmq_secure_server_receive_response(server, self->index, fields, err))
        return false;
    if (fedmq_secure_server_get_step(server) != FEDMQ_STEP_MASK)
        return true;
    if (self->secure->aggregation)
        return receive_masked_values(self, fields, err);
    fedmq_secure_server_mark_counted(server, self->index);
    return true;
}

bool fedmq_participant_handle_response(fedmq_participant_t *self, fedmq_value_t fields,
                                       fedmq_error_t *err)
{
    const char *site_error = fedmq_get_text(fields, "error");
    if (!fedmq_message_check(fields.message, err))
        return false;
    fedmq_error_t failure;
    if (site_error)
        fedmq_fail(&failure, FEDMQ_REFUSED, "%.900s", site_error);
    if (site_error || !receive_response(self, fields, &failure))
        fedmq_participant_drop(self, fedmq_sanitize_text(failure.text));
    fedmq_job_schedule(self->secure->info->job);
    return true;
}
