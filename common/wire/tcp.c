#include "common/wire/tcp.h"

#include "common/file.h"

#include <fcntl.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/stat.h>
#include <unistd.h>

uint64_t fedmq_tcp_get_cookie(int descriptor)
{
    struct stat status;
    return fstat(descriptor, &status) == 0 && S_ISSOCK(status.st_mode) ? status.st_ino : 0;
}

uint64_t fedmq_tcp_get_accepted_cookie(int descriptor, uint16_t port)
{
    uint64_t cookie = fedmq_tcp_get_cookie(descriptor);
    struct sockaddr_in6 local = {}; /* sin_port has the same offset */
    getsockname(descriptor, (struct sockaddr *)&local, &(socklen_t){sizeof local});
    bool is_ip = local.sin6_family == AF_INET || local.sin6_family == AF_INET6;
    return is_ip && ntohs(local.sin6_port) == port ? cookie : 0;
}

uint64_t fedmq_tcp_get_received_bytes(int descriptor)
{
    struct tcp_info info = {};
    getsockopt(descriptor, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    return info.tcpi_bytes_received;
}

/* Probes with a loopback socket that connects to itself and receives one byte. */
bool fedmq_tcp_lacks_byte_count(void)
{
    int probe = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (probe < 0)
        return false;
    const struct timeval timeout = {.tv_sec = 1};
    setsockopt(probe, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout);
    setsockopt(probe, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout);
    struct sockaddr_in local = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    struct sockaddr *address = (struct sockaddr *)&local;
    char byte = 0;
    bool has_received = bind(probe, address, sizeof local) == 0 &&
                        getsockname(probe, address, &(socklen_t){sizeof local}) == 0 &&
                        connect(probe, address, sizeof local) == 0 &&
                        send(probe, &byte, 1, MSG_NOSIGNAL) == 1 && read(probe, &byte, 1) == 1;
    bool lacks_count = has_received && fedmq_tcp_get_received_bytes(probe) == 0;
    setsockopt(probe, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = 1}, sizeof(struct linger));
    close(probe); /* without TIME_WAIT */
    return lacks_count;
}

bool fedmq_tcp_get_peer(int descriptor, uint64_t cookie, struct sockaddr_storage *peer)
{
    return getpeername(descriptor, (struct sockaddr *)peer, &(socklen_t){sizeof *peer}) == 0 &&
           fedmq_tcp_get_cookie(descriptor) == cookie;
}

void fedmq_tcp_shutdown(int descriptor, uint64_t cookie)
{
    int duplicate = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
    if (duplicate >= 0 && fedmq_tcp_get_cookie(duplicate) == cookie)
        shutdown(duplicate, SHUT_RDWR);
    fedmq_close_descriptor(&duplicate);
}

void fedmq_tcp_tune_send_buffer(int descriptor)
{
    /* The kernel doubles the size, which allows 32 Gbit/s at MAX_RTT_US. */
    enum { MAX_RTT_US = 250, SEND_BUFFER_BYTES = 512 << 10 };
    struct tcp_info info = {};
    if (getsockopt(descriptor, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}) == 0 &&
        info.tcpi_min_rtt > 0 && info.tcpi_min_rtt <= MAX_RTT_US)
        setsockopt(descriptor, SOL_SOCKET, SO_SNDBUF, &(int){SEND_BUFFER_BYTES}, sizeof(int));
}
