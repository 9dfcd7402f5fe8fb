/* The server side of one gRPC connection, with one unary call at a time. No I/O. */
#pragma once

#include "common/error.h"

typedef struct fedmq_grpc fedmq_grpc_t;

typedef enum {
    FEDMQ_GRPC_INVALID_ARGUMENT = 3,
    FEDMQ_GRPC_RESOURCE_EXHAUSTED = 8,
    FEDMQ_GRPC_FAILED_PRECONDITION = 9,
    FEDMQ_GRPC_ABORTED = 10,
    FEDMQ_GRPC_UNIMPLEMENTED = 12,
} fedmq_grpc_status_t;

/* Valid until the call has a response. */
typedef struct {
    const char *path;
    const uint8_t *message;
    size_t bytes;
} fedmq_grpc_call_t;

fedmq_grpc_t *fedmq_grpc_new(void);
void fedmq_grpc_destroy(fedmq_grpc_t **self_p);

/* Processes bytes from the client. Returns false if the connection must be closed. */
bool fedmq_grpc_receive(fedmq_grpc_t *self, const uint8_t *bytes, size_t count);

/* Returns the number of bytes to send, or 0. The next call invalidates *bytes. */
size_t fedmq_grpc_get_output(fedmq_grpc_t *self, const uint8_t **bytes);

/* True if a complete call awaits its response. */
bool fedmq_grpc_get_call(const fedmq_grpc_t *self, fedmq_grpc_call_t *call);

/* True if the client has cancelled the current call, which still needs a response. */
bool fedmq_grpc_is_cancelled(const fedmq_grpc_t *self);

/* Returns a buffer of `bytes`, to which the caller writes the response message. */
uint8_t *fedmq_grpc_submit_response(fedmq_grpc_t *self, size_t bytes);
void fedmq_grpc_reject(fedmq_grpc_t *self, fedmq_grpc_status_t status, const char *text);
