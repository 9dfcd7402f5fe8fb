/* "put" and "get": the values of a model that a controller or an admin uploads or downloads. */
#include "broker/server/internal.h"

void fedmq_clear_put(fedmq_client_t *client)
{
    fedmq_chunk_receiver_destroy(&client->put.receiver);
    fedmq_params_release(&client->put.model.params);
}

static void on_put_done(void *owner, const fedmq_error_t *failure)
{
    fedmq_client_t *client = owner;
    fedmq_message_builder_t reply = fedmq_begin_reply(client->put.request);
    fedmq_put_error(&reply, failure);
    if (!failure)
        fedmq_requester_put_handle(client->requester, &reply, &client->put.model, nullptr);
    fedmq_session_send(client->session, &reply);
    fedmq_clear_put(client);
}

static fedmq_params_t *read_params(fedmq_value_t fields, fedmq_payload_t *offer,
                                   fedmq_buffer_pool_t *buffer_pool, fedmq_error_t *err)
{
    const char *text = fedmq_get_text(fields, "metadata");
    FEDMQ_AUTO_FREE char *metadata = text ? fedmq_metadata_merge(text, nullptr, err) : nullptr;
    if (text && !metadata)
        return nullptr;
    FEDMQ_AUTO(fedmq_layout_release)
    fedmq_layout_t *layout = fedmq_get_layout(fields, nullptr, err);
    if (!layout || !fedmq_get_values(fields, layout->bytes, offer, err))
        return nullptr;
    return fedmq_create_payload_params(offer, layout, metadata, buffer_pool, err);
}

bool fedmq_on_put(fedmq_client_t *client, fedmq_value_t fields, fedmq_error_t *err)
{
    fedmq_clear_put(client);
    client->put.request = fedmq_get_uint(fields, "request");
    uint64_t round = fedmq_get_uint(fields, "round");
    fedmq_payload_t offer;
    fedmq_params_t *params = read_params(fields, &offer, client->broker->host.buffer_pool, err);
    if (!params)
        return false;
    client->put.model = fedmq_snapshot_new(params, round);
    if (offer.transfer == 0) {
        on_put_done(client, nullptr);
        return true;
    }
    fedmq_payload_stream_t *stream = fedmq_memory_stream_new(params->values);
    client->put.receiver = fedmq_chunk_receiver_new(client->broker->host.transport, &offer, stream,
                                                    (fedmq_completion_t){on_put_done, client});
    fedmq_payload_stream_release(&stream);
    fedmq_chunk_receiver_attach(client->put.receiver, client->session);
    return true;
}

bool fedmq_on_get(fedmq_client_t *client, fedmq_value_t fields, fedmq_error_t *err)
{
    auto handle = fedmq_requester_find_handle(client->requester, fields, "model", err);
    if (!handle)
        return false;
    const fedmq_params_t *params = handle->model.params;
    uint64_t transfer = ++client->broker->host.last_transfer;
    uint64_t window_bytes = fedmq_transport_get_window_bytes(client->broker->host.transport, 1);
    fedmq_message_builder_t reply = fedmq_begin_reply(fedmq_get_uint(fields, "request"));
    fedmq_put_text(&reply, "metadata", params->metadata);
    fedmq_put_layout(&reply, params->layout);
    fedmq_put_values(&reply, params->values, transfer, window_bytes);
    if (!fedmq_is_inline(params->layout->bytes)) {
        fedmq_payload_stream_t *stream = fedmq_memory_stream_new(params->values);
        fedmq_session_offer(client->session, transfer, stream, window_bytes);
        fedmq_payload_stream_release(&stream);
    }
    fedmq_session_send(client->session, &reply);
    return true;
}
