/* A saved model: its latest checkpoint and its previous checkpoint.
 *
 * Only a rename replaces the latest checkpoint, and only a checkpoint that is known to be valid
 * becomes the previous. A load changes nothing, so corruption is reported until the next save. */
#include "broker/store/internal.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <unistd.h>

/* Only `latest` ends in .safetensors, so the files of different models never collide. */
typedef struct {
    fedmq_store_t *store;
    const char *job, *name;
    store_path_t latest, previous, ids;
} model_paths_t;

static bool init_paths(model_paths_t *paths, fedmq_store_t *store, const char *job,
                       const char *directory, const char *name, fedmq_error_t *err)
{
    *paths = (model_paths_t){.store = store, .job = job, .name = name};
    paths->latest = store_format_path("%s/%s.safetensors", directory, name);
    paths->previous = store_format_path("%s.previous", paths->latest.text);
    paths->ids = store_format_path("%s.ids", paths->latest.text);
    return fedmq_name_check(job, "job name", err) && fedmq_name_check(name, "model name", err);
}

/* ---- Checksums of valid checkpoints, so that a save need not verify the latest again -------- */

/* Removes the entry if `header` is nullptr. */
static void cache_checksum(const model_paths_t *paths, const checkpoint_header_t *header)
{
    json_t *cache = paths->store->valid_checksums;
    pthread_mutex_lock(&paths->store->mutex);
    if (header && !json_object_get(cache, paths->job))
        json_object_set_new(cache, paths->job, json_object());
    json_t *models = json_object_get(cache, paths->job);
    if (header)
        json_object_set_new(models, paths->name, json_string(header->checksum.hex));
    else
        json_object_del(models, paths->name);
    pthread_mutex_unlock(&paths->store->mutex);
}

static bool find_cached_checksum(const model_paths_t *paths, store_checksum_t *checksum)
{
    pthread_mutex_lock(&paths->store->mutex);
    const json_t *models = json_object_get(paths->store->valid_checksums, paths->job);
    const char *hex = json_string_value(json_object_get(models, paths->name));
    if (hex)
        snprintf(checksum->hex, sizeof checksum->hex, "%s", hex);
    pthread_mutex_unlock(&paths->store->mutex);
    return hex && !store_is_missing(paths->latest.text);
}

/* ---- Saving -------------------------------------------------------------------------------- */

/* The history must contain every saved round. */
static bool sync_history(const model_paths_t *paths, fedmq_error_t *err)
{
    store_path_t path = store_get_job_path(paths->store, paths->job, STORE_HISTORY_FILE);
    int fd = open(path.text, O_WRONLY | O_CLOEXEC);
    bool ok = (fd >= 0 ? fdatasync(fd) == 0 : errno == ENOENT) ||
              fedmq_fail_errno(err, "cannot write %s", path.text);
    if (fd >= 0)
        close(fd);
    return ok;
}

/* Hard-links `previous` to `latest`. Without hard links, as on SMB shares, renames it: after a
 * crash at that point, a load falls back to `previous`. */
static bool link_previous(const model_paths_t *paths, fedmq_error_t *err)
{
    if (unlink(paths->previous.text) == 0 || errno == ENOENT) {
        if (link(paths->latest.text, paths->previous.text) == 0)
            return true;
        bool lacks_links = errno == EPERM || errno == ENOTSUP || errno == ENOSYS;
        if (lacks_links && rename(paths->latest.text, paths->previous.text) == 0)
            return true;
    }
    return fedmq_fail_errno(err, "cannot write %s", paths->previous.text);
}

/* Saves the ids, and makes the latest checkpoint the previous if it is valid. */
static bool rotate_checkpoints(const model_paths_t *paths, const checkpoint_header_t *header,
                               const uint8_t *id, fedmq_error_t *err)
{
    checkpoint_header_t retained = {};
    fedmq_error_t cause;
    checkpoint_status_t status = find_cached_checksum(paths, &retained.checksum)
                                     ? CHECKPOINT_VALID
                                     : store_read_with_state(paths->latest.text, paths->latest.text,
                                                             nullptr, &retained, &cause);
    if (status == CHECKPOINT_UNREADABLE ||
        (status != CHECKPOINT_VALID &&
         store_checkpoint_read_header(paths->previous.text, &retained, &cause) ==
             CHECKPOINT_UNREADABLE)) {
        *err = cause;
        return false;
    }
    return store_id_save(paths->ids.text, header->checksum.hex, id, retained.checksum.hex, err) &&
           (status != CHECKPOINT_VALID || link_previous(paths, err));
}

