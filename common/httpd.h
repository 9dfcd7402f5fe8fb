/* Starts libmicrohttpd on an address. A separate CMake target, which libfedmq does not link. */
#pragma once

#include "common/address.h"

#include <microhttpd.h>

/* The host "*" means all interfaces, including IPv6 if the kernel supports it. */
struct MHD_Daemon *fedmq_httpd_start(const fedmq_address_t *address, unsigned flags,
                                     MHD_AccessHandlerCallback on_request, void *user,
                                     const struct MHD_OptionItem *options, fedmq_error_t *err);
