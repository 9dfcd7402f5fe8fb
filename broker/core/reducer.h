/* A reducer turns a task's updates into its result, or constrains how others do. Each file directly
 * in broker/reducers/ defines one, as fedmq_reducer_FILE. A task has all that apply to it, and the
 * core calls them by ascending `order`, except that it creates them in reverse. Members after
 * `create_state` may be nullptr. */
#pragma once

#include "broker/core/task.h"

enum { FEDMQ_MAX_REDUCERS = 8 };

typedef struct {
    const fedmq_job_site_t *site; /* may be read only if the task `has_site_messages` */
    fedmq_message_builder_t builder;
    char *config; /* from malloc, to replace the task's; initially nullptr */
} fedmq_task_message_t;

/* An "update" message for an open assignment, before any of its payload has been received. */
typedef struct {
    fedmq_value_t fields;
    fedmq_response_t *response;
    uint64_t assignment;
    bool was_unchanged; /* the site's previous update changed no value */
    /* Outputs */
    fedmq_payload_stream_t *stream; /* a reference, to receive `offer` into; or nullptr */
    fedmq_payload_t offer;
    void *deferred_state; /* if set, the ack waits for fedmq_job_site_send_deferred_ack */
} fedmq_incoming_update_t;

struct fedmq_reducer {
    unsigned order; /* unique, and below FEDMQ_MAX_REDUCERS */
    fedmq_features_t required_features, excluded_features; /* of the rules of its tasks */
    /* May change `info`, and keep it. nullptr rejects the task. */
    void *(*create_state)(fedmq_broker_task_t *task, fedmq_task_info_t *info, fedmq_error_t *err);
    void (*put_task)(void *state, fedmq_task_message_t *message);
    /* False rejects the update; with FEDMQ_SYSTEM it fails the job. */
    bool (*open_update)(void *state, fedmq_incoming_update_t *update, fedmq_error_t *err);
    /* A "secure" message from a site whose ack this task defers. */
    bool (*handle_message)(void *state, fedmq_job_site_t *site, fedmq_value_t fields,
                           fedmq_error_t *err);
    void (*handle_event)(void *state, const fedmq_job_event_t *event);
    /* The task has its quorum, and info->result holds the earlier reducers' result. Call
     * fedmq_task_complete_step once, within this call or later. */
    void (*compute_result)(void *state);
    void (*destroy_state)(void *state); /* nullptr: the state needs no cleanup */
};

/* Replaces the result's model with `model`, which it borrows, unless that is nullptr. Then runs the
 * next reducer, or ends the task. `task` may be destroyed on return. Fits fedmq_mean_fn. */
void fedmq_task_complete_step(void *task, fedmq_params_t *model, const fedmq_error_t *failure);

/* Ends and destroys the task. The result's `detail` lists the excluded sites. */
void fedmq_task_complete_failure(fedmq_broker_task_t *self, const char *cause);
void fedmq_task_complete_cancellation(fedmq_broker_task_t *self);

/* In FEDMQ_ON_TASK_CLOSING: drops the responses of these sites, and assigns them the task again. */
bool fedmq_task_reopen(fedmq_broker_task_t *self, const fedmq_site_t *targets, size_t target_count);

/* Takes the response. */
void fedmq_task_add_response(fedmq_broker_task_t *self, fedmq_response_t response);

/* Excludes a site whose response was accepted. */
void fedmq_task_retract_response(fedmq_broker_task_t *self, const fedmq_job_site_t *site,
                                 const char *cause);

/* Sets work->task until the work is done or the task is destroyed. One work item at a time. */
void fedmq_task_bind_work(fedmq_broker_task_t *self, fedmq_async_work_t *work);

/* nullptr if the reducer does not apply to the task. */
void *fedmq_task_get_reducer_state(const fedmq_broker_task_t *self, const fedmq_reducer_t *ops);

/* A number that the reducer keeps between the tasks of one run. It starts at 0. */
uint64_t *fedmq_job_get_run_value(fedmq_job_t *job, const fedmq_reducer_t *reducer);
