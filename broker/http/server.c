#include "broker/http/server.h"

#include "broker/http/auth.h"
#include "broker/http/internal.h"
#include "common/alloc.h"
#include "common/clock.h"
#include "common/httpd.h"
#include "common/log.h"

#include <assert.h>
#include <string.h>
#include <unistd.h>

#define PLAIN_TEXT_TYPE "text/plain; charset=utf-8"

enum {
    LOOP_TIMEOUT_US = 30 * 1000 * 1000,
    IDLE_TIMEOUT_S = 20,
    MAX_CONNECTIONS = 1000,
    MAX_CONNECTIONS_PER_HOST = 64, /* so that one host cannot block the probes */
};

struct fedmq_http {
    fedmq_stats_registry_t *registry;
    fedmq_series_cache_t *series;
    char *token;
    bool has_public_metrics;
    struct MHD_Daemon *daemon;
};

typedef struct {
    fedmq_http_t *server;
    struct MHD_Connection *connection;
    FILE *body;
    const char *type;
} dashboard_request_t;

/* Each handler writes request->body and returns the HTTP status. */
static unsigned write_text(const dashboard_request_t *request, unsigned status, const char *text)
{
    fprintf(request->body, "%s\n", text);
    return status;
}

static unsigned handle_probe(const dashboard_request_t *request, bool requires_readiness)
{
    fedmq_broker_stats_t stats = fedmq_stats_get_broker(request->server->registry);
    if (stats.now_us && fedmq_get_time_us() - stats.now_us > LOOP_TIMEOUT_US)
        return write_text(request, MHD_HTTP_SERVICE_UNAVAILABLE, "stuck");
    if (requires_readiness && (!stats.now_us || stats.is_stopping))
        return write_text(request, MHD_HTTP_SERVICE_UNAVAILABLE,
                          stats.now_us ? "stopping" : "starting");
    return write_text(request, MHD_HTTP_OK, "ok");
}

static unsigned handle_metrics(dashboard_request_t *request)
{
    request->type = "text/plain; version=0.0.4; charset=utf-8";
    fedmq_metrics_write(request->body, request->server->registry);
    return MHD_HTTP_OK;
}

static unsigned handle_view(dashboard_request_t *request)
{
    json_auto_t *json = fedmq_build_view(
        request->server->registry, request->server->series,
        MHD_lookup_connection_value(request->connection, MHD_GET_ARGUMENT_KIND, "job"),
        MHD_lookup_connection_value(request->connection, MHD_GET_ARGUMENT_KIND, "site"));
    request->type = "application/json";
    json_dumpf(json, request->body, JSON_COMPACT | JSON_REAL_PRECISION(7));
    return MHD_HTTP_OK;
}

static unsigned handle_asset(dashboard_request_t *request, const char *path)
{
    const fedmq_asset_t *asset = fedmq_asset_find(path);
    if (!asset)
        return write_text(request, MHD_HTTP_NOT_FOUND, "not found");
    request->type = asset->type;
    fputs(asset->text, request->body);
    return MHD_HTTP_OK;
}

static bool is_read_method(const char *method)
{
    return strcmp(method, MHD_HTTP_METHOD_GET) == 0 || strcmp(method, MHD_HTTP_METHOD_HEAD) == 0;
}

static unsigned route_request(dashboard_request_t *request, const char *method, const char *path)
{
    if (!is_read_method(method))
        return write_text(request, MHD_HTTP_METHOD_NOT_ALLOWED, "this server is read-only");
    if (strcmp(path, "/healthz") == 0)
        return handle_probe(request, false);
    if (strcmp(path, "/readyz") == 0)
        return handle_probe(request, true);
    bool is_metrics = strcmp(path, "/metrics") == 0;
    if (!is_metrics && strcmp(path, "/view") != 0)
        return handle_asset(request, path);
    const char *authorization = MHD_lookup_connection_value(request->connection, MHD_HEADER_KIND,
                                                            MHD_HTTP_HEADER_AUTHORIZATION);
    bool is_public = is_metrics && request->server->has_public_metrics;
    if (!is_public && !fedmq_token_is_authorized(request->server->token, authorization))
        return write_text(
            request, MHD_HTTP_UNAUTHORIZED,
            "\"Authorization: Bearer TOKEN\" is required, with the broker's http.token");
    return is_metrics ? handle_metrics(request) : handle_view(request);
}

