/* `fedmq broker` and `fedmq page`, which read the same settings. */
#include "broker/http/auth.h"
#include "cli/broker_file.h"
#include "cli/command.h"
#include "cli/supervisor.h"
#include "common/alloc.h"

static bool load_settings(const fedmq_arguments_t *arguments, fedmq_broker_settings_t *settings,
                          fedmq_error_t *err)
{
    return fedmq_broker_file_load(arguments->operands[0], settings, err) &&
           fedmq_read_listen_option(arguments, &settings->listen, err);
}

static bool run_broker(const fedmq_arguments_t *arguments, fedmq_error_t *err)
{
    const char *job_path = fedmq_get_option(arguments, "job");
    fedmq_broker_settings_t settings;
    FEDMQ_AUTO(fedmq_job_file_close) fedmq_job_file_t job = {};
    return load_settings(arguments, &settings, err) &&
           (!job_path || fedmq_job_file_load(&job, job_path, err)) &&
           fedmq_run_broker(&settings, &job, fedmq_get_option(arguments, "exit-when-done"), err);
}

static bool print_page_url(const fedmq_arguments_t *arguments, fedmq_error_t *err)
{
    fedmq_broker_settings_t settings;
    if (!load_settings(arguments, &settings, err))
        return false;
    if (!settings.has_http)
        return fedmq_reject(err, "%s/broker.yaml sets http to off", settings.directory);
    FEDMQ_AUTO_FREE char *token = fedmq_token_load(settings.directory, err);
    if (!token)
        return false;
    fedmq_address_t address = fedmq_broker_get_http_address(&settings);
    FEDMQ_AUTO_FREE char *url = fedmq_token_format_url(token, &address);
    puts(url);
    return true;
}

const fedmq_command_t fedmq_broker_command = {
    .name = "broker",
    .usage = "DIR [--job JOB.yaml] [--exit-when-done] [--listen HOST:PORT]",
    .summary = "Run a broker on the state directory that `fedmq init` created",
    .details = "Running the same command again resumes unfinished jobs. On SIGTERM or Ctrl-C the\n"
               "broker saves each job's latest model and exits with 0, or with 1 under\n"
               "--exit-when-done, since the job has not finished.\n",
    .example = "fedmq broker federation --job job.yaml --exit-when-done",
    .options = {{"job", "JOB.yaml", .help = "start or resume this job"},
                {"exit-when-done", .help = "exit when the job or all jobs end: 0 if finished"},
                {"listen", "HOST:PORT", .help = "override the address and port in broker.yaml"}},
    .operand_count = {.min = 1, .max = 1},
    .run = run_broker,
};

const fedmq_command_t fedmq_page_command = {
    .name = "page",
    .usage = "DIR [--listen HOST:PORT]",
    .summary = "Print the URL of a broker's dashboard, with its token",
    .details = "Anyone with the URL can read site names, metrics and errors.\n",
    .example = "fedmq page federation",
    .options = {{"listen", "HOST:PORT", .help = "the --listen value of `fedmq broker`"}},
    .operand_count = {.min = 1, .max = 1},
    .run = print_page_url,
};
