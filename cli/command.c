#include "cli/command.h"

#include "cli/client.h"
#include "common/log.h"
#include "common/text.h"
#include "common/yaml_scalar.h"

#include <assert.h>
#include <getopt.h>
#include <string.h>

/* getopt_long returns this plus the index for an option without a letter. */
constexpr int FIRST_LONG_CODE = 256;

size_t fedmq_count_options(const fedmq_command_t *command)
{
    size_t count = 0;
    while (count < FEDMQ_MAX_OPTIONS && command->options[count].name)
        count++;
    return count;
}

static int get_option_code(const fedmq_command_t *command, size_t index)
{
    char letter = command->options[index].letter;
    return letter ? letter : FIRST_LONG_CODE + (int)index;
}

const char *fedmq_get_option(const fedmq_arguments_t *arguments, const char *name)
{
    const fedmq_command_t *command = arguments->command;
    for (size_t i = 0; i < fedmq_count_options(command); i++)
        if (strcmp(command->options[i].name, name) == 0)
            return arguments->values[i];
    assert(!"the command has no such option");
    return nullptr;
}

bool fedmq_fail_option(fedmq_error_t *err, const char *name)
{
    err->code = FEDMQ_USAGE;
    return name && fedmq_wrap(err, "--%s", name);
}

bool fedmq_read_listen_option(const fedmq_arguments_t *arguments, fedmq_address_t *address,
                              fedmq_error_t *err)
{
    const char *text = fedmq_get_option(arguments, "listen");
    return !text || fedmq_address_parse(text, address, err) || fedmq_fail_option(err, nullptr);
}

bool fedmq_read_typed_options(const fedmq_arguments_t *arguments, const fedmq_key_t *keys,
                              size_t key_count, void *target, fedmq_error_t *err)
{
    json_auto_t *values = json_object();
    for (size_t i = 0; i < key_count; i++) {
        const char *text = fedmq_get_option(arguments, keys[i].name);
        if (text) /* the schema rejects "inf", which stands for a number that JSON cannot hold */
            json_object_set_new(values, keys[i].name,
                                fedmq_yaml_scalar_parse(text, err) ?: json_string("inf"));
    }
    const fedmq_schema_t schema = {keys, key_count, .version = 1};
    fedmq_error_t cause;
    return fedmq_schema_read(&schema, values, target, &(const char *){}, &cause) ||
           fedmq_fail(err, FEDMQ_USAGE, "--%s", cause.text);
}

fedmq_exit_t fedmq_report_error(const fedmq_command_t *command, fedmq_error_t *err)
{
    fflush(stdout);
    if (err->code == FEDMQ_USAGE) {
        fprintf(stderr, "fedmq: %s\nUsage: fedmq %s %s\nMore:  fedmq %s --help\n",
                fedmq_sanitize_text(err->text), command->name, command->usage, command->name);
        return FEDMQ_EXIT_USAGE;
    }
    if (fedmq_log_is_json())
        fedmq_log(FEDMQ_LOG_ERROR, "%s", err->text);
    else
        fprintf(stderr, "fedmq: %s\n", fedmq_sanitize_text(err->text));
    return FEDMQ_EXIT_FAILED;
}

static void print_option(const fedmq_option_t *option)
{
    char form[64];
    snprintf(form, sizeof form, "--%s %s", option->name,
             option->placeholder ? option->placeholder : "");
    char short_form[] = {'-', option->letter, ',', '\0'};
    printf("  %3s %-22s %s", option->letter ? short_form : "", form, option->help);
    printf(option->variable ? " (default: $%s)\n" : "\n", option->variable);
}

static void print_help(const fedmq_command_t *command)
{
    printf("Usage: fedmq %s %s\n\n%s.\n%s\nOptions:\n", command->name, command->usage,
           command->summary, command->details ? command->details : "");
    for (size_t i = 0; i < fedmq_count_options(command); i++)
        print_option(&command->options[i]);
    print_option(&(fedmq_option_t){.name = "help", .letter = 'h', .help = "show this text"});
    printf("\nExample:\n  %s\n", command->example);
}

typedef struct {
    struct option names[FEDMQ_MAX_OPTIONS + 2];
    char letters[2 * FEDMQ_MAX_OPTIONS + sizeof ":h"];
} getopt_tables_t;

static getopt_tables_t build_getopt_tables(const fedmq_command_t *command)
{
    getopt_tables_t tables = {.names = {{"help", no_argument, nullptr, 'h'}}, .letters = ":h"};
    char *letters_end = strchr(tables.letters, '\0');
    for (size_t i = 0; i < fedmq_count_options(command); i++) {
        const fedmq_option_t *option = &command->options[i];
        tables.names[i + 1] =
            (struct option){option->name, option->placeholder ? required_argument : no_argument,
                            nullptr, get_option_code(command, i)};
        if (option->letter)
            *letters_end++ = option->letter;
        if (option->letter && option->placeholder)
            *letters_end++ = ':';
    }
    return tables;
}

static bool validate_arguments(fedmq_arguments_t *arguments, fedmq_error_t *err)
{
    const fedmq_command_t *command = arguments->command;
    if (arguments->operand_count < command->operand_count.min)
        return fedmq_fail(err, FEDMQ_USAGE, "an argument is missing");
    if (arguments->operand_count > command->operand_count.max)
        return fedmq_fail(err, FEDMQ_USAGE, "unexpected argument \"%s\"",
                          arguments->operands[command->operand_count.max]);
    for (size_t i = 0; i < fedmq_count_options(command); i++) {
        const fedmq_option_t *option = &command->options[i];
        if (!arguments->values[i] && option->variable)
            arguments->values[i] = fedmq_get_variable(option->variable);
        if (option->is_required && !arguments->values[i])
            return fedmq_fail(err, FEDMQ_USAGE,
                              option->variable ? "--%s is missing, and %s is not set"
                                               : "--%s is missing",
                              option->name, option->variable);
    }
    return true;
}

bool fedmq_command_run(const fedmq_command_t *command, int argc, char **argv, fedmq_error_t *err)
{
    fedmq_arguments_t arguments = {.command = command};
    getopt_tables_t tables = build_getopt_tables(command);
    for (int code; (code = getopt_long(argc, argv, tables.letters, tables.names, nullptr)) != -1;) {
        if (code == 'h') {
            print_help(command);
            return true;
        }
        if (code == ':')
            return fedmq_fail(err, FEDMQ_USAGE, "%s needs a value", argv[optind - 1]);
        if (code == '?' && optopt > 0 && optopt < FIRST_LONG_CODE)
            return fedmq_fail(err, FEDMQ_USAGE, "unknown option -%c", optopt);
        if (code == '?')
            return fedmq_fail(err, FEDMQ_USAGE, "unknown option %s", argv[optind - 1]);
        size_t index = 0;
        while (get_option_code(command, index) != code)
            index++;
        if (arguments.values[index])
            return fedmq_fail(err, FEDMQ_USAGE, "--%s is given twice",
                              command->options[index].name);
        arguments.values[index] = optarg ? optarg : "";
    }
    arguments.operands = argv + optind;
    arguments.operand_count = (size_t)(argc - optind);
    return validate_arguments(&arguments, err) &&
           (command->run ? command->run(&arguments, err)
                         : fedmq_run_as_admin(&arguments, command->admin_action, nullptr, err));
}
