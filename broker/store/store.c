/* Opens a state directory, and removes the temporary files that a crash left. */
#include "broker/store/internal.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <sodium.h>
#include <unistd.h>

static bool remove_if_temporary(const char *path, const char *name, void *, fedmq_error_t *err)
{
    return fnmatch(FEDMQ_TEMPORARY_FILE_PATTERN, name, 0) != 0 || store_remove(path, err);
}

static bool clean_job_directory(const char *path, const char *name, void *user, fedmq_error_t *err)
{
    if (!store_is_job_directory(path, name))
        return remove_if_temporary(path, name, user, err);
    return store_visit_entries(path, remove_if_temporary, nullptr, err);
}

static bool open_state_directory(fedmq_store_t *self, fedmq_error_t *err)
{
    const char *path = self->state_directory.text;
    self->state_directory_fd = open(path, O_PATH | O_DIRECTORY | O_CLOEXEC);
    return self->state_directory_fd >= 0 || fedmq_fail_errno(err, "cannot open %s", path);
}

static bool load_identities(fedmq_store_t *self, const char *directory, fedmq_error_t *err)
{
    store_path_t key_path = store_join_path(directory, STORE_KEY_FILE);
    if (!fedmq_kit_load(key_path.text, &self->broker_kit, err))
        return false;
    if (self->broker_kit.role != FEDMQ_ROLE_BROKER)
        return fedmq_reject(err,
                            "%s is the kit of %s, not the broker's key; restore it from a backup",
                            key_path.text, self->broker_kit.name);
    self->roster_path = store_join_path(directory, STORE_ROSTER_FILE);
    return store_roster_load(&self->roster, self->roster_path.text, err);
}

static bool check_key_exists(const char *directory, fedmq_error_t *err)
{
    return !store_is_missing(store_join_path(directory, STORE_KEY_FILE).text) ||
           fedmq_fail(err, FEDMQ_NOT_FOUND,
                      "%s is not a state directory: it has no " STORE_KEY_FILE
                      "; create one with `fedmq init`",
                      directory);
}

fedmq_store_t *fedmq_store_open(const char *directory, fedmq_error_t *err)
{
    if (!store_check_path(directory, err) || !check_key_exists(directory, err))
        return nullptr;
    int lock_fd = store_lock(directory, err);
    if (lock_fd < 0)
        return nullptr;
    fedmq_store_t *self = fedmq_alloc(1, sizeof *self);
    self->state_directory = store_format_path("%s", directory);
    self->jobs_directory = store_format_path("%s/jobs", directory);
    self->lock_fd = lock_fd;
    self->valid_checksums = json_object();
    self->known_jobs = json_object();
    pthread_mutex_init(&self->mutex, nullptr);
    if (!open_state_directory(self, err) || !load_identities(self, directory, err) ||
        !store_make_directory(self->jobs_directory.text, err) ||
        !store_visit_entries(self->jobs_directory.text, clean_job_directory, self, err))
        fedmq_store_close(&self);
    return self;
}

void fedmq_store_close(fedmq_store_t **self_p)
{
    fedmq_store_t *self = *self_p;
    *self_p = nullptr;
    if (!self)
        return;
    close(self->lock_fd);
    if (self->state_directory_fd >= 0)
        close(self->state_directory_fd);
    sodium_memzero(&self->broker_kit, sizeof self->broker_kit);
    pthread_mutex_destroy(&self->mutex);
    json_decref(self->valid_checksums);
    json_decref(self->known_jobs);
    free(self->roster.identities);
    free(self);
}

const fedmq_kit_t *fedmq_store_get_broker_kit(const fedmq_store_t *self)
{
    return &self->broker_kit;
}
