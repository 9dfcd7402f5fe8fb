#include "tunnel/tunnel_table.h"

#include "common/alloc.h"
#include "common/log.h"

#include <czmq.h>
#include <netinet/tcp.h>
#include <sodium.h>
#include <stdatomic.h>
#include <sys/epoll.h>

enum {
    SECOND_US = 1000 * 1000,
    MAX_REQUESTS = 4 * FEDMQ_CONCURRENCY, /* in both directions, with retries */
    MAX_UNAUTHENTICATED = 1024,
    DESCRIPTORS_PER_UNAUTHENTICATED = 16, /* of which a tunnel uses two */
    UNAUTHENTICATED_REQUESTS = 8,
    UNAUTHENTICATED_BYTES = 16 << 10, /* a handshake and a hello, with retries */
    UNAUTHENTICATED_US = 20 * SECOND_US,
    IDLE_US = 60 * SECOND_US,
    LINGER_US = 5 * SECOND_US,
    MAX_EVENTS = 256,
};

typedef struct {
    char text[2 * FEDMQ_TUNNEL_ID_BYTES + 1];
} name_t;

/* Equal for an IPv4 address and its IPv6-mapped form, which a socket on "*" reports. */
typedef struct {
    struct in6_addr host;
    uint32_t port;
} origin_t;

typedef struct tunnel {
    fedmq_tunnel_session_t session;
    name_t name;
    origin_t origin;
    uint64_t opened_us, last_request_us, disconnected_us;
    size_t announced_bytes;
    atomic_bool is_unauthenticated; /* changed under `lock` */
    TAILQ_ENTRY(tunnel) unauthenticated_link;
    LIST_ENTRY(tunnel) link;
} tunnel_t;

struct fedmq_tunnel_table {
    struct addrinfo *control;
    int epoll;
    zhashx_t *by_name;
    LIST_HEAD(, tunnel) tunnels;
    uint64_t checked_us;
    pthread_mutex_t lock;
    TAILQ_HEAD(, tunnel) unauthenticated; /* the oldest first */
    size_t unauthenticated_count;
};

static name_t format_id(const uint8_t *id)
{
    name_t name;
    sodium_bin2hex(name.text, sizeof name.text, id, FEDMQ_TUNNEL_ID_BYTES);
    return name;
}

static origin_t get_origin(const struct sockaddr_storage *address)
{
    const struct sockaddr_in *ipv4 = (const void *)address;
    const struct sockaddr_in6 *ipv6 = (const void *)address;
    if (address->ss_family == AF_INET6)
        return (origin_t){ipv6->sin6_addr, ipv6->sin6_port};
    return (origin_t){{.s6_addr32 = {0, 0, htonl(0xFFFF), ipv4->sin_addr.s_addr}}, ipv4->sin_port};
}

fedmq_tunnel_table_t *fedmq_tunnel_table_new(const fedmq_address_t *control, fedmq_error_t *err)
{
    fedmq_tunnel_table_t *self = fedmq_alloc(1, sizeof *self);
    self->by_name = zhashx_new();
    TAILQ_INIT(&self->unauthenticated);
    pthread_mutex_init(&self->lock, nullptr);
    self->epoll = epoll_create1(EPOLL_CLOEXEC);
    fedmq_address_t target = *control;
    if (strcmp(control->host, "*") == 0)
        snprintf(target.host, sizeof target.host, "127.0.0.1");
    if (self->epoll < 0)
        fedmq_fail_errno(err, "cannot create an epoll descriptor");
    else
        self->control = fedmq_address_resolve(&target, err);
    if (!self->control)
        fedmq_tunnel_table_destroy(&self, 0);
    return self;
}

/* `lock` must be held. */
static void mark_authenticated(fedmq_tunnel_table_t *self, tunnel_t *tunnel)
{
    if (!tunnel->is_unauthenticated)
        return;
    TAILQ_REMOVE(&self->unauthenticated, tunnel, unauthenticated_link);
    self->unauthenticated_count--;
    tunnel->is_unauthenticated = false;
}

bool fedmq_tunnel_table_admit(fedmq_tunnel_table_t *self, const struct sockaddr_storage *peer)
{
    origin_t origin = get_origin(peer);
    pthread_mutex_lock(&self->lock);
    /* The newest match, since an ended tunnel may have had the same port. */
    tunnel_t *tunnel, *found = nullptr;
    TAILQ_FOREACH (tunnel, &self->unauthenticated, unauthenticated_link)
        if (memcmp(&tunnel->origin, &origin, sizeof origin) == 0)
            found = tunnel;
    if (found)
        mark_authenticated(self, found);
    pthread_mutex_unlock(&self->lock);
    return found != nullptr;
}

