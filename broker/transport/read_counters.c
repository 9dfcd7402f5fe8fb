#undef _FORTIFY_SOURCE /* which defines recv inline */

#include "broker/transport/read_counters.h"

#include <stdatomic.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Only the pages of descriptors in use become resident. */
static struct {
    atomic_uint_least64_t byte_count, read_count;
} counters[FEDMQ_MAX_COUNTED_DESCRIPTORS];

static bool is_counted(int descriptor)
{
    return descriptor >= 0 && descriptor < FEDMQ_MAX_COUNTED_DESCRIPTORS;
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): glibc uses reserved names
[[gnu::visibility("default")]]
int accept4(int listener, __SOCKADDR_ARG peer, socklen_t *peer_bytes, int flags)
{
    int descriptor = (int)syscall(SYS_accept4, listener, peer.__sockaddr__, peer_bytes, flags);
    if (is_counted(descriptor))
        counters[descriptor].byte_count = counters[descriptor].read_count = 0;
    return descriptor;
}

[[gnu::visibility("default")]]
ssize_t recv(int descriptor, void *buffer, size_t capacity, int flags)
{
    ssize_t byte_count =
        syscall(SYS_recvfrom, descriptor, buffer, capacity, flags, nullptr, nullptr);
    if (byte_count > 0 && is_counted(descriptor)) {
        counters[descriptor].byte_count += (uint64_t)byte_count;
        counters[descriptor].read_count++;
    }
    return byte_count;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

fedmq_read_counters_t fedmq_read_counters_get(int descriptor)
{
    if (!is_counted(descriptor))
        return (fedmq_read_counters_t){};
    return (fedmq_read_counters_t){counters[descriptor].byte_count,
                                   counters[descriptor].read_count};
}
