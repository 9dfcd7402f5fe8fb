/* A site's side of the protocol. It handles messages and never blocks; worker.c waits for its
 * state. All functions need the connection's lock. */
#pragma once

#include "worker/connection/client_connection.h"
#include "worker/rank.h"
#include "worker/secure/secure_context.h"
#include "worker/task_header.h"

/* A task that has not been returned to the user yet. */
typedef struct {
    fedmq_task_header_t *task_header;
    fedmq_payload_t offer;
    fedmq_params_t *params; /* for a large task, nullptr until requested */
    bool is_offered;        /* on this connection */
    bool is_requested;      /* on this connection */
} fedmq_incoming_task_t;

typedef enum {
    FEDMQ_SITE_PROTOCOL_IDLE,
    FEDMQ_SITE_PROTOCOL_WORKING, /* the user has the task */
    FEDMQ_SITE_PROTOCOL_SENDING, /* `update` awaits its ack */
    FEDMQ_SITE_PROTOCOL_ACKED,   /* `update` is kept */
} fedmq_site_protocol_state_t;

/* A leaf's extensions to the protocol. */
typedef struct {
    void (*put_hello)(void *protocol, fedmq_message_builder_t *hello);
    void (*put_update)(void *protocol, fedmq_message_builder_t *message);
    void (*on_message)(void *protocol, fedmq_message_t *message); /* runs first */
} fedmq_site_protocol_hooks_t;

typedef struct {
    fedmq_client_connection_t connection;
    const fedmq_site_protocol_hooks_t *hooks; /* nullptr for a site */
    fedmq_buffer_pool_t *buffer_pool;
    fedmq_layout_t *cached_layout; /* of this connection's last task */
    fedmq_incoming_task_t incoming;

    fedmq_site_protocol_state_t state;
    fedmq_task_header_t *task_header; /* unless idle */
    bool is_withdrawn;
    fedmq_outgoing_update_t update; /* kept until the next task, for a repeated request */
    fedmq_error_t ack;
    bool is_late, is_unchanged; /* the flags of `ack` */
    fedmq_secure_context_t secure;

    fedmq_rank_t rank; /* in a collective job, which has no tasks */

    char wait_message[sizeof(fedmq_error_t){}.text]; /* of the last "waiting" message */
    bool is_job_unnamed;                             /* if so, only an admin's job may be joined */
    bool has_joined;
    bool has_job_ended;
    fedmq_error_t job_result; /* FEDMQ_OK if the job finished */
} fedmq_site_protocol_t;

/* `self` must be zeroed, except for `hooks` and `has_joined`. Destroy it even if this fails. */
bool fedmq_site_protocol_open(fedmq_site_protocol_t *self, const fedmq_options_t *options,
                              fedmq_error_t *err);
void fedmq_site_protocol_destroy(fedmq_site_protocol_t *self);

/* True if a task is complete or no task will follow. Starts a pending download. */
bool fedmq_site_protocol_advance(fedmq_site_protocol_t *self);

/* Makes `incoming` the current task, and returns its values. nullptr if there is no such task. */
fedmq_params_t *fedmq_site_protocol_take_task(fedmq_site_protocol_t *self);

/* Takes ownership of `update`, the result of the current task, and sends it. */
void fedmq_site_protocol_send_update(fedmq_site_protocol_t *self, fedmq_outgoing_update_t update);
