#include "tunnel/connection_limiter.h"

constexpr uint64_t UNAUTHENTICATED_US = 30'000'000; /* outlasts an unauthenticated tunnel */

void fedmq_connection_limiter_init(fedmq_connection_limiter_t *self, size_t slot_count)
{
    *self = (fedmq_connection_limiter_t){.free_count = slot_count};
    TAILQ_INIT(&self->unauthenticated);
}

void fedmq_connection_limiter_add_slot(fedmq_connection_limiter_t *self,
                                       fedmq_connection_slot_t *slot, uint64_t now_us)
{
    self->free_count--;
    fedmq_connection_limiter_mark_unauthenticated(self, slot, now_us);
}

void fedmq_connection_limiter_remove_slot(fedmq_connection_limiter_t *self,
                                          fedmq_connection_slot_t *slot)
{
    fedmq_connection_limiter_mark_authenticated(self, slot);
    self->free_count++;
}

void fedmq_connection_limiter_mark_unauthenticated(fedmq_connection_limiter_t *self,
                                                   fedmq_connection_slot_t *slot, uint64_t now_us)
{
    if (slot->is_unauthenticated)
        return;
    *slot = (fedmq_connection_slot_t){.is_unauthenticated = true, .since_us = now_us};
    TAILQ_INSERT_TAIL(&self->unauthenticated, slot, link);
    self->unauthenticated_count++;
}

void fedmq_connection_limiter_mark_authenticated(fedmq_connection_limiter_t *self,
                                                 fedmq_connection_slot_t *slot)
{
    if (!slot->is_unauthenticated)
        return;
    slot->is_unauthenticated = false;
    TAILQ_REMOVE(&self->unauthenticated, slot, link);
    self->unauthenticated_count--;
}

/* Unauthenticated slots never outnumber free slots, so a site always finds a free slot. */
fedmq_connection_slot_t *fedmq_connection_limiter_evict(fedmq_connection_limiter_t *self,
                                                        uint64_t now_us)
{
    fedmq_connection_slot_t *oldest = TAILQ_FIRST(&self->unauthenticated);
    if (!oldest || (self->unauthenticated_count <= self->free_count &&
                    now_us < oldest->since_us + UNAUTHENTICATED_US))
        return nullptr;
    fedmq_connection_limiter_mark_authenticated(self, oldest);
    return oldest;
}
