/* An in-memory file, for parsers that take a path. */
#pragma once

#include <assert.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

/* Returns the path of an in-memory file that contains `data` until the next call. */
static inline const char *write_memory_file(const void *data, size_t bytes)
{
    static int descriptor = -1;
    static char path[32];
    if (descriptor < 0) {
        descriptor = memfd_create("input", MFD_CLOEXEC);
        snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
    }
    int truncated = ftruncate(descriptor, 0);
    ssize_t written = pwrite(descriptor, data, bytes, 0);
    assert(truncated == 0 && written == (ssize_t)bytes);
    return path;
}