static bool write_model(const model_paths_t *paths, const fedmq_snapshot_t *model,
                        fedmq_error_t *err)
{
    checkpoint_header_t header = {};
    fedmq_atomic_file_t *file =
        store_state_write(paths->latest.text, model, &header.state, err)
            ? fedmq_atomic_file_open(paths->latest.text, STORE_FILE_MODE, err)
            : nullptr;
    bool ok = file && store_checkpoint_write(file, model, &header, err) &&
              fedmq_atomic_file_sync(file, err) && sync_history(paths, err) &&
              rotate_checkpoints(paths, &header, model->id, err) &&
              fedmq_atomic_file_commit(file, err);
    fedmq_atomic_file_close(&file);
    cache_checksum(paths, ok ? &header : nullptr);

    /* The first checkpoint is also the previous, or its loss would look like a new job. */
    if (ok && store_is_missing(paths->previous.text))
        (void)!link(paths->latest.text, paths->previous.text);
    if (model->params->state)
        store_remove_unreferenced_states(paths->latest.text, paths->previous.text);
    return ok;
}

bool store_write_model(fedmq_store_t *self, const char *job, const char *directory,
                       const char *name, const fedmq_snapshot_t *model, fedmq_error_t *err)
{
    model_paths_t paths;
    return init_paths(&paths, self, job, directory, name, err) && write_model(&paths, model, err);
}

bool fedmq_store_save_model(fedmq_store_t *self, const char *job, const char *name,
                            const fedmq_snapshot_t *model, fedmq_error_t *err)
{
    return store_make_job_directory(self, job, err) &&
           store_write_model(self, job, store_get_job_directory(self, job).text, name, model, err);
}

/* ---- Loading ------------------------------------------------------------------------------- */

/* On entry, `err` holds the error of the latest checkpoint. */
static bool load_previous(const model_paths_t *paths, checkpoint_status_t latest,
                          fedmq_params_t **params, checkpoint_header_t *header, fedmq_error_t *err)
{
    fedmq_error_t cause;
    checkpoint_status_t previous =
        store_read_with_state(paths->latest.text, paths->previous.text, params, header, &cause);
    if (previous == CHECKPOINT_VALID) {
        fedmq_reject(err, "%s; using the previous checkpoint, of round %" PRIu64, err->text,
                     header->round);
        return true;
    }
    if (previous == CHECKPOINT_UNREADABLE)
        return fedmq_fail(err, cause.code, "%s; %s", err->text, cause.text);
    bool was_saved = latest != CHECKPOINT_MISSING || previous != CHECKPOINT_MISSING;
    if (!was_saved && !store_id_check_previous(paths->ids.text, &was_saved, err))
        return false;
    if (!was_saved)
        return fedmq_fail(err, FEDMQ_NOT_FOUND, "job %s has no saved model named %s", paths->job,
                          paths->name);
    return fedmq_fail(err, cause.code,
                      "no usable checkpoint is left, so restore one from a backup or delete the "
                      "job: %s; %s",
                      err->text, cause.text);
}

bool fedmq_store_load_model(fedmq_store_t *self, const char *job, const char *name,
                            fedmq_snapshot_t *model, fedmq_error_t *err)
{
    model_paths_t paths;
    if (!init_paths(&paths, self, job, store_get_job_directory(self, job).text, name, err) ||
        !store_check_job_location(self, job, err))
        return false;
    checkpoint_header_t header;
    checkpoint_status_t status =
        store_read_with_state(paths.latest.text, paths.latest.text, &model->params, &header, err);
    cache_checksum(&paths, status == CHECKPOINT_VALID ? &header : nullptr);
    if (status == CHECKPOINT_VALID)
        *err = (fedmq_error_t){.code = FEDMQ_OK};
    else if (status == CHECKPOINT_UNREADABLE ||
             !load_previous(&paths, status, &model->params, &header, err))
        return false;
    model->round = header.round;
    if (store_id_find(paths.ids.text, header.checksum.hex, model->id, err))
        return true;
    fedmq_params_release(&model->params);
    return false;
}

bool fedmq_store_read_saved_round(fedmq_store_t *self, const char *job, const char *name,
                                  uint64_t *round)
{
    model_paths_t paths;
    checkpoint_header_t header;
    fedmq_error_t err;
    if (!init_paths(&paths, self, job, store_get_job_directory(self, job).text, name, &err))
        return false;
    checkpoint_status_t status = store_checkpoint_read_header(paths.latest.text, &header, &err);
    if (status == CHECKPOINT_MISSING || status == CHECKPOINT_CORRUPT)
        status = store_checkpoint_read_header(paths.previous.text, &header, &err);
    if (status == CHECKPOINT_VALID)
        *round = header.round;
    return status == CHECKPOINT_VALID;
}
