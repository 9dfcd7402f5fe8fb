/* A job, from its submission to its deletion. Its start and end are reported only once its record
 * is durable. A run is the time for which one controller's session, or one upstream connection,
 * drives it; the run's tasks end with it. */
#pragma once

#include "broker/core/async_work.h"
#include "common/wire/name_set.h"

typedef struct fedmq_driver fedmq_driver_t;

typedef enum {
    FEDMQ_JOB_SUBMITTING, /* its initial models are being written */
    FEDMQ_JOB_OPENING,    /* its record is being written */
    FEDMQ_JOB_RUNNING,
    FEDMQ_JOB_ENDING,   /* until the next fedmq_job_advance */
    FEDMQ_JOB_FLUSHING, /* its last models are being written */
    FEDMQ_JOB_CLOSING,  /* its final record is being written */
    FEDMQ_JOB_ENDED,
    FEDMQ_JOB_DELETING,
    FEDMQ_JOB_DELETED,
} fedmq_job_lifecycle_t;

typedef struct {
    fedmq_host_t *host;
    void *owner; /* the host's */
    const fedmq_driver_t *driver;
    void *driver_state;
    fedmq_job_record_t record;
    fedmq_job_lifecycle_t lifecycle;
    double durable_rho; /* record.privacy.rho as it is on disk */
    uint64_t round;
    fedmq_name_set_t
        model_names;          /* the complete model's tensors, of which a task may have a part */
    fedmq_job_site_t **sites; /* by index */
    size_t site_count;

    uint64_t run;                  /* random; 0 between runs */
    fedmq_requester_t *controller; /* nullptr unless a controller drives the run */
    bool has_opened_task;          /* in this run */
    bool has_private_tasks;
} fedmq_job_info_t;

/* Takes the record's strings. `lifecycle` is SUBMITTING, OPENING or ENDED. */
fedmq_job_t *fedmq_job_new(fedmq_host_t *host, fedmq_job_record_t record,
                           fedmq_job_lifecycle_t lifecycle, const fedmq_driver_t *driver,
                           void *owner);
void fedmq_job_destroy(fedmq_job_t **self_p);
const fedmq_job_info_t *fedmq_job_get_info(const fedmq_job_t *self);

/* For a job whose durable record says "running". */
void fedmq_job_start(fedmq_job_t *self);

/* Saves an ended job's record as running, starts it, and replies to `requester` unless nullptr. */
void fedmq_job_open(fedmq_job_t *self, fedmq_requester_t *requester, uint64_t request);

/* The first of these calls counts, except that a finishing job can still fail. Sites get `reason`,
 * `code` and `public_cause`, but not `private_text`. `reason` and `private_text` may be nullptr. */
void fedmq_job_end(fedmq_job_t *self, fedmq_job_state_t state, const char *reason);
void fedmq_job_fail(fedmq_job_t *self, fedmq_code_t code, const char *public_cause,
                    const char *private_text);

/* nullptr if the job finished; otherwise fills and returns `error`. */
const fedmq_error_t *fedmq_job_get_failure(const fedmq_job_t *self, bool is_for_site,
                                           fedmq_error_t *error);

/* Only among SUBMITTING or ENDED, DELETING and DELETED, which the host manages. */
void fedmq_job_set_lifecycle(fedmq_job_t *self, fedmq_job_lifecycle_t lifecycle);
void fedmq_job_set_round(fedmq_job_t *self, uint64_t round);
void fedmq_job_set_owner_name(fedmq_job_t *self, const char *name);
void fedmq_job_set_model_names(fedmq_job_t *self, fedmq_name_set_t names); /* takes `names` */

/* Sets record.privacy, and returns the enqueued write of the record. `done` may be nullptr. */
fedmq_async_work_t *fedmq_job_save_privacy_spend(fedmq_job_t *self, double rho, double delta,
                                                 fedmq_work_done_fn *done);

/* The job's disk work runs in order, and the job outlives it. */
void fedmq_job_enqueue_work(fedmq_job_t *self, fedmq_async_work_t *work);
bool fedmq_job_has_queued_work(const fedmq_job_t *self);

/* `controller` may be nullptr, and must outlive the run. */
void fedmq_job_begin_run(fedmq_job_t *self, fedmq_requester_t *controller);
void fedmq_job_end_run(fedmq_job_t *self);

/* For a running job. `site` is nullptr for a message from the controller. */
bool fedmq_job_handle_message(fedmq_job_t *self, fedmq_job_site_t *site, fedmq_value_t fields,
                              fedmq_error_t *err);

/* Requests a call of fedmq_job_advance, which performs the actions that events have caused. */
void fedmq_job_schedule(fedmq_job_t *self);
void fedmq_job_advance(fedmq_job_t *self);

/* Fires timeouts. Call it every few tens of milliseconds. */
void fedmq_job_tick(fedmq_job_t *self);
