/* Resolves a host name without blocking. getaddrinfo cannot be cancelled, so it runs on a detached
 * thread, which may outlive the resolver's owner. */
#pragma once

#include "common/address.h"

#include <netdb.h>

/* The interval at which to poll fedmq_resolver_is_done. */
enum { FEDMQ_RESOLVER_POLL_MS = 5 };

typedef struct fedmq_resolver fedmq_resolver_t;

/* A numeric host is resolved before this returns. */
fedmq_resolver_t *fedmq_resolver_new(const fedmq_address_t *address);
void fedmq_resolver_destroy(fedmq_resolver_t **self_p);

bool fedmq_resolver_is_done(const fedmq_resolver_t *self);

/* Requires that `self` is done. `self` owns the list. nullptr, with `err` set, on failure. */
const struct addrinfo *fedmq_resolver_get_addresses(const fedmq_resolver_t *self,
                                                    fedmq_error_t *err);
