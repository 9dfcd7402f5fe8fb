/* A controller's internals: one run of a flow, over one connection. */
#pragma once

#include "worker/rpc_client.h"

#include <stdatomic.h>

typedef STAILQ_HEAD(, fedmq_received_message) fedmq_message_queue_t;

typedef struct {
    fedmq_name_t name;
    bool is_leaf;
    size_t connected_count, disconnected_count; /* disconnected sites are still waited for */
} fedmq_site_entry_t;

struct fedmq_controller {
    fedmq_rpc_client_t rpc;
    fedmq_flow_t flow;
    atomic_size_t reference_count; /* models and pending tasks can outlive the run */
    bool is_attached, has_finished;

    /* sites.c */
    fedmq_site_entry_t *sites; /* sorted by name */
    size_t site_count, site_capacity, connected_count;

    /* handles.c: lock-free, since a garbage collector may release a model under the lock */
    _Atomic(fedmq_model_t *) released;

    /* pending.c */
    void *open_tasks; /* a tsearch tree */
    uint64_t last_task_id;

    /* callbacks.c */
    fedmq_message_queue_t callback_queue;
    pthread_t callback_thread;
    bool has_callback_thread;
};

struct fedmq_model {
    fedmq_controller_t *controller;
    atomic_size_t reference_count;
    uint64_t handle, round;
    size_t tensor_count;
    char *metadata;
    fedmq_model_t *next_released;
};

struct fedmq_pending {
    uint64_t task; /* first: the key of the tree */
    fedmq_controller_t *controller;
    atomic_size_t reference_count;
    fedmq_name_t name;
    void (*on_result)(const fedmq_result_t *result, void *user);
    void (*on_done)(void *user);
    void *user;
    bool is_acknowledged; /* the broker has confirmed or rejected the task */
    bool is_done;
    fedmq_message_queue_t pages; /* results that do not fit into the "done" message */
    fedmq_outcome_t *outcome;
    fedmq_error_t failure; /* the reason that `outcome` is nullptr */
};

static inline bool fedmq_controller_subscribes_to(const fedmq_controller_t *self,
                                                  fedmq_event_kind_t kind)
{
    return self->flow.on_event && (self->flow.events & 1U << kind);
}

static inline fedmq_client_connection_t *fedmq_controller_lock(fedmq_controller_t *self,
                                                               fedmq_error_t *err)
{
    return fedmq_client_connection_lock(&self->rpc.connection, err);
}

/* Without the lock. */
void fedmq_controller_emit(fedmq_controller_t *self, fedmq_event_t *event);

/* Rejects nullptr, and a handle from another run. */
bool fedmq_model_check(const fedmq_controller_t *self, const fedmq_model_t *model,
                       fedmq_error_t *err);

/* All functions below run under the lock. */

void fedmq_sites_on_change(fedmq_controller_t *self, fedmq_value_t fields);

/* Frees the released handles, and lists them in `builder` unless that is nullptr. */
void fedmq_models_collect(fedmq_controller_t *self, fedmq_message_builder_t *builder);

/* nullptr if `description` is absent. */
fedmq_model_t *fedmq_model_read(fedmq_controller_t *self, fedmq_value_t description);

/* The result's strings point into the message. The caller releases its `model`. */
fedmq_result_t fedmq_result_read(fedmq_controller_t *self, fedmq_value_t fields);

/* Takes ownership of *message_p, a "done" message, and of the messages in `pages`. */
fedmq_outcome_t *fedmq_outcome_read(fedmq_controller_t *self, fedmq_received_message_t **message_p,
                                    fedmq_message_queue_t *pages);
void fedmq_message_queue_clear(fedmq_message_queue_t *self);

/* The open task that `fields` names, or nullptr. */
fedmq_pending_t *fedmq_pending_find(fedmq_controller_t *self, fedmq_value_t fields);

/* Completes the task with a "done" message, which it may take. With a nullptr `message_p`, the task
 * gets the connection's failure. */
void fedmq_pending_complete(fedmq_pending_t *self, fedmq_received_message_t **message_p);

/* Starts `callback_thread`, unless it is running. */
bool fedmq_callbacks_start(fedmq_controller_t *self, fedmq_error_t *err);
bool fedmq_is_callback_thread(const fedmq_controller_t *self);

/* Handles a message about a task: "started", "review", "result", "page" or "done". */
void fedmq_callbacks_post(fedmq_controller_t *self, fedmq_received_message_t **message_p);

/* Without the lock, once the connection is closed: joins the thread and completes open tasks. */
void fedmq_callbacks_finish(fedmq_controller_t *self);
