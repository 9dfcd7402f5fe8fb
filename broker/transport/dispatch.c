/* Creates and frees sessions, and passes their frames to the transfers or to the owner. */
#include "broker/transport/state.h"

enum {
    MAX_HEARTBEATS_PER_ECHO = 1000,
    MAX_HEARTBEATS_WITHOUT_REPLY = 2,
    MAX_SITE_SESSIONS = 128,
    MAX_SITE_FRAMES_PER_SECOND = 50000,
};

void fedmq_session_free(fedmq_session_t *self)
{
    fedmq_transport_t *transport = self->transport;
    LIST_REMOVE(self, link);
    fedmq_chunk_receiver_detach(self->chunk_receiver);
    if (self->owner)
        transport->settings.events.on_close(self->owner);
    fedmq_chunk_sender_end(self);
    fedmq_send_queue_release(&self->send_queue);
    if (--self->account->session_count == 0 && self->account->is_revoked)
        fedmq_account_free(self->account);
    transport->session_count--;
    free(self);
}

void fedmq_on_connection_closed(void *session, fedmq_connection_t *connection)
{
    fedmq_session_t *self = session;
    if (connection == self->bulk) {
        self->bulk = nullptr;
    } else {
        self->control = nullptr;
        fedmq_session_close(self, nullptr);
    }
}

/* A site has at most one upload for each job, and each upload may have an incomplete frame. */
uint64_t *fedmq_session_get_shared_counter(void *session)
{
    const fedmq_session_t *self = session;
    bool is_expected = self->chunk_receiver || fedmq_role_manages_jobs(self->account->role);
    return is_expected ? nullptr : &self->account->unsolicited_bytes;
}

static void send_bulk_echo(fedmq_session_t *self)
{
    self->echoed_ms = self->transport->now_ms;
    self->heartbeats_since_echo = 0;
    zmq_msg_t empty;
    zmq_msg_init(&empty);
    fedmq_connection_send(self->bulk, &empty);
}

/* On a slow uplink the client's heartbeats are queued behind its data, so arriving bytes count as
 * heartbeats, and get the same replies. True if bytes are arriving. */
static bool acknowledge_activity(fedmq_session_t *self)
{
    bool is_bulk_active = fedmq_connection_sample_activity(self->bulk);
    if (!fedmq_connection_sample_activity(self->control) && !is_bulk_active)
        return false;
    uint64_t now_ms = self->last_contact_ms = self->transport->now_ms;
    uint64_t max_delay_ms = MAX_HEARTBEATS_WITHOUT_REPLY * self->heartbeat_ms;
    if (is_bulk_active && now_ms >= self->echoed_ms + max_delay_ms)
        send_bulk_echo(self);
    if (now_ms >= self->pong_sent_ms + max_delay_ms)
        fedmq_session_send_pong(self);
    return true;
}

void fedmq_session_check(fedmq_session_t *self)
{
    bool is_receiving = acknowledge_activity(self);
    if (fedmq_sender_is_waiting_for_data(&self->sender)) {
        /* Otherwise the client would time the download out. */
        fedmq_message_builder_t wait = fedmq_begin_message("wait");
        fedmq_session_send(self, &wait);
    }
    uint64_t timeout_ms = fedmq_session_get_timeout_ms(self);
    if (self->transport->now_ms <= self->last_contact_ms + timeout_ms) {
        fedmq_chunk_receiver_check(self, is_receiving);
        return;
    }
    fedmq_error_t cause;
    fedmq_fail(&cause, FEDMQ_RESTARTED, "heartbeat timeout: no message from %s for %" PRIu64 " ms",
               self->account->name, timeout_ms);
    fedmq_session_close(self, &cause);
}

/* nullptr if the key has been revoked since the handshake. */
static fedmq_session_t *create_session(fedmq_transport_t *transport, fedmq_connection_t *connection)
{
    fedmq_account_t *account = connection->router == &transport->in_process
                                   ? &transport->own_account
                                   : zhashx_lookup(transport->accounts_by_key, connection->user);
    if (!account)
        return nullptr;
    auto self = FEDMQ_NEW(fedmq_session_t, transport, account, .control = connection,
                          .send_queue = fedmq_send_queue_new());
    self->account->session_count++;
    transport->session_count++;
    LIST_INSERT_HEAD(&transport->sessions, self, link);
    fedmq_connection_adopt(connection, self);
    const fedmq_transport_settings_t *settings = &transport->settings;
    struct sockaddr_storage peer;
    self->is_tunnelled = settings->on_authenticated &&
                         fedmq_tcp_get_peer(connection->descriptor, connection->cookie, &peer) &&
                         settings->on_authenticated(settings->events.user, &peer);
    return self;
}

static const fedmq_cipher_t *select_cipher(fedmq_value_t hello)
{
    size_t count;
    const char **names = fedmq_get_texts(hello, "ciphers", &count);
    const fedmq_cipher_t *cipher;
    for (size_t index = 0; (cipher = fedmq_get_cipher(index)); index++)
        for (size_t i = 0; i < count; i++)
            if (strcmp(names[i], fedmq_cipher_get_name(cipher)) == 0)
                return cipher;
    return nullptr;
}

