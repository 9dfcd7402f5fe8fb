/* Selects the channel for chunks: the bulk channel, which is opened on first use, or the control
 * channel while the bulk port is unreachable. */
#pragma once

#include "common/wire/message.h"
#include "worker/connection/connect_attempt.h"

typedef struct fedmq_client_connection fedmq_client_connection_t;

typedef enum {
    FEDMQ_CHANNEL_UNOPENED,
    FEDMQ_CHANNEL_AWAITING_TICKET,
    FEDMQ_CHANNEL_CONNECTING,
    FEDMQ_CHANNEL_BULK,
    FEDMQ_CHANNEL_CONTROL,
} fedmq_channel_state_t;

typedef struct {
    fedmq_client_connection_t *connection;
    fedmq_channel_state_t state;
    fedmq_connect_attempt_t attempt;
    uint64_t request_ms;
    uint64_t deadline_ms;   /* of the attempt, of inactivity, or for retrying the bulk port */
    unsigned failure_count; /* bulk connections lost since the last delivered chunk */
} fedmq_channel_selector_t;

void fedmq_channel_selector_reset(fedmq_channel_selector_t *self, bool has_bulk_channel);

/* True if chunks can be sent. Otherwise starts to open the bulk channel. */
bool fedmq_channel_selector_prepare(fedmq_channel_selector_t *self, uint64_t now_ms);

/* Between transfers: selects the bulk channel again once `deadline_ms` has passed. */
void fedmq_channel_selector_retry_bulk(fedmq_channel_selector_t *self, uint64_t now_ms);

void fedmq_channel_selector_on_ticket(fedmq_channel_selector_t *self, fedmq_value_t fields,
                                      uint64_t now_ms);

/* Receives the next chunk from the bulk channel. */
bool fedmq_channel_selector_receive(fedmq_channel_selector_t *self, zmq_msg_t *frame,
                                    uint64_t now_ms);

/* True if a partial chunk is arriving on the bulk channel, which extends `deadline_ms`. */
bool fedmq_channel_selector_sample_activity(fedmq_channel_selector_t *self, uint64_t now_ms);

/* Call when a chunk has been delivered, in either direction. */
void fedmq_channel_selector_record_progress(fedmq_channel_selector_t *self, uint64_t now_ms);

/* False if the bulk connection has ended or timed out, and must be abandoned. */
bool fedmq_channel_selector_is_healthy(fedmq_channel_selector_t *self, uint64_t now_ms);
void fedmq_channel_selector_abandon(fedmq_channel_selector_t *self, uint64_t now_ms);

/* Consumes `frame`. */
void fedmq_channel_selector_send(fedmq_channel_selector_t *self, zmq_msg_t *frame);

/* Keeps firewalls from dropping an idle bulk connection. */
void fedmq_channel_selector_send_heartbeat(fedmq_channel_selector_t *self);
