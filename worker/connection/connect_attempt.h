/* One connection attempt, and the connection if it succeeds. libzmq's own reconnection stops after
 * an authentication failure and would replay a used ticket, so each attempt has a new socket. */
#pragma once

#include "common/kit.h"
#include "common/transfer/activity.h"
#include "common/wire/socket.h"
#include "worker/connection/target.h"

enum { FEDMQ_TICKET_BYTES = 16 };

typedef enum {
    FEDMQ_ATTEMPT_ACTIVE,
    FEDMQ_ATTEMPT_NO_LISTENER,
    FEDMQ_ATTEMPT_KEY_REJECTED,
    FEDMQ_ATTEMPT_HANDSHAKE_FAILED, /* the peer accepted the connection, then closed it */
    FEDMQ_ATTEMPT_DISCONNECTED,
} fedmq_attempt_state_t;

typedef struct {
    fedmq_socket_t socket, monitor;
    fedmq_forwarder_t *forwarder; /* nullptr for a direct connection */
    bool is_handshake_done, has_received;
    int descriptor; /* libzmq's, known from the first received frame */
    fedmq_activity_t activity;
} fedmq_connect_attempt_t;

/* Close `self` even if these fail. A `connect_timeout_ms` of 0 selects the kernel's default. */
bool fedmq_connect_attempt_open_control(fedmq_connect_attempt_t *self, const fedmq_target_t *target,
                                        const fedmq_kit_t *kit, int connect_timeout_ms,
                                        fedmq_error_t *err);
bool fedmq_connect_attempt_open_bulk(fedmq_connect_attempt_t *self, const fedmq_target_t *target,
                                     const uint8_t *ticket, fedmq_error_t *err);
bool fedmq_connect_attempt_open_in_process(fedmq_connect_attempt_t *self, fedmq_error_t *err);

/* Opens a raw TCP connection, to test whether the peer sends a ZMTP greeting. */
bool fedmq_connect_attempt_open_probe(fedmq_connect_attempt_t *self, const fedmq_target_t *target,
                                      fedmq_error_t *err);
bool fedmq_connect_attempt_receive_greeting(fedmq_connect_attempt_t *self);

/* As fedmq_socket_receive. */
bool fedmq_connect_attempt_receive(fedmq_connect_attempt_t *self, zmq_msg_t *frame);

/* As fedmq_activity_sample. */
bool fedmq_connect_attempt_sample_activity(fedmq_connect_attempt_t *self);

fedmq_attempt_state_t fedmq_connect_attempt_get_state(fedmq_connect_attempt_t *self);
void fedmq_connect_attempt_close(fedmq_connect_attempt_t *self);
