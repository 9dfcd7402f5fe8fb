#include "common/httpd.h"

#include "common/alloc.h"

#include <netdb.h>
#include <stdio.h>
#include <string.h>

struct MHD_Daemon *fedmq_httpd_start(const fedmq_address_t *address, unsigned flags,
                                     MHD_AccessHandlerCallback on_request, void *user,
                                     const struct MHD_OptionItem *options, fedmq_error_t *err)
{
    bool is_wildcard = strcmp(address->host, "*") == 0;
    const char *hosts[] = {is_wildcard ? "::" : address->host, is_wildcard ? "0.0.0.0" : nullptr};
    struct MHD_Daemon *daemon = nullptr;
    for (size_t i = 0; i < FEDMQ_COUNT(hosts) && hosts[i] && !daemon; i++) {
        fedmq_address_t bound = {.port = address->port};
        snprintf(bound.host, sizeof bound.host, "%s", hosts[i]);
        struct addrinfo *resolved = fedmq_address_resolve(&bound, err);
        if (!resolved)
            continue;
        daemon =
            MHD_start_daemon(flags | (resolved->ai_family == AF_INET6 ? MHD_USE_DUAL_STACK : 0),
                             bound.port, nullptr, nullptr, on_request, user, MHD_OPTION_SOCK_ADDR,
                             resolved->ai_addr, MHD_OPTION_ARRAY, options, MHD_OPTION_END);
        if (!daemon)
            fedmq_fail_errno(err, "cannot listen");
        freeaddrinfo(resolved);
    }
    return daemon;
}
