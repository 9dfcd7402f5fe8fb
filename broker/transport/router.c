#include "broker/transport/router.h"

#include "broker/transport/connection_limits.h"
#include "broker/transport/read_counters.h"
#include "common/wire/tcp.h"

#include <errno.h>
#include <netdb.h>

enum {
    MAX_BATCH_FRAMES = 256,
    MAX_BATCH_BYTES = 8 << 20, /* large messages are slow to read, and delay the limit checks */
    LISTEN_BACKLOG = 8192,
    HANDSHAKE_MS = 20000,
    CURVE_BYTES = 64, /* an upper bound on CURVE's overhead for a frame */
};

static size_t hash_routing_id(const void *routing_id)
{
    uint32_t number;
    memcpy(&number, (const uint8_t *)routing_id + 1, sizeof number);
    return number;
}

static int compare_routing_ids(const void *left, const void *right)
{
    return memcmp(left, right, FEDMQ_ROUTING_ID_BYTES);
}

bool fedmq_router_open(fedmq_router_t *self, fedmq_router_events_t events, size_t max_frame_bytes,
                       fedmq_error_t *err)
{
    *self = (fedmq_router_t){
        .events = events, .max_frame_bytes = max_frame_bytes, .by_routing_id = zhashx_new()};
    zhashx_set_key_hasher(self->by_routing_id, hash_routing_id);
    zhashx_set_key_comparator(self->by_routing_id, compare_routing_ids);
    zhashx_set_key_duplicator(self->by_routing_id, nullptr);
    zhashx_set_key_destructor(self->by_routing_id, nullptr);
    TAILQ_INIT(&self->unauthenticated);
    TAILQ_INIT(&self->dropped);
    TAILQ_INIT(&self->closed);
    if (!fedmq_socket_open(&self->socket, ZMQ_ROUTER, err))
        return false;
    int64_t limit_bytes = (int64_t)max_frame_bytes + CURVE_BYTES;
    fedmq_socket_set_bytes(&self->socket, ZMQ_MAXMSGSIZE, &limit_bytes, sizeof limit_bytes);
    fedmq_socket_set(&self->socket, ZMQ_ROUTER_MANDATORY, 1);
    fedmq_socket_set(&self->socket, ZMQ_BACKLOG, LISTEN_BACKLOG);
    fedmq_socket_set(&self->socket, ZMQ_HANDSHAKE_IVL, HANDSHAKE_MS);
    return true;
}

/* libzmq binds to addresses and interfaces, but not to names. */
static bool resolve_host(fedmq_address_t *address, fedmq_error_t *err)
{
    if (strcmp(address->host, "*") == 0)
        return true;
    struct addrinfo *found = fedmq_address_resolve(address, err);
    if (!found)
        return fedmq_wrap(err, "cannot listen on %s", address->host);
    getnameinfo(found->ai_addr, found->ai_addrlen, address->host, sizeof address->host, nullptr, 0,
                NI_NUMERICHOST);
    freeaddrinfo(found);
    return true;
}

bool fedmq_router_listen(fedmq_router_t *self, const fedmq_address_t *address, fedmq_error_t *err)
{
    self->port = address->port;
    fedmq_address_t numeric = *address;
    if (!resolve_host(&numeric, err) ||
        !fedmq_socket_open_monitor(&self->socket, ZMQ_EVENT_ACCEPTED | ZMQ_EVENT_DISCONNECTED,
                                   &self->monitor, err))
        return false;
    fedmq_socket_set(&self->socket, ZMQ_IPV6, strpbrk(numeric.host, ":*") != nullptr);
    FEDMQ_AUTO_FREE char *text = fedmq_address_format(&numeric);
    FEDMQ_AUTO_FREE char *endpoint = fedmq_format("tcp://%s", text);
    if (zmq_bind(self->socket.zmq, endpoint) == 0)
        return true;
    bool is_in_use = errno == EADDRINUSE;
    fedmq_fail_errno(err, "cannot listen on port %d (%s)", address->port, text);
    if (is_in_use)
        fedmq_fail(err, err->code,
                   "%s. Stop the process that uses the port, or change `listen` in broker.yaml "
                   "and the address in the kits",
                   err->text);
    return false;
}

