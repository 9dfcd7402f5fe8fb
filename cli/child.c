#include "cli/child.h"

#include "common/alloc.h"
#include "common/file.h"
#include "common/log.h"
#include "common/text.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

/* Linux's MAX_ARG_STRLEN, which includes the name and the NUL. */
constexpr size_t MAX_VARIABLE_BYTES = 128 << 10;

static atomic_int stop_signal;
static atomic_int child_group;

static void forward_signal(int signal_number)
{
    int saved_errno = errno;
    bool is_first = atomic_compare_exchange_strong(&stop_signal, &(int){}, signal_number);
    pid_t group = child_group;
    if (group)
        kill(-group, is_first ? signal_number : SIGKILL);
    errno = saved_errno;
}

void fedmq_child_catch_signals(void)
{
    struct sigaction action = {.sa_handler = forward_signal, .sa_flags = SA_RESTART};
    sigaction(SIGINT, &action, nullptr);
    sigaction(SIGTERM, &action, nullptr);
    sigaction(SIGQUIT, &action, nullptr);
    if (signal(SIGHUP, SIG_IGN) != SIG_IGN) /* under nohup it stays ignored */
        sigaction(SIGHUP, &action, nullptr);
    signal(SIGCHLD, SIG_DFL); /* SIG_IGN would discard the child's exit status */
}

int fedmq_child_get_stop_signal(void)
{
    return stop_signal;
}

bool fedmq_child_is_stop_requested(void *)
{
    return stop_signal != 0;
}

const char *fedmq_get_temporary_directory(void)
{
    return fedmq_get_variable("TMPDIR") ?: P_tmpdir;
}

char *fedmq_child_write_config(const char *config, const char *directory, fedmq_error_t *err)
{
    FEDMQ_AUTO_FREE char *path = fedmq_format("%s/fedmq-config-XXXXXX.json", directory);
    fedmq_atomic_file_t file = {path, .fd = mkostemps(path, sizeof ".json" - 1, O_CLOEXEC)};
    if (file.fd < 0)
        return fedmq_fail_errno_null(err, "cannot create %s; TMPDIR can name another directory",
                                     path);
    bool ok = fedmq_atomic_file_write(&file, 0, config, strlen(config), err);
    if (close(file.fd) != 0 && ok)
        ok = fedmq_fail_errno(err, "cannot write %s", path);
    if (!ok)
        unlink(path);
    return ok ? FEDMQ_TAKE(&path) : nullptr;
}

char *fedmq_child_format_config_variable(const char *config)
{
    if (sizeof "FEDMQ_CONFIG=" + strlen(config) <= MAX_VARIABLE_BYTES)
        return fedmq_format("FEDMQ_CONFIG=%s", config);
    char *variable =
        fedmq_format("FEDMQ_CONFIG=the config has %zu bytes, too many for an environment "
                     "variable: read the file that FEDMQ_CONFIG_FILE names",
                     strlen(config));
    fedmq_log(FEDMQ_LOG_WARNING, "FEDMQ_CONFIG: %s", strchr(variable, '=') + 1);
    return variable;
}

static size_t count_strings(char *const *strings)
{
    size_t count = 0;
    while (strings[count])
        count++;
    return count;
}

static bool is_overridden(const char *variable, char *const *variables)
{
    size_t name_bytes = strcspn(variable, "=") + 1;
    while (*variables && strncmp(*variables, variable, name_bytes) != 0)
        variables++;
    return *variables != nullptr;
}

/* setenv would race with the library's threads, which may read the environment. */
static char **merge_environment(char *const *variables)
{
    size_t count = count_strings(variables);
    char **merged = fedmq_alloc(count + count_strings(environ) + 1, sizeof *merged);
    memcpy(merged, variables, count * sizeof *merged);
    for (char **inherited = environ; *inherited; inherited++)
        if (!is_overridden(*inherited, variables))
            merged[count++] = *inherited;
    return merged;
}

/* A new process group lets one signal reach the child and its descendants. */
static int spawn_child(pid_t *child, char *const *command, char *const *environment)
{
    sigset_t default_signals;
    sigemptyset(&default_signals);
    sigaddset(&default_signals, SIGPIPE);
    sigaddset(&default_signals, SIGXFSZ);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGDEF);
    posix_spawnattr_setsigdefault(&attributes, &default_signals);
    posix_spawn_file_actions_t file_actions;
    posix_spawn_file_actions_init(&file_actions);
    posix_spawn_file_actions_addopen(&file_actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    int code = posix_spawnp(child, command[0], &file_actions, &attributes, command, environment);
    posix_spawn_file_actions_destroy(&file_actions);
    posix_spawnattr_destroy(&attributes);
    return code;
}

bool fedmq_child_start(char *const *command, char *const *variables, fedmq_error_t *err)
{
    FEDMQ_AUTO_FREE char **environment = merge_environment(variables);
    pid_t child;
    int code = spawn_child(&child, command, environment);
    while (*variables)
        free(*variables++);
    errno = code;
    if (code != 0)
        return fedmq_fail_errno(err, "cannot run %s", command[0]);
    child_group = child;
    if (stop_signal) /* the signal arrived before child_group was set */
        kill(-child, stop_signal);
    return true;
}

bool fedmq_child_has_ended(int *exit_code)
{
    int status;
    if (waitpid(child_group, &status, WNOHANG) <= 0)
        return false;
    child_group = 0;
    *exit_code = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    return true;
}

void fedmq_child_signal(int signal_number)
{
    if (child_group)
        kill(-child_group, signal_number);
}

bool fedmq_child_run(char *const *command, char *const *variables, int *status, fedmq_error_t *err)
{
    if (!fedmq_child_start(command, variables, err))
        return false;
    pid_t child = child_group;
    pid_t ended = TEMP_FAILURE_RETRY(waitpid(child, status, 0));
    child_group = 0;
    return ended == child || fedmq_fail_errno(err, "cannot wait for %s", command[0]);
}
