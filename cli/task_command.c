/* Runs a command for a task, and exchanges the model and the result with it as files.
 * The command's output and errors may contain private data, so details go only to this site's log
 * and the broker gets a fixed message. */
#include "cli/client.h"

#include "cli/child.h"
#include "cli/yaml_file.h"
#include "common/alloc.h"
#include "common/log.h"
#include "common/tensor/safetensors.h"
#include "common/yaml_scalar.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

constexpr int MAX_OPEN_DIRECTORIES = 16;

typedef struct {
    fedmq_task_t *task;
    char *label; /* for the log */
    char *directory;
    char *model_path;
    char *result_path;
    char *report_path;
    char *config_path;
} task_files_t;

typedef struct {
    double weight;
    json_t *metrics;
    bool diff;
} report_t;

static const fedmq_key_t report_keys[] = {
    {.name = "weight", .offset = offsetof(report_t, weight), .kind = FEDMQ_KIND_NUMBER},
    {.name = "metrics", .offset = offsetof(report_t, metrics), .kind = FEDMQ_KIND_OBJECT},
    {.name = "diff", .offset = offsetof(report_t, diff), .kind = FEDMQ_KIND_FLAG},
};

static const fedmq_schema_t report_schema = {report_keys, FEDMQ_COUNT(report_keys), .version = 1};

/* Metrics are loaded as text, so that a non-finite metric does not invalidate the file. */
static const fedmq_key_t load_keys[] = {
    {.name = "weight", .kind = FEDMQ_KIND_NUMBER},
    {.name = "metrics", .kind = FEDMQ_KIND_TEXT_MAP},
    {.name = "diff", .kind = FEDMQ_KIND_FLAG},
};

static const fedmq_schema_t load_schema = {load_keys, FEDMQ_COUNT(load_keys), .version = 1};

/* No fsync: the file is removed after the task, usually before it reaches the disk. */
static bool write_model(const task_files_t *self, fedmq_error_t *err)
{
    const fedmq_params_t *params = self->task->params;
    fedmq_atomic_file_t file = {.path = self->model_path,
                                .fd = open(self->model_path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600)};
    if (file.fd < 0)
        return fedmq_fail_errno(err, "cannot write %s", file.path);
    bool ok = fedmq_safetensors_write(&file, params, params->metadata, err);
    return (close(file.fd) == 0 || !ok || fedmq_fail_errno(err, "cannot write %s", file.path)) &&
           ok;
}

static bool create_task_files(task_files_t *self, fedmq_task_t *task, fedmq_error_t *err)
{
    FEDMQ_AUTO_FREE char *directory =
        fedmq_format("%s/fedmq-XXXXXX", fedmq_get_temporary_directory());
    *self = (task_files_t){.task = task,
                           .label = fedmq_format("round %" PRIu64 " %s", task->round, task->name)};
    if (!mkdtemp(directory))
        return fedmq_fail_errno(err, "cannot create %s; TMPDIR can name another directory",
                                directory);
    self->directory = fedmq_strdup(directory);
    self->model_path = fedmq_format("%s/model.safetensors", directory);
    self->result_path = fedmq_format("%s/result.safetensors", directory);
    self->report_path = fedmq_format("%s/report.json", directory);
    self->config_path = fedmq_child_write_config(task->config, directory, err);
    return self->config_path && write_model(self, err);
}

static int remove_entry(const char *path, const struct stat *, int, struct FTW *)
{
    if (remove(path) != 0)
        fedmq_log(FEDMQ_LOG_WARNING, "cannot remove %s: %s", path, strerror(errno));
    return 0;
}

static void remove_task_files(task_files_t *self)
{
    if (self->directory)
        nftw(self->directory, remove_entry, MAX_OPEN_DIRECTORIES, FTW_DEPTH | FTW_PHYS);
    free(self->config_path);
    free(self->report_path);
    free(self->result_path);
    free(self->model_path);
    free(self->directory);
    free(self->label);
}

static bool run_command(const task_files_t *self, char *const *command, const char *site,
                        int *status, fedmq_error_t *err)
{
    char *variables[] = {
        fedmq_format("FEDMQ_MODEL=%s", self->model_path),
        fedmq_format("FEDMQ_RESULT=%s", self->result_path),
        fedmq_format("FEDMQ_REPORT=%s", self->report_path),
        fedmq_format("FEDMQ_TASK=%s", self->task->name),
        fedmq_format("FEDMQ_ROUND=%" PRIu64, self->task->round),
        fedmq_format("FEDMQ_SITE=%s", site),
        fedmq_format("FEDMQ_MASKED=%d", self->task->is_masked),
        fedmq_child_format_config_variable(self->task->config),
        fedmq_format("FEDMQ_CONFIG_FILE=%s", self->config_path),
        nullptr,
    };
    return fedmq_child_run(command, variables, status, err);
}

