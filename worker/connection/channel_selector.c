#include "worker/connection/channel_selector.h"

#include "common/wire/tcp.h"
#include "worker/connection/client_connection.h"

enum {
    MIN_CONNECT_MS = 2000,
    CONNECT_ROUND_TRIPS = 12, /* the TCP and ZMTP handshakes take about six */
    BULK_RETRY_MS = 5 * 60 * 1000,
    MAX_FAILURES = 3,
};

void fedmq_channel_selector_reset(fedmq_channel_selector_t *self, bool has_bulk_channel)
{
    fedmq_connect_attempt_close(&self->attempt);
    self->state = has_bulk_channel ? FEDMQ_CHANNEL_UNOPENED : FEDMQ_CHANNEL_CONTROL;
    self->deadline_ms = FEDMQ_FOREVER;
    self->failure_count = 0;
}

bool fedmq_channel_selector_prepare(fedmq_channel_selector_t *self, uint64_t now_ms)
{
    if (self->state == FEDMQ_CHANNEL_UNOPENED) {
        auto request = fedmq_begin_message("ticket");
        fedmq_client_connection_send(self->connection, &request);
        self->state = FEDMQ_CHANNEL_AWAITING_TICKET;
        self->request_ms = now_ms;
    }
    return self->state == FEDMQ_CHANNEL_BULK || self->state == FEDMQ_CHANNEL_CONTROL;
}

void fedmq_channel_selector_retry_bulk(fedmq_channel_selector_t *self, uint64_t now_ms)
{
    if (self->state == FEDMQ_CHANNEL_CONTROL && now_ms >= self->deadline_ms)
        fedmq_channel_selector_reset(self, true);
}

void fedmq_channel_selector_abandon(fedmq_channel_selector_t *self, uint64_t now_ms)
{
    if (!self->attempt.socket.zmq)
        return;
    fedmq_connect_attempt_close(&self->attempt);
    if (self->state == FEDMQ_CHANNEL_BULK && ++self->failure_count < MAX_FAILURES) {
        self->state = FEDMQ_CHANNEL_UNOPENED;
        self->deadline_ms = FEDMQ_FOREVER;
        return;
    }
    fedmq_client_connection_warn(self->connection,
                                 "the broker's bulk port %d is unreachable: using its control "
                                 "port. For full speed, open it in the firewall",
                                 self->connection->target.address.port + 1);
    self->state = FEDMQ_CHANNEL_CONTROL;
    self->deadline_ms = now_ms + BULK_RETRY_MS;
}

/* The broker echoes an empty frame, which also shows that a new connection works both ways. */
void fedmq_channel_selector_send_heartbeat(fedmq_channel_selector_t *self)
{
    zmq_msg_t empty;
    zmq_msg_init(&empty);
    if (self->attempt.socket.zmq)
        fedmq_socket_send(&self->attempt.socket, &empty, false);
}

void fedmq_channel_selector_on_ticket(fedmq_channel_selector_t *self, fedmq_value_t fields,
                                      uint64_t now_ms)
{
    const uint8_t *ticket = fedmq_get_required_bytes(fields, "ticket", FEDMQ_TICKET_BYTES);
    if (!ticket || self->state != FEDMQ_CHANNEL_AWAITING_TICKET)
        return;
    self->state = FEDMQ_CHANNEL_CONNECTING;
    self->deadline_ms = now_ms + MIN_CONNECT_MS + CONNECT_ROUND_TRIPS * (now_ms - self->request_ms);
    if (fedmq_connect_attempt_open_bulk(&self->attempt, &self->connection->target, ticket,
                                        &(fedmq_error_t){})) {
        fedmq_channel_selector_send_heartbeat(self);
    } else {
        fedmq_channel_selector_reset(self, false);
        self->deadline_ms = now_ms + BULK_RETRY_MS;
    }
}

bool fedmq_channel_selector_receive(fedmq_channel_selector_t *self, zmq_msg_t *frame,
                                    uint64_t now_ms)
{
    while (fedmq_connect_attempt_receive(&self->attempt, frame)) {
        if (self->state != FEDMQ_CHANNEL_BULK)
            fedmq_tcp_tune_send_buffer(self->attempt.descriptor);
        self->state = FEDMQ_CHANNEL_BULK;
        self->deadline_ms = now_ms + fedmq_client_connection_get_timeout_ms(self->connection);
        if (zmq_msg_size(frame) > 0)
            return true;
        self->attempt.activity.has_heartbeat = true;
    }
    return false;
}

bool fedmq_channel_selector_sample_activity(fedmq_channel_selector_t *self, uint64_t now_ms)
{
    if (self->state != FEDMQ_CHANNEL_BULK || !fedmq_connect_attempt_sample_activity(&self->attempt))
        return false;
    self->deadline_ms = now_ms + fedmq_client_connection_get_timeout_ms(self->connection);
    return true;
}

void fedmq_channel_selector_record_progress(fedmq_channel_selector_t *self, uint64_t now_ms)
{
    self->failure_count = 0;
    if (self->state == FEDMQ_CHANNEL_BULK)
        self->deadline_ms = now_ms + fedmq_client_connection_get_timeout_ms(self->connection);
}

bool fedmq_channel_selector_is_healthy(fedmq_channel_selector_t *self, uint64_t now_ms)
{
    return !self->attempt.socket.zmq ||
           (fedmq_connect_attempt_get_state(&self->attempt) == FEDMQ_ATTEMPT_ACTIVE &&
            now_ms < self->deadline_ms);
}

void fedmq_channel_selector_send(fedmq_channel_selector_t *self, zmq_msg_t *frame)
{
    auto attempt = self->state == FEDMQ_CHANNEL_BULK ? &self->attempt : &self->connection->control;
    fedmq_socket_send(&attempt->socket, frame, false);
}
