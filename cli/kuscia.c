#include "cli/broker_file.h"
#include "cli/client.h"
#include "cli/kuscia/mounts.h"
#include "cli/kuscia/plan.h"
#include "cli/report.h"
#include "cli/supervisor.h"
#include "cli/xgboost/listener.h"
#include "common/alloc.h"
#include "common/file.h"
#include "common/log.h"

#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

constexpr int CONNECT_TIMEOUT_MS = 10 * 60 * 1000; /* the broker's node may be pulling its image */

/* This party's roles in the task. The struct owns its strings. */
typedef struct {
    const fedmq_arguments_t *arguments;
    char *const *command;
    fedmq_kuscia_task_t task;
    fedmq_kuscia_plan_t plan;
    char *site_kit, *model_directory, *broker_directory;
} local_roles_t;

static char *format_broker_address(const fedmq_kuscia_plan_t *plan)
{
    fedmq_address_t address = plan->broker->endpoint;
    address.scheme = plan->is_tunnelled ? FEDMQ_HTTP : FEDMQ_TCP;
    return fedmq_address_format(&address);
}

/* Takes ownership of `text`. */
static void set_text(json_t *object, const char *key, char *text)
{
    json_object_set_new(object, key, json_string(text));
    free(text);
}

static json_t *describe_task(const fedmq_kuscia_task_t *task, const fedmq_kuscia_party_t *broker)
{
    json_t *names = json_array(), *peers = json_object();
    for (size_t i = 0; i < task->party_count; i++) {
        const fedmq_kuscia_party_t *party = &task->parties[i];
        bool is_first = i == 0 || strcmp(party[-1].name, party->name) != 0;
        if (is_first)
            json_array_append_new(names, json_string(party->name));
        if ((is_first || party == broker) && strcmp(party->name, task->own->name) != 0)
            set_text(peers, party->name, fedmq_address_format(&party->endpoint));
    }
    return json_pack("{ss ss so sO so}", "task_id", task->id, "party", task->own->name, "parties",
                     names, "ports", task->ports, "peers", peers);
}

/* Prints the parties and ports even for another application's task, which has no valid plan. */
static void print_plan(local_roles_t *self)
{
    fedmq_kuscia_plan_t *plan = &self->plan;
    fedmq_error_t err;
    bool has_plan = fedmq_kuscia_plan_init(plan, &self->task, *self->command, &err);
    json_auto_t *description = describe_task(&self->task, plan->broker);
    if (has_plan) {
        json_object_set_new(description, "broker", json_string(plan->broker->name));
        set_text(description, "address", format_broker_address(plan));
        json_object_set_new(description, "min_reserved_members",
                            json_integer((json_int_t)plan->min_reserved_members));
        json_object_set(description, "job", plan->job.settings.json);
    } else {
        fedmq_log(FEDMQ_LOG_WARNING, "this task would not run: %s", err.text);
    }
    FEDMQ_AUTO_FREE char *text = fedmq_json_format(description);
    fedmq_print_json(text);
}

static bool exec_command(const local_roles_t *self, const char *address, fedmq_error_t *err)
{
    setenv("FEDMQ_KIT", self->site_kit, true);
    setenv("FEDMQ_ADDRESS", address, true);
    setenv("FEDMQ_JOB", self->plan.job.settings.name, true);
    signal(SIGPIPE, SIG_DFL);
    signal(SIGXFSZ, SIG_DFL);
    execvp(self->command[0], self->command);
    return fedmq_fail_errno(err, "cannot run %s", self->command[0]);
}

static bool run_site(local_roles_t *self, const char *address, fedmq_error_t *err)
{
    fedmq_log(FEDMQ_LOG_INFO, "%s is a site of %s, at %s", self->task.own->name,
              self->plan.broker->name, address);
    if (fedmq_get_option(self->arguments, "once"))
        return exec_command(self, address, err);
    fedmq_progress_t progress;
    fedmq_options_t options = fedmq_make_client_options(self->arguments, &progress);
    options.kit = self->site_kit;
    options.address = address;
    options.job = self->plan.job.settings.name;
    options.connect_timeout_ms = CONNECT_TIMEOUT_MS;
    return fedmq_run_worker(options, self->command, err);
}

