/* Adapts a network's tensors to a task's layout: omits frozen tensors and aliases, and converts
 * floats of another width. Any other difference remains, for the broker to reject. Runs on the
 * user's thread, without the connection's lock. */
#pragma once

#include "worker/float_converter.h"
#include "worker/site_protocol.h"

/* Zero-initialize. */
typedef struct {
    fedmq_float_converter_t converter;
    bool has_checked_ties;
} fedmq_adapter_t;

/* Copies the tensors of `reply`, for the open task of `protocol`. After FEDMQ_REFUSED, *cause is a
 * message for the broker that contains none of the site's data. */
fedmq_params_t *fedmq_adapter_copy_reply(fedmq_adapter_t *self, fedmq_site_protocol_t *protocol,
                                         const fedmq_reply_t *reply, const char **cause,
                                         fedmq_error_t *err);
