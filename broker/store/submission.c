/* A submitted job's directory, and the checksums of the job's initial models.
 *
 * The directory is filled under a temporary name and then renamed. A crash thus leaves nothing
 * under the job's name, and a directory there without job files is never the broker's. */
#include "broker/store/internal.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

#define INITIAL_FILE "initial.json"

static bool reject_entry(const char *path, const char *, void *, fedmq_error_t *err)
{
    return fedmq_fail(err, FEDMQ_EXISTS,
                      "%s exists and belongs to no job: move its directory out of jobs/, or use "
                      "another job name",
                      path);
}

bool fedmq_store_check_name_unused(const fedmq_store_t *self, const char *job, fedmq_error_t *err)
{
    store_path_t path = store_get_job_directory(self, job);
    return store_is_missing(path.text) ||
           store_visit_entries(path.text, reject_entry, nullptr, err);
}

static bool fill_directory(fedmq_store_t *self, const char *directory,
                           const fedmq_job_record_t *record, const fedmq_named_snapshot_t *models,
                           size_t model_count, fedmq_error_t *err)
{
    json_auto_t *checksums = json_object();
    bool ok = store_remove(directory, err) && store_make_directory(directory, err);
    for (size_t i = 0; ok && i < model_count; i++) {
        const fedmq_named_snapshot_t *model = &models[i];
        store_checksum_t checksum = store_compute_tensor_checksum(model->snapshot.params);
        json_object_set_new(checksums, model->name, json_string(checksum.hex));
        ok = store_write_model(self, record->name, directory, model->name, &model->snapshot, err);
    }
    return ok &&
           store_json_file_save(store_join_path(directory, INITIAL_FILE).text,
                                json_pack("{sO}", "checksums", checksums), err) &&
           store_write_record(directory, record, err);
}

bool fedmq_store_create_job(fedmq_store_t *self, const fedmq_job_record_t *record,
                            const fedmq_named_snapshot_t *models, size_t model_count,
                            fedmq_error_t *err)
{
    const char *job = record->name;
    if (!fedmq_name_check(job, "job name", err) || !store_check_location(self, err))
        return false;
    store_path_t temporary = store_get_temporary_job_path(self, job);
    store_path_t path = store_get_job_directory(self, job);
    /* rename() replaces only an empty directory. */
    if (!fill_directory(self, temporary.text, record, models, model_count, err) ||
        !(rename(temporary.text, path.text) == 0 ||
          fedmq_fail_errno(err, "cannot create %s", path.text))) {
        store_set_job_known(self, job, false);
        store_remove(temporary.text, &(fedmq_error_t){});
        return false;
    }
    if (!fedmq_file_sync_parent(path.text, err)) {
        fedmq_store_delete_job(self, job, &(fedmq_error_t){});
        return false;
    }
    store_set_job_known(self, job, true);
    return true;
}

static bool read_recorded_checksum(const fedmq_store_t *self, const char *job, const char *name,
                                   store_checksum_t *checksum, fedmq_error_t *err)
{
    json_auto_t *document =
        store_json_file_load(store_get_job_path(self, job, INITIAL_FILE).text, err);
    if (!document)
        return false;
    const char *text =
        json_string_value(json_object_get(json_object_get(document, "checksums"), name));
    snprintf(checksum->hex, sizeof checksum->hex, "%s", text ? text : "");
    return *checksum->hex ||
           fedmq_fail(err, FEDMQ_NOT_FOUND, "no checksum of %s is recorded", name);
}

/* A job from 0.1.0 has no checksums, but a checkpoint of round 0 is still its initial model. */
static bool compute_saved_checksum(fedmq_store_t *self, const char *job, const char *name,
                                   store_checksum_t *checksum, fedmq_error_t *err)
{
    fedmq_snapshot_t model = {};
    if (!fedmq_store_load_model(self, job, name, &model, err))
        return false;
    *checksum = store_compute_tensor_checksum(model.params);
    fedmq_params_release(&model.params);
    return model.round == 0 ||
           fedmq_fail(err, FEDMQ_NOT_FOUND, "job %s has no checksum of its initial model", job);
}

bool fedmq_store_match_initial_model(fedmq_store_t *self, const char *job, const char *name,
                                     const fedmq_params_t *params, bool *is_same,
                                     fedmq_error_t *err)
{
    store_checksum_t expected;
    if (!read_recorded_checksum(self, job, name, &expected, err) &&
        (err->code != FEDMQ_NOT_FOUND || !compute_saved_checksum(self, job, name, &expected, err)))
        return false;
    *is_same = strcmp(expected.hex, store_compute_tensor_checksum(params).hex) == 0;
    return true;
}