static void close_tunnel(fedmq_tunnel_table_t *self, tunnel_t *tunnel, uint64_t now_us)
{
    pthread_mutex_lock(&self->lock);
    mark_authenticated(self, tunnel);
    pthread_mutex_unlock(&self->lock);
    zhashx_delete(self->by_name, tunnel->name.text);
    LIST_REMOVE(tunnel, link);
    /* close() alone is not enough while a child that is being spawned shares the socket. */
    epoll_ctl(self->epoll, EPOLL_CTL_DEL, tunnel->session.socket, nullptr);
    fedmq_tunnel_session_close(&tunnel->session, now_us);
    free(tunnel);
}

void fedmq_tunnel_table_destroy(fedmq_tunnel_table_t **self_p, uint64_t now_us)
{
    fedmq_tunnel_table_t *self = FEDMQ_TAKE(self_p);
    if (!self)
        return;
    for (tunnel_t *tunnel = LIST_FIRST(&self->tunnels), *next; tunnel; tunnel = next) {
        next = LIST_NEXT(tunnel, link);
        fedmq_tunnel_session_advance(&tunnel->session, now_us);
        close_tunnel(self, tunnel, now_us);
    }
    zhashx_destroy(&self->by_name);
    if (self->control)
        freeaddrinfo(self->control);
    if (self->epoll >= 0)
        close(self->epoll);
    pthread_mutex_destroy(&self->lock);
    free(self);
}

