/* Preloaded into a program, this injects the fault that $NETWORK_FAULT names:
 *
 * gvisor       TCP_INFO has no counters, and SO_COOKIE fails.
 * late-accept  libzmq reports ZMQ_EVENT_ACCEPTED long after it has started the connection.
 * dns          slow.test never resolves, and multiple.test is 127.0.0.3, 127.0.0.2 and 127.0.0.1.
 */
#undef _FORTIFY_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <linux/tcp.h>
#include <netdb.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#define REAL(name) ((typeof(&(name)))dlsym(RTLD_NEXT, #name))

enum { ACCEPT_DELAY_US = 200'000 };

static bool is_fault(const char *name)
{
    const char *fault = getenv("NETWORK_FAULT");
    return fault && strcmp(fault, name) == 0;
}

int getsockopt(int fd, int level, int optname, void *optval, socklen_t *optlen)
{
    if (is_fault("gvisor") && level == SOL_SOCKET && optname == SO_COOKIE) {
        errno = ENOPROTOOPT;
        return -1;
    }
    int result = REAL(getsockopt)(fd, level, optname, optval, optlen);
    size_t offset = offsetof(struct tcp_info, tcpi_bytes_acked);
    if (is_fault("gvisor") && level == IPPROTO_TCP && optname == TCP_INFO && *optlen > offset)
        memset((char *)optval + offset, 0, *optlen - offset);
    return result;
}

/* libzmq's listener calls getpeername, wakes another thread with write, then sends the event. */
static thread_local bool is_accepting;

int getpeername(int fd, __SOCKADDR_ARG addr, socklen_t *len)
{
    is_accepting = is_fault("late-accept");
    return REAL(getpeername)(fd, addr, len);
}

ssize_t write(int fd, const void *buf, size_t n)
{
    ssize_t result = REAL(write)(fd, buf, n);
    if (is_accepting)
        usleep(ACCEPT_DELAY_US);
    return result;
}

int epoll_wait(int epfd, struct epoll_event *events, int maxevents, int timeout)
{
    is_accepting = false;
    return REAL(epoll_wait)(epfd, events, maxevents, timeout);
}

int getaddrinfo(const char *name, const char *service, const struct addrinfo *req,
                struct addrinfo **pai)
{
    while (is_fault("dns") && name && strcmp(name, "slow.test") == 0) {
        fputs("resolving slow.test\n", stderr);
        pause();
    }
    if (!is_fault("dns") || !name || strcmp(name, "multiple.test") != 0)
        return REAL(getaddrinfo)(name, service, req, pai);
    static const char *const hosts[] = {"127.0.0.3", "127.0.0.2", "127.0.0.1"};
    for (size_t i = 0; i < sizeof hosts / sizeof *hosts; i++) {
        if (REAL(getaddrinfo)(hosts[i], service, req, pai) != 0)
            abort();
        while (*pai)
            pai = &(*pai)->ai_next;
    }
    return 0;
}
