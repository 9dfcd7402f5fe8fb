#include "cli/xgboost/tracker.h"
#include "cli/child.h"
#include "cli/command.h"
#include "cli/xgboost/listener.h"
#include "common/alloc.h"
#include "common/log.h"
#include "common/resources.h"

#include <string.h>
#include <unistd.h>

constexpr uint64_t DEFAULT_TIMEOUT_MS = 30 * 60 * 1000ULL;

static const fedmq_key_t option_keys[] = {
    {"workers", offsetof(fedmq_tracker_settings_t, worker_count), FEDMQ_KIND_COUNT, .min = 1,
     .max = FEDMQ_MAX_TRACKED_WORKERS},
    {"timeout", offsetof(fedmq_tracker_settings_t, timeout_ms), FEDMQ_KIND_DURATION, .min = 1},
};

static bool run_command(const fedmq_arguments_t *arguments, fedmq_error_t *err)
{
    const char *order = fedmq_get_option(arguments, "sort-by");
    fedmq_tracker_settings_t settings = {.sorts_by_task = order && strcmp(order, "task") == 0,
                                         .timeout_ms = DEFAULT_TIMEOUT_MS,
                                         .is_interrupted = fedmq_child_is_stop_requested};
    if (order && !settings.sorts_by_task && strcmp(order, "host") != 0)
        return fedmq_fail(err, FEDMQ_USAGE, "--sort-by must be host or task, not \"%s\"", order);
    fedmq_address_t address;
    if (!fedmq_read_typed_options(arguments, option_keys, FEDMQ_COUNT(option_keys), &settings,
                                  err) ||
        !fedmq_read_listen_option(arguments, &address, err))
        return false;

    fedmq_raise_descriptor_limit();
    fedmq_child_catch_signals();
    int listener = fedmq_listen(&address, false, err);
    if (listener < 0)
        return false;
    fedmq_log(FEDMQ_LOG_INFO, "waiting for %zu workers on port %d of %s", settings.worker_count,
              address.port, address.host);
    bool ok = fedmq_tracker_run(listener, &settings, err);
    close(listener);
    if (ok)
        fedmq_log(FEDMQ_LOG_INFO, "all workers have finished");
    return ok;
}

const fedmq_command_t fedmq_tracker_command = {
    .name = "tracker",
    .usage = "--workers N --listen HOST:PORT [--sort-by host|task] [--timeout TIME]",
    .summary = "Replace XGBoost's tracker, within one trusted network",
    .details =
        "Nothing is authenticated or encrypted, and the workers send their data straight to\n"
        "each other. Between organisations, use `fedmq xgboost`.\n"
        "Give each worker dmlc_tracker_uri, dmlc_tracker_port and its own dmlc_task_id.\n",
    .example = "fedmq tracker --workers 4 --listen 10.0.0.1:9091 --sort-by task",
    .options = {{"workers", "N", "the number of workers", .is_required = true},
                {"listen", "HOST:PORT", "the address and port to listen on", .is_required = true},
                {"sort-by", "host|task",
                 .help = "rank by IP address, then task id (the default), or by task id"},
                {"timeout", "TIME",
                 .help = "for all workers to start, restart or shut down (default: 30m)"}},
    .run = run_command,
};
