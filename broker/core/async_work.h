/* Slow work on a thread pool, with a completion on the event loop. */
#pragma once

#include "broker/core/requester.h"

typedef struct fedmq_async_work fedmq_async_work_t;
typedef STAILQ_HEAD(, fedmq_async_work) fedmq_work_queue_t;
typedef bool fedmq_work_run_fn(fedmq_async_work_t *work, fedmq_error_t *err);
typedef void fedmq_work_done_fn(fedmq_async_work_t *work, const fedmq_error_t *failure);

/* The first member of a larger struct, which is freed after `done`. */
struct fedmq_async_work {
    fedmq_work_run_fn *run; /* may be nullptr */
    fedmq_work_done_fn *done;
    fedmq_requester_t *requester; /* a reference, or nullptr */
    uint64_t request;
    fedmq_name_t name;
    fedmq_snapshot_t model;    /* released after `done` */
    fedmq_host_t *host;        /* set when it is submitted */
    fedmq_job_t *job;          /* set by fedmq_job_enqueue_work */
    fedmq_broker_task_t *task; /* set by fedmq_task_bind_work; nullptr once the task is destroyed */
    /* Private */
    fedmq_work_queue_t *queue;
    fedmq_work_t work;
    fedmq_error_t error;
    bool has_failed;
    STAILQ_ENTRY(fedmq_async_work) link;
};

void *fedmq_async_work_new(size_t bytes, fedmq_work_run_fn *run, fedmq_work_done_fn *done);

/* Sets `requester`, which may be nullptr, and `request`. */
void fedmq_async_work_set_request(fedmq_async_work_t *self, fedmq_requester_t *requester,
                                  uint64_t request);

/* Runs it on host->pool. */
void fedmq_async_work_submit(fedmq_async_work_t *self, fedmq_host_t *host);

/* Runs it on host->disk_pool, after the `done` of all earlier work in `queue`. */
void fedmq_async_work_enqueue(fedmq_async_work_t *self, fedmq_host_t *host,
                              fedmq_work_queue_t *queue);
