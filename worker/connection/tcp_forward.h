/* Forwards a local socket's bytes over a TCP connection. */
#pragma once

#include "worker/connection/forwarder.h"

/* Tries each of the host's addresses. Returns a non-blocking socket, or -1 on failure or once
 * `stop_fd` is readable. */
int fedmq_forward_connect(const fedmq_address_t *address, int stop_fd, fedmq_error_t *err);

/* Copies bytes in both directions, as specified for fedmq_forward_fn. */
void fedmq_forward_bytes(int local, int remote, int stop_fd, atomic_uint_least64_t *received_bytes);

void fedmq_forward_close(int remote);

/* Uses no proxy. Unlike a libzmq connection, it counts received bytes on every kernel. */
fedmq_forward_fn fedmq_forward_direct;

/* Uses the SOCKS5 proxy that the environment names. */
fedmq_forward_fn fedmq_socks_forward;
