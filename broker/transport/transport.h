/* The broker's sockets: sessions, messages and encrypted transfers, with no knowledge of jobs. One
 * thread. No callback runs inside a call to a session. */
#pragma once

#include "common/kit.h"
#include "common/payload/stream.h"
#include "common/pool.h"
#include "common/wire/socket.h"
#include "common/wire/tcp.h"
#include "common/wire/tensors.h"

typedef struct fedmq_transport fedmq_transport_t;

/* One client's control connection, with its bulk connection if it has one. */
typedef struct fedmq_session fedmq_session_t;

typedef struct {
    /* Must call fedmq_session_welcome, or fail to reject the session. */
    bool (*on_hello)(void *user, fedmq_session_t *session, fedmq_value_t hello, fedmq_error_t *err);
    /* A failure closes the session, and is sent to the client. */
    bool (*on_message)(void *owner, fedmq_message_t *message, fedmq_error_t *err);
    /* The client has received or declined the offer. */
    void (*on_pulled)(void *owner);
    void (*on_close)(void *owner);
    void *user;
} fedmq_transport_events_t;

typedef struct {
    const fedmq_kit_t *kit;
    fedmq_address_t listen;
    const char *in_process_endpoint;
    bool one_port;
    uint64_t heartbeat_ms;
    fedmq_pool_t *pool; /* destroy it between fedmq_transport_stop and _destroy */
    fedmq_transport_events_t events;
    /* Optional. Called for each authenticated peer. Returns true if `peer` is the broker's tunnel,
     * which has no bulk channel. */
    bool (*on_authenticated)(void *user, const struct sockaddr_storage *peer);
} fedmq_transport_settings_t;

enum { FEDMQ_TRANSPORT_SOCKETS = 6 };

fedmq_transport_t *fedmq_transport_new(const fedmq_transport_settings_t *settings,
                                       fedmq_error_t *err);

/* Closes every session. */
void fedmq_transport_stop(fedmq_transport_t *self);
void fedmq_transport_destroy(fedmq_transport_t **self_p);

/* Allows `public_key` to connect. */
void fedmq_transport_enrol(fedmq_transport_t *self, const char *name, fedmq_role_t role,
                           const uint8_t *public_key);

/* Disallows `public_key`, and closes its sessions. */
void fedmq_transport_revoke(fedmq_transport_t *self, const uint8_t *public_key,
                            const fedmq_error_t *cause);
size_t fedmq_transport_count_sessions(const fedmq_transport_t *self, const uint8_t *public_key);
bool fedmq_transport_is_enrolled(const fedmq_transport_t *self, const char *name);

/* False, with `role` unchanged, if `name` is not enrolled. */
bool fedmq_transport_get_role(const fedmq_transport_t *self, const char *name, fedmq_role_t *role);

/* The names of the enrolled leaves. The caller frees the array. */
const char **fedmq_transport_list_leaves(const fedmq_transport_t *self, size_t *count);

/* The sockets to poll, some of which may be closed. */
fedmq_socket_t *fedmq_transport_get_socket(fedmq_transport_t *self, size_t index);

/* Handles the received frames, and then frees the closed sessions. */
void fedmq_transport_process_events(fedmq_transport_t *self, uint64_t now_ms);

/* True if there are events that polling would not report. */
bool fedmq_transport_is_pending(fedmq_transport_t *self);

/* Checks timeouts and connection limits. Call it every few tens of milliseconds. */
void fedmq_transport_tick(fedmq_transport_t *self, uint64_t now_ms);

/* The bytes of all chunks so far, in both directions. */
uint64_t fedmq_transport_get_moved_bytes(const fedmq_transport_t *self);

/* The window for each of `transfer_count` concurrent transfers. */
uint64_t fedmq_transport_get_window_bytes(const fedmq_transport_t *self, size_t transfer_count);

/* ---- Sessions ------------------------------------------------------------------------------- */

typedef struct {
    const char *name;
    fedmq_role_t role;
    const uint8_t *public_key;
    bool is_in_process;
    const char *cipher;
    bool has_bulk_channel;
    uint64_t last_contact_ms;
    uint64_t sent_bytes, offered_bytes; /* of the current offer; 0 without one */
} fedmq_session_info_t;

fedmq_session_info_t fedmq_session_get_info(const fedmq_session_t *self);
void fedmq_session_welcome(fedmq_session_t *self, void *owner);

/* Takes `builder`. Closes the session if its send queue is over the limit. */
void fedmq_session_send(fedmq_session_t *self, fedmq_message_builder_t *builder);

/* Sends a reference to `frame`, without copying. */
void fedmq_session_send_shared(fedmq_session_t *self, zmq_msg_t *frame);

/* Sends `cause` unless it is nullptr, and ignores the client's further messages. */
void fedmq_session_close(fedmq_session_t *self, const fedmq_error_t *cause);

/* Lets the client pull `stream`, to which it takes a reference, in place of the previous offer.
 * nullptr withdraws the offer. */
void fedmq_session_offer(fedmq_session_t *self, uint64_t transfer, fedmq_payload_stream_t *stream,
                         uint64_t window_bytes);

/* Sends only the first `ready_bytes` of the offer, until the limit is raised. */
void fedmq_session_set_byte_limit(fedmq_session_t *self, uint64_t ready_bytes);

/* ---- Uploads -------------------------------------------------------------------------------- */

/* Pulls one payload, across any number of sessions. */
typedef struct fedmq_chunk_receiver fedmq_chunk_receiver_t;

/* Takes a reference to `stream`, and releases it on the event loop. Chunks are decrypted into
 * `stream->memory` if that is set, and passed in order to `write`, if there is one, on the pool. */
fedmq_chunk_receiver_t *fedmq_chunk_receiver_new(fedmq_transport_t *transport,
                                                 const fedmq_payload_t *offer,
                                                 fedmq_payload_stream_t *stream,
                                                 fedmq_completion_t completion);

/* Calls `on_progress` with the completion's owner after each batch of chunks but the last. */
void fedmq_chunk_receiver_watch_progress(fedmq_chunk_receiver_t *self,
                                         void (*on_progress)(void *owner));
void fedmq_chunk_receiver_destroy(fedmq_chunk_receiver_t **self_p);

/* Pulls the remaining bytes from `session`, replacing that session's current upload. */
void fedmq_chunk_receiver_attach(fedmq_chunk_receiver_t *self, fedmq_session_t *session);
uint64_t fedmq_chunk_receiver_get_received_bytes(const fedmq_chunk_receiver_t *self);

/* Chunks that end beyond `allowed_bytes` are queued, and earn no credit. */
void fedmq_chunk_receiver_set_byte_limit(fedmq_chunk_receiver_t *self, uint64_t allowed_bytes);
