/* The workers to which the tracker has assigned ranks.
 *
 * Workers send no heartbeat, but each waits for one signal on an error port. The ring connects to
 * that port immediately and delays the signal: if the connection closes, the worker has died. */
#pragma once

#include "cli/xgboost/listener.h"
#include "cli/xgboost/tracker_request.h"

#include <poll.h>

/* One connection to the tracker. */
typedef struct {
    int descriptor; /* -1 once closed */
    fedmq_peer_t peer;
    fedmq_address_t address;
    uint64_t deadline_ms;
    fedmq_tracker_request_t request;
} fedmq_tracker_connection_t;

/* Sends and frees `json`. Messages are few and short, so they always fit the socket buffer. */
void fedmq_tracker_send_message(const fedmq_tracker_connection_t *self, char *json);

typedef struct fedmq_ring fedmq_ring_t;

/* Sorts `connections`, which all have a start request, and sends each worker its successor. */
fedmq_ring_t *fedmq_ring_new(fedmq_tracker_connection_t **connections, size_t count,
                             bool sorts_by_task);
void fedmq_ring_destroy(fedmq_ring_t **self_p);

/* As in: rank 2 (task "b" at 10.0.0.5). nullptr if the request's rank and task_id do not match. */
const char *fedmq_ring_get_worker_name(const fedmq_ring_t *self,
                                       const fedmq_tracker_connection_t *connection);

/* Records the shutdown of a named worker. Returns a remaining worker's name, or nullptr. */
const char *fedmq_ring_release(fedmq_ring_t *self, const fedmq_tracker_connection_t *connection);

/* Makes every worker exit, except `excluded`, which may be nullptr. */
void fedmq_ring_stop(fedmq_ring_t *self, const fedmq_tracker_connection_t *excluded);

/* Fills one entry per worker. */
void fedmq_ring_fill_poll_fds(const fedmq_ring_t *self, struct pollfd *poll_fds);

/* Handles the entries after poll. Returns the name of a worker that has died, or nullptr. */
const char *fedmq_ring_process_events(fedmq_ring_t *self, const struct pollfd *poll_fds,
                                      uint64_t now_ms);
