/* Reaches the broker by a transport that libzmq lacks. libzmq cannot adopt a connected socket, so
 * it connects to a local listener, and a thread forwards that one connection. */
#pragma once

#include "common/address.h"

#include <stdatomic.h>

enum { FEDMQ_GRACEFUL_CLOSE_MS = 1000 };

/* Forwards bytes between `socket` and `address` until either end closes, which is not a failure.
 * Once `stop_fd` is readable, it has FEDMQ_GRACEFUL_CLOSE_MS to flush `socket`. Bytes read from the
 * network are added to `received_bytes`. FEDMQ_DENIED means that a retry will not help. */
typedef bool fedmq_forward_fn(const fedmq_address_t *address, int socket, int stop_fd,
                              atomic_uint_least64_t *received_bytes, fedmq_error_t *err);

typedef struct fedmq_forwarder fedmq_forwarder_t;

fedmq_forwarder_t *fedmq_forwarder_new(fedmq_forward_fn *forward, const fedmq_address_t *address,
                                       fedmq_error_t *err);
void fedmq_forwarder_destroy(fedmq_forwarder_t **self_p);

/* For zmq_connect. The caller frees the result. */
char *fedmq_forwarder_get_endpoint(const fedmq_forwarder_t *self);

uint64_t fedmq_forwarder_get_received_bytes(const fedmq_forwarder_t *self);

/* nullptr unless `self` exists and has failed. The failure is set before the connection ends. */
const fedmq_error_t *fedmq_forwarder_get_failure(const fedmq_forwarder_t *self);
