/* Requests and responses, for controllers and admins. All functions need the connection's lock. */
#pragma once

#include "worker/connection/client_connection.h"

typedef struct {
    fedmq_client_connection_t connection;
    uint64_t last_request_id;
    LIST_HEAD(, fedmq_rpc_call) calls;
    bool is_transferring; /* a connection transfers one large model at a time */
} fedmq_rpc_client_t;

/* Consumes `request` and waits for the response. A response with an error fails the call. */
fedmq_received_message_t *fedmq_rpc_call(fedmq_rpc_client_t *self, fedmq_message_builder_t *request,
                                         fedmq_error_t *err);

/* As fedmq_rpc_call, but discards the response. */
bool fedmq_rpc_command(fedmq_rpc_client_t *self, fedmq_message_builder_t *request,
                       fedmq_error_t *err);

/* Returns true if *message_p is a response, and takes it if a call is waiting for it. */
bool fedmq_rpc_client_take_reply(fedmq_rpc_client_t *self, fedmq_received_message_t **message_p);

/* Uploads `params`. The response describes the new "model". */
fedmq_received_message_t *fedmq_rpc_put_model(fedmq_rpc_client_t *self,
                                              const fedmq_params_t *params, uint64_t round,
                                              const char *metadata, fedmq_error_t *err);

/* Downloads the model with this `handle`. */
fedmq_params_t *fedmq_rpc_get_model(fedmq_rpc_client_t *self, uint64_t handle, fedmq_error_t *err);
