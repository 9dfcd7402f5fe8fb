#include "cli/broker_file.h"

#include "cli/yaml_file.h"
#include "common/alloc.h"
#include "common/file.h"
#include "common/log.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

enum {
    FORMAT_VERSION = 1,
    MAX_THREADS = 1024,
    MIN_HEARTBEAT_MS = 10,
    MAX_HEARTBEAT_MS = 3600000,
    DEFAULT_TUNNEL_PORT = FEDMQ_DEFAULT_PORT + 3,
};

typedef struct {
    const char *listen;
    const char *upstream;
    uint64_t stage_budget;
    uint64_t threads;
    uint64_t heartbeat;
    bool one_port;
    const char *http;
    bool public_metrics;
    const char *log_format;
    const char *tunnel;
} values_t;

#define KEY(field, type)                                                                           \
    .name = #field, .offset = offsetof(values_t, field), .kind = FEDMQ_KIND_##type

static const fedmq_key_t keys[] = {
    {KEY(listen, TEXT), .is_required = true},
    {KEY(stage_budget, SIZE), .min = 1},
    {KEY(threads, COUNT), .min = 1, .max = MAX_THREADS},
    {KEY(heartbeat, DURATION), .min = MIN_HEARTBEAT_MS, .max = MAX_HEARTBEAT_MS},
    {KEY(one_port, FLAG)},
    {KEY(http, TEXT)},
    {KEY(public_metrics, FLAG)},
    {KEY(log_format, TEXT)},
    {KEY(upstream, TEXT)},
    {KEY(tunnel, TEXT)},
};

static const fedmq_schema_t schema = {keys, FEDMQ_COUNT(keys), FORMAT_VERSION};

static char *format_bind_address(const fedmq_address_t *remote, uint16_t port)
{
    fedmq_address_t bound = {.host = "*", .port = port};
    if (fedmq_address_is_loopback(remote))
        memcpy(bound.host, remote->host, sizeof bound.host);
    return fedmq_address_format(&bound);
}

/* TLS, a path or port 80 in `url` means that a gateway forwards to the tunnel. */
static uint16_t choose_tunnel_port(const fedmq_address_t *url)
{
    bool is_direct = url->scheme == FEDMQ_HTTP && !url->path[0] && url->port != 80;
    return is_direct ? url->port : DEFAULT_TUNNEL_PORT;
}

/* Sites that connect through the tunnel need no other public port. */
static char *format_loopback_address(uint16_t tunnel_port)
{
    bool has_conflict = tunnel_port >= FEDMQ_DEFAULT_PORT && tunnel_port < DEFAULT_TUNNEL_PORT;
    return fedmq_format("127.0.0.1:%d", has_conflict ? tunnel_port + 1 : FEDMQ_DEFAULT_PORT);
}

bool fedmq_broker_file_create(const char *directory, const fedmq_address_t *address,
                              fedmq_error_t *err)
{
    bool is_url = address->scheme != FEDMQ_TCP;
    uint16_t tunnel_port = choose_tunnel_port(address);
    FEDMQ_AUTO_FREE char *listen =
        is_url ? format_loopback_address(tunnel_port) : format_bind_address(address, address->port);
    FEDMQ_AUTO_FREE char *tunnel = format_bind_address(address, tunnel_port);
    FEDMQ_AUTO_FREE char *text = fedmq_format(
        "version: %d\n"
        "\n"
        "# The address to bind; \"*:PORT\" is all interfaces. The bulk channel uses PORT + 1.\n"
        "# The address that sites connect to is in their kits.\n"
        "listen: \"%s\"\n"
        "\n"
        "# The plain HTTP address to bind for sites that connect to a URL; default: off\n"
        "%stunnel: \"%s\"\n"
        "\n"
        "# stage_budget: 4GiB  # memory for updates; default: four models, at most half of RAM\n"
        "# threads: 4          # for encryption and aggregation; default: the available CPUs\n"
        "# heartbeat: 5s       # six missed heartbeats close a connection\n"
        "# one_port: true      # do not open the bulk port\n"
        "# http: \"*:7702\"      # dashboard, metrics and probes; default: loopback only; or off\n"
        "# log_format: json    # default: text\n"
        "# upstream: leaf.kit  # makes this a leaf of the broker that issued the kit\n",
        FORMAT_VERSION, listen, is_url ? "" : "# ", tunnel);
    FEDMQ_AUTO_FREE char *path = fedmq_format("%s/broker.yaml", directory);
    return access(path, F_OK) == 0 || fedmq_file_replace(path, 0644, text, strlen(text), err);
}

