/* A rank's side of the collective protocol. It handles messages and never blocks; collective.c
 * waits for its state. All functions need the connection's lock. */
#pragma once

#include "common/collective_call.h"
#include "worker/connection/client_connection.h"

typedef enum {
    FEDMQ_RANK_IDLE,
    FEDMQ_RANK_CALLING,
    FEDMQ_RANK_ABANDONED, /* a call ended without its result, so no call can follow */
    FEDMQ_RANK_LEAVING,   /* the broker has not acknowledged `exit_code` yet */
    FEDMQ_RANK_DONE,
} fedmq_rank_state_t;

typedef struct {
    fedmq_client_connection_t *connection;
    fedmq_buffer_pool_t *buffer_pool;
    fedmq_collective_hooks_t hooks;
    uint64_t group; /* 0 until "configure" */
    fedmq_place_t place;
    uint64_t site_timeout_ms;
    bool is_started;
    bool can_send; /* "start" was received on this connection */
    fedmq_rank_state_t state;
    uint64_t call_count;
    uint64_t exit_code;

    /* The latest call */
    fedmq_collective_call_t call;
    fedmq_buffer_t values, result; /* borrowed; `result.data` is nullptr until allocated */
    fedmq_buffer_t *owned_result;
    bool is_downloading;
} fedmq_rank_t;

void fedmq_rank_destroy(fedmq_rank_t *self);
void fedmq_rank_put_hello(fedmq_rank_t *self, fedmq_message_builder_t *hello);

/* Ignores messages that are not for a rank. */
bool fedmq_rank_on_message(fedmq_rank_t *self, fedmq_message_t *message, fedmq_error_t *err);

/* Begins `self->call`. `values` and `result`, which may be nullptr, are borrowed until
 * fedmq_rank_end_call and must not overlap. */
void fedmq_rank_begin_call(fedmq_rank_t *self, const void *values, void *result,
                           size_t result_bytes);
bool fedmq_rank_has_result(const fedmq_rank_t *self);
void fedmq_rank_end_call(fedmq_rank_t *self);

void fedmq_rank_leave(fedmq_rank_t *self, uint64_t exit_code);

/* True from "start" until the exit code is acknowledged. */
static inline bool fedmq_rank_is_active(const fedmq_rank_t *self)
{
    return self->is_started && self->state != FEDMQ_RANK_DONE;
}
