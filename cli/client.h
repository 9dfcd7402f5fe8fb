/* Shared by the commands that connect to a broker. */
#pragma once

#include "cli/command.h"
#include "cli/progress.h"

#define FEDMQ_KIT_OPTION                                                                           \
    {"kit", "KIT", "the kit to connect with", .variable = "FEDMQ_KIT", .is_required = true}
#define FEDMQ_JOB_OPTION {"job", "JOB", .help = "the job, if the broker has several"}

/* Options that use --kit, log to stderr and show transfers on `progress`. */
fedmq_options_t fedmq_make_client_options(const fedmq_arguments_t *arguments,
                                          fedmq_progress_t *progress);

/* Connects with --kit, calls `action` and disconnects. */
bool fedmq_run_as_admin(const fedmq_arguments_t *arguments, fedmq_admin_fn *action, void *user,
                        fedmq_error_t *err);

/* Runs `command` for each task, until the job ends or a stop signal arrives. `options` must come
 * from fedmq_make_client_options. */
bool fedmq_run_worker(fedmq_options_t options, char *const *command, fedmq_error_t *err);

/* Runs `command` for `task`. True if the worker can continue, even if the command failed or its
 * result was rejected. A stop signal leaves the task open, and fails with FEDMQ_INTERRUPTED. */
bool fedmq_run_task_command(char *const *command, const char *site, fedmq_task_t *task,
                            fedmq_error_t *err);
