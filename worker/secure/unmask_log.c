#include "worker/secure/unmask_log.h"

#include "common/alloc.h"
#include "common/file.h"
#include "common/json_file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <jansson.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

enum { FORMAT_VERSION = 1 };

/* JOB.json. Version 0.1.0 wrote only this file, and so no cohorts for its rounds. */
typedef struct {
    json_int_t last_round, last_round_without_cohort;
} summary_t;

static char *format_summary_path(fedmq_unmask_log_t log)
{
    return fedmq_format("%s/%s.json", log.directory, log.job);
}

static char *format_round_path(fedmq_unmask_log_t log)
{
    return fedmq_format("%s/%s.rounds/%" PRIu64 ".json", log.directory, log.job, log.round);
}

static bool create_directory(const char *directory, fedmq_error_t *err)
{
    if (mkdir(directory, 0700) == 0)
        return fedmq_file_sync_parent(directory, err);
    return (errno == EEXIST && access(directory, W_OK) == 0) ||
           fedmq_fail_errno(err, "cannot write to %s; FEDMQ_UNMASKED names another directory",
                            directory);
}

typedef bool parse_fn(json_t *document, void *result, json_error_t *error);

/* Leaves `result` unchanged if the file is absent, or of an earlier job of the same name. */
static bool read_document(const char *path, uint64_t job_id, parse_fn *parse, void *result,
                          fedmq_error_t *err)
{
    fedmq_error_t cause;
    json_auto_t *document = fedmq_load_json_file(path, &cause);
    if (!document)
        return cause.code == FEDMQ_NOT_FOUND || fedmq_fail(err, cause.code, "%s", cause.text);
    json_error_t error;
    json_int_t version = FORMAT_VERSION, id;
    bool is_read =
        json_unpack_ex(document, &error, 0, "{sI sI}", "version", &version, "job_id", &id) == 0 &&
        ((uint64_t)id != job_id || parse(document, result, &error));
    if (version != FORMAT_VERSION)
        return fedmq_reject(err, "%s is not of format version %d", path, FORMAT_VERSION);
    return is_read || fedmq_reject(err, "%s is corrupt: %s", path, error.text);
}

static bool write_document(const char *path, uint64_t job_id, json_t *document, fedmq_error_t *err)
{
    json_object_set_new(document, "version", json_integer(FORMAT_VERSION));
    json_object_set_new(document, "job_id", json_integer((json_int_t)job_id));
    FEDMQ_AUTO_FREE char *text = json_dumps(document, JSON_COMPACT);
    return fedmq_file_replace(path, 0600, text, strlen(text), err);
}

static bool parse_summary(json_t *document, void *result, json_error_t *error)
{
    summary_t *summary = result;
    if (json_unpack_ex(document, error, 0, "{sI}", "round", &summary->last_round) != 0)
        return false;
    summary->last_round_without_cohort = summary->last_round;
    return json_unpack_ex(document, error, 0, "{s?I}", "last_round_without_cohort",
                          &summary->last_round_without_cohort) == 0;
}

static bool parse_cohort(json_t *document, void *result, json_error_t *error)
{
    fedmq_cohort_t *cohort = result;
    json_int_t id, site_count;
    json_t *names;
    if (json_unpack_ex(document, error, 0, "{sI sI so}", "cohort", &id, "site_count", &site_count,
                       "sites", &names) != 0)
        return false;
    *cohort = (fedmq_cohort_t){(uint64_t)id, (size_t)site_count,
                               .name_count = FEDMQ_MIN(json_array_size(names), FEDMQ_MAX_SHARES)};
    for (size_t i = 0; i < cohort->name_count; i++) {
        const char *name;
        if (json_unpack_ex(json_array_get(names, i), error, 0, "s", &name) != 0)
            return false;
        snprintf(cohort->names[i], sizeof cohort->names[i], "%s", name);
    }
    return true;
}

static bool read_round(fedmq_unmask_log_t log, summary_t *summary, fedmq_cohort_t *cohort,
                       fedmq_error_t *err)
{
    FEDMQ_AUTO_FREE char *path = format_summary_path(log), *round_path = format_round_path(log);
    *summary = (summary_t){};
    if (!read_document(path, log.job_id, parse_summary, summary, err))
        return false;
    *cohort = (fedmq_cohort_t){.id = log.round <= (uint64_t)summary->last_round_without_cohort};
    return read_document(round_path, log.job_id, parse_cohort, cohort, err);
}

bool fedmq_unmask_log_read(fedmq_unmask_log_t log, fedmq_cohort_t *cohort, fedmq_error_t *err)
{
    return create_directory(log.directory, err) && read_round(log, &(summary_t){}, cohort, err);
}

static bool write_cohort(fedmq_unmask_log_t log, const fedmq_cohort_t *cohort, fedmq_error_t *err)
{
    json_t *names = json_array();
    for (size_t i = 0; i < cohort->name_count; i++)
        json_array_append_new(names, json_string(cohort->names[i]));
    json_auto_t *document = json_pack("{sI sI so}", "cohort", (json_int_t)cohort->id, "site_count",
                                      (json_int_t)cohort->site_count, "sites", names);
    FEDMQ_AUTO_FREE char *directory = fedmq_format("%s/%s.rounds", log.directory, log.job);
    FEDMQ_AUTO_FREE char *path = format_round_path(log);
    return create_directory(directory, err) && write_document(path, log.job_id, document, err);
}

static bool add_round(fedmq_unmask_log_t log, const char *path, const fedmq_cohort_t *cohort,
                      fedmq_error_t *err)
{
    summary_t summary;
    fedmq_cohort_t recorded;
    if (!read_round(log, &summary, &recorded, err))
        return false;
    if (recorded.id != 0)
        return fedmq_cohorts_match(&recorded, cohort) ||
               fedmq_fail(err, FEDMQ_EXISTS, "another process has just written %s", path);
    json_auto_t *document =
        json_pack("{sI sI}", "round", FEDMQ_MAX(summary.last_round, (json_int_t)log.round),
                  "last_round_without_cohort", summary.last_round_without_cohort);
    return write_cohort(log, cohort, err) && write_document(path, log.job_id, document, err);
}

/* Holds a file lock, or two processes with one kit could both find the round unlogged. */
bool fedmq_unmask_log_write(fedmq_unmask_log_t log, const fedmq_cohort_t *cohort,
                            fedmq_error_t *err)
{
    FEDMQ_AUTO_FREE char *path = format_summary_path(log);
    FEDMQ_AUTO_FREE char *lock_path = fedmq_format("%s.lock", path);
    FEDMQ_AUTO_CLOSE int lock = open(lock_path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (lock < 0 || flock(lock, LOCK_EX | LOCK_NB) != 0)
        return fedmq_fail_errno(err, "cannot lock %s", lock_path);
    return add_round(log, path, cohort, err);
}