static bool connect_to_control(fedmq_tunnel_table_t *self, tunnel_t *tunnel)
{
    const struct addrinfo *control = self->control;
    int descriptor = socket(control->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (descriptor < 0)
        return false;
    setsockopt(descriptor, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    struct sockaddr_storage local = {};
    struct epoll_event interest = {EPOLLIN | EPOLLOUT | EPOLLRDHUP | EPOLLET, {.ptr = tunnel}};
    if ((connect(descriptor, control->ai_addr, control->ai_addrlen) != 0 && errno != EINPROGRESS) ||
        getsockname(descriptor, (struct sockaddr *)&local, &(socklen_t){sizeof local}) != 0 ||
        epoll_ctl(self->epoll, EPOLL_CTL_ADD, descriptor, &interest) != 0) {
        close(descriptor);
        return false;
    }
    tunnel->session.socket = descriptor;
    tunnel->origin = get_origin(&local);
    return true;
}

/* Closes the oldest unauthenticated tunnel, so that idle peers cannot lock a site out. */
static void evict_if_full(fedmq_tunnel_table_t *self, uint64_t now_us)
{
    size_t max_count =
        (size_t)FEDMQ_MIN(getdtablesize() / DESCRIPTORS_PER_UNAUTHENTICATED, MAX_UNAUTHENTICATED);
    pthread_mutex_lock(&self->lock);
    tunnel_t *oldest =
        self->unauthenticated_count >= max_count ? TAILQ_FIRST(&self->unauthenticated) : nullptr;
    pthread_mutex_unlock(&self->lock);
    if (oldest) {
        fedmq_log_rate_limited(FEDMQ_LOG_WARNING,
                               "closed a tunnel: too many incomplete handshakes");
        close_tunnel(self, oldest, now_us);
    }
}

static bool open_tunnel(fedmq_tunnel_table_t *self, uint8_t *id, uint64_t now_us)
{
    evict_if_full(self, now_us);
    tunnel_t *tunnel = fedmq_alloc(1, sizeof *tunnel);
    if (!connect_to_control(self, tunnel)) {
        fedmq_log_rate_limited(FEDMQ_LOG_WARNING, "cannot open a tunnel: %s", strerror(errno));
        free(tunnel);
        return false;
    }
    randombytes_buf(id, FEDMQ_TUNNEL_ID_BYTES);
    tunnel->name = format_id(id);
    tunnel->opened_us = tunnel->last_request_us = now_us;
    tunnel->is_unauthenticated = true;
    zhashx_insert(self->by_name, tunnel->name.text, tunnel);
    LIST_INSERT_HEAD(&self->tunnels, tunnel, link);

    pthread_mutex_lock(&self->lock);
    TAILQ_INSERT_TAIL(&self->unauthenticated, tunnel, unauthenticated_link);
    self->unauthenticated_count++;
    pthread_mutex_unlock(&self->lock);
    return true;
}

static bool is_expired(const tunnel_t *tunnel, uint64_t now_us)
{
    return (tunnel->is_unauthenticated && now_us >= tunnel->opened_us + UNAUTHENTICATED_US) ||
           (tunnel->disconnected_us && now_us >= tunnel->disconnected_us + LINGER_US) ||
           now_us >= tunnel->last_request_us + IDLE_US;
}

int fedmq_tunnel_table_get_descriptor(const fedmq_tunnel_table_t *self)
{
    return self->epoll;
}

void fedmq_tunnel_table_process_events(fedmq_tunnel_table_t *self, uint64_t now_us)
{
    struct epoll_event events[MAX_EVENTS];
    int count = epoll_wait(self->epoll, events, MAX_EVENTS, 0);
    for (int i = 0; i < count; i++) {
        tunnel_t *tunnel = events[i].data.ptr;
        if (events[i].events & EPOLLRDHUP && !tunnel->disconnected_us)
            tunnel->disconnected_us = now_us;
        fedmq_tunnel_session_advance(&tunnel->session, now_us);
    }
    if (now_us < self->checked_us + SECOND_US)
        return;
    self->checked_us = now_us;
    for (tunnel_t *tunnel = LIST_FIRST(&self->tunnels), *next; tunnel; tunnel = next) {
        next = LIST_NEXT(tunnel, link);
        if (is_expired(tunnel, now_us))
            close_tunnel(self, tunnel, now_us);
        else
            fedmq_tunnel_session_advance(&tunnel->session, now_us);
    }
}

typedef struct {
    fedmq_tunnel_table_t *table;
    fedmq_tunnel_request_t *request;
    uint64_t now_us;
} admission_t;

static tunnel_t *find_tunnel(const fedmq_tunnel_table_t *self,
                             const fedmq_tunnel_request_t *request)
{
    return zhashx_lookup(self->by_name, format_id(request->packet.header.id).text);
}

bool fedmq_tunnel_table_is_authenticated(const fedmq_tunnel_table_t *self,
                                         const fedmq_tunnel_request_t *request)
{
    const tunnel_t *tunnel = find_tunnel(self, request);
    return tunnel && !tunnel->is_unauthenticated;
}

/* No body is allocated unless this returns true. */
static bool admit_request(void *user)
{
    const admission_t *admission = user;
    fedmq_tunnel_request_t *request = admission->request;
    const fedmq_header_t *header = &request->packet.header;
    tunnel_t *tunnel = find_tunnel(admission->table, request);
    request->rejection = FEDMQ_REPLY_GONE;
    if (!tunnel)
        return false;
    tunnel->last_request_us = admission->now_us;
    tunnel->announced_bytes += header->bytes;
    if (tunnel->is_unauthenticated && tunnel->announced_bytes > UNAUTHENTICATED_BYTES) {
        fedmq_log_rate_limited(FEDMQ_LOG_WARNING, "closed a tunnel: over 16 KiB before \"hello\"");
        close_tunnel(admission->table, tunnel, admission->now_us);
        return false;
    }
    return fedmq_tunnel_session_admit_request(&tunnel->session, request,
                                              tunnel->is_unauthenticated ? UNAUTHENTICATED_REQUESTS
                                                                         : MAX_REQUESTS);
}

void fedmq_tunnel_table_feed(fedmq_tunnel_table_t *self, fedmq_tunnel_request_t *request,
                             const void *bytes, size_t count, uint64_t now_us)
{
    fedmq_packet_feed(&request->packet, bytes, count, admit_request,
                      &(admission_t){self, request, now_us});
    fedmq_tunnel_session_t *session = request->session;
    if (session && request->packet.state == FEDMQ_PACKET_NEEDS_BODY)
        fedmq_reorder_buffer_write_prefix(&session->reorder_buffer, request->packet.header.sequence,
                                          request->packet.segment, session->socket);
}

bool fedmq_tunnel_table_handle_request(fedmq_tunnel_table_t *self, fedmq_tunnel_request_t *request,
                                       uint64_t now_us)
{
    fedmq_header_t *header = &request->packet.header;
    fedmq_reply_kind_t reply = request->rejection;
    if (request->packet.state == FEDMQ_PACKET_OTHER_VERSION) {
        reply = FEDMQ_REPLY_GONE; /* in this version, which the site can then report */
    } else if (request->packet.state != FEDMQ_PACKET_COMPLETE || header->reply) {
        return false;
    } else if (request->session) {
        fedmq_tunnel_session_handle_request(request->session, request, now_us);
        return true;
    } else if (header->verb == FEDMQ_VERB_OPEN) {
        reply = open_tunnel(self, header->id, now_us) ? FEDMQ_REPLY_DONE : FEDMQ_REPLY_BUSY;
    } else if (header->verb == FEDMQ_VERB_CLOSE && find_tunnel(self, request)) {
        close_tunnel(self, find_tunnel(self, request), now_us);
    }
    fedmq_tunnel_request_respond(request, reply, nullptr, now_us);
    return true;
}
