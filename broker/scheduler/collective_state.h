/* A collective job's state machine, which checks that the ranks' calls match and enforces timeouts.
 * It takes events and the time, and returns actions. It sees no values. One thread at a time.
 *
 *   configuring -> starting -> calling <-> combining
 *
 * A started rank may call before the others have started. After FEDMQ_COLLECTIVE_END, every event
 * is ignored. */
#pragma once

#include "common/collective_call.h"

typedef struct fedmq_collective_state fedmq_collective_state_t;

/* A timeout of 0 means none. */
typedef struct {
    uint64_t step_ms;     /* for all ranks to be configured, and again to be started */
    uint64_t call_ms;     /* for a rank to make its next call */
    uint64_t progress_ms; /* for the next operation to finish */
    uint64_t site_ms;     /* for a disconnected rank to reconnect */
} fedmq_collective_state_timeouts_t;

typedef enum {
    FEDMQ_COLLECTIVE_WAIT,
    FEDMQ_COLLECTIVE_START_ALL,
    FEDMQ_COLLECTIVE_START_ONE, /* the rank has reconnected: start it again */
    FEDMQ_COLLECTIVE_REJECT,    /* the rank is done, and this is another process of its site */
    FEDMQ_COLLECTIVE_KEEP,      /* store the call's values until all ranks have called */
    FEDMQ_COLLECTIVE_COMBINE,   /* store the values; all ranks have made matching calls */
    FEDMQ_COLLECTIVE_RESUME,    /* a resent call, whose operation is or was being combined */
    FEDMQ_COLLECTIVE_END,       /* see fedmq_collective_state_get_result */
} fedmq_collective_action_t;

/* `sites` has the site name of each rank, and is copied. */
fedmq_collective_state_t *fedmq_collective_state_new(const char *const *sites, size_t world_size,
                                                     fedmq_collective_state_timeouts_t timeouts,
                                                     uint64_t now_ms);
void fedmq_collective_state_destroy(fedmq_collective_state_t **self_p);

/* Occurs at each connection. `call_count` is the number of calls that `rank` has begun. */
fedmq_collective_action_t fedmq_collective_state_on_configured(fedmq_collective_state_t *self,
                                                               size_t rank, uint64_t call_count,
                                                               uint64_t now_ms);
fedmq_collective_action_t fedmq_collective_state_on_started(fedmq_collective_state_t *self,
                                                            size_t rank, uint64_t now_ms);

/* `rank` is the sender's actual rank; call->rank is the rank that it claims. */
fedmq_collective_action_t fedmq_collective_state_on_call(fedmq_collective_state_t *self,
                                                         size_t rank,
                                                         const fedmq_collective_call_t *call);

/* The operation's result is complete. */
void fedmq_collective_state_on_combined(fedmq_collective_state_t *self, uint64_t now_ms);

/* `rank` is still receiving the result, which restarts call_ms. */
void fedmq_collective_state_on_receiving(fedmq_collective_state_t *self, size_t rank,
                                         uint64_t now_ms);

fedmq_collective_action_t fedmq_collective_state_on_done(fedmq_collective_state_t *self,
                                                         size_t rank, uint64_t exit_code);
fedmq_collective_action_t fedmq_collective_state_on_disconnect(fedmq_collective_state_t *self,
                                                               size_t rank, bool is_graceful,
                                                               uint64_t now_ms);
fedmq_collective_action_t fedmq_collective_state_tick(fedmq_collective_state_t *self,
                                                      uint64_t now_ms);

/* The code is FEDMQ_OK unless the job has failed. */
const fedmq_error_t *fedmq_collective_state_get_result(const fedmq_collective_state_t *self);

/* Counts the operations that have been combined. */
uint64_t fedmq_collective_state_count_operations(const fedmq_collective_state_t *self);

/* Returns "starting", "working", "waiting" (for other ranks) or "done". */
const char *fedmq_collective_state_get_phase(const fedmq_collective_state_t *self, size_t rank);
