/* The parts of an admin's connection that the command needs to manage keys. */
#pragma once

#include "worker/connection/client_connection.h"

/* Consumes `request`. Returns the response, unless that is an error. */
fedmq_received_message_t *fedmq_admin_call(fedmq_admin_t *self, fedmq_message_builder_t *request,
                                           fedmq_error_t *err);

/* As fedmq_admin_call, but discards the response. */
bool fedmq_admin_request(fedmq_admin_t *self, fedmq_message_builder_t *request, fedmq_error_t *err);

/* The kit that `self` connected with. */
const fedmq_kit_t *fedmq_admin_get_kit(const fedmq_admin_t *self);