static void free_connection(fedmq_connection_t *connection)
{
    if (connection->has_routing_id)
        zhashx_delete(connection->router->by_routing_id, connection->routing_id);
    free(connection);
}

static void free_closed_connections(fedmq_router_t *self)
{
    for (fedmq_connection_t *connection = TAILQ_FIRST(&self->closed), *next; connection;
         connection = next) {
        next = TAILQ_NEXT(connection, queue_link);
        free_connection(connection);
    }
    TAILQ_INIT(&self->closed);
}

/* The routing id stays registered while messages may be queued. They would otherwise be attributed
 * to the next connection with the same descriptor. */
static void unregister_connection(fedmq_connection_t *connection)
{
    fedmq_router_t *self = connection->router;
    if (connection->owner)
        self->events.on_closed(connection->owner, connection);
    if (connection->descriptor < 0) {
        free_connection(connection);
        return;
    }
    fedmq_limits_cancel_deadline(connection);
    self->by_descriptor[connection->descriptor] = nullptr;
    self->tcp_count--;
    connection->is_dropped = true;
    TAILQ_INSERT_TAIL(&self->closed, connection, queue_link);
}

void fedmq_router_close(fedmq_router_t *self)
{
    for (size_t i = 0; i < self->descriptor_capacity; i++)
        if (self->by_descriptor[i])
            unregister_connection(self->by_descriptor[i]);
    free_closed_connections(self);
    while (self->by_routing_id && zhashx_size(self->by_routing_id) > 0)
        unregister_connection(zhashx_first(self->by_routing_id));
    zhashx_destroy(&self->by_routing_id);
    free(self->by_descriptor);
    if (self->monitor.zmq)
        fedmq_socket_close_monitor(&self->socket, &self->monitor);
    fedmq_socket_close(&self->socket);
}

static fedmq_connection_t *find_connection(const fedmq_router_t *self, int descriptor)
{
    return (size_t)descriptor < self->descriptor_capacity ? self->by_descriptor[descriptor]
                                                          : nullptr;
}

/* libzmq starts a connection on another thread before it reports ZMQ_EVENT_ACCEPTED, so the first
 * message or ZMQ_EVENT_DISCONNECTED can come earlier. The socket's cookie therefore identifies the
 * connection. nullptr if `descriptor` no longer belongs to this router. */
static fedmq_connection_t *register_connection(fedmq_router_t *self, int descriptor,
                                               uint64_t now_ms)
{
    uint64_t cookie = fedmq_tcp_get_accepted_cookie(descriptor, self->port);
    if (cookie == 0)
        return nullptr;
    fedmq_connection_t *connection = find_connection(self, descriptor);
    if (connection && connection->cookie == cookie)
        return connection;
    if (connection)
        unregister_connection(connection);
    self->by_descriptor = fedmq_grow(self->by_descriptor, &self->descriptor_capacity,
                                     (size_t)descriptor + 1, sizeof(fedmq_connection_t *));
    connection = FEDMQ_NEW(fedmq_connection_t, self, .descriptor = descriptor, .cookie = cookie);
    self->by_descriptor[descriptor] = connection;
    self->tcp_count++;
    fedmq_limits_add_unauthenticated(connection, now_ms);
    return connection;
}

static void process_monitor_events(fedmq_router_t *self, uint64_t now_ms)
{
    for (int event, descriptor; fedmq_socket_read_event(&self->monitor, &event, &descriptor);) {
        if (event == ZMQ_EVENT_ACCEPTED)
            register_connection(self, descriptor, now_ms);
        else if (find_connection(self, descriptor))
            unregister_connection(self->by_descriptor[descriptor]);
    }
}

