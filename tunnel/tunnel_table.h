/* A broker's tunnels and their limits. Independent of HTTP. One thread, except for
 * fedmq_tunnel_table_admit. */
#pragma once

#include "common/address.h"
#include "tunnel/tunnel_session.h"

#include <sys/socket.h>

typedef struct fedmq_tunnel_table fedmq_tunnel_table_t;

/* Every tunnel connects to `control`, the address of the control channel. */
fedmq_tunnel_table_t *fedmq_tunnel_table_new(const fedmq_address_t *control, fedmq_error_t *err);

/* Responds to every pending request. The requests may outlive the table. */
void fedmq_tunnel_table_destroy(fedmq_tunnel_table_t **self_p, uint64_t now_us);

/* Process events when the descriptor is readable, and at least once a second. */
int fedmq_tunnel_table_get_descriptor(const fedmq_tunnel_table_t *self);
void fedmq_tunnel_table_process_events(fedmq_tunnel_table_t *self, uint64_t now_us);

/* Parses the next piece of a request's body. */
void fedmq_tunnel_table_feed(fedmq_tunnel_table_t *self, fedmq_tunnel_request_t *request,
                             const void *bytes, size_t count, uint64_t now_us);

/* True if the header of `request` names an authenticated tunnel. */
bool fedmq_tunnel_table_is_authenticated(const fedmq_tunnel_table_t *self,
                                         const fedmq_tunnel_request_t *request);

/* Call it at the end of the body. False if the body is invalid; otherwise the request gets a
 * response, now or later. */
bool fedmq_tunnel_table_handle_request(fedmq_tunnel_table_t *self, fedmq_tunnel_request_t *request,
                                       uint64_t now_us);

/* Any thread. Lifts the limits of the tunnel whose control connection, from `peer`, has
 * authenticated. False if `peer` is not a tunnel. */
bool fedmq_tunnel_table_admit(fedmq_tunnel_table_t *self, const struct sockaddr_storage *peer);
