#include "cli/client.h"
#include "cli/report.h"

#include <errno.h>
#include <stdlib.h>

/* EPIPE, as from `head`, ends the command: --follow could otherwise run for days. */
static void print_history_line(const char *line, void *)
{
    if (fedmq_print_json(line) && fflush(stdout) == 0)
        return;
    if (errno == EPIPE)
        _Exit(FEDMQ_EXIT_DONE);
    fedmq_error_t err;
    fedmq_fail_errno(&err, "cannot write the output");
    _Exit(fedmq_report_error(nullptr, &err));
}

static bool print_history(fedmq_admin_t *admin, const fedmq_arguments_t *arguments, void *,
                          fedmq_error_t *err)
{
    json_t *evaluations = fedmq_get_option(arguments, "table") ? json_object() : nullptr;
    bool ok = fedmq_admin_history(
        admin, arguments->operands[0], fedmq_get_option(arguments, "follow"),
        evaluations ? fedmq_collect_evaluation : print_history_line, evaluations, err);
    fedmq_print_evaluations(evaluations);
    return ok;
}

const fedmq_command_t fedmq_history_command = {
    .name = "history",
    .usage = "JOB --kit KIT [--follow] [--table]",
    .summary = "Print a job's rounds and metrics, as JSON Lines",
    .example = "fedmq history fashion --kit federation/admin.kit | jq .metrics.loss",
    .options = {FEDMQ_KIT_OPTION,
                {"follow", .letter = 'f',
                 .help = "continue until the job ends; exit 0 if finished"},
                {"table", .help = "print the evaluations instead: each model at each site"}},
    .operand_count = {.min = 1, .max = 1},
    .admin_action = print_history,
};
