#include "worker/connection/tcp_forward.h"

#include "common/alloc.h"
#include "common/clock.h"
#include "worker/connection/resolver.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

enum {
    BUFFER_BYTES = 256 << 10,
    ADDRESS_TIMEOUT_MS = 2000, /* for each address but the last */
};

static int connect_to_address(const struct addrinfo *address, int stop_fd, fedmq_error_t *err)
{
    int remote = socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    int error =
        remote >= 0 && connect(remote, address->ai_addr, address->ai_addrlen) == 0 ? 0 : errno;
    if (remote >= 0 && error == EINPROGRESS) {
        struct pollfd descriptors[] = {{remote, POLLOUT, 0}, {stop_fd, POLLIN, 0}};
        poll(descriptors, FEDMQ_COUNT(descriptors), address->ai_next ? ADDRESS_TIMEOUT_MS : -1);
        error = ETIMEDOUT;
        if (descriptors[0].revents)
            getsockopt(remote, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
    }
    if (error == 0)
        return remote;
    fedmq_fail(err, FEDMQ_UNREACHABLE, "%s", strerror(error));
    if (remote >= 0)
        close(remote);
    return -1;
}

static const struct addrinfo *wait_for_addresses(const fedmq_resolver_t *resolver, int stop_fd,
                                                 fedmq_error_t *err)
{
    while (!fedmq_resolver_is_done(resolver)) {
        if (poll(&(struct pollfd){stop_fd, POLLIN, 0}, 1, FEDMQ_RESOLVER_POLL_MS) > 0)
            return fedmq_fail_null(err, FEDMQ_UNREACHABLE, "no response from DNS");
    }
    return fedmq_resolver_get_addresses(resolver, err);
}

int fedmq_forward_connect(const fedmq_address_t *address, int stop_fd, fedmq_error_t *err)
{
    FEDMQ_AUTO(fedmq_resolver_destroy) auto resolver = fedmq_resolver_new(address);
    int remote = -1;
    for (const struct addrinfo *candidate = wait_for_addresses(resolver, stop_fd, err);
         candidate && remote < 0; candidate = candidate->ai_next)
        remote = connect_to_address(candidate, stop_fd, err);
    return remote;
}

typedef struct {
    int source, destination;
    atomic_uint_least64_t *received_bytes; /* may be nullptr */
    size_t start, end;
    uint8_t bytes[BUFFER_BYTES];
} forward_buffer_t;

/* False once `source` is drained and closed. A `destination` that fails may still be readable. */
static bool copy_bytes(forward_buffer_t *buffer)
{
    if (buffer->start == buffer->end) {
        ssize_t count = recv(buffer->source, buffer->bytes, sizeof buffer->bytes, MSG_DONTWAIT);
        if (count <= 0)
            return count < 0 && errno == EAGAIN;
        buffer->start = 0;
        buffer->end = (size_t)count;
        if (buffer->received_bytes)
            *buffer->received_bytes += buffer->end;
    }
    ssize_t count = send(buffer->destination, buffer->bytes + buffer->start,
                         buffer->end - buffer->start, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (count >= 0 || errno != EAGAIN)
        buffer->start = count >= 0 ? buffer->start + (size_t)count : buffer->end;
    return true;
}

static struct pollfd get_poll_request(const forward_buffer_t *buffer)
{
    return buffer->start == buffer->end ? (struct pollfd){buffer->source, POLLIN, 0}
                                        : (struct pollfd){buffer->destination, POLLOUT, 0};
}

/* False once either direction has ended, or `stop_fd`, which may be -1, is readable. */
static bool run_iteration(forward_buffer_t *outbound, forward_buffer_t *inbound, int stop_fd,
                          int timeout_ms)
{
    struct pollfd descriptors[] = {
        get_poll_request(outbound), get_poll_request(inbound), {stop_fd, POLLIN, 0}};
    poll(descriptors, FEDMQ_COUNT(descriptors), timeout_ms);
    return (!descriptors[0].revents || copy_bytes(outbound)) &&
           (!descriptors[1].revents || copy_bytes(inbound)) && !descriptors[2].revents;
}

void fedmq_forward_bytes(int local, int remote, int stop_fd, atomic_uint_least64_t *received_bytes)
{
    setsockopt(remote, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    forward_buffer_t *outbound = fedmq_alloc(2, sizeof *outbound), *inbound = outbound + 1;
    outbound->source = inbound->destination = local;
    outbound->destination = inbound->source = remote;
    inbound->received_bytes = received_bytes;
    while (run_iteration(outbound, inbound, stop_fd, -1))
        continue;
    shutdown(local, SHUT_RD); /* buffered bytes remain readable */
    for (uint64_t now_ms = fedmq_get_time_ms(), deadline_ms = now_ms + FEDMQ_GRACEFUL_CLOSE_MS;
         now_ms < deadline_ms && run_iteration(outbound, inbound, -1, (int)(deadline_ms - now_ms));)
        now_ms = fedmq_get_time_ms();
    free(outbound);
}

void fedmq_forward_close(int remote)
{
    shutdown(remote, SHUT_RDWR); /* a forked child may share the descriptor */
    close(remote);
}

bool fedmq_forward_direct(const fedmq_address_t *address, int socket, int stop_fd,
                          atomic_uint_least64_t *received_bytes, fedmq_error_t *err)
{
    int remote = fedmq_forward_connect(address, stop_fd, err);
    if (remote < 0)
        return false;
    fedmq_forward_bytes(socket, remote, stop_fd, received_bytes);
    fedmq_forward_close(remote);
    return true;
}
