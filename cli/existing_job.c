#include "cli/existing_job.h"

#include "common/alloc.h"
#include "common/log.h"

#include <errno.h>
#include <unistd.h>

static bool has_same_settings(const fedmq_job_record_t *record, const fedmq_settings_t *settings)
{
    FEDMQ_AUTO(fedmq_settings_clear) fedmq_settings_t stored = {};
    return record->settings &&
           fedmq_settings_parse(&stored, record->settings, &(fedmq_error_t){}) &&
           json_equal(stored.json, settings->json);
}

static bool fail_as_different(const char *state_directory, const char *job, const char *difference,
                              const char *path, fedmq_error_t *err)
{
    return fedmq_fail(err, FEDMQ_EXISTS,
                      "the job %s exists with %s%s. To resume it, omit --job. To start from "
                      "scratch, give the job another name, or remove %s/jobs/%s with its models",
                      job, difference, path, state_directory, job);
}

static bool check_model(fedmq_store_t *store, const char *state_directory, const char *job,
                        const char *name, const char *path, fedmq_error_t *err)
{
    if (access(path, F_OK) != 0 && errno == ENOENT) {
        fedmq_log(FEDMQ_LOG_INFO, "job %s: %s does not exist; using the saved model", job, path);
        return true;
    }
    FEDMQ_AUTO(fedmq_params_release) auto params = fedmq_params_load(path, err);
    if (!params)
        return false;
    bool is_same = false;
    if (fedmq_store_match_initial_model(store, job, name, params, &is_same, err))
        return is_same ||
               fail_as_different(state_directory, job, "another initial model than ", path, err);
    if (err->code == FEDMQ_NOT_FOUND)
        fedmq_log(FEDMQ_LOG_WARNING, "%s is ignored: %s", path, err->text);
    return err->code == FEDMQ_NOT_FOUND;
}

bool fedmq_check_existing_job(fedmq_store_t *store, const char *state_directory,
                              const fedmq_job_record_t *record, const fedmq_job_file_t *job,
                              fedmq_error_t *err)
{
    if (record->is_corrupt)
        return fedmq_reject(err, "job %s cannot be resumed: %s", record->name, record->error);
    if (!has_same_settings(record, &job->settings))
        return fail_as_different(state_directory, record->name, "other settings", "", err);
    const char *name;
    json_t *value;
    json_object_foreach (job->settings.models, name, value) {
        FEDMQ_AUTO_FREE char *path = fedmq_job_file_resolve_path(job, json_string_value(value));
        if (!check_model(store, state_directory, record->name, name, path, err))
            return false;
    }
    return true;
}
