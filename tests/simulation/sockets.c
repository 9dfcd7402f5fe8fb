/* The subset of libzmq's sockets that the product uses: ROUTER and DEALER, monitors, and ZAP.
 * Handshakes carry the client's key or password and encrypt nothing. */
#include "common/wire/tcp.h"
#include "tests/simulation/network.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { ZAP_REQUEST = 1, ZAP_STATUS = 2, ZAP_USER = 4 };

static LIST_HEAD(, sim_socket) sockets;

static int fail_with_errno(int error)
{
    errno = error;
    return -1;
}

static void enqueue_frame(sim_socket_t *self, sim_frame_t frame)
{
    sim_packet_t *packet = sim_packet_new(frame);
    TAILQ_INSERT_TAIL(&self->receive_queue, packet, link);
    sim_descriptor_set_readable(self->descriptor, true);
}

static void enqueue_bytes(sim_socket_t *self, const void *bytes, size_t count, bool has_more)
{
    sim_frame_t frame = sim_frame_copy(bytes, count);
    frame.has_more = has_more;
    enqueue_frame(self, frame);
}

static void enqueue_text(sim_socket_t *self, const char *text, bool has_more)
{
    enqueue_bytes(self, text, strlen(text), has_more);
}

static void send_monitor_event(sim_socket_t *self, uint16_t event, int value)
{
    if (!self->monitor || !(self->monitored_events & event))
        return;
    uint8_t bytes[sizeof event + sizeof value];
    memcpy(mempcpy(bytes, &event, sizeof event), &value, sizeof value);
    enqueue_bytes(self->monitor, bytes, sizeof bytes, true);
    enqueue_frame(self->monitor, (sim_frame_t){});
}

static sim_socket_t *find_inproc_socket(const sim_process_t *process, const char *endpoint)
{
    sim_socket_t *socket;
    LIST_FOREACH (socket, &sockets, link)
        if (socket->process == process && strcmp(socket->endpoint, endpoint) == 0)
            break;
    return socket;
}

static sim_socket_t *find_listener(uint16_t port)
{
    sim_socket_t *socket;
    LIST_FOREACH (socket, &sockets, link)
        if (socket->port == port && !socket->process->has_crashed)
            break;
    return socket;
}

static uint16_t parse_port(const char *endpoint)
{
    bool is_tcp = strncmp(endpoint, "tcp:", strlen("tcp:")) == 0;
    return is_tcp ? (uint16_t)strtoul(strrchr(endpoint, ':') + 1, nullptr, 10) : 0;
}

/* ---- Connections ---------------------------------------------------------------------------- */

void sim_connection_close(sim_connection_t *self, sim_side_t side)
{
    sim_socket_t *socket = self->sockets[side];
    if (!socket)
        return;
    sim_connection_send(self, !side, SIM_CLOSE, (sim_frame_t){});
    self->sockets[side] = nullptr;
    send_monitor_event(socket, ZMQ_EVENT_DISCONNECTED, self->descriptor);
    if (side == SIM_CLIENT)
        sim_packets_clear(&self->unsent);
}

static sim_connection_t *find_accepted_connection(const sim_process_t *process, int descriptor)
{
    sim_connection_t *connection;
    for (size_t i = 0; (connection = sim_get_connection(i)); i++) {
        const sim_socket_t *server = connection->sockets[SIM_SERVER];
        if (server && server->process == process && connection->descriptor == descriptor)
            break;
    }
    return connection;
}

static void send_zap_request(const sim_connection_t *connection, const sim_socket_t *server,
                             zmq_msg_t *credential)
{
    sim_socket_t *zap = find_inproc_socket(server->process, "inproc://zeromq.zap.01");
    enqueue_text(zap, "1.0", true);
    enqueue_bytes(zap, &connection->number, sizeof connection->number, true);
    enqueue_text(zap, connection->is_plain ? "bulk" : "control", true);
    enqueue_text(zap, "127.0.0.1", true);
    enqueue_text(zap, "", true);
    enqueue_text(zap, connection->is_plain ? "PLAIN" : "CURVE", true);
    if (connection->is_plain)
        enqueue_text(zap, "fedmq", true);
    enqueue_bytes(zap, zmq_msg_data(credential), zmq_msg_size(credential), false);
}

/* The descriptor is the lowest that is free, as the kernel's would be. */
static void on_connect(sim_connection_t *connection, zmq_msg_t *credential)
{
    sim_socket_t *server = find_listener(connection->port);
    if (!server) {
        sim_connection_send(connection, SIM_CLIENT, SIM_NO_LISTENER, (sim_frame_t){});
        return;
    }
    for (connection->descriptor = 1;
         find_accepted_connection(server->process, connection->descriptor);)
        connection->descriptor++;
    connection->sockets[SIM_SERVER] = server;
    send_monitor_event(server, ZMQ_EVENT_ACCEPTED, connection->descriptor);
    send_zap_request(connection, server, credential);
}

