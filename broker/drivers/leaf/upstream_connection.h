/* A leaf's connection to one job of its parent: the site protocol, polled by a dedicated thread.
 * That thread signals `wakeup_fd`, and the broker's thread makes all decisions, under the lock. */
#pragma once

#include "common/wire/partial_metadata.h"
#include "worker/site_protocol.h"

/* The parent's "orders" message, which applies to the task that follows it. */
typedef struct {
    uint64_t received_ms, timeout_ms, site_timeout_ms;
    uint64_t site_count; /* that the parent expects */
    double max_weight;
    bool is_aggregated, is_metrics_only, ignores_errors;
    fedmq_error_t unsupported_feature; /* or FEDMQ_OK */
} fedmq_leaf_task_options_t;

typedef struct {
    fedmq_site_protocol_t protocol; /* first, since its hooks cast it to this struct */
    fedmq_name_t requested_job;
    atomic_bool is_open; /* the lock exists once this is set */
    atomic_bool has_events;
    atomic_bool has_ended; /* with protocol.job_result if protocol.has_job_ended, else `failure` */
    fedmq_error_t failure;

    /* Under the lock */
    bool has_joined;
    bool needs_name; /* the job is not an admin's, so only sites that name it may serve it */
    fedmq_leaf_task_options_t task_options;

    /* Private */
    const char *kit_path;
    int wakeup_fd;
    pthread_t thread;
    atomic_bool is_stop_requested;
    bool is_attached; /* the current session has received "joined" */
    unsigned state_flags;
    fedmq_site_counts_t site_counts;
    fedmq_partial_metadata_t *partial; /* of protocol.update */
} fedmq_upstream_connection_t;

/* `kit_path` must outlive the connection, `job` may be empty, and `wakeup_fd` is an eventfd. */
fedmq_upstream_connection_t *fedmq_upstream_connection_new(const char *kit_path, const char *job,
                                                           bool is_rejoining, int wakeup_fd,
                                                           fedmq_error_t *err);

/* Sends no "bye", so that the parent waits for the leaf to reconnect. */
void fedmq_upstream_connection_destroy(fedmq_upstream_connection_t **self_p);

void fedmq_upstream_connection_lock(fedmq_upstream_connection_t *self);
void fedmq_upstream_connection_unlock(fedmq_upstream_connection_t *self);

/* Under the lock. The connection takes `update` and `partial`, which is nullptr for an error. */
void fedmq_upstream_connection_set_site_counts(fedmq_upstream_connection_t *self,
                                               fedmq_site_counts_t site_counts);
void fedmq_upstream_connection_send_update(fedmq_upstream_connection_t *self,
                                           fedmq_outgoing_update_t update,
                                           fedmq_partial_metadata_t *partial);
