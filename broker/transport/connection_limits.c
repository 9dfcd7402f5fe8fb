#include "broker/transport/connection_limits.h"

#include "broker/transport/read_counters.h"
#include "common/log.h"
#include "common/wire/tcp.h"

enum {
    MAX_UNAUTHENTICATED = 4096,
    UNAUTHENTICATED_MS = 30000,
    UNAUTHENTICATED_BYTES = 8 << 10, /* a handshake and a hello */
    RESERVED_DESCRIPTORS = 128,
    FRAMING_BYTES = 42,      /* the maximum that ZMTP and CURVE add to a frame */
    SLACK_BYTES = 256 << 10, /* beyond one whole frame */
    ROUTER_LIMIT_BYTES = 256 << 20,
    REDUCED_CONNECTION_BYTES = 1 << 20,
    /* libzmq pins a buffer for each read that holds a small frame, so tiny segments cost most. */
    FREE_READ_COUNT = 1024,
    MIN_BYTES_PER_READ = 512,
    CONNECTIONS_SCANNED_PER_MS = 5, /* about half a percent of a core */
    GRACE_US = 250000,
};

void fedmq_limits_cancel_deadline(fedmq_connection_t *connection)
{
    fedmq_router_t *router = connection->router;
    if (connection->deadline_ms == 0)
        return;
    connection->deadline_ms = 0;
    TAILQ_REMOVE(connection->is_dropped ? &router->dropped : &router->unauthenticated, connection,
                 queue_link);
    router->unauthenticated_count -= !connection->is_dropped;
}

void fedmq_limits_close(fedmq_connection_t *connection, const char *reason)
{
    fedmq_limits_cancel_deadline(connection);
    if (reason && !connection->is_dropped)
        fedmq_log_rate_limited(FEDMQ_LOG_WARNING, "closed a connection: %s", reason);
    connection->is_dropped = true;
    fedmq_tcp_shutdown(connection->descriptor, connection->cookie);
}

void fedmq_limits_close_at(fedmq_connection_t *connection, uint64_t deadline_ms)
{
    fedmq_limits_cancel_deadline(connection);
    connection->is_dropped = true;
    connection->deadline_ms = deadline_ms;
    TAILQ_INSERT_TAIL(&connection->router->dropped, connection, queue_link);
}

void fedmq_limits_add_unauthenticated(fedmq_connection_t *connection, uint64_t now_ms)
{
    fedmq_router_t *router = connection->router;
    connection->deadline_ms = now_ms + UNAUTHENTICATED_MS;
    TAILQ_INSERT_TAIL(&router->unauthenticated, connection, queue_link);
    /* The oldest is closed, so that idle peers cannot lock a site out. With no descriptor left,
     * libzmq would spin, and no checkpoint could be written. */
    if (++router->unauthenticated_count > MAX_UNAUTHENTICATED)
        fedmq_limits_close(TAILQ_FIRST(&router->unauthenticated), "too many incomplete handshakes");
    else if (connection->descriptor >=
             FEDMQ_MIN(getdtablesize(), FEDMQ_MAX_COUNTED_DESCRIPTORS) - RESERVED_DESCRIPTORS)
        fedmq_limits_close(TAILQ_FIRST(&router->unauthenticated),
                           "the broker is running out of file descriptors (ulimit -n)");
}

void fedmq_limits_add_delivered_bytes(fedmq_connection_t *connection, size_t delivered_bytes)
{
    connection->usage.delivered_bytes += delivered_bytes + FRAMING_BYTES;
    connection->usage.has_delivered = true;
}

static uint64_t get_held_bytes(const fedmq_connection_t *connection)
{
    uint64_t read_bytes = connection->usage.read_bytes;
    return read_bytes - FEDMQ_MIN(connection->usage.delivered_bytes, read_bytes);
}

/* nullptr for a connection that holds few bytes, as thousands of idle connections do. */
static uint64_t *get_shared_counter(const fedmq_connection_t *connection)
{
    bool is_counted = connection && connection->owner && !connection->is_dropped &&
                      get_held_bytes(connection) > UNAUTHENTICATED_BYTES;
    return is_counted ? connection->router->events.get_shared_counter(connection->owner) : nullptr;
}

static void update_shared_counters(const fedmq_router_t *router)
{
    for (size_t i = 0; i < router->descriptor_capacity; i++) {
        uint64_t *counter = get_shared_counter(router->by_descriptor[i]);
        if (counter)
            *counter = 0;
    }
    for (size_t i = 0; i < router->descriptor_capacity; i++) {
        uint64_t *counter = get_shared_counter(router->by_descriptor[i]);
        if (counter)
            *counter += get_held_bytes(router->by_descriptor[i]);
    }
}

