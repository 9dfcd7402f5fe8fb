/* Atomic, durable file replacement. Errors name the path. */
#pragma once

#include "common/error.h"

#include <sys/types.h>

/* The fnmatch pattern of temporary files. Only a crash leaves a temporary file behind. */
#define FEDMQ_TEMPORARY_FILE_PATTERN ".fedmq-*.tmp"

/* A file's new contents, in a temporary file in the same directory: open, write, sync, commit,
 * close. The old file is unchanged until the commit. */
typedef struct {
    char *path;
    char *temporary_path; /* nullptr after the commit */
    int fd;
} fedmq_atomic_file_t;

/* The new file gets `mode`, masked by the umask and by the mode of the file that it replaces.
 * Follows a symbolic link; rejects a directory, device or pipe. */
fedmq_atomic_file_t *fedmq_atomic_file_open(const char *path, mode_t mode, fedmq_error_t *err);

/* Several threads may write at once. */
[[nodiscard]] bool fedmq_atomic_file_write(const fedmq_atomic_file_t *self, uint64_t offset,
                                           const void *data, size_t bytes, fedmq_error_t *err);

/* Starts writeback of a final range, which shortens fedmq_atomic_file_sync. */
void fedmq_atomic_file_start_sync(const fedmq_atomic_file_t *self, uint64_t offset, size_t bytes);

/* Returns once the contents are on the disk. */
[[nodiscard]] bool fedmq_atomic_file_sync(const fedmq_atomic_file_t *self, fedmq_error_t *err);

/* Renames the synced temporary file to `path`, and syncs the directory. */
[[nodiscard]] bool fedmq_atomic_file_commit(fedmq_atomic_file_t *self, fedmq_error_t *err);

/* Removes the temporary file, unless it was committed. *self_p may be nullptr, and is cleared. */
void fedmq_atomic_file_close(fedmq_atomic_file_t **self_p);

/* Opens, writes, syncs, commits and closes. */
bool fedmq_file_replace(const char *path, mode_t mode, const void *data, size_t bytes,
                        fedmq_error_t *err);

/* Makes the creation, renaming or removal of `path` durable, by syncing its directory. */
bool fedmq_file_sync_parent(const char *path, fedmq_error_t *err);

/* Reads exactly `bytes` at `offset`. `path` is only for the error. */
[[nodiscard]] bool fedmq_file_read(int fd, const char *path, uint64_t offset, void *data,
                                   size_t bytes, fedmq_error_t *err);

/* Closes *fd unless it is negative, and sets it to -1. */
void fedmq_close_descriptor(int *fd);
#define FEDMQ_AUTO_CLOSE FEDMQ_AUTO(fedmq_close_descriptor)

/* The path of `name` in the directory of `path`. The caller frees the result. */
char *fedmq_get_sibling_path(const char *path, const char *name);
