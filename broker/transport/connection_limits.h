/* Limits the memory that a router's connections can make libzmq hold.
 *
 * libzmq limits each frame, but neither the frames of an incomplete message, which it hides, nor
 * the number of handshakes; and it cannot drop one peer. So this compares the bytes that libzmq has
 * read from a connection with the bytes delivered, and shuts the socket down directly. */
#pragma once

#include "broker/transport/router.h"

/* For a connection that has not been adopted. Limits the count and the lifetime of these. */
void fedmq_limits_add_unauthenticated(fedmq_connection_t *connection, uint64_t now_ms);

void fedmq_limits_cancel_deadline(fedmq_connection_t *connection);

void fedmq_limits_add_delivered_bytes(fedmq_connection_t *connection, size_t delivered_bytes);

/* The router gets an ordinary disconnection. `reason` is logged unless it is nullptr. */
void fedmq_limits_close(fedmq_connection_t *connection, const char *reason);
void fedmq_limits_close_at(fedmq_connection_t *connection, uint64_t deadline_ms);

/* Call it often. Scans the connections periodically, and at once if `has_memory_grown`. */
void fedmq_limits_check(fedmq_router_t *router, bool has_memory_grown, uint64_t now_ms);

/* Read the clock before delivering frames, and enforce afterwards: that closes the connections that
 * are still over a limit. */
uint64_t fedmq_limits_get_clock_us(const fedmq_router_t *router);
void fedmq_limits_enforce(fedmq_router_t *router, uint64_t start_us);
