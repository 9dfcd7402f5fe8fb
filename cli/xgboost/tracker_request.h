/* Parses a worker's connection to the tracker: a magic number, a handshake and one command. Each
 * message is a 32-bit length followed by JSON. No I/O. */
#pragma once

#include "common/error.h"

enum {
    FEDMQ_TRACKER_MAGIC = 0xFF99,
    FEDMQ_MAX_TRACKER_MESSAGE_BYTES = 1 << 20,
    FEDMQ_MAX_TASK_ID_BYTES = 1024,
};

typedef enum {
    FEDMQ_TRACKER_REQUEST_INCOMPLETE,
    FEDMQ_TRACKER_REQUEST_START,
    FEDMQ_TRACKER_REQUEST_SHUTDOWN,
    FEDMQ_TRACKER_REQUEST_ERROR,
    FEDMQ_TRACKER_REQUEST_PRINT,
} fedmq_tracker_request_kind_t;

/* Zero-initialize. */
typedef struct {
    fedmq_tracker_request_kind_t kind;
    int rank, world_size;
    char *task_id;
    uint16_t port, error_port; /* start */
    char *text;                /* error and print */
    /* Private */
    char *unread;
    size_t unread_bytes, capacity;
    bool has_magic;
} fedmq_tracker_request_t;

/* Parses the next bytes of the connection. Bytes after the command are ignored. */
bool fedmq_tracker_request_read(fedmq_tracker_request_t *self, const void *bytes, size_t count,
                                fedmq_error_t *err);
void fedmq_tracker_request_clear(fedmq_tracker_request_t *self);
