#include "cli/client.h"
#include "cli/job_file.h"
#include "cli/report.h"
#include "common/alloc.h"

#include <inttypes.h>

/* `evaluations` is nullptr unless the job's workflow is evaluate. */
static void print_task(const char *line, void *evaluations)
{
    json_auto_t *task = json_loads(line, 0, nullptr);
    fedmq_print_task(stderr, "", task);
    fedmq_collect_evaluation(line, evaluations);
}

static bool submit_job(fedmq_admin_t *admin, const fedmq_arguments_t *arguments, void *user,
                       fedmq_error_t *err)
{
    fedmq_job_file_t *job = user;
    const char *name = job->settings.name;
    if (!fedmq_job_file_submit(job, admin, err))
        return false;
    bool waits = fedmq_get_option(arguments, "wait");
    fprintf(waits ? stderr : stdout, "job %s submitted\n", name);
    if (!waits)
        return true;
    fprintf(stderr,
            "the job starts when min_sites (%" PRIu64 ") are connected; see `fedmq status`\n",
            job->settings.min_sites);
    json_t *evaluations =
        job->settings.features & FEDMQ_FEATURE_METRICS_ONLY ? json_object() : nullptr;
    bool ok = fedmq_admin_history(admin, name, true, print_task, evaluations, err);
    if (evaluations)
        fedmq_print_evaluations(evaluations);
    else if (ok)
        printf("job %s finished\n", name);
    return ok;
}

static bool run_command(const fedmq_arguments_t *arguments, fedmq_error_t *err)
{
    FEDMQ_AUTO(fedmq_job_file_close) fedmq_job_file_t job;
    return fedmq_job_file_load(&job, arguments->operands[0], err) &&
           fedmq_job_file_load_models(&job, err) &&
           fedmq_run_as_admin(arguments, submit_job, &job, err);
}

const fedmq_command_t fedmq_submit_command = {
    .name = "submit",
    .usage = "JOB.yaml --kit KIT [--wait]",
    .summary = "Start a job on a running broker",
    .details = "Models are read on this machine, relative to the job file. Interrupting --wait\n"
               "with Ctrl-C does not stop the job.\n",
    .example = "fedmq submit job.yaml --kit federation/admin.kit --wait",
    .options = {FEDMQ_KIT_OPTION,
                {"wait", .help = "show the rounds, and exit when the job ends: 0 if finished"}},
    .operand_count = {.min = 1, .max = 1},
    .run = run_command,
};
