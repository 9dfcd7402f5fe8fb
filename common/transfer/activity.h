/* Detects a slow connection that is still receiving. libzmq delivers only complete frames, and
 * heartbeats queue behind them, so such a connection looks idle except for its byte count. */
#pragma once

#include <stdint.h>

typedef struct {
    uint64_t received_bytes; /* at the previous sample */
    bool has_heartbeat;      /* the owner sets this when a heartbeat arrives */
} fedmq_activity_t;

/* True if bytes have arrived since the previous sample, and no heartbeat has. */
static inline bool fedmq_activity_sample(fedmq_activity_t *self, uint64_t received_bytes)
{
    bool is_receiving = received_bytes > self->received_bytes && !self->has_heartbeat;
    *self = (fedmq_activity_t){.received_bytes = received_bytes};
    return is_receiving;
}
