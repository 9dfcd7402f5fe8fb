/* The broker's address and how to reach it. libzmq would resolve a name on its shared I/O thread
 * and try only the first result, so it is given one numeric address at a time. */
#pragma once

#include "worker/connection/forwarder.h"
#include "worker/connection/resolver.h"

typedef struct {
    fedmq_address_t address;
    fedmq_forward_fn *forward; /* nullptr for a direct connection */
    /* Private */
    fedmq_resolver_t *resolver;
    const struct addrinfo *current; /* owned by `resolver`; nullptr until resolved */
    size_t address_count;
} fedmq_target_t;

/* libfedmq has no HTTP client. A program that links tunnel/ registers one to connect to URLs. */
void fedmq_set_url_forwarder(fedmq_forward_fn *forward);

/* Selects `forward` for `address`. */
bool fedmq_target_prepare(fedmq_target_t *self, fedmq_error_t *err);

/* Starts name resolution if a direct connection needs it. False until that is done. */
bool fedmq_target_poll_resolver(fedmq_target_t *self);

/* Once resolution is done: the address to connect to, which is numeric for a direct connection. */
bool fedmq_target_get_address(const fedmq_target_t *self, fedmq_address_t *address,
                              fedmq_error_t *err);

/* Selects the next address. After the last, the name is resolved again. */
void fedmq_target_advance(fedmq_target_t *self);

/* Frees the addresses, so that the name is resolved again. */
void fedmq_target_reset(fedmq_target_t *self);
