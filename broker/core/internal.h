/* The core's private state, and the functions that its files share. */
#pragma once

#include "broker/core/driver.h"
#include "broker/core/reducer.h"
#include "broker/core/update_receiver.h"
#include "common/log.h"

#include <czmq.h>

struct fedmq_job {
    fedmq_job_info_t info;
    fedmq_code_t failure_code; /* for sites */
    bool is_pending;
    fedmq_work_queue_t work_queue;
    zhashx_t *sites_by_name;
    size_t site_capacity;
    uint64_t resumed_ms; /* when it continued from a checkpoint; 0 if it started at round 0 */

    fedmq_scheduler_t *scheduler; /* nullptr between runs */
    TAILQ_HEAD(, fedmq_broker_task) tasks;
    LIST_HEAD(, fedmq_broker_task) reducing_tasks; /* whose results are being computed */
    uint64_t run_values[FEDMQ_MAX_REDUCERS];
};

struct fedmq_job_site {
    fedmq_site_info_t info;
    bool has_connected, is_known_to_scheduler;
    uint64_t absent_since_ms;      /* site_timeout counts from here */
    fedmq_layout_t *cached_layout; /* of the last task on this session */

    fedmq_broker_task_t *queued_task; /* whose limiter has not sent it its assignment yet */
    TAILQ_ENTRY(fedmq_job_site) queue_link;
    uint64_t pending_response_count;
    struct fedmq_upload *upload;
    fedmq_broker_task_t *deferring_task;
    uint64_t deferred_assignment;
    struct {
        uint64_t assignment;
        char *rejection_reason;
        bool is_late, is_unchanged;
    } last_ack; /* repeated if the update is sent again */

    bool is_child;
    fedmq_site_counts_t reported_counts; /* a leaf's latest on this session */
    uint64_t awaited_count, max_seen_count;
};

struct fedmq_broker_task {
    fedmq_task_info_t info;
    TAILQ_ENTRY(fedmq_broker_task) link;
    LIST_ENTRY(fedmq_broker_task) reducing_link;
    fedmq_name_t name;
    size_t response_capacity;
    bool is_reopened, is_reducing;
    fedmq_async_work_t *bound_work;

    struct fedmq_task_reducer {
        const fedmq_reducer_t *ops;
        void *state;
    } reducers[FEDMQ_MAX_REDUCERS];
    size_t reducer_count, completed_step_count;

    struct {
        uint64_t assignment, transfer, window_bytes;
        fedmq_payload_stream_t *stream; /* nullptr if the model is inline */
        zmq_msg_t frames[2];            /* without and with the layout; empty until built */
    } message;
    struct {
        TAILQ_HEAD(, fedmq_job_site) queue;
        uint64_t assignment;
        size_t step, width, sent_count, previous_response_count;
    } limiter;
};

#define FEDMQ_FOR_EACH_REDUCER(reducer, task)                                                      \
    for (auto reducer = (task)->reducers; reducer < (task)->reducers + (task)->reducer_count;      \
         reducer++)

/* job.c. `event.job` is set by the call. */
void fedmq_job_publish(fedmq_job_t *self, fedmq_job_event_t event);
void fedmq_job_set_state(fedmq_job_t *self, fedmq_job_state_t state, const char *public_cause,
                         const char *private_text);

/* site.c */
void fedmq_job_site_publish(fedmq_job_site_t *self, fedmq_job_event_kind_t kind);
void fedmq_job_site_set_state(fedmq_job_site_t *self, fedmq_site_state_t state);
void fedmq_job_site_report_absence(fedmq_job_site_t *self);
void fedmq_job_site_withdraw_offer(const fedmq_job_site_t *self);

/* site_counts.c */
void fedmq_job_site_reset_counts(fedmq_job_site_t *self);
bool fedmq_job_site_handle_counts(fedmq_job_site_t *self, fedmq_value_t fields, fedmq_error_t *err);

/* task.c and task_result.c */
void fedmq_task_destroy(fedmq_broker_task_t *self);
void fedmq_task_close(fedmq_broker_task_t *self, fedmq_status_t status);

/* task_message.c. The model's bytes in flight are shared among `download_count` sites. */
void fedmq_task_send(fedmq_broker_task_t *self, fedmq_job_site_t *site, uint64_t assignment,
                     size_t download_count);
void fedmq_task_clear_message(fedmq_broker_task_t *self);

/* broadcast_limiter.c */
void fedmq_limiter_init(fedmq_broker_task_t *task);
void fedmq_limiter_assign(fedmq_broker_task_t *task, fedmq_job_site_t *site, uint64_t assignment);
void fedmq_limiter_advance(fedmq_broker_task_t *task);
void fedmq_limiter_tick(fedmq_broker_task_t *task);
/* True if the site was queued, and so has never received its assignment. */
bool fedmq_limiter_dequeue(fedmq_job_site_t *site);

/* response.c and metrics.c */
void fedmq_response_clear(fedmq_response_t *self);
void fedmq_task_add_missing_response(fedmq_broker_task_t *self, fedmq_job_site_t *site,
                                     fedmq_no_response_reason_t reason);
void fedmq_task_average_metrics(fedmq_task_info_t *info);

/* ack.c */
void fedmq_job_site_send_ack(const fedmq_job_site_t *self, uint64_t run, uint64_t assignment,
                             const char *rejection_reason);
bool fedmq_job_site_is_ack_deferred(const fedmq_job_site_t *self, uint64_t assignment);
void fedmq_job_site_record_ack(fedmq_job_site_t *self, uint64_t assignment,
                               const char *rejection_reason);

/* upload.c */
bool fedmq_job_site_handle_update(fedmq_job_site_t *self, fedmq_value_t fields, fedmq_error_t *err);
bool fedmq_job_site_handle_idle(fedmq_job_site_t *self, fedmq_value_t fields, fedmq_error_t *err);
void fedmq_job_site_reject_closed_upload(fedmq_job_site_t *self);
void fedmq_job_site_abandon_upload(fedmq_job_site_t *self);

/* run.c */
void fedmq_job_perform_actions(fedmq_job_t *self);
