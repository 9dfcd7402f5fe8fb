/* The body of a tunnel's request or response; see docs/protocol.md. */
#pragma once

#include "tunnel/segment.h"

enum { FEDMQ_TUNNEL_VERSION = 1, FEDMQ_TUNNEL_ID_BYTES = 16 };

typedef enum {
    FEDMQ_VERB_OPEN,
    FEDMQ_VERB_SEND,
    FEDMQ_VERB_POLL,
    FEDMQ_VERB_CLOSE,
} fedmq_verb_t;

typedef enum {
    FEDMQ_REPLY_NONE, /* in a request */
    FEDMQ_REPLY_DONE,
    FEDMQ_REPLY_AGAIN,
    FEDMQ_REPLY_BUSY,
    FEDMQ_REPLY_END,
    FEDMQ_REPLY_GONE,
} fedmq_reply_kind_t;

typedef struct {
    uint8_t version;
    fedmq_verb_t verb;
    fedmq_reply_kind_t reply;
    uint8_t id[FEDMQ_TUNNEL_ID_BYTES];
    uint64_t sequence;
    uint64_t acked_sequence; /* the sender has forwarded the peer's segments below this */
    uint32_t bytes;          /* of the data that follow */
    union {
        uint32_t max_bytes; /* requested by a poll */
        uint32_t held_us;   /* for which the broker held the request */
    };
} fedmq_header_t;

/* Writes the header before the data, with this version and the segment's size. */
void fedmq_segment_write_header(fedmq_segment_t *segment, const fedmq_header_t *header);

typedef enum {
    FEDMQ_PACKET_NEEDS_HEADER,
    FEDMQ_PACKET_NEEDS_BODY,
    FEDMQ_PACKET_COMPLETE,
    FEDMQ_PACKET_BAD_MAGIC,
    FEDMQ_PACKET_OTHER_VERSION,
    FEDMQ_PACKET_MALFORMED,
} fedmq_packet_state_t;

/* An incremental parser of a body. Starts zeroed. */
typedef struct {
    fedmq_packet_state_t state;
    fedmq_header_t header;
    fedmq_segment_t *segment; /* the caller's to release; if nullptr, the data are discarded */
    /* Private */
    uint8_t header_bytes[FEDMQ_HEADER_BYTES];
    size_t received_bytes;
} fedmq_packet_t;

/* `should_store` is called once, after a valid header, and decides whether to allocate `segment`.
 * nullptr means true. */
void fedmq_packet_feed(fedmq_packet_t *self, const void *bytes, size_t count,
                       bool (*should_store)(void *user), void *user);
