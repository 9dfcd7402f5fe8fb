/* One rank's call of a collective operation, without its values. */
#pragma once

#include "common/error.h"
#include "common/limits.h"

typedef struct {
    uint64_t rank;
    uint64_t sequence; /* the number of this rank's previous calls */
    fedmq_operation_t operation;
    fedmq_reduction_t reduction; /* 0 except for all_reduce */
    uint64_t root;               /* 0 except for broadcast */
    fedmq_dtype_t dtype;
    uint64_t count;
    bool takes_any_count; /* only in a broadcast, on a rank other than `root` */
    char label[FEDMQ_MAX_LABEL_BYTES + 1];
} fedmq_collective_call_t;

/* nullptr for an unknown value. */
const char *fedmq_get_operation_name(fedmq_operation_t operation);
const char *fedmq_get_reduction_name(fedmq_reduction_t reduction);

/* Rejects a call that is invalid regardless of the other ranks' calls. */
bool fedmq_collective_call_check(const fedmq_collective_call_t *self, fedmq_error_t *err);

/* The bytes that the rank sends. */
size_t fedmq_collective_call_get_bytes(const fedmq_collective_call_t *self);

/* False for the root of a broadcast, which has the result already. */
bool fedmq_collective_call_needs_result(const fedmq_collective_call_t *self);

/* For example "all_reduce (sum) of 100 F32". The caller frees the result. */
char *fedmq_collective_call_describe(const fedmq_collective_call_t *self);
