#include "common/address.h"

#include "common/alloc.h"
#include "common/text.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>

enum { MAX_PORT = UINT16_MAX - 2 }; /* a broker also binds the next two ports */

static const struct {
    const char *prefix;
    uint16_t default_port;
} schemes[] = {
    [FEDMQ_TCP] = {"", 0}, [FEDMQ_HTTP] = {"http://", 80}, [FEDMQ_HTTPS] = {"https://", 443}};

/* With or without a zone, as in fe80::1%eth0. */
static bool is_ipv6(const char *host)
{
    char unscoped[INET6_ADDRSTRLEN];
    const char *zone = strchrnul(host, '%');
    return (size_t)snprintf(unscoped, sizeof unscoped, "%.*s", (int)(zone - host), host) <
               sizeof unscoped &&
           inet_pton(AF_INET6, unscoped, &(struct in6_addr){}) == 1 &&
           (!*zone || fedmq_text_consists_of(zone + 1, FEDMQ_NAME_CHARACTERS));
}

/* Copies the host to `address`. Returns the remaining text, or nullptr if the host is invalid. */
static const char *parse_host(const char *text, fedmq_address_t *address)
{
    bool is_bracketed = *text == '[';
    const char *host = text + is_bracketed;
    size_t bytes = strcspn(host, is_bracketed ? "]" : is_ipv6(host) ? "" : ":");
    if (bytes >= sizeof address->host)
        return nullptr;
    memcpy(address->host, host, bytes);
    address->host[bytes] = '\0';
    if (is_bracketed)
        return host[bytes] == ']' && is_ipv6(address->host) ? host + bytes + 1 : nullptr;
    bool is_host = fedmq_text_consists_of(address->host, FEDMQ_NAME_CHARACTERS) ||
                   is_ipv6(address->host) || strcmp(address->host, "*") == 0;
    return is_host ? host + bytes : nullptr;
}

static bool parse_host_and_port(const char *text, fedmq_address_t *address, unsigned long *port)
{
    const char *rest = parse_host(text, address);
    if (rest && *rest == ':' && fedmq_text_consists_of(rest + 1, FEDMQ_DIGITS))
        *port = strtoul(rest + 1, nullptr, 10);
    else if (!rest || *rest)
        return false;
    address->port = (uint16_t)*port;
    return true;
}

bool fedmq_address_parse(const char *text, fedmq_address_t *address, fedmq_error_t *err)
{
    fedmq_address_t parsed = {};
    unsigned long port = FEDMQ_DEFAULT_PORT;
    if (!parse_host_and_port(text, &parsed, &port))
        return fedmq_reject_text(
            err,
            "the address \"%.300s\" must be HOST:PORT, as in broker.example.org:%d or [::1]:%d",
            text, FEDMQ_DEFAULT_PORT, FEDMQ_DEFAULT_PORT);
    if (port < 1 || port > MAX_PORT)
        return fedmq_reject_text(err, "the port in \"%.300s\" must be from 1 to %d", text,
                                 MAX_PORT);
    *address = parsed;
    return true;
}

bool fedmq_address_parse_authority(const char *text, uint16_t default_port,
                                   fedmq_address_t *address)
{
    char authority[sizeof address->host + sizeof "[]:65535"];
    const char *path = strchrnul(text, '/');
    size_t path_bytes = strlen(path);
    while (path_bytes > 0 && path[path_bytes - 1] == '/')
        path_bytes--;
    if ((size_t)snprintf(authority, sizeof authority, "%.*s", (int)(path - text), text) >=
            sizeof authority ||
        path_bytes >= sizeof address->path || path[strspn(path, FEDMQ_NAME_CHARACTERS "/~%")])
        return false;
    memcpy(address->path, path, path_bytes);
    unsigned long port = default_port;
    return parse_host_and_port(authority, address, &port) && port >= 1 && port <= UINT16_MAX;
}

bool fedmq_address_parse_remote(const char *text, fedmq_address_t *address, fedmq_error_t *err)
{
    for (fedmq_scheme_t scheme = FEDMQ_HTTP; scheme <= FEDMQ_HTTPS; scheme++) {
        size_t bytes = strlen(schemes[scheme].prefix);
        if (strncasecmp(text, schemes[scheme].prefix, bytes) != 0)
            continue;
        fedmq_address_t parsed = {.scheme = scheme};
        /* The error omits `text`, which may contain a password. */
        if (!fedmq_address_parse_authority(text + bytes, schemes[scheme].default_port, &parsed))
            return fedmq_reject(err,
                                "the URL must be %sHOST[:PORT][/PATH], without a user, a query or "
                                "spaces, and with a path of at most %zu characters",
                                schemes[scheme].prefix, sizeof parsed.path - 1);
        *address = parsed;
        return true;
    }
    return fedmq_address_parse(text, address, err);
}

bool fedmq_address_is_loopback(const fedmq_address_t *address)
{
    const char *host = address->host;
    struct in_addr ipv4;
    struct in6_addr ipv6;
    if (inet_pton(AF_INET, host, &ipv4) == 1)
        return ntohl(ipv4.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
    if (inet_pton(AF_INET6, host, &ipv6) == 1)
        return IN6_IS_ADDR_LOOPBACK(&ipv6);
    return strcasecmp(host, "localhost") == 0;
}

char *fedmq_address_format(const fedmq_address_t *address)
{
    char port[sizeof ":65535"] = "";
    if (address->scheme == FEDMQ_TCP || address->port != schemes[address->scheme].default_port)
        snprintf(port, sizeof port, ":%d", address->port);
    return fedmq_format(strchr(address->host, ':') ? "%s[%s]%s%s" : "%s%s%s%s",
                        schemes[address->scheme].prefix, address->host, port, address->path);
}

struct addrinfo *fedmq_address_resolve(const fedmq_address_t *address, fedmq_error_t *err)
{
    char service[sizeof "65535"];
    snprintf(service, sizeof service, "%d", address->port);
    struct addrinfo *found;
    int status =
        getaddrinfo(address->host, service, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    return status == 0 ? found : fedmq_fail_null(err, FEDMQ_SYSTEM, "%s", gai_strerror(status));
}
