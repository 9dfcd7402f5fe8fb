/* Runs one child process at a time, and forwards stop signals to its process group. */
#pragma once

#include "common/error.h"

/* After this call SIGINT, SIGTERM, SIGHUP and SIGQUIT do not terminate this process. The first such
 * signal is forwarded to the child; a second sends SIGKILL. */
void fedmq_child_catch_signals(void);

/* The first stop signal received, or 0. */
int fedmq_child_get_stop_signal(void);

/* An `interrupted` callback for fedmq_options_t. */
bool fedmq_child_is_stop_requested(void *user);

/* $TMPDIR, or the system default. */
const char *fedmq_get_temporary_directory(void);

/* Writes `config` to a new file of mode 0600 in `directory`. The caller frees the returned path. */
char *fedmq_child_write_config(const char *config, const char *directory, fedmq_error_t *err);

/* "FEDMQ_CONFIG=...". An oversized `config` is replaced with text that is not JSON, so that the
 * child fails rather than training with its defaults, as it would with the variable unset. */
char *fedmq_child_format_config_variable(const char *config);

/* Starts `command` without a shell, with stdin from /dev/null. Adds the NAME=value strings of the
 * null-terminated array `variables` to its environment, and frees them. */
bool fedmq_child_start(char *const *command, char *const *variables, fedmq_error_t *err);

/* As fedmq_child_start, then waits. *status is that of waitpid. */
bool fedmq_child_run(char *const *command, char *const *variables, int *status, fedmq_error_t *err);

/* Does not block. After a fatal signal, *exit_code is 128 plus the signal number. */
bool fedmq_child_has_ended(int *exit_code);
void fedmq_child_signal(int signal_number);
