#include "cli/xgboost/tracker.h"

#include "cli/xgboost/ring.h"
#include "common/alloc.h"
#include "common/clock.h"
#include "common/log.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum {
    POLL_TIMEOUT_MS = 100,
    REQUEST_TIMEOUT_MS = 30000,
    MAX_EXTRA_CONNECTIONS = 256, /* beyond this, the oldest without a start request is closed */
    ACCEPTS_PER_ITERATION = 64,
};

constexpr uint64_t NEVER = UINT64_MAX;

typedef struct {
    fedmq_tracker_settings_t settings;
    int listener;
    fedmq_tracker_connection_t *connections; /* oldest first */
    size_t connection_count, capacity;
    fedmq_ring_t *ring; /* the latest, or nullptr */
    bool is_running;    /* the ring has had no error */
    bool is_finished;
    uint64_t now_ms, deadline_ms;
    fedmq_error_t timeout_error; /* reported at deadline_ms */
} tracker_t;

static bool is_waiting_to_start(const fedmq_tracker_connection_t *connection)
{
    return connection->descriptor >= 0 && connection->request.kind == FEDMQ_TRACKER_REQUEST_START;
}

static void close_connection(fedmq_tracker_connection_t *connection)
{
    close(connection->descriptor);
    connection->descriptor = -1;
    fedmq_tracker_request_clear(&connection->request);
}

/* Takes ownership of `cause`. */
static void abort_ring(tracker_t *self, const fedmq_tracker_connection_t *reporter, char *cause)
{
    fedmq_log(FEDMQ_LOG_ERROR, "%s", cause);
    fedmq_log(FEDMQ_LOG_INFO, "stopping the workers, and waiting for %zu to start again",
              self->settings.worker_count);
    fedmq_ring_stop(self->ring, reporter);
    self->is_running = false;
    self->deadline_ms = self->now_ms + self->settings.timeout_ms;
    fedmq_fail(&self->timeout_error, FEDMQ_JOB_FAILED, "the workers did not start again after %s",
               cause);
    free(cause);
}

static void form_ring(tracker_t *self)
{
    FEDMQ_AUTO_FREE fedmq_tracker_connection_t **ready =
        fedmq_alloc(self->connection_count, sizeof *ready);
    size_t count = 0;
    for (size_t i = 0; i < self->connection_count; i++)
        if (is_waiting_to_start(&self->connections[i]))
            ready[count++] = &self->connections[i];
    if (count == self->settings.worker_count) {
        fedmq_ring_destroy(&self->ring);
        self->ring = fedmq_ring_new(ready, count, self->settings.sorts_by_task);
        self->is_running = true;
        self->deadline_ms = NEVER;
        fedmq_log(FEDMQ_LOG_INFO, "all %zu workers have started", count);
        while (count > 0)
            close_connection(ready[--count]);
    }
}

static void on_start(tracker_t *self, fedmq_tracker_connection_t *connection)
{
    const char *task_id = connection->request.task_id, *host = connection->address.host;
    if (self->is_running)
        abort_ring(self, nullptr,
                   fedmq_format("task \"%s\" at %s started while others ran", task_id, host));
    fedmq_log(FEDMQ_LOG_INFO, "task \"%s\" at %s is ready", task_id, host);
    connection->deadline_ms = NEVER;
    fedmq_tracker_send_message(connection,
                               fedmq_format("{\"world_size\":%zu}", self->settings.worker_count));
    form_ring(self);
}

static const char *get_running_name(const tracker_t *self,
                                    const fedmq_tracker_connection_t *connection)
{
    return self->is_running ? fedmq_ring_get_worker_name(self->ring, connection) : nullptr;
}

static void print_lines(char *text)
{
    for (char *line; text && *text && (line = strsep(&text, "\n"));)
        puts(fedmq_sanitize_text(line));
    fflush(stdout);
}

static void on_command(tracker_t *self, fedmq_tracker_connection_t *connection)
{
    const fedmq_tracker_request_t *request = &connection->request;
    const char *name = get_running_name(self, connection);
    if (request->kind == FEDMQ_TRACKER_REQUEST_START) {
        on_start(self, connection);
    } else if (request->kind != FEDMQ_TRACKER_REQUEST_SHUTDOWN) {
        if (request->kind == FEDMQ_TRACKER_REQUEST_PRINT)
            print_lines(request->text);
        else if (name)
            abort_ring(self, connection,
                       fedmq_format("%s failed: %.*s", name, (int)strcspn(request->text, "\n"),
                                    request->text));
        close_connection(connection);
    }
}

/* A worker that shuts down needs its error port until it has closed this connection. */
static void on_disconnect(tracker_t *self, fedmq_tracker_connection_t *connection)
{
    if (connection->request.kind == FEDMQ_TRACKER_REQUEST_SHUTDOWN &&
        get_running_name(self, connection)) {
        const char *remaining = fedmq_ring_release(self->ring, connection);
        self->is_finished = !remaining;
        self->deadline_ms = self->now_ms + self->settings.timeout_ms;
        if (remaining)
            fedmq_fail(&self->timeout_error, FEDMQ_TIMED_OUT,
                       "%s did not shut down with the others", remaining);
    } else if (is_waiting_to_start(connection)) {
        fedmq_log(FEDMQ_LOG_WARNING, "task \"%s\" at %s disconnected before the start",
                  connection->request.task_id, connection->address.host);
    }
    close_connection(connection);
}