static bool report_exit_status(const task_files_t *self, int status, fedmq_error_t *err)
{
    FEDMQ_AUTO_FREE char *reason =
        WIFEXITED(status) ? fedmq_format("the command exited with status %d", WEXITSTATUS(status))
                          : fedmq_format("the command was ended by signal %d", WTERMSIG(status));
    fedmq_log(FEDMQ_LOG_ERROR, "%s: %s", self->label, reason);
    return fedmq_task_fail(self->task, reason, err);
}

/* NaN for any non-finite value, which languages write as NaN, null, "NA", .inf and so on. */
static double parse_metric(const json_t *text)
{
    json_auto_t *number = json_is_string(text)
                              ? fedmq_yaml_scalar_parse(json_string_value(text), &(fedmq_error_t){})
                              : nullptr;
    return json_is_number(number) ? json_number_value(number) : NAN;
}

/* The YAML reader accepts JSON, tolerates what scripts print, and reports line numbers. */
static bool read_report(fedmq_yaml_file_t *file, const char *path, report_t *report,
                        fedmq_error_t *err)
{
    const char *invalid_key;
    return fedmq_yaml_file_load(file, path, &load_schema, err) &&
           (fedmq_schema_read(&report_schema, file->root, report, &invalid_key, err) ||
            fedmq_yaml_file_add_context(file, invalid_key, err));
}

/* Overwrites task->params if the layouts are equal, since that buffer is sent without a copy. */
static bool read_result(const task_files_t *self, fedmq_params_t **loaded, fedmq_error_t *err)
{
    const fedmq_params_t *task_params = self->task->params;
    FEDMQ_AUTO(fedmq_safetensors_close) auto file = fedmq_safetensors_open(self->result_path, err);
    if (!file)
        return false;
    return fedmq_layout_equal(file->layout, task_params->layout)
               ? fedmq_safetensors_read(file, 0, task_params->layout->bytes,
                                        task_params->values->data, err)
               : (*loaded = fedmq_params_load(self->result_path, err)) != nullptr;
}

/* After FEDMQ_INVALID or FEDMQ_SYSTEM, the task is still open. */
static bool reply_with_files(const task_files_t *self, fedmq_error_t *err)
{
    bool has_result = access(self->result_path, F_OK) == 0;
    bool has_report = access(self->report_path, F_OK) == 0;
    if (!has_result && !has_report)
        return fedmq_reject(err, "the command wrote neither $FEDMQ_RESULT nor $FEDMQ_REPORT");
    FEDMQ_AUTO(fedmq_yaml_file_close) fedmq_yaml_file_t file = {};
    report_t report = {.weight = 1};
    if (has_report && !read_report(&file, self->report_path, &report, err))
        return false;
    FEDMQ_AUTO_FREE fedmq_metric_t *metrics =
        fedmq_alloc(json_object_size(report.metrics), sizeof *metrics);
    fedmq_reply_t reply = {.is_diff = report.diff, .weight = report.weight, .metrics = metrics};
    const char *name;
    json_t *text;
    json_object_foreach (report.metrics, name, text)
        metrics[reply.metric_count++] = (fedmq_metric_t){name, parse_metric(text)};
    FEDMQ_AUTO(fedmq_params_release) fedmq_params_t *loaded = nullptr;
    if (has_result && !read_result(self, &loaded, err))
        return false;
    if (has_result)
        reply.params = loaded ?: self->task->params;
    return fedmq_task_reply(self->task, &reply, err);
}

static bool report_result(const task_files_t *self, fedmq_error_t *err)
{
    if (reply_with_files(self, err)) {
        fedmq_log(FEDMQ_LOG_INFO, "%s: accepted", self->label);
        return true;
    }
    if (err->code != FEDMQ_INVALID && err->code != FEDMQ_SYSTEM && err->code != FEDMQ_NOT_FOUND)
        return false;
    fedmq_log(FEDMQ_LOG_ERROR, "%s: %s", self->label, err->text);
    return fedmq_task_fail(self->task, "the command left no usable result; the site's log says why",
                           err);
}

bool fedmq_run_task_command(char *const *command, const char *site, fedmq_task_t *task,
                            fedmq_error_t *err)
{
    task_files_t self;
    int status = 0;
    bool ok =
        create_task_files(&self, task, err) && run_command(&self, command, site, &status, err);
    if (!ok)
        fedmq_task_fail(task, "the site could not start its command", &(fedmq_error_t){});
    else if (fedmq_child_get_stop_signal())
        ok = fedmq_fail(err, FEDMQ_INTERRUPTED, "interrupted");
    else
        ok = status ? report_exit_status(&self, status, err) : report_result(&self, err);
    bool is_refused = !ok && err->code == FEDMQ_REFUSED;
    if (is_refused && !task->is_late) /* the library itself logs the rejection of a late result */
        fedmq_log(FEDMQ_LOG_WARNING, "%s: refused: %s", self.label, err->text);
    remove_task_files(&self);
    return ok || is_refused;
}
