/* The roles in a Kuscia task. Each party computes them locally, and all choose the same broker. */
#pragma once

#include "cli/job_file.h"
#include "cli/kuscia/task.h"

typedef struct {
    const fedmq_kuscia_party_t *broker;
    bool is_tunnelled; /* the broker is behind a gateway that forwards only HTTP */
    bool is_broker;
    bool is_site;
    /* The minReservedMembers with which the task tolerates the same failures as the job */
    size_t min_reserved_members;
    fedmq_job_file_t job; /* the task's settings, with defaults from its parties */
} fedmq_kuscia_plan_t;

/* Unless `has_command`, the broker's party is a site only if the settings list it. Borrows `task`.
 * Close self->job even on failure. */
bool fedmq_kuscia_plan_init(fedmq_kuscia_plan_t *self, const fedmq_kuscia_task_t *task,
                            bool has_command, fedmq_error_t *err);