static void read_request(tracker_t *self, fedmq_tracker_connection_t *connection)
{
    char bytes[16384];
    ssize_t count = read(connection->descriptor, bytes, sizeof bytes);
    bool had_command = connection->request.kind != FEDMQ_TRACKER_REQUEST_INCOMPLETE;
    fedmq_error_t err;
    if (count == 0 || (count < 0 && errno != EAGAIN)) {
        on_disconnect(self, connection);
    } else if (count > 0 &&
               !fedmq_tracker_request_read(&connection->request, bytes, (size_t)count, &err)) {
        fedmq_log_rate_limited(FEDMQ_LOG_WARNING, "closed a connection from %s: %s",
                               connection->address.host, err.text);
        close_connection(connection);
    } else if (!had_command && connection->request.kind != FEDMQ_TRACKER_REQUEST_INCOMPLETE) {
        on_command(self, connection);
    }
}

static void remove_closed_connections(tracker_t *self)
{
    size_t open_count = 0;
    for (size_t i = 0; i < self->connection_count; i++)
        if (self->connections[i].descriptor >= 0)
            self->connections[open_count++] = self->connections[i];
    self->connection_count = open_count;
}

static void evict_oldest_connection(tracker_t *self)
{
    fedmq_tracker_connection_t *oldest = self->connections;
    while (is_waiting_to_start(oldest))
        oldest++;
    on_disconnect(self, oldest);
    remove_closed_connections(self);
}

static void accept_connections(tracker_t *self)
{
    fedmq_tracker_connection_t connection = {.deadline_ms = self->now_ms + REQUEST_TIMEOUT_MS};
    for (size_t i = 0;
         i < ACCEPTS_PER_ITERATION &&
         (connection.descriptor = fedmq_accept(self->listener, &connection.peer)) >= 0;
         i++) {
        if (self->connection_count == self->capacity)
            evict_oldest_connection(self);
        connection.address = fedmq_peer_get_address(&connection.peer);
        send(connection.descriptor, &(int32_t){FEDMQ_TRACKER_MAGIC}, sizeof(int32_t), MSG_NOSIGNAL);
        self->connections[self->connection_count++] = connection;
    }
}

/* `poll_fds` has entries for the connections, the listener and the ring. */
static void run_iteration(tracker_t *self, struct pollfd *poll_fds)
{
    size_t count = self->connection_count;
    for (size_t i = 0; i < count; i++)
        poll_fds[i] = (struct pollfd){self->connections[i].descriptor, POLLIN, 0};
    poll_fds[count] = (struct pollfd){self->listener, POLLIN, 0};
    if (self->ring)
        fedmq_ring_fill_poll_fds(self->ring, poll_fds + count + 1);
    poll(poll_fds, count + 1 + (self->ring ? self->settings.worker_count : 0), POLL_TIMEOUT_MS);
    self->now_ms = fedmq_get_time_ms();

    const char *failed_worker =
        self->ring ? fedmq_ring_process_events(self->ring, poll_fds + count + 1, self->now_ms)
                   : nullptr;
    if (failed_worker && self->is_running)
        abort_ring(self, nullptr, fedmq_format("%s died", failed_worker));
    for (size_t i = 0; i < count; i++) {
        fedmq_tracker_connection_t *connection = &self->connections[i];
        if (connection->descriptor >= 0 && poll_fds[i].revents)
            read_request(self, connection);
        if (connection->descriptor >= 0 && self->now_ms >= connection->deadline_ms)
            on_disconnect(self, connection);
    }
    remove_closed_connections(self);
    accept_connections(self);
}

bool fedmq_tracker_run(int listener, const fedmq_tracker_settings_t *settings, fedmq_error_t *err)
{
    tracker_t self = {.settings = *settings,
                      .listener = listener,
                      .capacity = settings->worker_count + MAX_EXTRA_CONNECTIONS,
                      .deadline_ms = fedmq_get_time_ms() + settings->timeout_ms};
    self.connections = fedmq_alloc(self.capacity, sizeof *self.connections);
    fedmq_fail(&self.timeout_error, FEDMQ_TIMED_OUT, "fewer than %zu workers started in time",
               settings->worker_count);
    struct pollfd *poll_fds =
        fedmq_alloc(self.capacity + 1 + settings->worker_count, sizeof *poll_fds);
    while (!self.is_finished && self.now_ms < self.deadline_ms &&
           !settings->is_interrupted(nullptr))
        run_iteration(&self, poll_fds);

    *err = self.timeout_error;
    if (settings->is_interrupted(nullptr))
        fedmq_fail(err, FEDMQ_INTERRUPTED, "stopped by a signal");
    if (self.is_running)
        fedmq_ring_stop(self.ring, nullptr);
    fedmq_ring_destroy(&self.ring);
    for (size_t i = 0; i < self.connection_count; i++)
        close_connection(&self.connections[i]);
    free(self.connections);
    free(poll_fds);
    return self.is_finished;
}
