/* The cohort of each round of a job that this site has helped to unmask. The record outlives the
 * process, and a restore of the broker's state. */
#pragma once

#include "common/error.h"
#include "worker/secure/cohort.h"

typedef struct {
    const char *directory; /* with JOB.json and JOB.rounds/ for each job */
    const char *job;
    uint64_t job_id, round;
} fedmq_unmask_log_t;

/* Creates `directory`, so that an unwritable directory is reported before training. */
bool fedmq_unmask_log_read(fedmq_unmask_log_t log, fedmq_cohort_t *cohort, fedmq_error_t *err);

/* Returns once `cohort` is durable. Fails if the round has another cohort. */
bool fedmq_unmask_log_write(fedmq_unmask_log_t log, const fedmq_cohort_t *cohort,
                            fedmq_error_t *err);
