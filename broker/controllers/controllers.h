/* The built-in workflows, and the settings of a job that runs one. They use only fedmq.h. */
#pragma once

#include <fedmq.h>

/* Validates `settings`, a JSON object with the keys of a job file, for a broker with `leaves`. */
bool fedmq_builtin_check(const char *settings, const char *const *leaves, size_t leaf_count,
                         fedmq_error_t *err);

/* Checks that the valid `settings` can train the initial `model`. */
bool fedmq_builtin_check_model(const char *settings, fedmq_params_t *model, fedmq_error_t *err);

/* Runs the job's workflow to completion, as fedmq_controller_run does; not for a collective job.
 * `enrolled_site_count` sites can connect to the job; SIZE_MAX if that number is unknown. */
bool fedmq_builtin_run(const char *settings, const fedmq_options_t *options,
                       size_t enrolled_site_count, fedmq_error_t *err);
