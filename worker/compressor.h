/* Encodes a site's updates, and keeps the residual for error feedback. Runs on the user's thread,
 * outside the connection's lock. */
#pragma once

#include "worker/site_protocol.h"

/* Starts zeroed. A residual that is nullptr is all zeros. */
typedef struct {
    /* Of the latest task that requested compression */
    fedmq_encoding_t *encoding;
    uint64_t run, round;
    uint8_t model_id[FEDMQ_ID_BYTES];

    fedmq_buffer_t *base;              /* a copy, since the user may modify the model */
    fedmq_buffer_t *previous_residual; /* added to every update of that model */
    fedmq_buffer_t *next_residual;     /* of the latest update, unless it was rejected */
    bool awaits_ack;
} fedmq_compressor_t;

/* Call for every task, before the user gets it. `was_rejected` refers to the previous update. */
bool fedmq_compressor_begin_task(fedmq_compressor_t *self, const fedmq_task_header_t *task,
                                 const fedmq_params_t *model, bool was_rejected,
                                 fedmq_buffer_pool_t *buffer_pool, fedmq_error_t *err);

/* Encodes `update` if its task requested compression and it has the task's layout. */
bool fedmq_compressor_encode_update(fedmq_compressor_t *self, fedmq_outgoing_update_t *update,
                                    fedmq_buffer_pool_t *buffer_pool, fedmq_error_t *err);
void fedmq_compressor_destroy(fedmq_compressor_t *self);