static void on_zap_reply(sim_socket_t *zap, zmq_msg_t *frame)
{
    const char *text = zmq_msg_data(frame);
    if (zap->sent_frame_count == ZAP_REQUEST)
        zap->connection = sim_get_connection(*(const uint32_t *)zmq_msg_data(frame));
    if (zap->sent_frame_count == ZAP_USER)
        memcpy(zap->connection->user, text, zmq_msg_size(frame));
    if (zap->sent_frame_count != ZAP_STATUS || !zap->connection->sockets[SIM_SERVER])
        return;
    bool is_authenticated = memcmp(text, "200", 3) == 0;
    sim_connection_send(zap->connection, SIM_CLIENT,
                        is_authenticated ? SIM_AUTH_SUCCESS : SIM_AUTH_FAILURE, (sim_frame_t){});
    if (!is_authenticated)
        sim_connection_close(zap->connection, SIM_SERVER);
}

static void on_authenticated(sim_connection_t *connection)
{
    connection->is_authenticated = true;
    send_monitor_event(connection->sockets[SIM_CLIENT], ZMQ_EVENT_HANDSHAKE_SUCCEEDED, 0);
    for (sim_packet_t *packet; (packet = TAILQ_FIRST(&connection->unsent)); free(packet)) {
        TAILQ_REMOVE(&connection->unsent, packet, link);
        sim_connection_send(connection, SIM_SERVER, SIM_DATA, packet->frame);
    }
}

static void on_data(sim_socket_t *socket, sim_packet_t *packet)
{
    const sim_connection_t *connection = packet->connection;
    if (socket->type == ZMQ_ROUTER) {
        uint8_t route[1 + sizeof connection->number] = {};
        memcpy(route + 1, &connection->number, sizeof connection->number);
        enqueue_bytes(socket, route, sizeof route, true);
    }
    enqueue_frame(socket, (sim_frame_t){packet->frame.content,
                                        connection->port ? connection->user : nullptr,
                                        connection->descriptor, false});
    packet->frame.content = nullptr;
}

void sim_sockets_deliver(sim_packet_t *packet)
{
    sim_connection_t *connection = packet->connection;
    sim_socket_t *socket = connection->sockets[packet->to];
    if (packet->type == SIM_CONNECT)
        on_connect(connection, sim_get_zmq_message(&packet->frame));
    else if (!socket)
        return;
    else if (packet->type == SIM_DATA)
        on_data(socket, packet);
    else if (packet->type == SIM_AUTH_SUCCESS)
        on_authenticated(connection);
    else if (packet->type == SIM_CLOSE)
        sim_connection_close(connection, packet->to);
    else
        send_monitor_event(socket,
                           packet->type == SIM_AUTH_FAILURE ? ZMQ_EVENT_HANDSHAKE_FAILED_AUTH
                                                            : ZMQ_EVENT_CONNECT_RETRIED,
                           0);
}

SIM_FAKE(uint64_t, fedmq_tcp_get_cookie, int descriptor)
{
    const sim_connection_t *connection =
        find_accepted_connection(sim_get_current_process(), descriptor);
    return connection ? connection->number + 1 : 0;
}

SIM_FAKE(uint64_t, fedmq_tcp_get_accepted_cookie, int descriptor, uint16_t port)
{
    const sim_connection_t *connection =
        find_accepted_connection(sim_get_current_process(), descriptor);
    return connection && connection->port == port ? connection->number + 1 : 0;
}

/* Frames arrive complete, so the count never changes. */
SIM_FAKE(uint64_t, fedmq_tcp_get_received_bytes, int descriptor)
{
    return 0;
}

SIM_FAKE(bool, fedmq_tcp_lacks_byte_count, void)
{
    return false;
}

SIM_FAKE(void, fedmq_tcp_tune_send_buffer, int)
{
}

SIM_FAKE(void, fedmq_tcp_shutdown, int descriptor, uint64_t cookie)
{
    if (cookie > 0)
        sim_connection_close(sim_get_connection(cookie - 1), SIM_SERVER);
}

/* ---- Sockets -------------------------------------------------------------------------------- */

SIM_FAKE(void *, zmq_socket, void *context, int type)
{
    sim_socket_t *self = fedmq_alloc(1, sizeof *self);
    self->type = type;
    self->descriptor = sim_descriptor_open();
    self->process = sim_get_current_process();
    TAILQ_INIT(&self->receive_queue);
    LIST_INSERT_HEAD(&sockets, self, link);
    return self;
}

