/* The broker's end of the tunnel: an HTTP listener with its own thread. */
#pragma once

#include "common/address.h"

#include <sys/socket.h>

typedef struct fedmq_tunnel_server fedmq_tunnel_server_t;

/* Every tunnel connects to `control`, the address of the control channel. */
fedmq_tunnel_server_t *fedmq_tunnel_server_new(const fedmq_address_t *listen,
                                               const fedmq_address_t *control, fedmq_error_t *err);
void fedmq_tunnel_server_destroy(fedmq_tunnel_server_t **self_p);

/* As fedmq_tunnel_table_admit. */
bool fedmq_tunnel_server_admit(fedmq_tunnel_server_t *self, const struct sockaddr_storage *peer);
