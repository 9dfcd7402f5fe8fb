/* Converts between XGBoost's federated service and collective operations. No I/O. */
#pragma once

#include "cli/xgboost/grpc.h"

#include <fedmq.h>

typedef struct {
    uint64_t sequence;
    fedmq_collective_t collective;
    void *unpacked; /* private; owns collective.values */
} fedmq_federated_call_t;

/* FEDMQ_NOT_FOUND if `call` is for another service. Clear `self` even on failure. */
bool fedmq_federated_parse(fedmq_federated_call_t *self, const fedmq_grpc_call_t *call,
                           fedmq_error_t *err);
void fedmq_federated_clear(fedmq_federated_call_t *self);

/* Responds to the current call with the result in `completed`. */
bool fedmq_federated_respond(fedmq_grpc_t *grpc, const fedmq_collective_t *completed,
                             fedmq_error_t *err);
