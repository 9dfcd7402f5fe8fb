/* One ROUTER socket, seen as connections that carry single frames. */
#pragma once

#include "common/alloc.h"
#include "common/kit.h"
#include "common/transfer/activity.h"
#include "common/wire/socket.h"

#include <czmq.h>
#include <sys/queue.h>

typedef struct fedmq_router fedmq_router_t;

enum { FEDMQ_ROUTING_ID_BYTES = 5 }; /* as libzmq generates it: a zero, then a number */

typedef struct fedmq_connection {
    fedmq_router_t *router;
    void *owner;       /* nullptr before adoption, and once dropped */
    fedmq_name_t user; /* the ZAP User-Id; empty for an in-process connection */
    fedmq_activity_t activity;
    /* Private */
    uint8_t routing_id[FEDMQ_ROUTING_ID_BYTES];
    bool has_routing_id, is_dropped;
    int descriptor; /* -1 for an in-process connection */
    uint64_t cookie;
    uint64_t deadline_ms; /* for closing it, while it is unauthenticated or dropped */
    TAILQ_ENTRY(fedmq_connection) queue_link;
    struct {
        uint64_t delivered_bytes;
        uint64_t baseline_bytes, baseline_read_count; /* at the last scan that found a delivery */
        uint64_t read_bytes, read_count;              /* as of the last scan */
        bool has_delivered, is_over_limit;
    } usage;
} fedmq_connection_t;

typedef struct {
    /* The callback may move `frame`. */
    void (*on_frame)(void *user, fedmq_connection_t *connection, zmq_msg_t *frame);
    /* The connection is about to be freed. */
    void (*on_closed)(void *owner, fedmq_connection_t *connection);
    /* Connections with the same counter share the limit on incomplete messages. Or nullptr. */
    uint64_t *(*get_shared_counter)(void *owner);
    void *user;
} fedmq_router_events_t;

TAILQ_HEAD(fedmq_connection_queue, fedmq_connection);

struct fedmq_router {
    fedmq_socket_t socket, monitor;
    /* Private */
    fedmq_router_events_t events;
    uint16_t port;
    uint64_t now_ms;
    size_t max_frame_bytes;
    zhashx_t *by_routing_id;
    fedmq_connection_t **by_descriptor;
    size_t descriptor_capacity, tcp_count;
    struct fedmq_connection_queue unauthenticated, dropped; /* oldest first */
    struct fedmq_connection_queue closed;
    size_t unauthenticated_count;
    uint64_t scanned_ms, grace_us;
    bool has_violations;
    size_t max_held_bytes;
};

/* Call fedmq_router_close even if these fail. Set the security options between the two calls. */
bool fedmq_router_open(fedmq_router_t *self, fedmq_router_events_t events, size_t max_frame_bytes,
                       fedmq_error_t *err);
bool fedmq_router_listen(fedmq_router_t *self, const fedmq_address_t *address, fedmq_error_t *err);
void fedmq_router_close(fedmq_router_t *self);

/* Delivers a bounded number of frames, and then the disconnections. */
void fedmq_router_process_events(fedmq_router_t *self, uint64_t now_ms);

/* Cancels the deadline of an unauthenticated connection. */
void fedmq_connection_adopt(fedmq_connection_t *self, void *owner);

/* Ignores further frames, and closes the connection after `grace_ms`, in which queued messages can
 * be sent. Invalidates `self`. */
void fedmq_connection_drop(fedmq_connection_t *self, uint64_t grace_ms);

/* As fedmq_activity_sample. False if `self` is nullptr. */
bool fedmq_connection_sample_activity(fedmq_connection_t *self);

/* Takes `frame`. False if the connection is closed. */
bool fedmq_connection_send(fedmq_connection_t *self, zmq_msg_t *frame);
