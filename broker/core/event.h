/* What the core reports. An event goes to the reducers of its task, if it has one, then to the
 * job's driver, then to the host. Handlers may call the core: whatever would free an object is
 * deferred to fedmq_job_advance. */
#pragma once

#include "common/payload/stream.h"

typedef struct fedmq_job fedmq_job_t;
typedef struct fedmq_job_site fedmq_job_site_t;
typedef struct fedmq_broker_task fedmq_broker_task_t;
typedef struct fedmq_response fedmq_response_t;

typedef enum {
    FEDMQ_ON_JOB_PENDING,  /* the host must call fedmq_job_advance before it sleeps */
    FEDMQ_ON_JOB_STARTED,  /* the host gets this one before the driver */
    FEDMQ_ON_JOB_ENDING,   /* work that is enqueued now completes before the job ends */
    FEDMQ_ON_JOB_ENDED,    /* the final record is durable */
    FEDMQ_ON_RECORD_SAVED, /* `durable_rho` may have changed */
    FEDMQ_ON_RUN_STARTED,
    FEDMQ_ON_RUN_ENDED,

    /* Of a running job. First each reducer whose compute_result is pending gets one of its own,
     * with `task`, in which it may complete or fail that task. */
    FEDMQ_ON_ADVANCE,
    FEDMQ_ON_TICK, /* once with each task of a running job, and then once without a task */

    /* With `site`. The connection events also have the task that defers the site's ack, if any. */
    FEDMQ_ON_SITE_ADDED,
    FEDMQ_ON_SITE_CONNECTED,
    FEDMQ_ON_SITE_DISCONNECTED,
    FEDMQ_ON_SITE_REVOKED,
    FEDMQ_ON_SITE_REJECTED,      /* the host must end its session with `error` */
    FEDMQ_ON_SITE_STATE_CHANGED, /* its connection state or its site counts */
    FEDMQ_ON_SITE_PHASE_CHANGED, /* its assignment, download or upload */

    /* With `task` */
    FEDMQ_ON_TASK_OPENED,
    FEDMQ_ON_TASK_ASSIGNED,    /* to `site`, whose task message is sent next */
    FEDMQ_ON_TASK_CLOSING,     /* the last chance to retract responses or to reopen the task */
    FEDMQ_ON_TASK_CANCELLED,   /* while its result is being computed */
    FEDMQ_ON_TASK_ENDED,       /* with its result; it is destroyed next */
    FEDMQ_ON_TASK_INTERRUPTED, /* by the end of its run; it is destroyed next */

    /* With `task`, `site` and `response`; the first three also with an optional `stream` */
    FEDMQ_ON_UPDATE_RECEIVED, /* complete and valid, but not counted yet */
    FEDMQ_ON_UPDATE_REVIEW,   /* the driver must call fedmq_job_site_complete_review */
    FEDMQ_ON_UPDATE_ACCEPTED,
    FEDMQ_ON_RESPONSE_RECEIVED, /* reducers may edit it; `task` is nullptr if that has ended */
    FEDMQ_ON_RESPONSE_RECORDED, /* or retracted; `response` is a temporary copy */
} fedmq_job_event_kind_t;

typedef struct {
    fedmq_job_event_kind_t kind;
    fedmq_job_t *job;
    fedmq_job_site_t *site;
    fedmq_broker_task_t *task;
    fedmq_response_t *response;
    fedmq_payload_stream_t *stream;
    const fedmq_error_t *error;
} fedmq_job_event_t;
