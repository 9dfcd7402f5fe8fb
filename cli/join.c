#include "cli/command.h"
#include "cli/keys.h"
#include "common/invitation.h"

#include <sodium.h>
#include <stdio.h>

constexpr size_t MAX_BYTES = 1024;

/* Skips any text that an editor or a mail client has put before the invitation. */
static const char *read_invitation(const char *operand, char text[MAX_BYTES], fedmq_error_t *err)
{
    if (fedmq_is_invitation(operand))
        return operand;
    FILE *file = fopen(strcmp(operand, "-") == 0 ? "/dev/stdin" : operand, "re");
    if (!file)
        return fedmq_fail_errno_null(err,
                                     "INVITE is not an invitation, and cannot be opened as a file");
    text[fread(text, 1, MAX_BYTES - 1, file)] = '\0';
    fclose(file);
    const char *start = text;
    while (*start && !fedmq_is_invitation(start))
        start++;
    return start;
}

static bool run_command(const fedmq_arguments_t *arguments, fedmq_error_t *err)
{
    const char *jobs = fedmq_get_option(arguments, "jobs");
    const char *path = fedmq_get_option(arguments, "output");
    char text[MAX_BYTES];
    const char *invitation = read_invitation(arguments->operands[0], text, err);
    fedmq_kit_t kit;
    bool is_valid = invitation && fedmq_invitation_parse(invitation, &kit, err) &&
                    (!jobs || fedmq_kit_set_jobs(&kit, jobs, err));
    fedmq_admin_t *admin =
        is_valid ? fedmq_admin_new(&(fedmq_options_t){.kit = invitation}, err) : nullptr;
    if (is_valid && !admin && err->code == FEDMQ_DENIED)
        fedmq_wrap(err,
                   "the invitation has been used, replaced or revoked, or is for another broker");
    bool has_joined = admin && fedmq_kit_issue(admin, "rekey", &kit, path, err);
    if (has_joined)
        printf("%s is enrolled; its kit is %s\n", kit.name, path);
    fedmq_admin_destroy(&admin);
    sodium_memzero(&kit, sizeof kit);
    sodium_memzero(text, sizeof text);
    return has_joined;
}

const fedmq_command_t fedmq_join_command = {
    .name = "join",
    .usage = "INVITE -o site.kit [--jobs PATTERNS]",
    .summary = "Create a site's kit from an invitation; the key stays on this machine",
    .details = "INVITE is the output of `fedmq site invite`, a file with it, or - for stdin.\n",
    .example = "fedmq join oslo.invite -o oslo.kit --jobs 'sepsis-*'",
    .options = {{"output", "FILE", "the kit to write", 'o', .is_required = true},
                {"jobs", "PATTERNS", .help = "the only jobs to accept, separated by commas"}},
    .operand_count = {.min = 1, .max = 1},
    .run = run_command,
};
