/* A tunnel splits each direction of a socket's bytes into sequenced segments, which the peer
 * reassembles. Each segment is the body of one request or response. One thread at a time. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum {
    FEDMQ_HEADER_BYTES = 48,
    FEDMQ_MAX_BODY_BYTES = 1000000, /* nginx's default limit */
    FEDMQ_MAX_SEGMENT_BYTES = FEDMQ_MAX_BODY_BYTES - FEDMQ_HEADER_BYTES,
    FEDMQ_WINDOW = 32, /* segments in flight or awaiting reordering, in each direction */
    /* Concurrent requests. With as many as FEDMQ_WINDOW, all would wait for the slowest. */
    FEDMQ_CONCURRENCY = 8,
};

typedef struct {
    size_t references;
    size_t bytes;                       /* of `data` */
    uint8_t header[FEDMQ_HEADER_BYTES]; /* the body starts here */
    uint8_t data[];
} fedmq_segment_t;

/* The segment starts empty. */
fedmq_segment_t *fedmq_segment_new(size_t capacity_bytes);
fedmq_segment_t *fedmq_segment_retain(fedmq_segment_t *self);
void fedmq_segment_release(fedmq_segment_t **self_p);

/* Appends the readable bytes of `socket`, up to `max_bytes` in total. *self_p must not be shared.
 * It may be nullptr, and stays so if nothing is read. False at the end of the stream. */
bool fedmq_segment_fill(fedmq_segment_t **self_p, int socket, size_t max_bytes);

/* Accepts reordered and duplicate segments, and writes each once, in order. */
typedef struct {
    uint64_t next_sequence; /* all segments below this have been written */
    size_t written_bytes;
    fedmq_segment_t *segments[FEDMQ_WINDOW];
} fedmq_reorder_buffer_t;

/* Takes the segment. `sequence` must be below `next_sequence` + FEDMQ_WINDOW. */
void fedmq_reorder_buffer_put(fedmq_reorder_buffer_t *self, uint64_t sequence,
                              fedmq_segment_t **segment_p);

/* Writes the received part of segment `next_sequence`, so that the socket's reader sees progress on
 * a slow link. The complete segment must still be put. */
void fedmq_reorder_buffer_write_prefix(fedmq_reorder_buffer_t *self, uint64_t sequence,
                                       const fedmq_segment_t *prefix, int socket);

/* False if `socket` is full. Bytes that a broken socket rejects count as written, since its final
 * bytes must still be read. */
bool fedmq_reorder_buffer_flush(fedmq_reorder_buffer_t *self, int socket);
void fedmq_reorder_buffer_clear(fedmq_reorder_buffer_t *self);
