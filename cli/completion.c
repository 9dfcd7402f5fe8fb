#include "cli/command.h"
#include "common/alloc.h"

#include <stdio.h>
#include <string.h>

/* Each word is preceded by a space. If `text` is empty, the shell completes file names. */
typedef struct {
    char text[256];
} choices_t;

static void add_choices(choices_t *choices, const char *word)
{
    if (!strchr(word, '|') || word[strspn(word, "abcdefghijklmnopqrstuvwxyz0123456789_|")])
        return;
    size_t used = strlen(choices->text);
    snprintf(choices->text + used, sizeof choices->text - used, " %s", word);
    for (char *bar; (bar = strchr(choices->text, '|'));)
        *bar = ' ';
}

/* The a|b alternatives after `option` in the usage line; for nullptr, those of the operands. */
static choices_t get_choices(const fedmq_command_t *command, const fedmq_option_t *option)
{
    choices_t choices = {};
    char *usage = fedmq_strdup(command->usage), *rest = usage;
    for (const char *word, *previous = ""; (word = strsep(&rest, " []")); previous = word) {
        bool follows_option = strncmp(previous, "--", 2) == 0;
        if (option ? follows_option && strcmp(previous + 2, option->name) == 0 : !follows_option)
            add_choices(&choices, word);
    }
    free(usage);
    return choices;
}

/* Inserts a backslash before each character in `special`. */
static void print_escaped(const char *text, const char *special)
{
    for (; *text; text++)
        printf(strchr(special, *text) ? "\\%c" : "%c", *text);
}

static void print_bash_command(const fedmq_command_t *command)
{
    printf("    %s)\n        case $previous in\n", command->name);
    for (size_t i = 0; i < fedmq_count_options(command); i++) {
        const fedmq_option_t *option = &command->options[i];
        if (!option->placeholder)
            continue;
        printf(option->letter ? "        --%s | -%c)" : "        --%s)", option->name,
               option->letter);
        printf(" words='%s' ;;\n", get_choices(command, option).text);
    }
    printf("        %s) words='%s' ;;\n        esac\n", command->name,
           get_choices(command, nullptr).text);
    fputs("        [[ $word == -* ]] && words='--help", stdout);
    for (size_t i = 0; i < fedmq_count_options(command); i++)
        printf(" --%s", command->options[i].name);
    puts("'\n        ;;");
}

static void print_bash_script(void)
{
    puts("_fedmq() {\n"
         "    local word=$2 previous=$3 words=\n"
         "    COMPREPLY=()\n"
         "    [[ $previous == = ]] && previous=${COMP_WORDS[COMP_CWORD - 2]}\n"
         "    if [[ \" ${COMP_WORDS[*]:0:COMP_CWORD} \" == *' -- '* ]]; then\n"
         "        [[ $previous == -- && $word != */* ]] &&\n"
         "            mapfile -t COMPREPLY < <(compgen -c -- \"$word\")\n"
         "        return 0\n"
         "    fi\n"
         "    ((COMP_CWORD > 1)) && case ${COMP_WORDS[1]} in");
    for (const fedmq_command_t *const *command = fedmq_commands; *command; command++)
        print_bash_command(*command);
    fputs("    esac\n    ((COMP_CWORD == 1)) && words='--help --version", stdout);
    for (const fedmq_command_t *const *command = fedmq_commands; *command; command++)
        printf(" %s", (*command)->name);
    puts("'\n"
         "    mapfile -t COMPREPLY < <(compgen -W \"$words\" -- \"$word\")\n"
         "}\n"
         "complete -o default -F _fedmq fedmq");
}

#define ZSH_SPECIAL "\\\"$`[]:"

static void print_zsh_action(choices_t choices)
{
    printf(*choices.text ? ":(%s )\"" : ":_files\"", choices.text);
}

