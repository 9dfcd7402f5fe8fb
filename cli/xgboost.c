#include "cli/child.h"
#include "cli/client.h"
#include "cli/xgboost/bridge.h"
#include "common/log.h"

#include <unistd.h>

static void log_line(fedmq_level_t level, const char *text, void *)
{
    fedmq_log(level, "%s", text);
}

static bool run_command(const fedmq_arguments_t *arguments, fedmq_error_t *err)
{
    char *const *command = arguments->operand_count ? arguments->operands : nullptr;
    if (!command && !fedmq_get_option(arguments, "listen"))
        return fedmq_fail(err, FEDMQ_USAGE, "give --listen, a command to run, or both");
    fedmq_address_t address = {.host = "127.0.0.1"};
    if (!fedmq_read_listen_option(arguments, &address, err))
        return false;
    int listener = fedmq_listen(&address, true, err);
    if (listener < 0)
        return err->code == FEDMQ_INVALID && fedmq_fail_option(err, nullptr);
    fedmq_child_catch_signals();
    fedmq_options_t options = {.kit = fedmq_get_option(arguments, "kit"),
                               .job = fedmq_get_option(arguments, "job"),
                               .log = log_line};
    bool ok = fedmq_bridge_run(listener, &address, options, command, err);
    close(listener);
    return ok;
}

const fedmq_command_t fedmq_xgboost_command = {
    .name = "xgboost",
    .usage = "--kit KIT [--job JOB] [--listen 127.0.0.1:PORT] [-- COMMAND...]",
    .summary = "Connect XGBoost to a collective job, as one site",
    .details =
        "XGBoost's federated communicator (2.1 to 3.2) connects to this process on loopback,\n"
        "and its calls go to the broker encrypted. The command starts once all sites have\n"
        "connected, with these environment variables:\n"
        "  FEDERATED_SERVER_ADDRESS, FEDERATED_WORLD_SIZE, FEDERATED_RANK   which XGBoost reads\n"
        "  FEDMQ_SITE, FEDMQ_CONFIG, FEDMQ_CONFIG_FILE\n"
        "Train within xgboost.collective.CommunicatorContext(dmlc_communicator=\"federated\").\n",
    .example = "fedmq xgboost --kit oslo.kit -- python train.py",
    .options = {FEDMQ_KIT_OPTION,
                FEDMQ_JOB_OPTION,
                {"listen", "ADDRESS",
                 .help = "where XGBoost connects (default, with a command: a free port)"}},
    .operand_count = {.max = SIZE_MAX},
    .run = run_command,
};
