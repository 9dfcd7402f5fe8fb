/* To add a subcommand, define its fedmq_command_t in a new file, and add a row in main.c. Results
 * go to stdout, and everything else to stderr. */
#pragma once

#include "common/address.h"
#include "common/schema.h"

#include <fedmq.h>

typedef enum { FEDMQ_EXIT_DONE, FEDMQ_EXIT_FAILED, FEDMQ_EXIT_USAGE } fedmq_exit_t;

/* The error code for invalid arguments. The library never returns it. */
constexpr fedmq_code_t FEDMQ_USAGE = 255;
constexpr size_t FEDMQ_MAX_OPTIONS = 16;

typedef struct {
    const char *name;        /* without the leading "--" */
    const char *placeholder; /* such as "FILE"; nullptr if the option takes no value */
    const char *help;
    char letter; /* the short form, or 0 */
    bool is_required;
    const char *variable; /* the environment variable that supplies the default, or nullptr */
} fedmq_option_t;

typedef struct fedmq_command fedmq_command_t;

typedef struct {
    const fedmq_command_t *command;
    char **operands; /* the arguments that are not options; null-terminated */
    size_t operand_count;
    const char *values[FEDMQ_MAX_OPTIONS]; /* private */
} fedmq_arguments_t;

typedef bool fedmq_admin_fn(fedmq_admin_t *admin, const fedmq_arguments_t *arguments, void *user,
                            fedmq_error_t *err);

struct fedmq_command {
    const char *name;
    const char *usage;   /* the synopsis, after the name */
    const char *summary; /* one line, for the list of commands */
    const char *details; /* complete lines for --help, or nullptr */
    const char *example;
    fedmq_option_t options[FEDMQ_MAX_OPTIONS]; /* --help is implicit */
    struct {
        size_t min, max;
    } operand_count;
    bool (*run)(const fedmq_arguments_t *arguments, fedmq_error_t *err);
    fedmq_admin_fn *admin_action; /* instead of `run`: called after connecting with --kit */
};

/* Null-terminated. The overview, the man page and the completions are generated from it. */
extern const fedmq_command_t *const fedmq_commands[];

/* Parses `argv`, which starts with the command's name, and runs the command or prints its help. */
bool fedmq_command_run(const fedmq_command_t *command, int argc, char **argv, fedmq_error_t *err);

size_t fedmq_count_options(const fedmq_command_t *command);

/* The option's value, "" for a flag, or nullptr if the option is absent. */
const char *fedmq_get_option(const fedmq_arguments_t *arguments, const char *name);

/* `address` is unchanged if --listen is absent. */
bool fedmq_read_listen_option(const fedmq_arguments_t *arguments, fedmq_address_t *address,
                              fedmq_error_t *err);

/* Parses the options named in `keys` like the keys of a job file, so "100MB" means the same. */
bool fedmq_read_typed_options(const fedmq_arguments_t *arguments, const fedmq_key_t *keys,
                              size_t key_count, void *target, fedmq_error_t *err);

/* Changes the code to FEDMQ_USAGE, prepends --`name` unless it is nullptr, and returns false. */
bool fedmq_fail_option(fedmq_error_t *err, const char *name);

/* Prints the error, and for FEDMQ_USAGE the synopsis of `command`. */
fedmq_exit_t fedmq_report_error(const fedmq_command_t *command, fedmq_error_t *err);
