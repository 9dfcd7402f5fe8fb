#include "cli/command.h"
#include "common/alloc.h"
#include "common/text.h"
#include "tunnel/client.h"

#include <signal.h>
#include <sodium.h>
#include <string.h>

/* ROW(NAME) refers to fedmq_NAME_command. Help lists the commands in this order. */
// clang-format off
#define COMMANDS(ROW) \
    ROW(init) \
    ROW(aggregate) \
    ROW(broker) \
    ROW(submit) \
    ROW(status) \
    ROW(history) \
    ROW(page) \
    ROW(fetch) \
    ROW(abort) \
    ROW(resume) \
    ROW(delete) \
    ROW(site) \
    ROW(join) \
    ROW(secure) \
    ROW(worker) \
    ROW(tunnel) \
    ROW(bench) \
    ROW(xgboost) \
    ROW(tracker) \
    ROW(kuscia) \
    ROW(manual) \
    ROW(completion) \
    /* end */
// clang-format on

#define DECLARE(name) extern const fedmq_command_t fedmq_##name##_command;
#define ADDRESS(name) &fedmq_##name##_command,
COMMANDS(DECLARE)
const fedmq_command_t *const fedmq_commands[] = {COMMANDS(ADDRESS) nullptr};

static void print_overview(FILE *stream)
{
    fputs("Usage: fedmq COMMAND [ARGUMENTS]\n\n"
          "A broker for federated aggregation.\n\nCommands:\n",
          stream);
    for (const fedmq_command_t *const *command = fedmq_commands; *command; command++)
        fprintf(stream, "  %-10s %s\n", (*command)->name, (*command)->summary);
    fputs("\n`fedmq COMMAND --help` describes a command; `fedmq --version` prints the version.\n\n"
          "Example:\n"
          "  fedmq init federation --sites a,b,c\n"
          "  fedmq broker federation --job job.yaml\n",
          stream);
}

static fedmq_exit_t dispatch_command(int argc, char **argv)
{
    if (argc < 1) {
        print_overview(stderr);
        return FEDMQ_EXIT_USAGE;
    }
    char *name = argv[0];
    if (strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0 || strcmp(name, "help") == 0) {
        print_overview(stdout);
        return FEDMQ_EXIT_DONE;
    }
    if (strcmp(name, "--version") == 0) {
        puts("fedmq " FEDMQ_VERSION);
        return FEDMQ_EXIT_DONE;
    }
    fedmq_error_t err;
    for (const fedmq_command_t *const *command = fedmq_commands; *command; command++) {
        if (strcmp(name, (*command)->name) != 0)
            continue;
        bool ok =
            (sodium_init() >= 0 || fedmq_fail(&err, FEDMQ_SYSTEM, "cannot start libsodium")) &&
            fedmq_command_run(*command, argc, argv, &err);
        return ok ? FEDMQ_EXIT_DONE : fedmq_report_error(*command, &err);
    }
    fprintf(stderr, "fedmq: unknown command \"%s\"; `fedmq --help` lists the commands\n",
            fedmq_sanitize_text(name));
    return FEDMQ_EXIT_USAGE;
}

int main(int argc, char **argv)
{
    /* A closed pipe or a file size limit then causes a write error, which can be reported. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    /* Jansson would otherwise drop keys from documents, and report valid ones as corrupt. */
    json_set_alloc_funcs(fedmq_alloc_uninitialized, free);
    fedmq_tunnel_client_install();

    fedmq_exit_t code = dispatch_command(argc - 1, argv + 1);
    fedmq_error_t err;
    if (code != FEDMQ_EXIT_DONE || (fflush(stdout) == 0 && !ferror(stdout)))
        return (int)code;
    fedmq_fail_errno(&err, "cannot write the output");
    return (int)fedmq_report_error(nullptr, &err);
}