/* Pods can share their node's ports, so the allocated port must be the only fixed port. */
static bool choose_ports(const local_roles_t *self, fedmq_broker_settings_t *settings,
                         fedmq_error_t *err)
{
    fedmq_address_t allocated = self->task.own->endpoint;
    allocated.port = self->task.port;
    if (!fedmq_address_is_loopback(&allocated))
        snprintf(allocated.host, sizeof allocated.host, "*");
    settings->one_port = true;
    settings->has_http = settings->http.port != 0;
    settings->listen = allocated;
    settings->tunnel = (fedmq_address_t){};
    if (!self->plan.is_tunnelled)
        return true;
    settings->tunnel = allocated;
    settings->listen = (fedmq_address_t){.host = "127.0.0.1"};
    int probe = fedmq_listen(&settings->listen, true, err);
    return probe >= 0 && close(probe) == 0;
}

static bool prepare_broker(local_roles_t *self, fedmq_broker_settings_t *settings,
                           fedmq_error_t *err)
{
    const fedmq_arguments_t *arguments = self->arguments;
    const char *models = fedmq_get_option(arguments, "models");
    self->model_directory =
        models ? fedmq_strdup(models) : fedmq_get_sibling_path(arguments->operands[0], ".");
    if (!fedmq_kuscia_confine_models(&self->plan.job, self->model_directory, err))
        return false;
    FEDMQ_AUTO_FREE char *keys_directory =
        fedmq_kuscia_get_keys_directory(fedmq_get_option(arguments, "kit"));
    self->broker_directory = fedmq_kuscia_prepare_broker_directory(
        keys_directory, fedmq_get_option(arguments, "state"), self->task.id, err);
    if (!self->broker_directory)
        return fedmq_wrap(err, "%s is the broker", self->task.own->name);
    if (!fedmq_broker_file_load(keys_directory, settings, err) && err->code != FEDMQ_NOT_FOUND)
        return false;
    settings->directory = self->broker_directory;
    return choose_ports(self, settings, err);
}

/* Always exits when done: Kuscia treats exit code 0 as success, and starts the dependent tasks. */
static bool serve_job(local_roles_t *self, const fedmq_broker_settings_t *settings,
                      fedmq_error_t *err)
{
    fedmq_job_file_t *job = &self->plan.job;
    fedmq_log(FEDMQ_LOG_INFO, "%s is the broker, and %s; the models go to %s/jobs/%s",
              self->task.own->name, self->plan.is_site ? "a site too" : "does not train here",
              settings->directory, job->settings.name);
    if (self->plan.min_reserved_members < self->task.party_count)
        fedmq_log(FEDMQ_LOG_INFO,
                  "the job's quorum needs %zu of the %zu parties; unless that is the task's "
                  "scheduleConfig.minReservedMembers, Kuscia fails the task when any party fails",
                  self->plan.min_reserved_members, self->task.party_count);
    return fedmq_run_broker(settings, job, true, err);
}

static atomic_int local_site_pid;

/* The broker would otherwise wait forever for the failed site. */
static void stop_if_site_failed(int, siginfo_t *child, void *)
{
    if (child->si_pid == local_site_pid && child->si_status != 0)
        kill(getpid(), SIGTERM);
}

static bool run_local_site(local_roles_t *self, fedmq_address_t broker, fedmq_error_t *err)
{
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    if (!fedmq_address_is_loopback(&broker))
        snprintf(broker.host, sizeof broker.host, "127.0.0.1");
    FEDMQ_AUTO_FREE char *address = fedmq_address_format(&broker);
    return run_site(self, address, err);
}

/* The site runs in a child process, forked before any thread starts. Both processes return. */
static bool run_broker_and_site(local_roles_t *self, const fedmq_broker_settings_t *settings,
                                fedmq_error_t *err)
{
    sigset_t blocked, previous_mask;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGCHLD);
    sigaddset(&blocked, SIGTERM); /* fedmq_run_broker unblocks it once the broker exists */
    sigprocmask(SIG_BLOCK, &blocked, &previous_mask);
    pid_t site = fork();
    if (site <= 0) {
        sigprocmask(SIG_SETMASK, &previous_mask, nullptr);
        return site == 0 ? run_local_site(self, settings->listen, err)
                         : fedmq_fail_errno(err, "cannot start this party's site");
    }
    local_site_pid = site;
    struct sigaction action = {.sa_sigaction = stop_if_site_failed,
                               .sa_flags = SA_SIGINFO | SA_NOCLDSTOP | SA_RESTART};
    sigaction(SIGCHLD, &action, nullptr);
    sigdelset(&blocked, SIGTERM);
    sigprocmask(SIG_UNBLOCK, &blocked, nullptr);

    bool ok = serve_job(self, settings, err);
    if (!ok)
        kill(site, SIGTERM);
    int status = 0;
    waitpid(site, &status, 0);
    return ok && (status == 0 || fedmq_fail(err, FEDMQ_SYSTEM, "this party's site has failed"));
}

