/* Packets in flight, and network faults. Each direction of a connection preserves order, as TCP
 * does. The control channel is authenticated, so it can only be delayed or disconnected; on the
 * bulk channel, single frames can also be dropped, duplicated or corrupted. */
#include "tests/simulation/network.h"

#include "common/wire/message.h"
#include "tests/simulation/cluster.h"

#include <string.h>

enum { BYTES_PER_US = 100 };

static struct {
    struct sim_packets in_flight; /* sorted by due_us */
    sim_connection_t **connections;
    size_t connection_count, connection_capacity;
    uint64_t latency_us;
    bool is_bulk_port_closed, is_stopped;
} network;

sim_connection_t *sim_get_connection(size_t number)
{
    return number < network.connection_count ? network.connections[number] : nullptr;
}

sim_connection_t *sim_connection_new(sim_socket_t *client, uint16_t port)
{
    sim_connection_t *self = sim_alloc(sizeof *self);
    self->number = (uint32_t)network.connection_count++;
    self->port = port;
    self->is_plain = client->is_plain;
    self->sockets[SIM_CLIENT] = client;
    self->drops_packets[SIM_SERVER] =
        port && (client->process->has_crashed || (self->is_plain && network.is_bulk_port_closed));
    TAILQ_INIT(&self->unsent);
    network.connections = fedmq_grow(network.connections, &network.connection_capacity,
                                     network.connection_count, sizeof(sim_connection_t *));
    return network.connections[self->number] = self;
}

void sim_connection_send(sim_connection_t *connection, sim_side_t to, sim_packet_type_t type,
                         sim_frame_t frame)
{
    if (connection->drops_packets[to]) {
        zmq_msg_close(sim_get_zmq_message(&frame));
        return;
    }
    uint64_t *busy_until_us = &connection->busy_until_us[to];
    uint64_t arrival_us =
        sim_get_time_us() + (connection->port ? sim_random_range(0, network.latency_us) : 0);
    *busy_until_us = FEDMQ_MAX(*busy_until_us, arrival_us) +
                     zmq_msg_size(sim_get_zmq_message(&frame)) / BYTES_PER_US;
    sim_packet_t *packet = sim_packet_new(frame);
    *packet = (sim_packet_t){frame, type, connection, to, .due_us = *busy_until_us};

    sim_packet_t *before = TAILQ_LAST(&network.in_flight, sim_packets);
    while (before && before->due_us > packet->due_us)
        before = TAILQ_PREV(before, sim_packets, link);
    if (before) {
        TAILQ_INSERT_AFTER(&network.in_flight, before, packet, link);
    } else {
        TAILQ_INSERT_HEAD(&network.in_flight, packet, link);
        sim_signal(&network, 1);
    }
}

/* The message type, for the trace and for selecting messages to duplicate. */
static void get_packet_name(sim_packet_t *packet, fedmq_name_t name)
{
    static const char *const names[] = {
        [SIM_CONNECT] = "(connect)",           [SIM_NO_LISTENER] = "(no listener)",
        [SIM_AUTH_SUCCESS] = "(auth success)", [SIM_AUTH_FAILURE] = "(auth failure)",
        [SIM_DATA] = "(chunk or heartbeat)",   [SIM_CLOSE] = "(close)"};
    zmq_msg_t *frame = sim_get_zmq_message(&packet->frame);
    fedmq_message_t message;
    bool is_message =
        packet->type == SIM_DATA && !packet->connection->is_plain &&
        fedmq_message_open(&message, zmq_msg_data(frame), zmq_msg_size(frame), &(fedmq_error_t){});
    snprintf(name, sizeof(fedmq_name_t), "%s", is_message ? message.type : names[packet->type]);
    if (is_message)
        fedmq_message_close(&message);
}

static void trace_packet(sim_packet_t *packet)
{
    fedmq_name_t name;
    get_packet_name(packet, name);
    const sim_connection_t *connection = packet->connection;
    sim_trace("#%u %.8s %s %s", connection->number,
              connection->is_plain ? "bulk" : connection->user,
              packet->to == SIM_SERVER ? "->" : "<-", name);
}

/* Moves all packets in flight toward `to` into `removed`. */
static void remove_in_flight_packets(const sim_connection_t *connection, sim_side_t to,
                                     struct sim_packets *removed)
{
    TAILQ_INIT(removed);
    for (sim_packet_t *packet = TAILQ_FIRST(&network.in_flight), *next; packet; packet = next) {
        next = TAILQ_NEXT(packet, link);
        if (packet->connection == connection && packet->to == to) {
            TAILQ_REMOVE(&network.in_flight, packet, link);
            TAILQ_INSERT_TAIL(removed, packet, link);
        }
    }
}

