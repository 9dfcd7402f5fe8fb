/* Preloaded, this fails the calls that a FUSE file system with a fixed owner may not support. */
#include <errno.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

int renameat2(int oldfd, const char *old, int newfd, const char *new, unsigned flags)
{
    errno = EINVAL;
    return flags ? -1 : renameat(oldfd, old, newfd, new);
}

int link(const char *, const char *)
{
    errno = ENOSYS;
    return -1;
}

int chmod(const char *, mode_t)
{
    errno = EPERM;
    return -1;
}

int fchmod(int, mode_t)
{
    errno = EPERM;
    return -1;
}

int fchmodat(int, const char *, mode_t, int)
{
    errno = EPERM;
    return -1;
}

int chown(const char *, uid_t, gid_t)
{
    errno = ENOSYS;
    return -1;
}