static bool run_roles(local_roles_t *self, fedmq_error_t *err)
{
    const fedmq_kuscia_plan_t *plan = &self->plan;
    const char *keys_path = fedmq_get_option(self->arguments, "kit");
    const char *state_directory = fedmq_get_option(self->arguments, "state");
    if (!keys_path)
        return fedmq_fail(err, FEDMQ_USAGE, "--kit is missing, and FEDMQ_KIT is not set");
    if (!fedmq_kuscia_check_storage(keys_path, plan->is_broker ? state_directory : nullptr, err))
        return false;
    if (plan->is_site) {
        self->site_kit = fedmq_kuscia_find_site_kit(keys_path, self->task.own->name, err);
        if (!self->site_kit)
            return false;
    }
    if (!plan->is_broker) {
        FEDMQ_AUTO_FREE char *address = format_broker_address(plan);
        return run_site(self, fedmq_get_variable("FEDMQ_ADDRESS") ?: address, err);
    }
    fedmq_broker_settings_t settings = {};
    return prepare_broker(self, &settings, err) &&
           (plan->is_site ? run_broker_and_site : serve_job)(self, &settings, err);
}

static bool run_task(local_roles_t *self, fedmq_error_t *err)
{
    const char *path = self->arguments->operands[0];
    if (!fedmq_kuscia_task_load(&self->task, path, err))
        return false;
    if (fedmq_get_option(self->arguments, "print")) {
        print_plan(self);
        return true;
    }
    if (!fedmq_kuscia_plan_init(&self->plan, &self->task, *self->command, err))
        return fedmq_wrap(err, "%s", path);
    const char *party = self->task.own->name;
    if (!self->plan.is_broker && !self->plan.is_site) {
        fedmq_log(FEDMQ_LOG_INFO, "%s is neither the broker nor among the job's sites", party);
        return true;
    }
    if (self->plan.is_site && !*self->command)
        return fedmq_fail(err, FEDMQ_USAGE, "%s is a site, and needs a command after --", party);
    return run_roles(self, err);
}

static bool run_command(const fedmq_arguments_t *arguments, fedmq_error_t *err)
{
    local_roles_t self = {.arguments = arguments, .command = arguments->operands + 1};
    bool ok = run_task(&self, err);
    fedmq_job_file_close(&self.plan.job);
    fedmq_kuscia_task_close(&self.task);
    free(self.site_kit);
    free(self.model_directory);
    free(self.broker_directory);
    return ok;
}

const fedmq_command_t fedmq_kuscia_command = {
    .name = "kuscia",
    .usage = "TASK_CONFIG [--print] [--kit KIT] [--state DIR] [--models DIR] [--once] "
             "[-- COMMAND...]",
    .summary = "Run the broker or a site from a Kuscia task config",
    .details =
        "The broker is the party that the settings name as \"broker\", or else the one with the\n"
        "role server, or else the first by name. The other settings define the job. A site\n"
        "runs the command for each task, as `fedmq worker` does.\n",
    .example = "fedmq kuscia task-config.conf --kit /keys --state /data -- ./train.sh",
    .options = {{"print", .help = "only print the resolved configuration, as JSON"},
                {"kit", "KIT", "a kit, or this party's key directory", .variable = "FEDMQ_KIT"},
                {"state", "DIR", .help = "the state directory (default: the key directory)"},
                {"models", "DIR", .help = "the model directory (default: that of TASK_CONFIG)"},
                {"once", .help = "run the command once; it connects to the broker itself"}},
    .operand_count = {.min = 1, .max = SIZE_MAX},
    .run = run_command,
};