/* The connection of a first message, or nullptr if it has closed since. */
static fedmq_connection_t *identify_connection(fedmq_router_t *self, zmq_msg_t *routing_id,
                                               zmq_msg_t *body, uint64_t now_ms)
{
    fedmq_connection_t *connection = nullptr;
    if (self->monitor.zmq) {
        self->monitor.is_pending = true;
        process_monitor_events(self, now_ms);
        const char *user = zmq_msg_gets(body, "User-Id");
        connection = register_connection(self, zmq_msg_get(body, ZMQ_SRCFD), now_ms);
        if (!connection || connection->has_routing_id)
            return nullptr;
        /* A peer that sets its routing id could take the id that another peer will get. */
        if (!user || zmq_msg_size(routing_id) != FEDMQ_ROUTING_ID_BYTES ||
            *(char *)zmq_msg_data(routing_id) != 0) {
            fedmq_limits_close(connection, "the peer set its own routing id");
            return nullptr;
        }
        snprintf(connection->user, sizeof connection->user, "%s", user);
    } else {
        connection = FEDMQ_NEW(fedmq_connection_t, self, .descriptor = -1);
    }
    memcpy(connection->routing_id, zmq_msg_data(routing_id), FEDMQ_ROUTING_ID_BYTES);
    connection->has_routing_id = true;
    zhashx_insert(self->by_routing_id, connection->routing_id, connection);
    return connection;
}

static bool matches_user(const fedmq_connection_t *connection, zmq_msg_t *body)
{
    const char *user = zmq_msg_gets(body, "User-Id");
    return connection->descriptor < 0 || (user && strcmp(user, connection->user) == 0);
}

static void deliver_frame(fedmq_router_t *self, zmq_msg_t *routing_id, zmq_msg_t *body,
                          uint64_t now_ms)
{
    fedmq_connection_t *connection = nullptr;
    if (zmq_msg_size(routing_id) == FEDMQ_ROUTING_ID_BYTES)
        connection = zhashx_lookup(self->by_routing_id, zmq_msg_data(routing_id));
    if (!connection)
        connection = identify_connection(self, routing_id, body, now_ms);
    bool is_multipart = zmq_msg_more(body);
    while (zmq_msg_more(body) && fedmq_socket_receive(&self->socket, body))
        continue;
    if (!connection || connection->is_dropped || !matches_user(connection, body))
        return;
    if (is_multipart) {
        fedmq_limits_close(connection, "the peer sent a multipart message");
        return;
    }
    fedmq_limits_add_delivered_bytes(connection, zmq_msg_size(body));
    self->events.on_frame(self->events.user, connection, body);
}

void fedmq_router_process_events(fedmq_router_t *self, uint64_t now_ms)
{
    self->now_ms = now_ms;
    /* Deliver a connection's last messages before its disconnection. */
    self->socket.is_pending |= self->monitor.is_pending;
    uint64_t start_us = fedmq_limits_get_clock_us(self);
    zmq_msg_t routing_id, body;
    zmq_msg_init(&routing_id);
    zmq_msg_init(&body);
    for (size_t count = 0, bytes = 0; count < MAX_BATCH_FRAMES && bytes < MAX_BATCH_BYTES;
         count++) {
        if (!fedmq_socket_receive(&self->socket, &routing_id) ||
            !fedmq_socket_receive(&self->socket, &body))
            break;
        bytes += zmq_msg_size(&body);
        deliver_frame(self, &routing_id, &body, now_ms);
    }
    zmq_msg_close(&routing_id);
    zmq_msg_close(&body);
    if (!self->socket.is_pending)
        free_closed_connections(self);
    process_monitor_events(self, now_ms);
    fedmq_limits_enforce(self, start_us);
}

void fedmq_connection_adopt(fedmq_connection_t *self, void *owner)
{
    self->owner = owner;
    fedmq_limits_cancel_deadline(self);
}

void fedmq_connection_drop(fedmq_connection_t *self, uint64_t grace_ms)
{
    self->owner = nullptr;
    if (self->descriptor < 0)
        unregister_connection(self);
    else if (grace_ms > 0)
        fedmq_limits_close_at(self, self->router->now_ms + grace_ms);
    else
        fedmq_limits_close(self, nullptr);
}

bool fedmq_connection_sample_activity(fedmq_connection_t *self)
{
    return self && fedmq_activity_sample(&self->activity,
                                         fedmq_read_counters_get(self->descriptor).byte_count);
}

bool fedmq_connection_send(fedmq_connection_t *self, zmq_msg_t *frame)
{
    zmq_msg_t routing_id;
    fedmq_init_copied_frame(&routing_id, self->routing_id, sizeof self->routing_id);
    if (fedmq_socket_send(&self->router->socket, &routing_id, true))
        return fedmq_socket_send(&self->router->socket, frame, false);
    zmq_msg_close(frame);
    return false;
}