static void add_headers(struct MHD_Response *response, unsigned status, const char *type)
{
    MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE, type);
    MHD_add_response_header(response, MHD_HTTP_HEADER_ALLOW, "GET, HEAD");
    MHD_add_response_header(response, MHD_HTTP_HEADER_CACHE_CONTROL, "no-store");
    MHD_add_response_header(response, "X-Content-Type-Options", "nosniff");
    MHD_add_response_header(response, "Cross-Origin-Resource-Policy", "same-origin");
    MHD_add_response_header(response, "Content-Security-Policy",
                            "default-src 'none'; script-src 'self'; style-src 'self'; "
                            "img-src 'self'; connect-src 'self'; base-uri 'none'; "
                            "form-action 'none'; frame-ancestors 'none'; "
                            "require-trusted-types-for 'script'");
    if (status == MHD_HTTP_UNAUTHORIZED)
        MHD_add_response_header(response, MHD_HTTP_HEADER_WWW_AUTHENTICATE, "Bearer");
}

static enum MHD_Result handle_request(void *server, struct MHD_Connection *connection,
                                      const char *path, const char *method, const char *,
                                      const char *, size_t *upload_bytes, void **request_state)
{
    /* The first call has only the headers, and a response at that point closes the connection. */
    if (!*request_state && is_read_method(method)) {
        *request_state = server;
        return MHD_YES;
    }
    if (*upload_bytes > 0)
        return MHD_NO;
    char *body;
    size_t bytes;
    dashboard_request_t request = {server, connection, open_memstream(&body, &bytes),
                                   PLAIN_TEXT_TYPE};
    assert(request.body);
    unsigned status = route_request(&request, method, path);
    fclose(request.body);
    struct MHD_Response *response =
        MHD_create_response_from_buffer(bytes, body, MHD_RESPMEM_MUST_FREE);
    assert(response);
    add_headers(response, status, request.type);
    enum MHD_Result result = MHD_queue_response(connection, status, response);
    MHD_destroy_response(response);
    return result;
}

static bool start_daemon(fedmq_http_t *self, const fedmq_address_t *address, fedmq_error_t *err)
{
    static const struct MHD_OptionItem options[] = {
        {MHD_OPTION_CONNECTION_TIMEOUT, IDLE_TIMEOUT_S, nullptr},
        {MHD_OPTION_CONNECTION_LIMIT, MAX_CONNECTIONS, nullptr},
        {MHD_OPTION_PER_IP_CONNECTION_LIMIT, MAX_CONNECTIONS_PER_HOST, nullptr},
        {MHD_OPTION_END, 0, nullptr}};
    self->daemon = fedmq_httpd_start(address, MHD_USE_EPOLL_INTERNAL_THREAD | MHD_USE_ITC,
                                     handle_request, self, options, err);
    return self->daemon != nullptr;
}

/* More people read the log than should have the token, so only a terminal gets the token. */
static void log_dashboard_url(const fedmq_http_settings_t *settings, const char *address,
                              const char *token)
{
    fedmq_log(
        FEDMQ_LOG_INFO,
        "the page and the metrics are at http://%s/; `fedmq page %s` prints the URL with the token",
        address, settings->directory);
    if (!isatty(STDOUT_FILENO))
        return;
    char *url = fedmq_token_format_url(token, &settings->address);
    printf("Open the page: %s\n", url);
    free(url);
}

fedmq_http_t *fedmq_http_new(const fedmq_http_settings_t *settings,
                             fedmq_stats_registry_t *registry, fedmq_error_t *err)
{
    fedmq_http_t *self = fedmq_alloc(1, sizeof *self);
    self->registry = registry;
    self->series = fedmq_series_cache_new(registry);
    self->has_public_metrics = settings->has_public_metrics;
    char *address = fedmq_address_format(&settings->address);
    self->token = fedmq_token_load(settings->directory, err);
    if (self->token && start_daemon(self, &settings->address, err)) {
        log_dashboard_url(settings, address, self->token);
    } else {
        fedmq_wrap(err, "HTTP on %s (\"http\" in broker.yaml)", address);
        fedmq_http_destroy(&self);
    }
    free(address);
    return self;
}

void fedmq_http_destroy(fedmq_http_t **self_p)
{
    fedmq_http_t *self = *self_p;
    *self_p = nullptr;
    if (!self)
        return;
    if (self->daemon)
        MHD_stop_daemon(self->daemon);
    free(self->series);
    free(self->token);
    free(self);
}