static void stall_connection(sim_connection_t *connection, sim_side_t to)
{
    struct sim_packets delayed;
    remove_in_flight_packets(connection, to, &delayed);
    connection->busy_until_us[to] =
        sim_get_time_us() + sim_random_range(0, SIM_SECONDS << sim_random_range(0, 1));
    sim_packet_t *packet;
    TAILQ_FOREACH (packet, &delayed, link) {
        sim_connection_send(connection, to, packet->type, packet->frame);
        packet->frame = (sim_frame_t){};
    }
    sim_packets_clear(&delayed);
}

/* The packets in flight toward `side` are either all delivered or all lost. */
static void break_connection(sim_connection_t *connection, sim_side_t side, bool is_silent)
{
    if (sim_random_one_in(2)) {
        struct sim_packets lost;
        remove_in_flight_packets(connection, side, &lost);
        sim_packets_clear(&lost);
    }
    if (!is_silent)
        sim_connection_send(connection, side, SIM_CLOSE, (sim_frame_t){});
    connection->drops_packets[side] = true;
}

void sim_network_drop_connections(const sim_process_t *process, bool is_silent)
{
    for (size_t i = 0; i < network.connection_count; i++) {
        sim_connection_t *connection = network.connections[i];
        for (sim_side_t side = SIM_CLIENT; connection->port && side <= SIM_SERVER; side++) {
            if (!connection->sockets[side] || connection->sockets[side]->process != process)
                continue;
            break_connection(connection, !side, is_silent);
            sim_connection_close(connection, side);
        }
    }
}

static void deliver_copy(const sim_packet_t *packet, zmq_msg_t *frame)
{
    sim_packet_t copy = *packet;
    copy.frame = sim_frame_copy(zmq_msg_data(frame), zmq_msg_size(frame));
    sim_sockets_deliver(&copy);
    zmq_msg_close(sim_get_zmq_message(&copy.frame));
}

static bool is_bulk_chunk(sim_packet_t *packet)
{
    return packet->connection->is_plain && packet->type == SIM_DATA &&
           zmq_msg_size(sim_get_zmq_message(&packet->frame)) > 1;
}

static void inject_chunk_fault(sim_packet_t *packet)
{
    zmq_msg_t *frame = sim_get_zmq_message(&packet->frame);
    if (sim_random_one_in(3)) {
        sim_count_event(SIM_DROP);
        zmq_msg_close(frame);
    } else if (sim_random_one_in(2)) {
        sim_count_event(SIM_DUPLICATE);
        deliver_copy(packet, frame);
    } else {
        sim_count_event(SIM_CORRUPTION);
        ((uint8_t *)zmq_msg_data(frame))[sim_random_log_uniform(zmq_msg_size(frame) - 1)] ^=
            1 << sim_random_range(0, 7);
    }
}

/* Faults are triggered by packets, so that they occur during activity. */
static void inject_packet_fault(sim_packet_t *packet)
{
    sim_connection_t *connection = packet->connection;
    fedmq_name_t name;
    get_packet_name(packet, name);
    if (is_bulk_chunk(packet) && sim_random_one_in(2)) {
        inject_chunk_fault(packet);
    } else if (!connection->port || sim_random_one_in(3)) {
        sim_inject_process_fault();
    } else if (strcmp(name, "update") == 0 && sim_random_one_in(3)) {
        sim_count_event(SIM_DUPLICATE);
        deliver_copy(packet, sim_get_zmq_message(&packet->frame));
    } else if (sim_random_one_in(4)) {
        sim_count_event(SIM_STALL);
        stall_connection(connection, packet->to);
    } else {
        sim_count_event(SIM_DISCONNECT);
        break_connection(connection, SIM_CLIENT, sim_random_one_in(4));
        break_connection(connection, SIM_SERVER, sim_random_one_in(3));
    }
}

static void *deliver_packets(void *)
{
    for (;;) {
        sim_packet_t *packet = TAILQ_FIRST(&network.in_flight);
        if (!packet && network.is_stopped)
            return nullptr;
        if (!packet || packet->due_us > sim_get_time_us()) {
            sim_wait(&network, packet ? packet->due_us : SIM_FOREVER);
        } else if (sim_is_fault_due(is_bulk_chunk(packet) ? 5 : 1)) {
            inject_packet_fault(packet);
        } else {
            struct sim_packets arrived = TAILQ_HEAD_INITIALIZER(arrived);
            TAILQ_REMOVE(&network.in_flight, packet, link);
            TAILQ_INSERT_TAIL(&arrived, packet, link);
            if (sim_is_tracing)
                trace_packet(packet);
            sim_sockets_deliver(packet);
            sim_packets_clear(&arrived);
        }
    }
}

void sim_network_start(uint64_t latency_us, bool is_bulk_port_closed)
{
    static sim_process_t process = {.name = "network"};
    TAILQ_INIT(&network.in_flight);
    network.connection_count = 0;
    network.latency_us = latency_us;
    network.is_bulk_port_closed = is_bulk_port_closed;
    network.is_stopped = false;
    sim_thread_start(&process, "network", deliver_packets, nullptr);
}

void sim_network_stop(void)
{
    network.is_stopped = true;
    sim_signal(&network, 1);
}
