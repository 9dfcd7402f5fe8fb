/* The driver of a leaf's job, which mirrors the parent's job of the same name. It opens each task
 * of the parent for the leaf's sites, and sends the result upstream as one partial. */
#pragma once

#include "broker/core/driver.h"
#include "broker/drivers/leaf/upstream_connection.h"

/* Attach a connection before the job starts. nullptr detaches it, and ends the job's run. */
void fedmq_leaf_job_set_upstream(fedmq_job_t *job, fedmq_upstream_connection_t *upstream);

/* True if a timeout or a change of the site counts requires fedmq_leaf_job_advance. */
bool fedmq_leaf_job_is_due(const fedmq_job_t *job);

/* Only for a running job, and under the lock of its upstream connection. */
void fedmq_leaf_job_advance(fedmq_job_t *job);
