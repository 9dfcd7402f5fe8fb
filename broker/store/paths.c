#include "broker/store/paths.h"

#include "common/file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <libgen.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_DIRECTORY_BYTES = PATH_MAX - 2 * NAME_MAX, WALK_DESCRIPTORS = 4 };

bool store_check_path(const char *directory, fedmq_error_t *err)
{
    return (*directory && strlen(directory) <= MAX_DIRECTORY_BYTES) ||
           fedmq_reject(err, "the path of the state directory must have 1 to %d bytes",
                        MAX_DIRECTORY_BYTES);
}

store_path_t store_format_path(const char *format, ...)
{
    store_path_t path;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(path.text, sizeof path.text, format, arguments);
    va_end(arguments);
    return path;
}

store_path_t store_join_path(const char *directory, const char *name)
{
    return store_format_path("%s/%s", directory, name);
}

bool store_is_missing(const char *path)
{
    return access(path, F_OK) != 0 && errno == ENOENT;
}

static bool make_directory(const char *path, mode_t mode, fedmq_error_t *err)
{
    store_path_t copy = store_format_path("%s", path);
    const char *parent = dirname(copy.text);
    if (strcmp(parent, path) != 0 && store_is_missing(parent) && !make_directory(parent, 0777, err))
        return false;
    if (mkdir(path, mode) == 0)
        return fedmq_file_sync_parent(path, err);
    return errno == EEXIST || fedmq_fail_errno(err, "cannot create the directory %s", path);
}

bool store_make_directory(const char *path, fedmq_error_t *err)
{
    return make_directory(path, STORE_DIRECTORY_MODE, err);
}

static int remove_entry(const char *path, const struct stat *, int, struct FTW *)
{
    return remove(path);
}

bool store_remove(const char *path, fedmq_error_t *err)
{
    return nftw(path, remove_entry, WALK_DESCRIPTORS, FTW_DEPTH | FTW_PHYS) == 0 ||
           errno == ENOENT || fedmq_fail_errno(err, "cannot remove %s", path);
}

static int compare_names(const struct dirent **left, const struct dirent **right)
{
    return strcmp((*left)->d_name, (*right)->d_name);
}

bool store_visit_entries(const char *directory, store_visit_fn *visit, void *user,
                         fedmq_error_t *err)
{
    struct dirent **entries = nullptr;
    int count = scandir(directory, &entries, nullptr, compare_names);
    bool ok = count >= 0 || fedmq_fail_errno(err, "cannot read the directory %s", directory);
    for (int i = 0; i < count; i++) {
        const char *name = entries[i]->d_name;
        if (ok && strcmp(name, ".") != 0 && strcmp(name, "..") != 0)
            ok = visit(store_join_path(directory, name).text, name, user, err);
        free(entries[i]);
    }
    free(entries);
    return ok;
}

/* Locks a separate file, since NFS locks only a file that is open for writing. */
int store_lock(const char *directory, fedmq_error_t *err)
{
    store_path_t path = store_format_path("%s/broker.lock", directory);
    int fd = open(path.text, O_RDWR | O_CREAT | O_CLOEXEC, STORE_FILE_MODE);
    if (fd >= 0 && flock(fd, LOCK_EX | LOCK_NB) == 0)
        return fd;
    if (errno == EWOULDBLOCK)
        fedmq_fail(err, FEDMQ_EXISTS,
                   "%s is in use by another broker; stop that broker, or use another directory",
                   directory);
    else
        fedmq_fail_errno(err, "cannot lock %s", path.text);
    if (fd >= 0)
        close(fd);
    return -1;
}
