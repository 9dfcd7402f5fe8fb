/* Limits the count and the lifetime of a listener's unauthenticated connections. No I/O. One
 * thread. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <sys/queue.h>

/* One connection. Starts zeroed. */
typedef struct fedmq_connection_slot {
    bool is_unauthenticated;
    uint64_t since_us;
    TAILQ_ENTRY(fedmq_connection_slot) link;
} fedmq_connection_slot_t;

typedef struct {
    size_t free_count, unauthenticated_count;
    TAILQ_HEAD(, fedmq_connection_slot) unauthenticated; /* the oldest first */
} fedmq_connection_limiter_t;

/* `self` must not move, and must never hold more than `slot_count` slots. */
void fedmq_connection_limiter_init(fedmq_connection_limiter_t *self, size_t slot_count);

/* `slot` starts as unauthenticated. */
void fedmq_connection_limiter_add_slot(fedmq_connection_limiter_t *self,
                                       fedmq_connection_slot_t *slot, uint64_t now_us);
void fedmq_connection_limiter_remove_slot(fedmq_connection_limiter_t *self,
                                          fedmq_connection_slot_t *slot);

/* Marking an unauthenticated slot again does not extend its deadline. */
void fedmq_connection_limiter_mark_unauthenticated(fedmq_connection_limiter_t *self,
                                                   fedmq_connection_slot_t *slot, uint64_t now_us);
void fedmq_connection_limiter_mark_authenticated(fedmq_connection_limiter_t *self,
                                                 fedmq_connection_slot_t *slot);

/* The next slot whose connection the caller must close, or nullptr. */
fedmq_connection_slot_t *fedmq_connection_limiter_evict(fedmq_connection_limiter_t *self,
                                                        uint64_t now_us);
