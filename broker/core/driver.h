/* A driver decides what a job's sites do. Each directory in broker/drivers/ defines one, as
 * fedmq_driver_DIRECTORY. A job whose workflow has a driver's name gets that driver. */
#pragma once

#include "broker/core/task.h"

struct fedmq_driver {
    const char *name;
    /* The state lives as long as the job, which can start and end several times. */
    void *(*create_state)(fedmq_job_t *job);
    void (*handle_event)(void *state, const fedmq_job_event_t *event);
    void (*destroy_state)(void *state);

    /* The rest may be nullptr. `site` is nullptr for a message from the controller. */
    bool (*handle_message)(void *state, fedmq_job_site_t *site, fedmq_value_t fields,
                           fedmq_error_t *err);
    /* For a driver without tasks: nullptr while the job waits for its sites, and otherwise the
     * phase that the status shows for `site`, which may be nullptr. */
    const char *(*get_phase)(const void *state, const fedmq_job_site_t *site);
};
