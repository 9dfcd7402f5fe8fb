/* The address on which a broker listens, or to which a client connects. */
#pragma once

#include "common/error.h"

enum { FEDMQ_DEFAULT_PORT = 7700 };

/* FEDMQ_HTTP and FEDMQ_HTTPS reach the control channel through the broker's tunnel. */
typedef enum { FEDMQ_TCP, FEDMQ_HTTP, FEDMQ_HTTPS } fedmq_scheme_t;

typedef struct {
    char host[256]; /* a name or an address; IPv6 without its brackets */
    uint16_t port;  /* for TCP, the control channel's; the bulk channel uses port + 1 */
    fedmq_scheme_t scheme;
    char path[128]; /* of a URL, without a trailing slash */
} fedmq_address_t;

/* Parses HOST:PORT, [IPV6]:PORT, or HOST, which implies FEDMQ_DEFAULT_PORT. */
bool fedmq_address_parse(const char *text, fedmq_address_t *address, fedmq_error_t *err);

/* As fedmq_address_parse, but also accepts http[s]://HOST[:PORT][/PATH]. */
bool fedmq_address_parse_remote(const char *text, fedmq_address_t *address, fedmq_error_t *err);

/* Parses HOST[:PORT][/PATH], the part of a URL after the scheme, into a zeroed `address`. */
bool fedmq_address_parse_authority(const char *text, uint16_t default_port,
                                   fedmq_address_t *address);

/* The caller frees the result with freeaddrinfo. */
struct addrinfo *fedmq_address_resolve(const fedmq_address_t *address, fedmq_error_t *err);

bool fedmq_address_is_loopback(const fedmq_address_t *address);

/* HOST:PORT or a URL, with brackets around IPv6. The caller frees the result. */
char *fedmq_address_format(const fedmq_address_t *address);
