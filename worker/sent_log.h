/* A site's log of outgoing data: one line per update or collective call, written before sending. */
#pragma once

#include "worker/site_protocol.h"

typedef struct {
    fedmq_client_connection_t *connection; /* nullptr until opened */
    int descriptor;                        /* -1 if logging is off */
    bool is_required;
} fedmq_sent_log_t;

/* Opens $FEDMQ_SENT_LOG, where errors are fatal, or else KIT.sent.jsonl, where they are not. */
bool fedmq_sent_log_open(fedmq_sent_log_t *self, fedmq_client_connection_t *connection,
                         fedmq_error_t *err);
void fedmq_sent_log_close(fedmq_sent_log_t *self);

bool fedmq_sent_log_add(fedmq_sent_log_t *self, const fedmq_task_t *task,
                        const fedmq_outgoing_update_t *update, fedmq_error_t *err);
bool fedmq_sent_log_add_call(fedmq_sent_log_t *self, const fedmq_collective_call_t *call,
                             fedmq_error_t *err);
