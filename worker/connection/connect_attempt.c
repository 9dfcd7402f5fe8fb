#include "worker/connection/connect_attempt.h"

#include "common/alloc.h"
#include "common/transfer/chunk.h"
#include "common/wire/tcp.h"

#include <fedmq.h>
#include <string.h>

/* With reconnection off, libzmq would not report a refused connection. */
enum { NEVER_RECONNECT_MS = 24 * 3600 * 1000, ZMTP_SIGNATURE_BYTES = 10 };

static bool connect_socket(fedmq_connect_attempt_t *self, const fedmq_target_t *target,
                           uint16_t port, fedmq_error_t *err)
{
    fedmq_address_t peer;
    if (!fedmq_target_get_address(target, &peer, err))
        return false;
    peer.port = port;
    int events = ZMQ_EVENT_CONNECT_RETRIED | ZMQ_EVENT_DISCONNECTED |
                 ZMQ_EVENT_HANDSHAKE_SUCCEEDED | ZMQ_EVENT_HANDSHAKE_FAILED_AUTH;
    if (!fedmq_socket_open_monitor(&self->socket, events, &self->monitor, err))
        return false;
    fedmq_socket_set(&self->socket, ZMQ_RECONNECT_IVL, NEVER_RECONNECT_MS);
    fedmq_socket_set(&self->socket, ZMQ_IPV6, strchr(peer.host, ':') != nullptr);
    if (target->forward && !(self->forwarder = fedmq_forwarder_new(target->forward, &peer, err)))
        return false;
    FEDMQ_AUTO_FREE char *address = fedmq_address_format(&peer);
    FEDMQ_AUTO_FREE char *endpoint = self->forwarder ? fedmq_forwarder_get_endpoint(self->forwarder)
                                                     : fedmq_format("tcp://%s", address);
    return zmq_connect(self->socket.zmq, endpoint) == 0 ||
           fedmq_fail_errno(err, "cannot connect to %s", address);
}

static bool open_dealer(fedmq_connect_attempt_t *self, int64_t max_frame_bytes, fedmq_error_t *err)
{
    if (!fedmq_socket_open(&self->socket, ZMQ_DEALER, err))
        return false;
    fedmq_socket_set_bytes(&self->socket, ZMQ_MAXMSGSIZE, &max_frame_bytes, sizeof max_frame_bytes);
    return true;
}

bool fedmq_connect_attempt_open_control(fedmq_connect_attempt_t *self, const fedmq_target_t *target,
                                        const fedmq_kit_t *kit, int connect_timeout_ms,
                                        fedmq_error_t *err)
{
    if (!open_dealer(self, -1, err)) /* only an authenticated broker can send a large frame */
        return false;
    fedmq_socket_set_bytes(&self->socket, ZMQ_CURVE_SERVERKEY, kit->broker_key, FEDMQ_KEY_BYTES);
    fedmq_socket_set_bytes(&self->socket, ZMQ_CURVE_PUBLICKEY, kit->public_key, FEDMQ_KEY_BYTES);
    fedmq_socket_set_bytes(&self->socket, ZMQ_CURVE_SECRETKEY, kit->secret_key, FEDMQ_KEY_BYTES);
    fedmq_socket_set(&self->socket, ZMQ_CONNECT_TIMEOUT, connect_timeout_ms);
    return connect_socket(self, target, target->address.port, err);
}

bool fedmq_connect_attempt_open_bulk(fedmq_connect_attempt_t *self, const fedmq_target_t *target,
                                     const uint8_t *ticket, fedmq_error_t *err)
{
    if (!open_dealer(self, FEDMQ_MAX_FRAME_BYTES, err))
        return false;
    fedmq_socket_set_bytes(&self->socket, ZMQ_PLAIN_USERNAME, "fedmq", strlen("fedmq"));
    fedmq_socket_set_bytes(&self->socket, ZMQ_PLAIN_PASSWORD, ticket, FEDMQ_TICKET_BYTES);
    return connect_socket(self, target, (uint16_t)(target->address.port + 1), err);
}

bool fedmq_connect_attempt_open_in_process(fedmq_connect_attempt_t *self, fedmq_error_t *err)
{
    return open_dealer(self, -1, err) &&
           (zmq_connect(self->socket.zmq, FEDMQ_KIT_IN_PROCESS) == 0 ||
            fedmq_fail_errno(err, "cannot connect to this process's broker"));
}

bool fedmq_connect_attempt_open_probe(fedmq_connect_attempt_t *self, const fedmq_target_t *target,
                                      fedmq_error_t *err)
{
    return fedmq_socket_open(&self->socket, ZMQ_STREAM, err) &&
           connect_socket(self, target, target->address.port, err);
}

bool fedmq_connect_attempt_receive_greeting(fedmq_connect_attempt_t *self)
{
    bool has_greeting = false;
    FEDMQ_AUTO(zmq_msg_close) zmq_msg_t frame;
    zmq_msg_init(&frame);
    while (fedmq_socket_receive(&self->socket, &frame)) {
        const uint8_t *bytes = zmq_msg_data(&frame);
        has_greeting |= !zmq_msg_more(&frame) && zmq_msg_size(&frame) >= ZMTP_SIGNATURE_BYTES &&
                        bytes[0] == 0xFF && bytes[ZMTP_SIGNATURE_BYTES - 1] == 0x7F;
    }
    return has_greeting;
}

fedmq_attempt_state_t fedmq_connect_attempt_get_state(fedmq_connect_attempt_t *self)
{
    for (int event, value; fedmq_socket_read_event(&self->monitor, &event, &value);) {
        switch (event) {
        case ZMQ_EVENT_HANDSHAKE_SUCCEEDED:
            self->is_handshake_done = true;
            break;
        case ZMQ_EVENT_HANDSHAKE_FAILED_AUTH:
            return FEDMQ_ATTEMPT_KEY_REJECTED;
        case ZMQ_EVENT_DISCONNECTED:
            return self->is_handshake_done ? FEDMQ_ATTEMPT_DISCONNECTED
                                           : FEDMQ_ATTEMPT_HANDSHAKE_FAILED;
        default:
            return FEDMQ_ATTEMPT_NO_LISTENER;
        }
    }
    return FEDMQ_ATTEMPT_ACTIVE;
}

bool fedmq_connect_attempt_receive(fedmq_connect_attempt_t *self, zmq_msg_t *frame)
{
    if (!fedmq_socket_receive(&self->socket, frame))
        return false;
    if (!self->has_received)
        self->descriptor = zmq_msg_get(frame, ZMQ_SRCFD);
    self->has_received = true;
    return true;
}

bool fedmq_connect_attempt_sample_activity(fedmq_connect_attempt_t *self)
{
    uint64_t bytes = self->forwarder      ? fedmq_forwarder_get_received_bytes(self->forwarder)
                     : self->has_received ? fedmq_tcp_get_received_bytes(self->descriptor)
                                          : 0;
    return fedmq_activity_sample(&self->activity, bytes);
}

void fedmq_connect_attempt_close(fedmq_connect_attempt_t *self)
{
    if (self->monitor.zmq)
        fedmq_socket_close_monitor(&self->socket, &self->monitor);
    fedmq_socket_close(&self->socket);
    fedmq_forwarder_destroy(&self->forwarder);
    *self = (fedmq_connect_attempt_t){};
}
