/* Preloaded into a broker, this counts its disk operations and injects a fault into one.
 *
 * Operation number $DISK_FAULT_STEP creates the file $DISK_FAULT_MARKER. If $DISK_FAULT is "kill",
 * the process then gets SIGKILL. Otherwise operations fail with ENOSPC while that file exists. */
#undef _FORTIFY_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define REAL(name) ((typeof(&(name)))dlsym(RTLD_NEXT, #name))

/* Counts an operation. Returns false, with errno set, if the disk is full. */
static bool begin_operation(void)
{
    static atomic_long operation_count;
    const char *fault = getenv("DISK_FAULT"), *fault_step = getenv("DISK_FAULT_STEP");
    const char *marker_path = getenv("DISK_FAULT_MARKER");
    if (!fault || !fault_step || !marker_path)
        abort();
    if (++operation_count == strtol(fault_step, nullptr, 10)) {
        close(creat(marker_path, 0600));
        if (strcmp(fault, "kill") == 0)
            raise(SIGKILL);
    }
    bool is_full = access(marker_path, F_OK) == 0;
    errno = ENOSPC;
    return !is_full;
}

ssize_t pwrite(int fd, const void *buf, size_t n, off_t offset)
{
    return begin_operation() ? REAL(pwrite)(fd, buf, n, offset) : -1;
}

int fsync(int fd)
{
    return begin_operation() ? REAL(fsync)(fd) : -1;
}

int fdatasync(int fildes)
{
    return begin_operation() ? REAL(fdatasync)(fildes) : -1;
}

int mkdir(const char *path, mode_t mode)
{
    return access(path, F_OK) == 0 || begin_operation() ? REAL(mkdir)(path, mode) : -1;
}

int link(const char *from, const char *to)
{
    return begin_operation() ? REAL(link)(from, to) : -1;
}

int rename(const char *old, const char *new)
{
    return begin_operation() ? REAL(rename)(old, new) : -1;
}

/* unlink succeeds on a full disk. */
int unlink(const char *name)
{
    begin_operation();
    return REAL(unlink)(name);
}