static bool is_off(const char *text)
{
    return text && (strcasecmp(text, "off") == 0 || strcasecmp(text, "false") == 0);
}

/* `address` is unchanged if `text` is nullptr or off. */
static bool read_listener(const char *key, const char *text, int default_port,
                          fedmq_address_t *address, fedmq_error_t *err)
{
    if (!text || is_off(text))
        return true;
    /* A host without a port would get the control port. */
    if (!strchr(text, ':') || text[strlen(text) - 1] == ']')
        return fedmq_reject(err, "%s must be HOST:PORT, as in \"*:%d\", or off", key, default_port);
    return fedmq_address_parse(text, address, err);
}

static bool apply_log_format(const char *text, fedmq_error_t *err)
{
    if (text && strcasecmp(text, "json") == 0)
        fedmq_log_use_json();
    else if (text && strcasecmp(text, "text") != 0)
        return fedmq_reject(err, "log_format must be text or json, not \"%s\"", text);
    return true;
}

static bool read_settings(const fedmq_yaml_file_t *file, fedmq_broker_settings_t *settings,
                          fedmq_error_t *err)
{
    values_t values = {};
    const char *invalid_key;
    if (!fedmq_schema_read(&schema, file->root, &values, &invalid_key, err))
        return fedmq_yaml_file_add_context(file, invalid_key, err);
    settings->stage_budget_bytes = values.stage_budget;
    settings->threads = values.threads;
    settings->heartbeat_ms = values.heartbeat;
    settings->one_port = values.one_port;
    settings->has_public_metrics = values.public_metrics;
    if (!apply_log_format(values.log_format, err))
        return fedmq_yaml_file_add_context(file, "log_format", err);
    settings->has_http = !is_off(values.http);
    if (!read_listener("http", values.http, FEDMQ_DEFAULT_PORT + 2, &settings->http, err))
        return fedmq_yaml_file_add_context(file, "http", err);
    if (!read_listener("tunnel", values.tunnel, DEFAULT_TUNNEL_PORT, &settings->tunnel, err))
        return fedmq_yaml_file_add_context(file, "tunnel", err);
    if (values.upstream)
        snprintf(settings->upstream, sizeof settings->upstream, "%s/%s",
                 values.upstream[0] == '/' ? "" : settings->directory,
                 values.upstream + (values.upstream[0] == '/'));
    return fedmq_address_parse(values.listen, &settings->listen, err) ||
           fedmq_yaml_file_add_context(file, "listen", err);
}

bool fedmq_broker_file_load(const char *directory, fedmq_broker_settings_t *settings,
                            fedmq_error_t *err)
{
    *settings = (fedmq_broker_settings_t){.directory = directory};
    FEDMQ_AUTO_FREE char *path = fedmq_format("%s/broker.yaml", directory);
    FEDMQ_AUTO(fedmq_yaml_file_close) fedmq_yaml_file_t file = {};
    if (access(path, F_OK) != 0 && (errno == ENOENT || errno == ENOTDIR))
        return fedmq_fail(err, FEDMQ_NOT_FOUND,
                          "there is no %s; `fedmq init` creates a state directory", path);
    return fedmq_yaml_file_load(&file, path, &schema, err) && read_settings(&file, settings, err);
}
