#include "worker/rpc_client.h"

#include "common/alloc.h"

struct fedmq_rpc_call {
    uint64_t request;
    fedmq_received_message_t *response;
    LIST_ENTRY(fedmq_rpc_call) entry;
};

static bool has_response(void *subject)
{
    const struct fedmq_rpc_call *call = subject;
    return call->response != nullptr;
}

fedmq_received_message_t *fedmq_rpc_call(fedmq_rpc_client_t *self, fedmq_message_builder_t *request,
                                         fedmq_error_t *err)
{
    struct fedmq_rpc_call *call = &(struct fedmq_rpc_call){.request = ++self->last_request_id};
    fedmq_put_uint(request, "request", call->request);
    if (!fedmq_client_connection_send_checked(&self->connection, request, err))
        return nullptr;
    LIST_INSERT_HEAD(&self->calls, call, entry);
    fedmq_wait_t wait = {has_response, .subject = call};
    if (!fedmq_client_connection_wait(&self->connection, wait, err) ||
        !fedmq_get_success(call->response->message.fields, err))
        fedmq_received_message_destroy(&call->response);
    LIST_REMOVE(call, entry);
    return call->response;
}

bool fedmq_rpc_command(fedmq_rpc_client_t *self, fedmq_message_builder_t *request,
                       fedmq_error_t *err)
{
    FEDMQ_AUTO(fedmq_received_message_destroy) auto response = fedmq_rpc_call(self, request, err);
    return response != nullptr;
}

bool fedmq_rpc_client_take_reply(fedmq_rpc_client_t *self, fedmq_received_message_t **message_p)
{
    const fedmq_message_t *message = &(*message_p)->message;
    if (strcmp(message->type, "reply") != 0)
        return false;
    uint64_t request = fedmq_get_uint(message->fields, "request");
    struct fedmq_rpc_call *call;
    LIST_FOREACH (call, &self->calls, entry) {
        if (call->request == request && !call->response) {
            call->response = FEDMQ_TAKE(message_p);
            break;
        }
    }
    return true;
}

static bool can_transfer(void *subject)
{
    const fedmq_rpc_client_t *self = subject;
    return !self->is_transferring;
}

static bool begin_transfer(fedmq_rpc_client_t *self, fedmq_error_t *err)
{
    fedmq_wait_t wait = {can_transfer, .subject = self};
    if (!fedmq_client_connection_wait(&self->connection, wait, err))
        return false;
    self->is_transferring = true;
    return true;
}

static void end_transfer(fedmq_rpc_client_t *self)
{
    fedmq_transfer_manager_end_upload(&self->connection.transfers);
    fedmq_transfer_manager_end_download(&self->connection.transfers);
    self->is_transferring = false;
    fedmq_client_connection_wake(&self->connection);
}

fedmq_received_message_t *fedmq_rpc_put_model(fedmq_rpc_client_t *self,
                                              const fedmq_params_t *params, uint64_t round,
                                              const char *metadata, fedmq_error_t *err)
{
    if (metadata && !fedmq_text_is_valid(metadata, strlen(metadata)))
        return fedmq_reject_null(err, "metadata must be UTF-8");
    if (!begin_transfer(self, err))
        return nullptr;
    auto put = fedmq_begin_message("put");
    fedmq_put_uint(&put, "round", round);
    fedmq_put_text(&put, "metadata", metadata ? metadata : params->metadata);
    fedmq_put_layout(&put, params->layout);
    fedmq_transfer_manager_offer(&self->connection.transfers, &put,
                                 fedmq_memory_stream_new(params->values),
                                 self->last_request_id + 1);
    fedmq_received_message_t *response = fedmq_rpc_call(self, &put, err);
    end_transfer(self);
    return response;
}

static bool is_downloaded(void *subject)
{
    return fedmq_receiver_is_done(subject);
}

static fedmq_params_t *receive_values(fedmq_rpc_client_t *self, fedmq_value_t fields,
                                      fedmq_error_t *err)
{
    fedmq_payload_t offer;
    FEDMQ_AUTO(fedmq_layout_release) auto layout = fedmq_get_layout(fields, nullptr, err);
    if (!layout || !fedmq_get_values(fields, layout->bytes, &offer, err))
        return nullptr;
    const char *metadata = fedmq_get_text(fields, "metadata");
    auto params = fedmq_create_payload_params(&offer, layout, metadata, nullptr, err);
    if (!params || offer.values)
        return params;
    fedmq_transfer_manager_download(&self->connection.transfers, &offer,
                                    fedmq_memory_stream_new(params->values), 0);
    fedmq_wait_t wait = {is_downloaded, .subject = &self->connection.transfers.receiver};
    if (!fedmq_client_connection_wait(&self->connection, wait, err))
        fedmq_params_release(&params);
    return params;
}

fedmq_params_t *fedmq_rpc_get_model(fedmq_rpc_client_t *self, uint64_t handle, fedmq_error_t *err)
{
    if (!begin_transfer(self, err))
        return nullptr;
    auto get = fedmq_begin_message("get");
    fedmq_put_uint(&get, "model", handle);
    FEDMQ_AUTO(fedmq_received_message_destroy) auto response = fedmq_rpc_call(self, &get, err);
    auto params = response ? receive_values(self, response->message.fields, err) : nullptr;
    end_transfer(self);
    return params;
}
