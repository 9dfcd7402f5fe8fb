#include "tunnel/server.h"

#include "common/alloc.h"
#include "common/clock.h"
#include "common/file.h"
#include "common/httpd.h"
#include "common/log.h"
#include "common/thread.h"
#include "tunnel/connection_limiter.h"
#include "tunnel/tunnel_table.h"

#include <assert.h>
#include <poll.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

enum {
    MAX_CONNECTIONS = 16384,
    FIRST_REQUEST_SECONDS = 10,
    IDLE_SECONDS = 75, /* a gateway closes an idle connection first, and so never loses a race */
    MAX_POLL_MS = 1000,
    SHUTDOWN_ITERATIONS = 4, /* enough to resume a connection, and to write its response */
};

struct fedmq_tunnel_server {
    fedmq_tunnel_table_t *table;
    fedmq_connection_limiter_t limiter;
    struct MHD_Daemon *daemon;
    int stop_fd;
    pthread_t thread;
    bool has_thread;
};

typedef struct {
    fedmq_connection_slot_t slot; /* first, for the cast from the limiter's slot */
    struct MHD_Connection *connection;
    bool is_suspended, is_closed;
} client_t;

typedef struct {
    fedmq_tunnel_request_t request;
    size_t body_bytes;
} http_request_t;

static void resume_client(void *owner)
{
    client_t *client = owner;
    if (client->is_suspended)
        MHD_resume_connection(client->connection);
    client->is_suspended = false;
}

/* libmicrohttpd does not watch a connection while it is suspended. */
static void close_client(client_t *client)
{
    shutdown(
        MHD_get_connection_info(client->connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd,
        SHUT_RDWR);
    client->is_closed = true;
    resume_client(client);
}

static void on_connection(void *server, struct MHD_Connection *connection, void **client_p,
                          enum MHD_ConnectionNotificationCode event)
{
    fedmq_tunnel_server_t *self = server;
    client_t *client = *client_p;
    if (event == MHD_CONNECTION_NOTIFY_STARTED) {
        client = *client_p = FEDMQ_NEW(client_t, .connection = connection);
        fedmq_connection_limiter_add_slot(&self->limiter, &client->slot, fedmq_get_time_us());
    } else {
        fedmq_connection_limiter_remove_slot(&self->limiter, &client->slot);
        free(client);
    }
}

static void update_authentication(fedmq_tunnel_server_t *self, client_t *client,
                                  const http_request_t *http)
{
    if (client->slot.is_unauthenticated && self->table &&
        fedmq_tunnel_table_is_authenticated(self->table, &http->request))
        fedmq_connection_limiter_mark_authenticated(&self->limiter, &client->slot);
}

/* `body` must outlive the request. */
static enum MHD_Result send_response(struct MHD_Connection *connection, unsigned status,
                                     const char *type, const void *body, size_t bytes)
{
    struct MHD_Response *response =
        MHD_create_response_from_buffer(bytes, (void *)body, MHD_RESPMEM_PERSISTENT);
    assert(response);
    MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE, type);
    MHD_add_response_header(response, MHD_HTTP_HEADER_CACHE_CONTROL, "no-store, no-transform");
    /* nginx would otherwise spool each segment to a file. */
    MHD_add_response_header(response, "X-Accel-Buffering", "no");
    enum MHD_Result result = MHD_queue_response(connection, status, response);
    MHD_destroy_response(response);
    return result;
}

static enum MHD_Result send_text(struct MHD_Connection *connection, unsigned status,
                                 const char *text)
{
    return send_response(connection, status, "text/plain; charset=utf-8", text, strlen(text));
}

static enum MHD_Result complete_request(fedmq_tunnel_server_t *self, client_t *client,
                                        http_request_t *http)
{
    fedmq_tunnel_request_t *request = &http->request;
    if (!request->response &&
        !fedmq_tunnel_table_handle_request(self->table, request, fedmq_get_time_us()))
        return send_text(client->connection, MHD_HTTP_BAD_REQUEST,
                         "not a request to a fedmq tunnel\n");
    if (!request->response) {
        client->is_suspended = true;
        MHD_suspend_connection(client->connection);
        return MHD_YES;
    }
    update_authentication(self, client, http); /* the tunnel may have authenticated meanwhile */
    MHD_set_connection_option(client->connection, MHD_CONNECTION_OPTION_TIMEOUT, IDLE_SECONDS);
    return send_response(client->connection, MHD_HTTP_OK, "application/octet-stream",
                         request->response->header, FEDMQ_HEADER_BYTES + request->response->bytes);
}