static const char *find_violation(const fedmq_connection_t *connection)
{
    if (!connection->owner && get_held_bytes(connection) > UNAUTHENTICATED_BYTES)
        return "over 8 KiB before \"hello\"";
    if (get_held_bytes(connection) > connection->router->max_held_bytes)
        return "incomplete or oversized message, or a flood";
    const uint64_t *counter = get_shared_counter(connection);
    if (counter && *counter > SLACK_BYTES + connection->router->max_frame_bytes)
        return "incomplete messages on several connections of one site";
    auto usage = &connection->usage;
    uint64_t bytes = usage->read_bytes - usage->baseline_bytes;
    uint64_t read_count = usage->read_count - usage->baseline_read_count;
    if (!usage->has_delivered && read_count > FREE_READ_COUNT + bytes / MIN_BYTES_PER_READ)
        return "incomplete message in too many TCP segments";
    return nullptr;
}

static void update_usage(fedmq_connection_t *connection)
{
    typeof(connection->usage) *usage = &connection->usage;
    fedmq_read_counters_t counters = fedmq_read_counters_get(connection->descriptor);
    if (counters.byte_count <= usage->read_bytes ||
        fedmq_tcp_get_cookie(connection->descriptor) != connection->cookie)
        return;
    usage->read_bytes = counters.byte_count;
    usage->read_count = counters.read_count;
    /* FRAMING_BYTES is an upper bound, and the excess must not accumulate. */
    usage->delivered_bytes = FEDMQ_MIN(usage->delivered_bytes, usage->read_bytes);
    if (usage->has_delivered) {
        usage->baseline_bytes = usage->read_bytes;
        usage->baseline_read_count = usage->read_count;
        usage->has_delivered = false;
    }
}

static void scan_connections(fedmq_router_t *router, uint64_t now_ms)
{
    uint64_t large_bytes = 0;
    for (size_t i = 0; i < router->descriptor_capacity; i++) {
        fedmq_connection_t *connection = router->by_descriptor[i];
        if (!connection)
            continue;
        update_usage(connection);
        if (get_held_bytes(connection) > REDUCED_CONNECTION_BYTES)
            large_bytes += get_held_bytes(connection);
    }
    router->max_held_bytes =
        SLACK_BYTES +
        (large_bytes > ROUTER_LIMIT_BYTES ? REDUCED_CONNECTION_BYTES : router->max_frame_bytes);
    update_shared_counters(router);
    for (size_t i = 0; i < router->descriptor_capacity; i++) {
        fedmq_connection_t *connection = router->by_descriptor[i];
        if (connection && (connection->usage.is_over_limit = find_violation(connection)))
            router->has_violations = true;
    }
    router->socket.is_pending |= router->has_violations;
    router->grace_us = 0;
    router->scanned_ms = now_ms;
}

/* Thread CPU time, since on a loaded machine wall time passes while complete windows are queued. */
uint64_t fedmq_limits_get_clock_us(const fedmq_router_t *router)
{
    struct timespec cpu_time = {};
    if (router->has_violations)
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &cpu_time);
    return (uint64_t)cpu_time.tv_sec * 1000000 + (uint64_t)cpu_time.tv_nsec / 1000;
}

/* The held bytes may be complete messages in the socket's queue, so that is drained first. If it is
 * not empty within GRACE_US, the connection with the backlog is flooding it. */
void fedmq_limits_enforce(fedmq_router_t *router, uint64_t start_us)
{
    router->grace_us += fedmq_limits_get_clock_us(router) - start_us;
    if (!router->has_violations || (router->socket.is_pending && router->grace_us < GRACE_US))
        return;
    router->has_violations = false;
    update_shared_counters(router);
    for (size_t i = 0; i < router->descriptor_capacity; i++) {
        fedmq_connection_t *connection = router->by_descriptor[i];
        const char *reason =
            connection && connection->usage.is_over_limit ? find_violation(connection) : nullptr;
        if (!reason)
            continue;
        uint64_t *counter = get_shared_counter(connection);
        if (counter) /* so that the site's last connection may complete its message */
            *counter -= get_held_bytes(connection);
        fedmq_limits_close(connection, reason);
    }
}

static void close_overdue(struct fedmq_connection_queue *queue, uint64_t now_ms)
{
    while (!TAILQ_EMPTY(queue) && TAILQ_FIRST(queue)->deadline_ms <= now_ms)
        fedmq_limits_close(TAILQ_FIRST(queue), nullptr);
}

void fedmq_limits_check(fedmq_router_t *router, bool has_memory_grown, uint64_t now_ms)
{
    close_overdue(&router->unauthenticated, now_ms);
    close_overdue(&router->dropped, now_ms);
    bool is_due = now_ms >= router->scanned_ms + router->tcp_count / CONNECTIONS_SCANNED_PER_MS;
    if (!router->has_violations && (is_due || has_memory_grown))
        scan_connections(router, now_ms);
}
