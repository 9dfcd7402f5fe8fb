/* `fedmq fetch`, `abort`, `resume` and `delete`: one request each, for one job. */
#include "cli/client.h"

static bool fetch_model(fedmq_admin_t *admin, const fedmq_arguments_t *arguments, void *,
                        fedmq_error_t *err)
{
    const char *path = fedmq_get_option(arguments, "output");
    fedmq_params_t *params =
        fedmq_admin_fetch(admin, arguments->operands[0], fedmq_get_option(arguments, "model"), err);
    bool ok = params && fedmq_params_save(params, path, err);
    if (ok)
        printf("wrote %s (%s)\n", path, fedmq_format_byte_count(fedmq_params_bytes(params)).text);
    fedmq_params_release(&params);
    return ok;
}

const fedmq_command_t fedmq_fetch_command = {
    .name = "fetch",
    .usage = "JOB --kit KIT -o FILE [--model NAME]",
    .summary = "Download a job's latest model",
    .example = "fedmq fetch fashion --kit federation/admin.kit -o model.safetensors",
    .options = {FEDMQ_KIT_OPTION,
                {"output", "FILE", "the safetensors file to write", 'o', .is_required = true},
                {"model", "NAME", .help = "the model saved under this name, such as best"}},
    .operand_count = {.min = 1, .max = 1},
    .admin_action = fetch_model,
};

static bool print_result(bool ok, const char *job, const char *result)
{
    if (ok)
        printf("job %s %s\n", job, result);
    return ok;
}

static bool abort_job(fedmq_admin_t *admin, const fedmq_arguments_t *arguments, void *,
                      fedmq_error_t *err)
{
    const char *job = arguments->operands[0];
    return print_result(fedmq_admin_abort(admin, job, err), job, "aborted");
}

static bool resume_job(fedmq_admin_t *admin, const fedmq_arguments_t *arguments, void *,
                       fedmq_error_t *err)
{
    const char *job = arguments->operands[0];
    return print_result(fedmq_admin_resume(admin, job, err), job, "resumed");
}

static bool delete_job(fedmq_admin_t *admin, const fedmq_arguments_t *arguments, void *,
                       fedmq_error_t *err)
{
    const char *job = arguments->operands[0];
    return print_result(fedmq_admin_delete(admin, job, err), job, "deleted");
}

#define JOB_COMMAND(verb)                                                                          \
    .name = #verb, .usage = "JOB --kit KIT",                                                       \
    .example = "fedmq " #verb " fashion --kit federation/admin.kit",                               \
    .options = {FEDMQ_KIT_OPTION}, .operand_count = {1, 1}, .admin_action = verb##_job

const fedmq_command_t fedmq_abort_command = {
    JOB_COMMAND(abort),
    .summary = "Stop a running job",
    .details = "The sites are notified. `fedmq resume` continues from the latest saved model.\n",
};

const fedmq_command_t fedmq_resume_command = {
    JOB_COMMAND(resume),
    .summary = "Continue a failed or aborted job from its saved model",
};

const fedmq_command_t fedmq_delete_command = {
    JOB_COMMAND(delete),
    .summary = "Remove a job that is not running, with its models and history",
};
