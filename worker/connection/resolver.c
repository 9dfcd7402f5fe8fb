#include "worker/connection/resolver.h"

#include "common/alloc.h"
#include "common/thread.h"

#include <arpa/inet.h>
#include <stdatomic.h>

struct fedmq_resolver {
    atomic_int reference_count;
    fedmq_address_t address;
    atomic_bool is_done; /* publishes the fields below */
    struct addrinfo *addresses;
    fedmq_error_t error;
};

static void *resolve_address(void *argument)
{
    fedmq_resolver_t *self = argument;
    self->addresses = fedmq_address_resolve(&self->address, &self->error);
    self->is_done = true;
    fedmq_resolver_destroy(&self);
    return nullptr;
}

fedmq_resolver_t *fedmq_resolver_new(const fedmq_address_t *address)
{
    auto self = FEDMQ_NEW(fedmq_resolver_t, .address = *address);
    pthread_t thread;
    struct in6_addr number;
    if (inet_pton(AF_INET, address->host, &number) == 1 ||
        inet_pton(AF_INET6, address->host, &number) == 1) {
        self->addresses = fedmq_address_resolve(address, &self->error);
    } else {
        self->reference_count = 2;
        if (fedmq_thread_start(&thread, "fedmq-resolver", resolve_address, self, &self->error)) {
            pthread_detach(thread);
            return self;
        }
    }
    self->reference_count = 1;
    self->is_done = true;
    return self;
}

void fedmq_resolver_destroy(fedmq_resolver_t **self_p)
{
    fedmq_resolver_t *self = FEDMQ_TAKE(self_p);
    if (!self || --self->reference_count > 0)
        return;
    if (self->addresses)
        freeaddrinfo(self->addresses);
    free(self);
}

bool fedmq_resolver_is_done(const fedmq_resolver_t *self)
{
    return self->is_done;
}

const struct addrinfo *fedmq_resolver_get_addresses(const fedmq_resolver_t *self,
                                                    fedmq_error_t *err)
{
    if (!self->addresses)
        *err = self->error;
    return self->addresses;
}