/* The path is ignored, so a gateway may strip its prefix or leave it. */
static enum MHD_Result on_request(void *server, struct MHD_Connection *connection, const char *,
                                  const char *method, const char *, const char *upload,
                                  size_t *upload_bytes, void **http_p)
{
    fedmq_tunnel_server_t *self = server;
    http_request_t *http = *http_p;
    client_t *client =
        MHD_get_connection_info(connection, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
    if (client->is_closed || (!self->table && !(http && http->request.response)))
        return MHD_NO;
    if (!http) {
        http = *http_p = fedmq_alloc(1, sizeof *http);
        http->request = (fedmq_tunnel_request_t){.on_response = resume_client, .owner = client};
        /* A gateway reuses one connection for different peers. */
        fedmq_connection_limiter_mark_unauthenticated(&self->limiter, &client->slot,
                                                      fedmq_get_time_us());
        return MHD_YES;
    }
    bool is_post = strcmp(method, MHD_HTTP_METHOD_POST) == 0;
    if (*upload_bytes == 0)
        return is_post
                   ? complete_request(self, client, http)
                   : send_text(connection, MHD_HTTP_OK, "This is the tunnel of a fedmq broker.\n");
    http->body_bytes += *upload_bytes;
    if (!is_post || http->body_bytes > FEDMQ_MAX_BODY_BYTES)
        return MHD_NO;
    fedmq_tunnel_table_feed(self->table, &http->request, upload, *upload_bytes,
                            fedmq_get_time_us());
    update_authentication(self, client, http);
    *upload_bytes = 0;
    return MHD_YES;
}

static void on_completed(void *, struct MHD_Connection *, void **http_p,
                         enum MHD_RequestTerminationCode)
{
    FEDMQ_AUTO_FREE http_request_t *http = FEDMQ_TAKE(http_p);
    if (http)
        fedmq_tunnel_request_end(&http->request);
}

static void *run_server(void *argument)
{
    fedmq_tunnel_server_t *self = argument;
    enum { DAEMON, TABLE, STOP, FD_COUNT };
    struct pollfd watched[FD_COUNT] = {
        [DAEMON] = {MHD_get_daemon_info(self->daemon, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd, POLLIN,
                    0},
        [TABLE] = {fedmq_tunnel_table_get_descriptor(self->table), POLLIN, 0},
        [STOP] = {self->stop_fd, POLLIN, 0}};
    while (!watched[STOP].revents) {
        MHD_UNSIGNED_LONG_LONG timeout_ms = MAX_POLL_MS;
        MHD_get_timeout(self->daemon, &timeout_ms);
        poll(watched, FD_COUNT, (int)FEDMQ_MIN(timeout_ms, MAX_POLL_MS));
        fedmq_tunnel_table_process_events(self->table, fedmq_get_time_us());
        MHD_run(self->daemon);
        for (fedmq_connection_slot_t *slot;
             (slot = fedmq_connection_limiter_evict(&self->limiter, fedmq_get_time_us()));)
            close_client((client_t *)slot);
    }
    return nullptr;
}

static bool start_server(fedmq_tunnel_server_t *self, const fedmq_address_t *listen,
                         const fedmq_address_t *control, fedmq_error_t *err)
{
    if (self->stop_fd < 0)
        return fedmq_fail_errno(err, "cannot create an eventfd");
    /* Half of the descriptors remain for sites, control connections and checkpoints. */
    int max_connections = FEDMQ_MIN(getdtablesize() / 2, MAX_CONNECTIONS);
    fedmq_connection_limiter_init(&self->limiter, (size_t)max_connections);
    struct MHD_OptionItem options[] = {
        {MHD_OPTION_CONNECTION_LIMIT, max_connections, nullptr},
        {MHD_OPTION_NOTIFY_CONNECTION, (intptr_t)on_connection, self},
        {MHD_OPTION_CONNECTION_TIMEOUT, FIRST_REQUEST_SECONDS, nullptr},
        {MHD_OPTION_NOTIFY_COMPLETED, (intptr_t)on_completed, self},
        {MHD_OPTION_END, 0, nullptr}};
    self->has_thread =
        (self->table = fedmq_tunnel_table_new(control, err)) &&
        (self->daemon = fedmq_httpd_start(listen, MHD_USE_EPOLL | MHD_ALLOW_SUSPEND_RESUME,
                                          on_request, self, options, err)) &&
        fedmq_thread_start(&self->thread, "fedmq-tunnel", run_server, self, err);
    return self->has_thread;
}

fedmq_tunnel_server_t *fedmq_tunnel_server_new(const fedmq_address_t *listen,
                                               const fedmq_address_t *control, fedmq_error_t *err)
{
    fedmq_tunnel_server_t *self = fedmq_alloc(1, sizeof *self);
    self->stop_fd = eventfd(0, EFD_CLOEXEC);
    FEDMQ_AUTO_FREE char *address = fedmq_address_format(listen);
    if (start_server(self, listen, control, err)) {
        fedmq_log(FEDMQ_LOG_INFO, "the tunnel is at http://%s/", address);
    } else {
        fedmq_wrap(err, "the tunnel on %s (\"tunnel\" in broker.yaml)", address);
        fedmq_tunnel_server_destroy(&self);
    }
    return self;
}

void fedmq_tunnel_server_destroy(fedmq_tunnel_server_t **self_p)
{
    fedmq_tunnel_server_t *self = FEDMQ_TAKE(self_p);
    if (!self)
        return;
    if (self->has_thread) {
        eventfd_write(self->stop_fd, 1);
        pthread_join(self->thread, nullptr);
    }
    fedmq_tunnel_table_destroy(&self->table, fedmq_get_time_us());
    if (self->daemon) {
        for (int i = 0; i < SHUTDOWN_ITERATIONS; i++)
            MHD_run(self->daemon);
        MHD_stop_daemon(self->daemon);
    }
    fedmq_close_descriptor(&self->stop_fd);
    free(self);
}

bool fedmq_tunnel_server_admit(fedmq_tunnel_server_t *self, const struct sockaddr_storage *peer)
{
    return fedmq_tunnel_table_admit(self->table, peer);
}
