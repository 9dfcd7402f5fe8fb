/* The data path of one collective operation, from the ranks' inputs to the result. One thread.
 *
 * The result is the only large allocation. A gather receives each input at its offset. A reduction
 * holds a rank's chunks, within its credit, until the preceding rank's are folded in, so it folds
 * in rank order, and memory does not grow with world_size. The prefix that includes the last rank
 * is sent while the rest is still being received. */
#pragma once

#include "broker/transport/transport.h"
#include "common/collective_call.h"

typedef struct fedmq_collective_transfer fedmq_collective_transfer_t;

/* `on_combined` runs once per operation, possibly within fedmq_collective_transfer_begin. */
fedmq_collective_transfer_t *fedmq_collective_transfer_new(fedmq_transport_t *transport,
                                                           size_t world_size,
                                                           fedmq_completion_t on_combined);
void fedmq_collective_transfer_destroy(fedmq_collective_transfer_t **self_p);

/* Stores a rank's input to the next operation. */
void fedmq_collective_transfer_add_input(fedmq_collective_transfer_t *self,
                                         const fedmq_collective_call_t *call,
                                         const fedmq_payload_t *payload);

/* The session that awaits the rank's result, or nullptr. */
void fedmq_collective_transfer_set_session(fedmq_collective_transfer_t *self, size_t rank,
                                           fedmq_session_t *session);

/* Call it once every rank has added its input, and so no longer needs the previous result. */
bool fedmq_collective_transfer_begin(fedmq_collective_transfer_t *self, fedmq_error_t *err);

/* Continues the latest operation on the rank's new session. */
void fedmq_collective_transfer_resume(fedmq_collective_transfer_t *self, size_t rank);
