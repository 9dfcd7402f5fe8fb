/* Secure aggregation in the site protocol: which tasks are accepted, and what replaces an update.
 * All functions need the connection's lock, unless stated otherwise. */
#pragma once

#include "worker/connection/client_connection.h"
#include "worker/secure/secure_client.h"
#include "worker/task_header.h"

typedef struct {
    fedmq_client_connection_t *connection;
    fedmq_secure_policy_t *policy; /* nullptr unless the site requires secure aggregation */
    char *log_directory;

    /* Of the current task */
    uint64_t job_id, round;
    fedmq_params_t *base;
    fedmq_input_t input;
    fedmq_secure_client_t *client;
    fedmq_assignment_id_t id; /* the assignment of `client` */
    uint64_t transfer;
} fedmq_secure_context_t;

/* `self` must be zeroed. Destroy it even if this fails. */
bool fedmq_secure_context_open(fedmq_secure_context_t *self, fedmq_client_connection_t *connection,
                               fedmq_error_t *err);
void fedmq_secure_context_destroy(fedmq_secure_context_t *self);

/* False if the site rejects the task, which is then reported to the broker. */
bool fedmq_secure_context_accepts_task(fedmq_secure_context_t *self,
                                       const fedmq_task_header_t *header);

/* Fails at a site with a policy, since a rank's values are not masked. */
bool fedmq_secure_context_check_collective(const fedmq_secure_context_t *self, fedmq_error_t *err);

/* Without the lock, before the user gets a secure task: copies `params`. */
bool fedmq_secure_context_begin(fedmq_secure_context_t *self, const fedmq_task_header_t *header,
                                const char *job, const fedmq_params_t *params,
                                fedmq_buffer_pool_t *buffer_pool, fedmq_error_t *err);

/* Without the lock: borrows the values and metrics of `update`. Fails as fedmq_input_measure. */
bool fedmq_secure_context_set_input(fedmq_secure_context_t *self,
                                    const fedmq_outgoing_update_t *update, const char **cause,
                                    fedmq_error_t *err);

/* Writes the fields that replace the result in an "update" message. */
void fedmq_secure_context_put_readiness(const fedmq_secure_context_t *self,
                                        fedmq_message_builder_t *message);

/* Responds to a "secure" message. `header` is of the update that awaits its ack, or nullptr. */
void fedmq_secure_context_on_request(fedmq_secure_context_t *self,
                                     const fedmq_task_header_t *header, fedmq_value_t request);

/* Call once the update has its ack. */
void fedmq_secure_context_clear_secrets(fedmq_secure_context_t *self);

void fedmq_secure_context_end_task(fedmq_secure_context_t *self);
