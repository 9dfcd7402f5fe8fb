#include "worker/connection/target.h"

#include "common/socks.h"
#include "common/wire/tcp.h"
#include "worker/connection/tcp_forward.h"

#include <sodium.h>

static fedmq_forward_fn *url_forwarder;

void fedmq_set_url_forwarder(fedmq_forward_fn *forward)
{
    url_forwarder = forward;
}

bool fedmq_target_prepare(fedmq_target_t *self, fedmq_error_t *err)
{
    bool is_url = self->address.scheme != FEDMQ_TCP;
    if (is_url && !url_forwarder)
        return fedmq_reject(
            err, "the broker's address is a URL, and libfedmq has no HTTP: run `fedmq "
                 "tunnel` beside this program, and set the FEDMQ_ADDRESS that it prints");
    fedmq_socks_t socks;
    bool is_valid = fedmq_socks_from_environment(&socks, err);
    self->forward = is_url ? url_forwarder : socks.address.port ? fedmq_socks_forward : nullptr;
    if (!self->forward && fedmq_tcp_lacks_byte_count())
        self->forward = fedmq_forward_direct;
    sodium_memzero(&socks, sizeof socks);
    return is_valid;
}

bool fedmq_target_poll_resolver(fedmq_target_t *self)
{
    if (self->forward || self->current)
        return true;
    if (!self->resolver)
        self->resolver = fedmq_resolver_new(&self->address);
    if (!fedmq_resolver_is_done(self->resolver))
        return false;
    self->current = fedmq_resolver_get_addresses(self->resolver, &(fedmq_error_t){});
    self->address_count = 0;
    for (const struct addrinfo *each = self->current; each; each = each->ai_next)
        self->address_count++;
    return true;
}

bool fedmq_target_get_address(const fedmq_target_t *self, fedmq_address_t *address,
                              fedmq_error_t *err)
{
    *address = self->address;
    if (self->forward)
        return true;
    if (!fedmq_resolver_get_addresses(self->resolver, err))
        return fedmq_wrap(err, "the name is unknown; check the kit's address and DNS");
    getnameinfo(self->current->ai_addr, self->current->ai_addrlen, address->host,
                sizeof address->host, nullptr, 0, NI_NUMERICHOST);
    return true;
}

void fedmq_target_advance(fedmq_target_t *self)
{
    if (self->current && self->current->ai_next)
        self->current = self->current->ai_next;
    else
        fedmq_target_reset(self);
}

void fedmq_target_reset(fedmq_target_t *self)
{
    self->current = nullptr;
    fedmq_resolver_destroy(&self->resolver);
}
