#include "cli/xgboost/listener.h"

#include <errno.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <string.h>
#include <unistd.h>

enum { SOCKET_FLAGS = SOCK_NONBLOCK | SOCK_CLOEXEC, KEEPALIVE_S = 10, KEEPALIVE_PROBES = 6 };

static void set_option(int descriptor, int level, int option, int value)
{
    setsockopt(descriptor, level, option, &value, sizeof value);
}

/* sin_port and sin6_port have the same offset. */
static in_port_t *get_port(fedmq_peer_t *peer)
{
    return &((struct sockaddr_in *)&peer->address)->sin_port;
}

fedmq_address_t fedmq_peer_get_address(const fedmq_peer_t *peer)
{
    fedmq_peer_t copy = *peer;
    fedmq_address_t address = {.port = ntohs(*get_port(&copy))};
    getnameinfo((struct sockaddr *)&copy.address, copy.bytes, address.host, sizeof address.host,
                nullptr, 0, NI_NUMERICHOST);
    return address;
}

static bool resolve_address(const fedmq_address_t *address, fedmq_peer_t *peer, fedmq_error_t *err)
{
    struct addrinfo *found;
    const char *host = strcmp(address->host, "*") == 0           ? "0.0.0.0"
                       : strcmp(address->host, "localhost") == 0 ? "127.0.0.1"
                                                                 : address->host;
    int code = getaddrinfo(host, nullptr, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    if (code != 0)
        return fedmq_reject(err, "cannot resolve %s: %s", host, gai_strerror(code));
    peer->bytes = found->ai_addrlen;
    memcpy(&peer->address, found->ai_addr, found->ai_addrlen);
    *get_port(peer) = htons(address->port);
    freeaddrinfo(found);
    return true;
}

int fedmq_listen(fedmq_address_t *address, bool requires_loopback, fedmq_error_t *err)
{
    fedmq_peer_t self = {};
    if (!resolve_address(address, &self, err))
        return -1;
    if (requires_loopback &&
        strncmp(fedmq_peer_get_address(&self).host, "127.", strlen("127.")) != 0) {
        fedmq_reject(err,
                     "%s is not an IPv4 loopback address, and XGBoost's calls are unencrypted: "
                     "listen on 127.0.0.1",
                     address->host);
        return -1;
    }
    struct sockaddr *name = (struct sockaddr *)&self.address;
    int listener = socket(name->sa_family, SOCK_STREAM | SOCKET_FLAGS, 0);
    if (listener < 0) {
        fedmq_fail_errno(err, "cannot create a socket");
        return -1;
    }
    set_option(listener, SOL_SOCKET, SO_REUSEADDR, 1);
    if (name->sa_family == AF_INET6)
        set_option(listener, IPPROTO_IPV6, IPV6_V6ONLY, 1);
    if (bind(listener, name, self.bytes) != 0 || listen(listener, SOMAXCONN) != 0) {
        fedmq_fail_errno(err, "cannot listen on port %d of %s", address->port, address->host);
        close(listener);
        return -1;
    }
    getsockname(listener, name, &self.bytes);
    *address = fedmq_peer_get_address(&self);
    return listener;
}

int fedmq_accept(int listener, fedmq_peer_t *peer)
{
    peer->bytes = sizeof peer->address;
    int descriptor =
        accept4(listener, (struct sockaddr *)&peer->address, &peer->bytes, SOCKET_FLAGS);
    if (descriptor >= 0)
        set_option(descriptor, IPPROTO_TCP, TCP_NODELAY, 1);
    return descriptor;
}

/* Returns the uid that owns the socket with these addresses on this machine, or -1. */
static int64_t get_socket_owner(const struct sockaddr_in *local, const struct sockaddr_in *remote)
{
    struct {
        struct nlmsghdr header;
        struct inet_diag_req_v2 body;
    } request = {{sizeof request, SOCK_DIAG_BY_FAMILY, .nlmsg_flags = NLM_F_REQUEST},
                 {AF_INET, IPPROTO_TCP,
                  .id = {local->sin_port,
                         remote->sin_port,
                         {local->sin_addr.s_addr},
                         {remote->sin_addr.s_addr},
                         .idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}}}};
    struct {
        struct nlmsghdr header;
        struct inet_diag_msg body;
    } response = {};
    int netlink = socket(AF_NETLINK, SOCK_DGRAM | SOCKET_FLAGS, NETLINK_SOCK_DIAG);
    if (netlink < 0)
        return -1;
    bool has_owner = send(netlink, &request, sizeof request, 0) > 0 &&
                     recv(netlink, &response, sizeof response, 0) > 0 &&
                     response.header.nlmsg_type == SOCK_DIAG_BY_FAMILY &&
                     response.body.idiag_inode != 0;
    close(netlink);
    return has_owner ? (int64_t)response.body.idiag_uid : -1;
}

bool fedmq_peer_is_own_user(int listener, const fedmq_peer_t *peer)
{
    struct sockaddr_in local = {};
    getsockname(listener, (struct sockaddr *)&local, &(socklen_t){sizeof local});
    return get_socket_owner((const struct sockaddr_in *)&peer->address, &local) ==
           get_socket_owner(&local, &(struct sockaddr_in){});
}

int fedmq_connect(fedmq_peer_t peer, uint16_t port)
{
    *get_port(&peer) = htons(port);
    int descriptor = socket(peer.address.ss_family, SOCK_STREAM | SOCKET_FLAGS, 0);
    if (descriptor < 0)
        return -1;
    set_option(descriptor, SOL_SOCKET, SO_KEEPALIVE, 1);
    set_option(descriptor, IPPROTO_TCP, TCP_KEEPIDLE, KEEPALIVE_S);
    set_option(descriptor, IPPROTO_TCP, TCP_KEEPINTVL, KEEPALIVE_S);
    set_option(descriptor, IPPROTO_TCP, TCP_KEEPCNT, KEEPALIVE_PROBES);
    if (connect(descriptor, (struct sockaddr *)&peer.address, peer.bytes) == 0 ||
        errno == EINPROGRESS)
        return descriptor;
    close(descriptor);
    return -1;
}
