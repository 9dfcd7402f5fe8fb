/* Connections through the SOCKS5 proxy that the environment names (RFC 1928 and 1929).
 *
 * libzmq has a client of its own, but up to 4.3.5 at least it keeps a freed handle after any failed
 * attempt, and aborts the process when that socket is closed. */

#include "common/socks.h"
#include "common/alloc.h"
#include "worker/connection/tcp_forward.h"

#include <arpa/inet.h>
#include <poll.h>
#include <sodium.h>
#include <string.h>

enum { VERSION = 5, LOGIN_VERSION = 1, NO_LOGIN = 0, PASSWORD_LOGIN = 2, CONNECT = 1 };
enum { IPV4 = 1, DOMAIN_NAME = 3, IPV6 = 4 };
enum { MAX_REQUEST_BYTES = 3 + 2 * UINT8_MAX };

typedef struct {
    int socket, stop_fd;
    uint8_t request[MAX_REQUEST_BYTES];
    size_t request_bytes;
} socks_handshake_t;

/* False once `stop_fd` is readable. */
static bool wait_readable(const socks_handshake_t *self)
{
    struct pollfd descriptors[] = {{self->stop_fd, POLLIN, 0}, {self->socket, POLLIN, 0}};
    while (poll(descriptors, FEDMQ_COUNT(descriptors), -1) < 0)
        continue;
    return !descriptors[0].revents;
}

static void put_bytes(socks_handshake_t *self, const void *bytes, size_t count)
{
    memcpy(self->request + self->request_bytes, bytes, count);
    self->request_bytes += count;
}

static void put_byte(socks_handshake_t *self, uint8_t byte)
{
    put_bytes(self, &byte, 1);
}

static void put_text(socks_handshake_t *self, const char *text)
{
    put_byte(self, (uint8_t)strlen(text));
    put_bytes(self, text, strlen(text));
}

/* Sends `request`, and reads exactly `count` bytes: any later bytes are from the broker. */
static bool exchange_request(socks_handshake_t *self, uint8_t *reply, size_t count,
                             fedmq_error_t *err)
{
    send(self->socket, self->request, self->request_bytes, MSG_NOSIGNAL);
    self->request_bytes = 0;
    for (size_t offset = 0; offset < count;) {
        ssize_t bytes =
            wait_readable(self) ? recv(self->socket, reply + offset, count - offset, 0) : 0;
        if (bytes <= 0)
            return fedmq_fail(err, FEDMQ_UNREACHABLE,
                              "closed the connection; does it speak SOCKS5?");
        offset += (size_t)bytes;
    }
    return true;
}

static bool authenticate(socks_handshake_t *self, const fedmq_socks_t *proxy, fedmq_error_t *err)
{
    bool has_login = proxy->user[0];
    put_bytes(self, (uint8_t[]){VERSION, 1 + has_login, NO_LOGIN, PASSWORD_LOGIN}, 3 + has_login);
    uint8_t reply[2] = {};
    if (!exchange_request(self, reply, sizeof reply, err))
        return false;
    if (reply[0] != VERSION)
        return fedmq_reject(err, "does not speak SOCKS5");
    if (reply[1] == NO_LOGIN)
        return true;
    if (reply[1] != PASSWORD_LOGIN || !has_login)
        return fedmq_fail(err, FEDMQ_DENIED,
                          has_login ? "does not support password authentication"
                                    : "requires a login, as in USER:PASSWORD@HOST:PORT");
    put_byte(self, LOGIN_VERSION);
    put_text(self, proxy->user);
    put_text(self, proxy->password);
    return exchange_request(self, reply, sizeof reply, err) &&
           (reply[1] == 0 || fedmq_fail(err, FEDMQ_DENIED, "refused the user or the password"));
}

static bool request_connection(socks_handshake_t *self, const fedmq_address_t *broker,
                               fedmq_error_t *err)
{
    static const char *const causes[] = {[2] = "not allowed by the proxy's rules",
                                         [3] = "the network is unreachable",
                                         [4] = "the host is unreachable, or its name is unknown",
                                         [5] = "nothing is listening there"};
    put_bytes(self, (uint8_t[]){VERSION, CONNECT, 0}, 3);
    uint8_t number[sizeof(struct in6_addr)];
    int type = inet_pton(AF_INET, broker->host, number) == 1    ? IPV4
               : inet_pton(AF_INET6, broker->host, number) == 1 ? IPV6
                                                                : DOMAIN_NAME;
    put_byte(self, (uint8_t)type);
    if (type == DOMAIN_NAME)
        put_text(self, broker->host);
    else
        put_bytes(self, number, type == IPV4 ? sizeof(struct in_addr) : sizeof number);
    put_bytes(self, &(uint16_t){htons(broker->port)}, sizeof(uint16_t));

    /* The version, the reply code, a zero, and the bound address in the format above. */
    uint8_t reply[UINT8_MAX + sizeof(uint16_t)] = {};
    if (!exchange_request(self, reply, 5, err))
        return false;
    if (reply[1] != 0)
        return fedmq_fail(err, FEDMQ_UNREACHABLE, "cannot reach the broker: %s",
                          reply[1] < FEDMQ_COUNT(causes) && causes[reply[1]] ? causes[reply[1]]
                                                                             : "general failure");
    size_t remaining_bytes = reply[3] == DOMAIN_NAME ? reply[4]
                             : reply[3] == IPV4      ? sizeof(struct in_addr) - 1
                                                     : sizeof(struct in6_addr) - 1;
    return exchange_request(self, reply, remaining_bytes + sizeof(uint16_t), err);
}

bool fedmq_socks_forward(const fedmq_address_t *address, int socket, int stop_fd,
                         atomic_uint_least64_t *received_bytes, fedmq_error_t *err)
{
    fedmq_socks_t proxy;
    socks_handshake_t self = {.socket = -1, .stop_fd = stop_fd};
    bool is_connected = fedmq_socks_from_environment(&proxy, err) &&
                        (self.socket = fedmq_forward_connect(&proxy.address, stop_fd, err)) >= 0 &&
                        authenticate(&self, &proxy, err) && request_connection(&self, address, err);
    sodium_memzero(&proxy, sizeof proxy);
    sodium_memzero(self.request, sizeof self.request);
    if (is_connected)
        fedmq_forward_bytes(socket, self.socket, stop_fd, received_bytes);
    if (self.socket >= 0)
        fedmq_forward_close(self.socket);
    return is_connected || fedmq_wrap(err, "the SOCKS proxy");
}
