/* Nonblocking TCP sockets for XGBoost's protocols and the tunnel. */
#pragma once

#include "common/kit.h"

#include <sys/socket.h>

typedef struct {
    struct sockaddr_storage address;
    socklen_t bytes;
} fedmq_peer_t;

/* Binds the first address of address->host, and stores the numeric host and the actual port in
 * `address`. Returns -1 on failure. */
int fedmq_listen(fedmq_address_t *address, bool requires_loopback, fedmq_error_t *err);

/* Sets TCP_NODELAY. Returns -1 and sets errno if no connection is pending. */
int fedmq_accept(int listener, fedmq_peer_t *peer);

/* `listener` must be on loopback. Always true on a kernel that does not report socket owners. */
bool fedmq_peer_is_own_user(int listener, const fedmq_peer_t *peer);

/* Starts to connect to `port` on the host of `peer`, with TCP keepalive to detect an unreachable
 * host. Returns -1 on immediate failure. */
int fedmq_connect(fedmq_peer_t peer, uint16_t port);

/* The host is numeric. */
fedmq_address_t fedmq_peer_get_address(const fedmq_peer_t *peer);
