/* The transport's internal types and functions. */
#pragma once

#include "broker/transport/router.h"
#include "broker/transport/transport.h"
#include "common/log.h"
#include "common/transfer/receiver.h"
#include "common/transfer/sender.h"

enum { FEDMQ_TICKET_TEXT_BYTES = 33 };

/* Counts the bytes that libzmq holds for a session or a site, and releases on its own threads. */
typedef struct fedmq_send_queue fedmq_send_queue_t;

typedef struct {
    fedmq_name_t name;
    fedmq_role_t role;
    uint8_t public_key[FEDMQ_KEY_BYTES];
    size_t session_count;
    fedmq_send_queue_t *send_queue; /* of all its sessions, including closed sessions */
    uint64_t unsolicited_bytes;     /* counted by connection_limits.c */
    bool is_revoked;                /* it is then freed with its last session */
} fedmq_account_t;

struct fedmq_session {
    fedmq_transport_t *transport;
    fedmq_account_t *account;
    void *owner;
    fedmq_connection_t *control, *bulk; /* nullptr once closed */
    fedmq_link_estimate_t link_estimate;
    fedmq_send_queue_t *send_queue;
    uint64_t last_contact_ms, pong_sent_ms, echoed_ms;
    uint64_t heartbeat_ms; /* the maximum sent to the client */
    uint64_t second, frames_this_second, heartbeats_since_echo;
    bool is_closed, is_tunnelled;
    LIST_ENTRY(fedmq_session) link;

    /* authentication.c */
    char ticket[FEDMQ_TICKET_TEXT_BYTES];
    bool is_ticket_used;

    /* chunk_sender.c */
    fedmq_payload_stream_t *offered;
    fedmq_sender_t sender;
    bool pulls_on_bulk;
    struct fedmq_encryption_batch *encryption_batch;

    /* chunk_receiver.c */
    fedmq_chunk_receiver_t *chunk_receiver;
    uint64_t stale_allowance_bytes;
};

struct fedmq_transport {
    fedmq_transport_settings_t settings;
    fedmq_router_t control, bulk, in_process;
    fedmq_socket_t zap;
    zhashx_t *accounts_by_key, *accounts_by_name, *sessions_by_ticket;
    fedmq_account_t own_account;
    LIST_HEAD(, fedmq_session) sessions, closed_sessions;
    size_t session_count, chunk_receiver_count;
    uint64_t moved_bytes;
    uint64_t now_ms, checked_ms;
    uint64_t resident_bytes;
};

/* authentication.c */
void fedmq_account_free(fedmq_account_t *self);
void fedmq_process_zap_requests(fedmq_transport_t *self);
void fedmq_ticket_issue(fedmq_session_t *session);
void fedmq_ticket_cancel(fedmq_session_t *session);

/* dispatch.c */
void fedmq_on_control_frame(void *transport, fedmq_connection_t *connection, zmq_msg_t *frame);
void fedmq_on_bulk_frame(void *user, fedmq_connection_t *connection, zmq_msg_t *frame);
void fedmq_on_connection_closed(void *session, fedmq_connection_t *connection);
uint64_t *fedmq_session_get_shared_counter(void *session);
void fedmq_session_check(fedmq_session_t *self);
void fedmq_session_free(fedmq_session_t *self);

/* session.c. The first two log `cause`, which is the client's fault. */
void fedmq_session_disconnect(fedmq_session_t *self, const fedmq_error_t *cause);
void fedmq_session_disconnect_bulk(fedmq_session_t *self, const char *cause);
void fedmq_session_drop_bulk(fedmq_session_t *self);
void fedmq_session_send_pong(fedmq_session_t *self);
uint64_t fedmq_session_get_timeout_ms(const fedmq_session_t *self);

/* send_queue.c */
fedmq_send_queue_t *fedmq_send_queue_new(void);
void fedmq_send_queue_release(fedmq_send_queue_t **self_p);
size_t fedmq_send_queue_get_bytes(const fedmq_send_queue_t *self);

/* True if the site's other sessions have so many bytes queued that `self` gets a lower limit. */
bool fedmq_session_is_site_over_limit(const fedmq_session_t *self);

/* Sends the first `bytes` of `buffer`, and takes the reference. */
void fedmq_session_send_buffer(fedmq_session_t *self, fedmq_connection_t *connection,
                               fedmq_buffer_t *buffer, size_t bytes);

/* chunk_sender.c: "pull", "credit" and "received" */
bool fedmq_chunk_sender_on_message(fedmq_session_t *session, fedmq_message_t *message,
                                   fedmq_error_t *err);
void fedmq_chunk_sender_end(fedmq_session_t *session);

/* chunk_receiver.c */
void fedmq_chunk_receiver_on_chunk(fedmq_session_t *session, bool is_from_bulk, zmq_msg_t *frame);
void fedmq_chunk_receiver_on_offer(fedmq_session_t *session, uint64_t transfer);

/* `is_receiving`: an incomplete frame is arriving, so the upload has not stalled. */
void fedmq_chunk_receiver_check(fedmq_session_t *session, bool is_receiving);
void fedmq_chunk_receiver_detach(fedmq_chunk_receiver_t *self); /* which may be nullptr */
