/* The paths of jobs, and detection of a directory that was moved, removed or replaced while the
 * broker runs. Otherwise a save would recreate the directory without keys or history, and a load
 * would find no saved model. */
#include "broker/store/internal.h"

#include <errno.h>
#include <sys/stat.h>

store_path_t store_get_job_directory(const fedmq_store_t *self, const char *job)
{
    return store_join_path(self->jobs_directory.text, job);
}

store_path_t store_get_job_path(const fedmq_store_t *self, const char *job, const char *file)
{
    return store_format_path("%s/%s/%s", self->jobs_directory.text, job, file);
}

store_path_t store_get_temporary_job_path(const fedmq_store_t *self, const char *job)
{
    return store_format_path("%s/.fedmq-%s.tmp", self->jobs_directory.text, job);
}

bool store_is_job_directory(const char *path, const char *name)
{
    struct stat status;
    return fedmq_name_check(name, "job name", &(fedmq_error_t){}) &&
           (stat(path, &status) == 0 ? S_ISDIR(status.st_mode) : errno != ENOENT);
}

bool store_has_job_files(const char *path)
{
    return !store_is_missing(store_join_path(path, STORE_RECORD_FILE).text) ||
           !store_is_missing(store_join_path(path, STORE_HISTORY_FILE).text);
}

static bool report_moved(const char *path, fedmq_error_t *err)
{
    return fedmq_fail(err, FEDMQ_SYSTEM,
                      "the directory %s was moved or removed while the broker was running; move it "
                      "back, or restart the broker",
                      path);
}

bool store_check_location(const fedmq_store_t *self, fedmq_error_t *err)
{
    const char *path = self->state_directory.text;
    struct stat expected, actual;
    if (fstat(self->state_directory_fd, &expected) != 0 || stat(path, &actual) != 0)
        return errno == ENOENT ? report_moved(path, err)
                               : fedmq_fail_errno(err, "cannot read the directory %s", path);
    if (actual.st_dev != expected.st_dev || actual.st_ino != expected.st_ino)
        return report_moved(path, err);
    return !store_is_missing(self->jobs_directory.text) ||
           report_moved(self->jobs_directory.text, err);
}

bool store_check_job_location(fedmq_store_t *self, const char *job, fedmq_error_t *err)
{
    pthread_mutex_lock(&self->mutex);
    bool is_known = json_object_get(self->known_jobs, job) != nullptr;
    pthread_mutex_unlock(&self->mutex);
    store_path_t path = store_get_job_directory(self, job);
    return store_check_location(self, err) &&
           (!is_known || store_has_job_files(path.text) || report_moved(path.text, err));
}

bool store_make_job_directory(fedmq_store_t *self, const char *job, fedmq_error_t *err)
{
    return fedmq_name_check(job, "job name", err) && store_check_job_location(self, job, err) &&
           store_make_directory(store_get_job_path(self, job, "").text, err);
}

void store_set_job_known(fedmq_store_t *self, const char *job, bool is_known)
{
    pthread_mutex_lock(&self->mutex);
    if (is_known) {
        json_object_set(self->known_jobs, job, json_true());
    } else {
        json_object_del(self->known_jobs, job);
        json_object_del(self->valid_checksums, job);
    }
    pthread_mutex_unlock(&self->mutex);
}