SIM_FAKE(int, zmq_close, void *socket)
{
    sim_socket_t *self = socket;
    sim_side_t side = self->type == ZMQ_ROUTER ? SIM_SERVER : SIM_CLIENT;
    sim_connection_t *connection;
    for (size_t i = 0; (connection = sim_get_connection(i)); i++)
        if (connection->sockets[side] == self)
            sim_connection_close(connection, side);
    LIST_REMOVE(self, link);
    sim_packets_clear(&self->receive_queue);
    zmq_msg_close(sim_get_zmq_message(&self->credential));
    close(self->descriptor);
    free(self);
    return 0;
}

SIM_FAKE(int, zmq_getsockopt, void *socket, int option, void *value, size_t *bytes)
{
    SIM_CHECK(option == ZMQ_FD, "the option %d is not simulated", option);
    *(int *)value = ((sim_socket_t *)socket)->descriptor;
    return 0;
}

SIM_FAKE(int, zmq_setsockopt, void *socket, int option, const void *value, size_t bytes)
{
    sim_socket_t *self = socket;
    self->is_plain |= option == ZMQ_PLAIN_PASSWORD;
    if (option == ZMQ_PLAIN_PASSWORD || option == ZMQ_CURVE_PUBLICKEY)
        self->credential = sim_frame_copy(value, bytes);
    return 0;
}

SIM_FAKE(int, zmq_socket_monitor, void *socket, const char *endpoint, int events)
{
    sim_socket_t *self = socket;
    snprintf(self->endpoint, sizeof self->endpoint, "%s", endpoint ? endpoint : "");
    self->monitor = nullptr;
    self->monitored_events = events;
    return 0;
}

SIM_FAKE(int, zmq_bind, void *socket, const char *endpoint)
{
    sim_socket_t *self = socket;
    self->port = parse_port(endpoint);
    if (self->port == 0)
        snprintf(self->endpoint, sizeof self->endpoint, "%s", endpoint);
    return 0;
}

SIM_FAKE(int, zmq_connect, void *socket, const char *endpoint)
{
    sim_socket_t *self = socket;
    if (self->type == ZMQ_PAIR) {
        find_inproc_socket(self->process, endpoint)->monitor = self;
        return 0;
    }
    if (self->type == ZMQ_STREAM) /* a diagnostic probe, which gets no response */
        return 0;
    sim_connection_t *connection = self->connection =
        sim_connection_new(self, parse_port(endpoint));
    if (connection->port) {
        sim_connection_send(connection, SIM_SERVER, SIM_CONNECT, self->credential);
        self->credential = (sim_frame_t){};
    } else {
        connection->sockets[SIM_SERVER] = find_inproc_socket(self->process, endpoint);
        connection->is_authenticated = true;
    }
    return 0;
}

/* As in libzmq, any call resets the descriptor's readiness. */
SIM_FAKE(int, zmq_msg_recv, zmq_msg_t *frame, void *socket, int flags)
{
    sim_socket_t *self = socket;
    sim_descriptor_set_readable(self->descriptor, false);
    sim_packet_t *packet = TAILQ_FIRST(&self->receive_queue);
    if (!packet)
        return fail_with_errno(EAGAIN);
    TAILQ_REMOVE(&self->receive_queue, packet, link);
    zmq_msg_move(frame, sim_get_zmq_message(&packet->frame));
    free(packet);
    return (int)zmq_msg_size(frame);
}

static bool choose_route(sim_socket_t *self, zmq_msg_t *route)
{
    uint32_t number;
    memcpy(&number, (const uint8_t *)zmq_msg_data(route) + 1, sizeof number);
    self->connection = sim_get_connection(number);
    return self->connection->sockets[SIM_SERVER] == self;
}

static void send_body(sim_socket_t *self, zmq_msg_t *message)
{
    sim_connection_t *connection = self->connection;
    sim_side_t from = self->type == ZMQ_ROUTER ? SIM_SERVER : SIM_CLIENT;
    if (!connection->sockets[from])
        return;
    sim_frame_t frame = {};
    zmq_msg_move(sim_get_zmq_message(&frame), message);
    if (connection->is_authenticated) {
        sim_connection_send(connection, !from, SIM_DATA, frame);
    } else {
        sim_packet_t *packet = sim_packet_new(frame);
        TAILQ_INSERT_TAIL(&connection->unsent, packet, link);
    }
}

SIM_FAKE(int, zmq_msg_send, zmq_msg_t *frame, void *socket, int flags)
{
    sim_socket_t *self = socket;
    sim_descriptor_set_readable(self->descriptor, false);
    if (self->type == ZMQ_REP)
        on_zap_reply(self, frame);
    else if (self->type != ZMQ_ROUTER || self->sent_frame_count > 0)
        send_body(self, frame);
    else if (!choose_route(self, frame))
        return fail_with_errno(EHOSTUNREACH);
    self->sent_frame_count = flags & ZMQ_SNDMORE ? self->sent_frame_count + 1 : 0;
    return zmq_msg_close(frame);
}
