/* Runs a broker, with a thread that implements --job and --exit-when-done as an admin client. */
#pragma once

#include "broker/broker.h"
#include "cli/job_file.h"

/* Runs until the supervisor, SIGINT or SIGTERM stops the broker; those signals then stay blocked.
 * `job` is zeroed if there is none. Also fails if `job` cannot start or, with `exits_when_done`, if
 * a job does not finish. */
bool fedmq_run_broker(const fedmq_broker_settings_t *settings, fedmq_job_file_t *job,
                      bool exits_when_done, fedmq_error_t *err);
