#include "cli/command.h"

#include <string.h>

/* Roff would parse these characters as requests, or typeset them as dashes and quotes. */
static void print_escaped(const char *text)
{
    static const char special[] = "\\-'`^~\"";
    static const char *const escapes[] = {"\\e",   "\\-",   "\\(aq", "\\(ga",
                                          "\\(ha", "\\(ti", "\\(dq"};
    for (const char *cursor = text; *cursor; cursor++) {
        const char *found = strchr(special, *cursor);
        if (*cursor == '.' && (cursor == text || cursor[-1] == '\n'))
            fputs("\\&", stdout);
        if (found)
            fputs(escapes[found - special], stdout);
        else
            putchar(*cursor);
    }
}

static void print_between(const char *prefix, const char *text, const char *suffix)
{
    fputs(prefix, stdout);
    print_escaped(text);
    fputs(suffix, stdout);
}

static void print_option(const fedmq_option_t *option)
{
    puts(".TP");
    if (option->letter)
        printf("\\fB\\-%c\\fR, ", option->letter);
    print_between("\\fB\\-\\-", option->name, "\\fR");
    if (option->placeholder)
        print_between(" \\fI", option->placeholder, "\\fR");
    print_between("\n", option->help, "\n");
    if (option->variable)
        print_between("(default: $", option->variable, ")\n");
}

/* `details` is one paragraph, except for indented lines, which are tables. */
static void print_details(const char *details)
{
    bool is_in_table = false;
    for (size_t bytes; *details; details += bytes + (details[bytes] == '\n')) {
        bytes = strcspn(details, "\n");
        if (is_in_table != (*details == ' '))
            puts(is_in_table ? ".fi" : ".nf");
        is_in_table = *details == ' ';
        char line[256];
        snprintf(line, sizeof line, "%.*s", (int)bytes, details);
        print_between("", line, "\n");
    }
    if (is_in_table)
        puts(".fi");
}

static void print_command(const fedmq_command_t *command)
{
    print_between(".SS ", command->name, "\n");
    print_between("\\fBfedmq ", command->name, "\\fR ");
    print_between("", command->usage, "\n");
    print_between(".PP\n", command->summary, ".\n");
    print_details(command->details ? command->details : "");
    for (size_t i = 0; i < fedmq_count_options(command); i++)
        print_option(&command->options[i]);
    print_between(".PP\nExample:\n.RS\n", command->example, "\n.RE\n");
}

static bool run_command(const fedmq_arguments_t *, fedmq_error_t *)
{
    puts(".TH FEDMQ 1 \"\" \"fedmq " FEDMQ_VERSION "\"\n"
         ".ad l\n"
         ".nh\n"
         ".SH NAME\n"
         "fedmq \\- a broker for federated aggregation\n"
         ".SH SYNOPSIS\n"
         "\\fBfedmq\\fR \\fICOMMAND\\fR [\\fIARGUMENTS\\fR]\n"
         ".br\n"
         "\\fBfedmq\\fR [\\fICOMMAND\\fR] \\fB\\-\\-help\\fR\n"
         ".br\n"
         "\\fBfedmq \\-\\-version\\fR\n"
         ".SH DESCRIPTION\n"
         "A broker sends a model to sites, which train it on their own data, and averages what\n"
         "they return. Each site and admin connects with a kit: one file with the broker's\n"
         "address and its holder's secret key. Results go to stdout, and logs to stderr.\n"
         ".SH COMMANDS");
    for (const fedmq_command_t *const *command = fedmq_commands; *command; command++)
        print_command(*command);
    puts(".SH ENVIRONMENT\n"
         ".TP\n.B FEDMQ_KIT\nThe default for \\fB\\-\\-kit\\fR.\n"
         ".TP\n.B FEDMQ_ADDRESS\nOverrides the address in the kit.\n"
         ".SH EXIT STATUS\n"
         "0 for success, 1 for a failure and 2 for a usage error.\n"
         ".SH SEE ALSO\n"
         "The \\fIdocs\\fR directory of the source describes job files, \\fIbroker.yaml\\fR, and\n"
         "the C and Python APIs.");
    return true;
}

const fedmq_command_t fedmq_manual_command = {
    .name = "manual",
    .usage = "> FILE",
    .summary = "Print the man page",
    .example = "fedmq manual | man -l -",
    .run = run_command,
};