static bool on_hello(fedmq_session_t *self, fedmq_message_t *message, fedmq_error_t *err)
{
    if (strcmp(message->type, "hello") != 0)
        return fedmq_fail(err, FEDMQ_RESTARTED, "a connection must start with \"hello\"");
    uint64_t version = fedmq_get_uint(message->fields, "version");
    if (version != FEDMQ_PROTOCOL_VERSION)
        return fedmq_reject(
            err,
            "the broker speaks protocol version %d, and this client version %" PRIu64
            ": upgrade the older one",
            FEDMQ_PROTOCOL_VERSION, version);
    self->link_estimate.cipher = select_cipher(message->fields);
    if (!self->link_estimate.cipher)
        return fedmq_reject(err, "no cipher in common: offer xchacha20poly1305");
    if (!fedmq_role_manages_jobs(self->account->role) &&
        self->account->session_count > MAX_SITE_SESSIONS)
        return fedmq_fail(err, FEDMQ_DENIED, "a site may have at most %d connections",
                          MAX_SITE_SESSIONS);
    const fedmq_transport_events_t *events = &self->transport->settings.events;
    return events->on_hello(events->user, self, message->fields, err);
}

static bool on_message(fedmq_session_t *self, fedmq_message_t *message, fedmq_error_t *err)
{
    const char *type = message->type;
    if (!self->owner)
        return on_hello(self, message, err);
    if (strcmp(type, "credit") == 0 || strcmp(type, "pull") == 0 || strcmp(type, "received") == 0)
        return fedmq_chunk_sender_on_message(self, message, err);
    if (strcmp(type, "ping") == 0) {
        self->control->activity.has_heartbeat = true;
        fedmq_session_send_pong(self);
    } else if (strcmp(type, "ticket") == 0) {
        fedmq_ticket_issue(self);
    } else if (strcmp(type, "offer") == 0) {
        fedmq_chunk_receiver_on_offer(self, fedmq_get_uint(message->fields, "transfer"));
    } else {
        return self->transport->settings.events.on_message(self->owner, message, err);
    }
    return true;
}

static bool exceeds_message_rate(fedmq_session_t *self)
{
    uint64_t second = self->transport->now_ms / 1000;
    self->frames_this_second = second == self->second ? self->frames_this_second + 1 : 1;
    self->second = second;
    return !fedmq_role_manages_jobs(self->account->role) &&
           self->frames_this_second > MAX_SITE_FRAMES_PER_SECOND;
}

void fedmq_on_control_frame(void *transport, fedmq_connection_t *connection, zmq_msg_t *frame)
{
    fedmq_session_t *self = connection->owner ?: create_session(transport, connection);
    if (!self) {
        fedmq_connection_drop(connection, 0);
        return;
    }
    self->last_contact_ms = self->transport->now_ms;
    if (exceeds_message_rate(self)) {
        fedmq_session_disconnect(
            self, &(fedmq_error_t){FEDMQ_INVALID,
                                   "rate limit exceeded: over 50000 messages in a second"});
        return;
    }
    if (self->owner && fedmq_is_chunk(zmq_msg_data(frame), zmq_msg_size(frame))) {
        fedmq_chunk_receiver_on_chunk(self, false, frame);
        return;
    }
    fedmq_message_t message;
    fedmq_error_t err;
    bool is_open = fedmq_message_open(&message, zmq_msg_data(frame), zmq_msg_size(frame), &err);
    if (!is_open || !on_message(self, &message, &err))
        fedmq_session_disconnect(self, &err);
    if (is_open)
        fedmq_message_close(&message);
}

/* The bulk channel is not authenticated, so nothing here may close the session. */
void fedmq_on_bulk_frame(void *user, fedmq_connection_t *connection, zmq_msg_t *frame)
{
    const fedmq_transport_t *transport = user;
    fedmq_session_t *self = connection->owner;
    if (!self) {
        self = zhashx_lookup(transport->sessions_by_ticket, connection->user);
        if (!self) {
            fedmq_connection_drop(connection, 0);
            return;
        }
        fedmq_ticket_cancel(self);
        fedmq_session_drop_bulk(self);
        fedmq_connection_adopt(connection, self);
        fedmq_tcp_tune_send_buffer(connection->descriptor);
        self->bulk = connection;
        self->echoed_ms = 0;
    }
    connection->activity.has_heartbeat |= zmq_msg_size(frame) == 0;
    if (zmq_msg_size(frame) > 0) {
        fedmq_chunk_receiver_on_chunk(self, true, frame);
    } else if (transport->now_ms >= self->echoed_ms + transport->settings.heartbeat_ms / 4) {
        send_bulk_echo(self);
    } else if (++self->heartbeats_since_echo > MAX_HEARTBEATS_PER_ECHO) {
        fedmq_session_disconnect_bulk(self, "rate limit exceeded: too many heartbeats");
    }
}