static void print_zsh_option(const fedmq_command_t *command, const fedmq_option_t *option)
{
    printf(option->letter ? " \\\n        {--%s%s,-%c}\"[" : " \\\n        --%s%s\"[", option->name,
           option->placeholder ? "=" : "", option->letter);
    print_escaped(option->help, ZSH_SPECIAL);
    fputs(option->placeholder ? "]:" : "]\"", stdout);
    if (option->placeholder) {
        print_escaped(option->placeholder, ZSH_SPECIAL);
        print_zsh_action(get_choices(command, option));
    }
}

static void print_zsh_script(void)
{
    puts("#compdef fedmq\n"
         "_fedmq() {\n"
         "    local -a names=(");
    for (const fedmq_command_t *const *command = fedmq_commands; *command; command++) {
        printf("        \"%s:", (*command)->name);
        print_escaped((*command)->summary, "\\\"$`");
        puts("\"");
    }
    puts("    )\n"
         "    ((CURRENT > 2)) || { _describe command names; return }\n"
         "    shift words\n"
         "    ((CURRENT--))\n"
         "    case $words[1] in");
    for (const fedmq_command_t *const *command = fedmq_commands; *command; command++) {
        printf("    %s) _arguments -S --help \"*:argument:_files\" \"1:argument", (*command)->name);
        print_zsh_action(get_choices(*command, nullptr));
        for (size_t i = 0; i < fedmq_count_options(*command); i++)
            print_zsh_option(*command, &(*command)->options[i]);
        puts(" ;;");
    }
    puts("    esac\n"
         "}\n"
         "if [[ $funcstack[1] == _fedmq ]]; then _fedmq \"$@\"; else compdef _fedmq fedmq; fi");
}

static void print_fish_description(const char *text)
{
    fputs(" -d \"", stdout);
    print_escaped(text, "\\\"$");
    puts("\"");
}

static void print_fish_command(const fedmq_command_t *command)
{
    printf("complete -c fedmq -n __fish_use_subcommand -f -a %s", command->name);
    print_fish_description(command->summary);
    choices_t operands = get_choices(command, nullptr);
    if (*operands.text)
        printf("complete -c fedmq -n '__fedmq_is %s' -f -a '%s'\n", command->name, operands.text);
    for (size_t i = 0; i < fedmq_count_options(command); i++) {
        const fedmq_option_t *option = &command->options[i];
        printf("complete -c fedmq -n '__fedmq_is %s' -l %s", command->name, option->name);
        if (option->letter)
            printf(" -s %c", option->letter);
        choices_t choices = get_choices(command, option);
        if (option->placeholder)
            printf(*choices.text ? " -x -a '%s'" : " -r -F", choices.text);
        print_fish_description(option->help);
    }
}

static void print_fish_script(void)
{
    puts("function __fedmq_is\n"
         "    set -l words (commandline -opc)\n"
         "    test \"$words[2]\" = $argv[1]\n"
         "end\n"
         "complete -c fedmq -l help");
    for (const fedmq_command_t *const *command = fedmq_commands; *command; command++)
        print_fish_command(*command);
}

static bool run_command(const fedmq_arguments_t *arguments, fedmq_error_t *err)
{
    const char *shell = arguments->operands[0];
    if (strcmp(shell, "bash") == 0)
        print_bash_script();
    else if (strcmp(shell, "zsh") == 0)
        print_zsh_script();
    else if (strcmp(shell, "fish") == 0)
        print_fish_script();
    else
        return fedmq_fail(err, FEDMQ_USAGE, "unknown shell \"%s\"; expected bash, zsh or fish",
                          shell);
    return true;
}

const fedmq_command_t fedmq_completion_command = {
    .name = "completion",
    .usage = "bash|zsh|fish",
    .summary = "Print a shell completion script",
    .example = "fedmq completion bash > ~/.local/share/bash-completion/completions/fedmq",
    .operand_count = {.min = 1, .max = 1},
    .run = run_command,
};
