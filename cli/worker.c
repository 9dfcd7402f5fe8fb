#include "cli/child.h"
#include "cli/client.h"

#include <string.h>

static bool run_tasks(fedmq_worker_t *worker, char *const *command, fedmq_error_t *err)
{
    for (fedmq_task_t *task; (task = fedmq_worker_next(worker, err));)
        if (!fedmq_run_task_command(command, fedmq_worker_site(worker), task, err))
            return false;
    return err->code == FEDMQ_OK;
}

bool fedmq_run_worker(fedmq_options_t options, char *const *command, fedmq_error_t *err)
{
    options.interrupted = fedmq_child_is_stop_requested;
    fedmq_child_catch_signals();
    fedmq_worker_t *worker = fedmq_worker_new(&options, err);
    bool ok = worker && run_tasks(worker, command, err);
    fedmq_worker_destroy(&worker);
    fedmq_progress_clear(options.user);
    if (!ok && fedmq_child_get_stop_signal())
        fedmq_fail(err, FEDMQ_INTERRUPTED, "stopped by a signal (%s); start again to resume",
                   strsignal(fedmq_child_get_stop_signal()));
    return ok;
}

static bool run_command(const fedmq_arguments_t *arguments, fedmq_error_t *err)
{
    fedmq_progress_t progress;
    fedmq_options_t options = fedmq_make_client_options(arguments, &progress);
    options.job = fedmq_get_option(arguments, "job");
    return fedmq_run_worker(options, arguments->operands, err);
}

const fedmq_command_t fedmq_worker_command = {
    .name = "worker",
    .usage = "--kit KIT [--job JOB] -- COMMAND...",
    .summary = "Connect as a site, and run a command in any language for each task",
    .details =
        "The command runs without a shell, with these environment variables:\n"
        "  FEDMQ_MODEL    the path of the model, a safetensors file\n"
        "  FEDMQ_RESULT   the path to write the trained model to\n"
        "  FEDMQ_REPORT   the path to write JSON to, with any of these keys:\n"
        "                 {\"weight\": 600, \"metrics\": {\"loss\": 0.3}, \"diff\": false}\n"
        "  FEDMQ_CONFIG   the job's config, as JSON text of less than 128 KiB\n"
        "  FEDMQ_CONFIG_FILE   the path of a file with the config, of any size\n"
        "  FEDMQ_TASK, FEDMQ_ROUND, FEDMQ_SITE\n"
        "If the command exits with a nonzero status, the broker receives only that status.\n",
    .example = "fedmq worker --kit oslo.kit -- Rscript train.R",
    .options = {FEDMQ_KIT_OPTION, FEDMQ_JOB_OPTION},
    .operand_count = {.min = 1, .max = SIZE_MAX},
    .run = run_command,
};
