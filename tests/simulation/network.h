/* Simulated libzmq: frames (frames.c), sockets (sockets.c) and packet delivery (network.c). */
#pragma once

#include "common/text.h"
#include "tests/simulation/runtime.h"

#include <sys/queue.h>
#include <zmq.h>

/* Starts the delivery thread. It exits after sim_network_stop, once no packet is in flight. */
void sim_network_start(uint64_t latency_us, bool is_bulk_port_closed);
void sim_network_stop(void);

/* Closes the connections of a crashed process. With `is_silent`, as in a power loss, its peers are
 * not notified. */
void sim_network_drop_connections(const sim_process_t *process, bool is_silent);

/* ---- Internal to those three files ----------------------------------------------------------- */

typedef struct sim_connection sim_connection_t;

/* The contents of a zmq_msg_t. */
typedef struct __attribute__((may_alias)) {
    struct sim_content *content; /* nullptr if it is empty */
    const char *user;
    int descriptor;
    bool has_more;
} sim_frame_t;

sim_frame_t sim_frame_copy(const void *bytes, size_t count);

static inline zmq_msg_t *sim_get_zmq_message(sim_frame_t *frame)
{
    return (zmq_msg_t *)frame;
}

typedef enum { SIM_CLIENT, SIM_SERVER } sim_side_t;
typedef enum {
    SIM_CONNECT,
    SIM_NO_LISTENER,
    SIM_AUTH_SUCCESS,
    SIM_AUTH_FAILURE,
    SIM_DATA,
    SIM_CLOSE
} sim_packet_type_t;

typedef struct sim_packet {
    sim_frame_t frame;
    sim_packet_type_t type;
    sim_connection_t *connection;
    sim_side_t to;
    uint64_t due_us;
    TAILQ_ENTRY(sim_packet) link;
} sim_packet_t;

TAILQ_HEAD(sim_packets, sim_packet);

sim_packet_t *sim_packet_new(sim_frame_t frame);
void sim_packets_clear(struct sim_packets *packets);

typedef struct sim_socket {
    int type, descriptor;
    sim_process_t *process;
    struct sim_packets receive_queue;
    char endpoint[48]; /* the bind or monitor endpoint */
    uint16_t port;
    struct sim_socket *monitor;
    int monitored_events;
    bool is_plain;
    sim_frame_t credential;       /* a client's public key or password */
    sim_connection_t *connection; /* a client's, or the one that a message is being sent to */
    size_t sent_frame_count;      /* of that message */
    LIST_ENTRY(sim_socket) link;
} sim_socket_t;

struct sim_connection {
    uint32_t number;
    uint16_t port; /* 0 within a process */
    bool is_plain, is_authenticated;
    sim_socket_t
        *sockets[2]; /* each nullptr before it is accepted, and once that side has closed */
    int descriptor;  /* the server's */
    fedmq_name_t user;
    struct sim_packets unsent; /* the client's, queued until it is authenticated */
    uint64_t busy_until_us[2];
    bool drops_packets[2]; /* packets toward that side are discarded */
};

/* network.c */
sim_connection_t *sim_connection_new(sim_socket_t *client, uint16_t port);

/* By number, from 0. nullptr past the last. */
sim_connection_t *sim_get_connection(size_t number);

/* Takes ownership of `frame`. */
void sim_connection_send(sim_connection_t *connection, sim_side_t to, sim_packet_type_t type,
                         sim_frame_t frame);

/* sockets.c: handles a received packet. It may take ownership of the packet's frame. */
void sim_sockets_deliver(sim_packet_t *packet);

/* Closes the connection at `side`, and notifies the peer. */
void sim_connection_close(sim_connection_t *self, sim_side_t side);
