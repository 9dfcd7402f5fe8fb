#include "common/file.h"

#include "common/alloc.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <sodium.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

void fedmq_close_descriptor(int *fd)
{
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
}

char *fedmq_get_sibling_path(const char *path, const char *name)
{
    FEDMQ_AUTO_FREE char *copy = fedmq_strdup(path);
    return fedmq_format("%s/%s", dirname(copy), name);
}

fedmq_atomic_file_t *fedmq_atomic_file_open(const char *path, mode_t mode, fedmq_error_t *err)
{
    struct stat old_status;
    if (stat(path, &old_status) == 0) {
        if (!S_ISREG(old_status.st_mode))
            return fedmq_reject_null(
                err, "cannot write %s: it is %s; give the name of a file", path,
                S_ISDIR(old_status.st_mode) ? "a directory" : "a device or a pipe");
        mode &= old_status.st_mode;
    }
    fedmq_atomic_file_t *self = fedmq_alloc(1, sizeof *self);
    self->path = realpath(path, nullptr) ?: fedmq_strdup(path);
    char name[32];
    snprintf(name, sizeof name, ".fedmq-%08x%08x.tmp", randombytes_random(), randombytes_random());
    self->temporary_path = fedmq_get_sibling_path(self->path, name);
    self->fd = open(self->temporary_path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    if (self->fd < 0) {
        fedmq_fail_errno(err, "cannot write %s", path);
        fedmq_atomic_file_close(&self);
    }
    return self;
}

bool fedmq_atomic_file_write(const fedmq_atomic_file_t *self, uint64_t offset, const void *data,
                             size_t bytes, fedmq_error_t *err)
{
    for (size_t done_bytes = 0; done_bytes < bytes;) {
        ssize_t written_bytes =
            TEMP_FAILURE_RETRY(pwrite(self->fd, (const char *)data + done_bytes, bytes - done_bytes,
                                      (off_t)(offset + done_bytes)));
        if (written_bytes < 0)
            return fedmq_fail_errno(err, "cannot write %s", self->path);
        done_bytes += (size_t)written_bytes;
    }
    return true;
}

void fedmq_atomic_file_start_sync(const fedmq_atomic_file_t *self, uint64_t offset, size_t bytes)
{
    sync_file_range(self->fd, (off_t)offset, (off_t)bytes, SYNC_FILE_RANGE_WRITE);
}

bool fedmq_atomic_file_sync(const fedmq_atomic_file_t *self, fedmq_error_t *err)
{
    return fsync(self->fd) == 0 || fedmq_fail_errno(err, "cannot write %s", self->path);
}

bool fedmq_atomic_file_commit(fedmq_atomic_file_t *self, fedmq_error_t *err)
{
    if (rename(self->temporary_path, self->path) != 0)
        return fedmq_fail_errno(err, "cannot replace %s", self->path);
    free(FEDMQ_TAKE(&self->temporary_path));
    return fedmq_file_sync_parent(self->path, err);
}

void fedmq_atomic_file_close(fedmq_atomic_file_t **self_p)
{
    fedmq_atomic_file_t *self = FEDMQ_TAKE(self_p);
    if (!self)
        return;
    if (self->fd >= 0) {
        close(self->fd);
        if (self->temporary_path)
            unlink(self->temporary_path);
    }
    free(self->temporary_path);
    free(self->path);
    free(self);
}

bool fedmq_file_replace(const char *path, mode_t mode, const void *data, size_t bytes,
                        fedmq_error_t *err)
{
    FEDMQ_AUTO(fedmq_atomic_file_close) auto file = fedmq_atomic_file_open(path, mode, err);
    return file && fedmq_atomic_file_write(file, 0, data, bytes, err) &&
           fedmq_atomic_file_sync(file, err) && fedmq_atomic_file_commit(file, err);
}

bool fedmq_file_sync_parent(const char *path, fedmq_error_t *err)
{
    FEDMQ_AUTO_FREE char *directory = fedmq_get_sibling_path(path, "");
    FEDMQ_AUTO_CLOSE int fd = open(directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    /* EINVAL: the file system, such as CIFS, does not sync directories. */
    return (fd >= 0 && (fsync(fd) == 0 || errno == EINVAL)) ||
           fedmq_fail_errno(err, "cannot sync the directory %s", directory);
}

bool fedmq_file_read(int fd, const char *path, uint64_t offset, void *data, size_t bytes,
                     fedmq_error_t *err)
{
    for (size_t done_bytes = 0; done_bytes < bytes;) {
        ssize_t read_bytes = TEMP_FAILURE_RETRY(
            pread(fd, (char *)data + done_bytes, bytes - done_bytes, (off_t)(offset + done_bytes)));
        if (read_bytes < 0)
            return fedmq_fail_errno(err, "cannot read %s", path);
        if (read_bytes == 0)
            return fedmq_reject(err, "%s ends early, at byte %" PRIu64, path, offset + done_bytes);
        done_bytes += (size_t)read_bytes;
    }
    return true;
}
