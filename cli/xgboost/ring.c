#include "cli/xgboost/ring.h"

#include "common/alloc.h"
#include "common/file.h"
#include "common/log.h"

#include <string.h>

/* XGBoost's own tracker sends -1 to stop a worker, which workers ignore. */
typedef enum { SIGNAL_NONE = -1, SIGNAL_RELEASE, SIGNAL_STOP } signal_t;

/* A worker's final request uses another connection, so it can arrive after error_socket closes. */
constexpr uint64_t LINGER_MS = 1000;

typedef struct {
    char *name, *task_id;
    int error_socket; /* connected to the worker's error port, or -1 */
    bool is_connected, has_shut_down;
    signal_t signal;
    uint64_t failure_deadline_ms; /* 0 until the worker closes error_socket */
} worker_t;

struct fedmq_ring {
    size_t count;
    worker_t workers[];
};

void fedmq_tracker_send_message(const fedmq_tracker_connection_t *self, char *json)
{
    uint32_t bytes = (uint32_t)strlen(json);
    send(self->descriptor, &bytes, sizeof bytes, MSG_NOSIGNAL | MSG_MORE);
    send(self->descriptor, json, bytes, MSG_NOSIGNAL);
    free(json);
}

static int compare_connections(const void *left_p, const void *right_p, void *sorts_by_task)
{
    const fedmq_tracker_connection_t *left = *(fedmq_tracker_connection_t *const *)left_p;
    const fedmq_tracker_connection_t *right = *(fedmq_tracker_connection_t *const *)right_p;
    int host_order = strcmp(left->address.host, right->address.host);
    int task_order = strcmp(left->request.task_id, right->request.task_id);
    return host_order == 0 || (*(bool *)sorts_by_task && task_order != 0) ? task_order : host_order;
}

fedmq_ring_t *fedmq_ring_new(fedmq_tracker_connection_t **connections, size_t count,
                             bool sorts_by_task)
{
    qsort_r(connections, count, sizeof *connections, compare_connections, &sorts_by_task);
    fedmq_ring_t *self = fedmq_alloc(1, sizeof *self + count * sizeof(worker_t));
    self->count = count;
    for (size_t rank = 0; rank < count; rank++) {
        const fedmq_tracker_connection_t *connection = connections[rank];
        self->workers[rank] = (worker_t){
            .name = fedmq_format("rank %zu (task \"%.100s\" at %s)", rank,
                                 connection->request.task_id, connection->address.host),
            .task_id = fedmq_strdup(connection->request.task_id),
            .error_socket = fedmq_connect(connection->peer, connection->request.error_port),
            .signal = SIGNAL_NONE};
        size_t next = (rank + 1) % count;
        fedmq_tracker_send_message(connection,
                                   fedmq_format("{\"host\":\"%s\",\"port\":%d,\"rank\":%zu}",
                                                connections[next]->address.host,
                                                connections[next]->request.port, next));
    }
    return self;
}

void fedmq_ring_destroy(fedmq_ring_t **self_p)
{
    fedmq_ring_t *self = FEDMQ_TAKE(self_p);
    for (size_t rank = 0; self && rank < self->count; rank++) {
        fedmq_close_descriptor(&self->workers[rank].error_socket);
        free(self->workers[rank].name);
        free(self->workers[rank].task_id);
    }
    free(self);
}

const char *fedmq_ring_get_worker_name(const fedmq_ring_t *self,
                                       const fedmq_tracker_connection_t *connection)
{
    size_t rank = (size_t)connection->request.rank;
    return rank < self->count &&
                   strcmp(self->workers[rank].task_id, connection->request.task_id) == 0
               ? self->workers[rank].name
               : nullptr;
}

/* If error_socket is still connecting, handle_socket_event sends the signal later. */
static void send_signal(worker_t *worker, signal_t signal)
{
    worker->signal = signal;
    if (worker->error_socket < 0 || !worker->is_connected || signal == SIGNAL_NONE)
        return;
    send(worker->error_socket, &(int32_t){signal}, sizeof(int32_t), MSG_NOSIGNAL);
    fedmq_close_descriptor(&worker->error_socket);
}

const char *fedmq_ring_release(fedmq_ring_t *self, const fedmq_tracker_connection_t *connection)
{
    worker_t *worker = &self->workers[connection->request.rank];
    worker->has_shut_down = true;
    send_signal(worker, SIGNAL_RELEASE);
    for (size_t rank = 0; rank < self->count; rank++)
        if (!self->workers[rank].has_shut_down)
            return self->workers[rank].name;
    return nullptr;
}

void fedmq_ring_stop(fedmq_ring_t *self, const fedmq_tracker_connection_t *excluded)
{
    for (size_t rank = 0; rank < self->count; rank++)
        if (!self->workers[rank].has_shut_down &&
            !(excluded && excluded->request.rank == (int)rank))
            send_signal(&self->workers[rank], SIGNAL_STOP);
}

void fedmq_ring_fill_poll_fds(const fedmq_ring_t *self, struct pollfd *poll_fds)
{
    for (const worker_t *worker = self->workers; worker < self->workers + self->count; worker++)
        *poll_fds++ =
            (struct pollfd){worker->error_socket, worker->is_connected ? POLLIN : POLLOUT, 0};
}

static void handle_socket_event(worker_t *worker, short events, uint64_t now_ms)
{
    if (worker->is_connected) {
        worker->failure_deadline_ms = now_ms + LINGER_MS;
        fedmq_close_descriptor(&worker->error_socket);
    } else if (events & (POLLERR | POLLHUP)) {
        fedmq_log(FEDMQ_LOG_WARNING, "cannot connect to the error port of %s to monitor or stop it",
                  worker->name);
        fedmq_close_descriptor(&worker->error_socket);
    } else {
        worker->is_connected = true;
        send_signal(worker, worker->signal);
    }
}

const char *fedmq_ring_process_events(fedmq_ring_t *self, const struct pollfd *poll_fds,
                                      uint64_t now_ms)
{
    const worker_t *first_failed = nullptr;
    for (size_t rank = 0; rank < self->count; rank++) {
        worker_t *worker = &self->workers[rank];
        if (poll_fds[rank].revents)
            handle_socket_event(worker, poll_fds[rank].revents, now_ms);
        if (worker->failure_deadline_ms && !worker->has_shut_down &&
            (!first_failed || worker->failure_deadline_ms < first_failed->failure_deadline_ms))
            first_failed = worker;
    }
    return first_failed && now_ms >= first_failed->failure_deadline_ms ? first_failed->name
                                                                       : nullptr;
}
