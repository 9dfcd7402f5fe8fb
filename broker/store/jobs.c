/* Each job's record, job.json, and the deletion of jobs. */
#include "broker/store/internal.h"

#include <errno.h>
#include <string.h>

static const char *const state_names[] = {
    [FEDMQ_STATE_RUNNING] = "running",
    [FEDMQ_STATE_FINISHED] = "finished",
    [FEDMQ_STATE_FAILED] = "failed",
    [FEDMQ_STATE_ABORTED] = "aborted",
};

typedef struct {
    fedmq_store_t *store;
    fedmq_job_record_t *records;
    size_t count;
    size_t capacity;
} job_list_t;

const char *fedmq_get_job_state_name(fedmq_job_state_t state)
{
    return state_names[state];
}

static bool read_record(json_t *document, fedmq_job_record_t *record, fedmq_error_t *err)
{
    const char *state, *settings = nullptr, *error = nullptr, *public_error = "", *owner = "";
    json_int_t id = 0;
    json_error_t unpack_error;
    if (json_unpack_ex(document, &unpack_error, JSON_STRICT,
                       "{s:i s?I s:s s?s s?s s?s s?s s?{s:F s:F}}", "version", &(int){}, "id", &id,
                       "state", &state, "settings", &settings, "error", &error, "public_error",
                       &public_error, "owner", &owner, "privacy", "rho", &record->privacy.rho,
                       "delta", &record->privacy.delta) != 0)
        return fedmq_reject(err, "%s", unpack_error.text);
    for (size_t i = 0; i < FEDMQ_COUNT(state_names); i++) {
        if (strcmp(state, state_names[i]) == 0) {
            record->id = (uint64_t)id;
            record->state = (fedmq_job_state_t)i;
            record->settings = fedmq_strdup(settings);
            record->error = fedmq_strdup(error);
            snprintf(record->public_error, sizeof record->public_error, "%s", public_error);
            fedmq_sanitize_text(record->public_error);
            snprintf(record->owner, sizeof record->owner, "%s", owner);
            return true;
        }
    }
    return fedmq_reject(err, "unknown state \"%.40s\"", state);
}

/* Fails only on a read error, which must not turn a running job into a failed job. */
static bool load_record(const char *path, fedmq_job_record_t *record, fedmq_error_t *err)
{
    fedmq_error_t cause;
    json_auto_t *document = store_json_file_load(path, &cause);
    if (!document && cause.code == FEDMQ_SYSTEM) {
        *err = cause;
        return false;
    }
    bool ok = document && (read_record(document, record, &cause) ||
                           store_report_corruption(path, cause.text, &cause));
    if (!ok) {
        record->state = FEDMQ_STATE_FAILED;
        record->is_corrupt = true;
        record->error = fedmq_strdup(cause.text);
    }
    return true;
}

static bool list_job(const char *path, const char *name, void *user, fedmq_error_t *err)
{
    job_list_t *list = user;
    if (!store_is_job_directory(path, name) || !store_has_job_files(path))
        return true;
    list->records =
        fedmq_grow(list->records, &list->capacity, list->count + 1, sizeof *list->records);
    fedmq_job_record_t *record = &list->records[list->count++];
    snprintf(record->name, sizeof record->name, "%s", name);
    store_set_job_known(list->store, name, true);
    return load_record(store_join_path(path, STORE_RECORD_FILE).text, record, err);
}

void fedmq_store_free_records(fedmq_job_record_t *records, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        free(records[i].settings);
        free(records[i].error);
    }
    free(records);
}

fedmq_job_record_t *fedmq_store_load_jobs(fedmq_store_t *self, size_t *count, fedmq_error_t *err)
{
    job_list_t list = {.store = self};
    if (!store_visit_entries(self->jobs_directory.text, list_job, &list, err)) {
        fedmq_store_free_records(list.records, list.count);
        return nullptr;
    }
    *count = list.count;
    return list.records ? list.records : fedmq_alloc(0, sizeof *list.records);
}

bool store_write_record(const char *directory, const fedmq_job_record_t *record, fedmq_error_t *err)
{
    /* `error` may have been truncated inside a UTF-8 sequence. */
    char *error = fedmq_strdup(record->error);
    if (error && !fedmq_text_is_valid(error, strlen(error)))
        fedmq_sanitize_text(error);
    json_t *fields = json_pack("{ss ss* ss* ss*}", "state", state_names[record->state], "settings",
                               record->settings, "error", error, "owner",
                               record->owner[0] ? record->owner : nullptr);
    if (error && record->public_error[0])
        json_object_set_new(fields, "public_error", json_string(record->public_error));
    if (record->id)
        json_object_set_new(fields, "id", json_integer((json_int_t)record->id));
    if (record->privacy.rho > 0)
        json_object_set_new(
            fields, "privacy",
            json_pack("{sf sf}", "rho", record->privacy.rho, "delta", record->privacy.delta));
    free(error);
    return store_json_file_save(store_join_path(directory, STORE_RECORD_FILE).text, fields, err);
}

bool fedmq_store_save_record(fedmq_store_t *self, const fedmq_job_record_t *record,
                             fedmq_error_t *err)
{
    if (!store_make_job_directory(self, record->name, err) ||
        !store_write_record(store_get_job_directory(self, record->name).text, record, err))
        return false;
    store_set_job_known(self, record->name, true);
    return true;
}

bool fedmq_store_delete_job(fedmq_store_t *self, const char *job, fedmq_error_t *err)
{
    if (!fedmq_name_check(job, "job name", err) || !store_check_location(self, err))
        return false;
    store_set_job_known(self, job, false);

    /* The rename commits the deletion: fedmq_store_open removes what a crash leaves at `temporary`.
     */
    store_path_t directory = store_get_job_directory(self, job);
    store_path_t temporary = store_get_temporary_job_path(self, job);
    if (!store_remove(temporary.text, err))
        return false;
    if (rename(directory.text, temporary.text) != 0)
        return errno == ENOENT || fedmq_fail_errno(err, "cannot remove %s", directory.text);
    return fedmq_file_sync_parent(temporary.text, err) && store_remove(temporary.text, err);
}
