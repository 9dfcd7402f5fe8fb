/* The broker's end of one tunnel: a connection to the control port, and its pending requests. A
 * repeated request gets the same response. Independent of HTTP. One thread. */
#pragma once

#include "tunnel/packet.h"

#include <sys/queue.h>

typedef struct fedmq_tunnel_session fedmq_tunnel_session_t;

/* Starts zeroed, except for `on_response` and `owner`. */
typedef struct fedmq_tunnel_request {
    void (*on_response)(void *owner); /* must not call into the tunnel */
    void *owner;
    fedmq_packet_t packet;
    fedmq_segment_t *response; /* nullptr while the request is pending */
    /* Private */
    fedmq_tunnel_session_t *session;
    fedmq_reply_kind_t rejection;
    uint64_t waiting_since_us; /* 0 until the request is complete */
    LIST_ENTRY(fedmq_tunnel_request) link;
} fedmq_tunnel_request_t;

struct fedmq_tunnel_session {
    int socket;
    bool has_ended; /* the broker has disconnected, and all its bytes are in segments */
    fedmq_reorder_buffer_t reorder_buffer;
    fedmq_segment_t *send_window[FEDMQ_WINDOW]; /* from `acked_sequence` to `next_sequence` */
    uint64_t acked_sequence, next_sequence;
    LIST_HEAD(, fedmq_tunnel_request) requests;
    size_t request_count;
};

/* Takes `segment`, which may be nullptr. */
void fedmq_tunnel_request_respond(fedmq_tunnel_request_t *self, fedmq_reply_kind_t reply,
                                  fedmq_segment_t *segment, uint64_t now_us);

/* Frees the request's segments, with or without a response. */
void fedmq_tunnel_request_end(fedmq_tunnel_request_t *self);

/* Admits a send or a poll by its header. On false, `rejection` is the reply. */
bool fedmq_tunnel_session_admit_request(fedmq_tunnel_session_t *self,
                                        fedmq_tunnel_request_t *request, size_t max_requests);

/* For an admitted request whose body is complete. */
void fedmq_tunnel_session_handle_request(fedmq_tunnel_session_t *self,
                                         fedmq_tunnel_request_t *request, uint64_t now_us);

/* Forwards bytes without blocking, and responds to the requests that are ready or timed out. */
void fedmq_tunnel_session_advance(fedmq_tunnel_session_t *self, uint64_t now_us);

/* Closes the socket, and rejects every request with FEDMQ_REPLY_GONE. */
void fedmq_tunnel_session_close(fedmq_tunnel_session_t *self, uint64_t now_us);
