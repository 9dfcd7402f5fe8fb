/* The control channel: connection attempts, the handshake, heartbeats and failure diagnosis. */
#include "common/alloc.h"
#include "common/clock.h"
#include "worker/connection/client_connection.h"

#include <sodium.h>

enum {
    MIN_RETRY_MS = 50,
    MAX_RETRY_MS = 2000,
    MIN_ADDRESS_TIMEOUT_MS = 500,
    WELCOME_TIMEOUT_MS = 30000,
    PROBE_TIMEOUT_MS = 500,
    HANDSHAKES_BEFORE_PROBE = 5,
    FRAMES_PER_STEP = 64,
};

void fedmq_received_message_destroy(fedmq_received_message_t **self_p)
{
    fedmq_received_message_t *self = FEDMQ_TAKE(self_p);
    if (!self)
        return;
    fedmq_message_close(&self->message);
    zmq_msg_close(&self->frame);
    free(self);
}

/* Moves the content of `frame` into the result. */
static fedmq_received_message_t *parse_frame(zmq_msg_t *frame, fedmq_error_t *err)
{
    FEDMQ_AUTO_FREE fedmq_received_message_t *self = fedmq_alloc(1, sizeof *self);
    zmq_msg_t *owned = &self->frame;
    zmq_msg_init(owned);
    zmq_msg_move(owned, frame);
    if (fedmq_message_open(&self->message, zmq_msg_data(owned), zmq_msg_size(owned), err))
        return FEDMQ_TAKE(&self);
    zmq_msg_close(owned);
    return nullptr;
}

uint64_t fedmq_client_connection_get_timeout_ms(const fedmq_client_connection_t *self)
{
    return self->state == FEDMQ_CONNECTION_UP        ? FEDMQ_MISSED_HEARTBEATS * self->heartbeat_ms
           : self->state == FEDMQ_CONNECTION_PROBING ? PROBE_TIMEOUT_MS + 2 * self->max_handshake_ms
                                                     : WELCOME_TIMEOUT_MS;
}

static void send_message(fedmq_client_connection_t *self, fedmq_message_builder_t *builder)
{
    zmq_msg_t frame;
    fedmq_finish_message(builder);
    fedmq_init_owned_frame(&frame, builder->bytes.data, builder->bytes.size);
    fedmq_socket_send(&self->control.socket, &frame, false);
    if (self->is_polling)
        fedmq_client_connection_wake(self);
}

void fedmq_client_connection_send(fedmq_client_connection_t *self, fedmq_message_builder_t *builder)
{
    if (self->state == FEDMQ_CONNECTION_UP)
        send_message(self, builder);
    else
        free(builder->bytes.data);
}

bool fedmq_client_connection_send_checked(fedmq_client_connection_t *self,
                                          fedmq_message_builder_t *builder, fedmq_error_t *err)
{
    if (builder->bytes.size > FEDMQ_MAX_MESSAGE_BYTES) {
        free(builder->bytes.data);
        return fedmq_reject(err, "a message of %zu bytes is above the limit of %d",
                            builder->bytes.size, FEDMQ_MAX_MESSAGE_BYTES);
    }
    fedmq_client_connection_send(self, builder);
    return self->state != FEDMQ_CONNECTION_CLOSED ||
           fedmq_fail(err, self->failure.code, "%s", self->failure.text);
}

/* Another thread may be polling the sockets, so the next step closes them. */
void fedmq_client_connection_close(fedmq_client_connection_t *self, const fedmq_error_t *error)
{
    if (self->state == FEDMQ_CONNECTION_CLOSED)
        return;
    self->state = FEDMQ_CONNECTION_CLOSED;
    self->failure = *error;
    fedmq_client_connection_wake(self);
}

static void disconnect(fedmq_client_connection_t *self)
{
    fedmq_connect_attempt_close(&self->control);
    fedmq_transfer_manager_reset(&self->transfers);
}

/* Prefixes `cause` with the broker's address. */
static fedmq_error_t make_error(const fedmq_client_connection_t *self, fedmq_code_t code,
                                const char *cause)
{
    fedmq_error_t error;
    FEDMQ_AUTO_FREE char *address = fedmq_address_format(&self->target.address);
    fedmq_fail(&error, code, "the broker at %s: %s", self->is_in_process ? "inproc" : address,
               cause);
    return error;
}

static void close_permanently(fedmq_client_connection_t *self, fedmq_code_t code, const char *cause)
{
    fedmq_error_t error = make_error(self, code, cause);
    fedmq_client_connection_close(self, &error);
}

static bool needs_probe(const fedmq_client_connection_t *self)
{
    return !self->reconnect.has_connected &&
           self->failed_handshake_count >= HANDSHAKES_BEFORE_PROBE;
}

static void schedule_retry(fedmq_client_connection_t *self, const char *cause, uint64_t now_ms)
{
    if (self->state == FEDMQ_CONNECTION_UP && !self->callbacks->reconnects) {
        close_permanently(self, FEDMQ_RESTARTED, cause);
        return;
    }
    fedmq_error_t error = make_error(self, FEDMQ_UNREACHABLE, cause);
    if (strcmp(error.text, self->failure.text) != 0)
        fedmq_client_connection_warn(self, "%s; trying again", error.text);
    self->failure = error;
    if (self->state == FEDMQ_CONNECTION_UP)
        fedmq_target_reset(&self->target);
    else if (!needs_probe(self)) /* a probe is for the address that failed the handshake */
        fedmq_target_advance(&self->target);
    self->unreachable_count = 0;
    self->state = FEDMQ_CONNECTION_DOWN;
    disconnect(self);

    /* Jitter keeps all sites from reconnecting to a restarted broker at the same time. */
    uint32_t delay_ms = MIN_RETRY_MS << FEDMQ_MIN(self->failed_attempt_count, 16);
    delay_ms = FEDMQ_MIN(delay_ms, MAX_RETRY_MS);
    self->next_attempt_ms = now_ms + delay_ms / 2 + randombytes_uniform(delay_ms / 2);
    self->failed_attempt_count++;
}

static void send_hello(fedmq_client_connection_t *self)
{
    auto hello = fedmq_begin_message("hello");
    fedmq_put_uint(&hello, "version", FEDMQ_PROTOCOL_VERSION);
    fedmq_put_text(&hello, "kind", self->callbacks->kind);
    fedmq_put_text(&hello, "job", self->job[0] ? self->job : nullptr);
    fedmq_put_text(&hello, "accepts", self->kit.jobs[0] ? self->kit.jobs : nullptr);
    fedmq_put_uint(&hello, "instance", self->reconnect.instance);
    fedmq_put_list(&hello, "ciphers");
    for (size_t i = 0; fedmq_get_cipher(i); i++)
        fedmq_put_text(&hello, nullptr, fedmq_cipher_get_name(fedmq_get_cipher(i)));
    fedmq_put_end(&hello);
    fedmq_put_process_info(&hello);
    if (!self->is_in_process)
        fedmq_receipt_cache_put_hello(&self->receipts, self->kit_path, &hello);
    if (self->callbacks->put_hello)
        self->callbacks->put_hello(self->owner, &hello);
    send_message(self, &hello);
}

/* An address that drops packets must not delay the others. The timeout grows for slow networks. */
static int get_address_timeout_ms(const fedmq_client_connection_t *self)
{
    bool has_alternatives = !self->target.forward && self->target.address_count > 1;
    return has_alternatives ? MIN_ADDRESS_TIMEOUT_MS << FEDMQ_MIN(self->failed_attempt_count, 4)
                            : 0;
}

/* A broker silently closes a handshake for another key, but so do a load balancer without a backend
 * and a broker with too many connections. Only in the first case does a probe receive a greeting
 * and then stay open for longer than `max_handshake_ms`. */
static void start_attempt(fedmq_client_connection_t *self, uint64_t now_ms)
{
    if (!self->is_in_process && !fedmq_target_poll_resolver(&self->target)) {
        self->next_attempt_ms = now_ms + FEDMQ_RESOLVER_POLL_MS;
        return;
    }
    bool is_probe = needs_probe(self);
    self->state = is_probe ? FEDMQ_CONNECTION_PROBING : FEDMQ_CONNECTION_CONNECTING;
    self->last_receive_ms = now_ms;
    self->has_greeting = false;
    fedmq_error_t err;
    bool is_started =
        self->is_in_process ? fedmq_connect_attempt_open_in_process(&self->control, &err)
        : is_probe ? fedmq_connect_attempt_open_probe(&self->control, &self->target, &err)
                   : fedmq_connect_attempt_open_control(&self->control, &self->target, &self->kit,
                                                        get_address_timeout_ms(self), &err);
    if (is_probe)
        self->failed_handshake_count = 0;
    if (!is_started)
        schedule_retry(self, err.text, now_ms);
    else if (!is_probe)
        send_hello(self);
}

static bool on_welcome(fedmq_client_connection_t *self, fedmq_value_t fields, fedmq_error_t *err)
{
    const fedmq_cipher_t *cipher = fedmq_find_cipher(fedmq_get_required_text(fields, "cipher"));
    uint64_t heartbeat_ms = fedmq_get_choice(fields, "heartbeat_ms", UINT32_MAX);
    if (!cipher || heartbeat_ms == 0)
        return fedmq_reject(err, "invalid welcome: no cipher or no heartbeat_ms");
    if (self->failure.code != FEDMQ_OK)
        fedmq_client_connection_log(self, FEDMQ_LOG_INFO, "connected to the broker");
    self->failure = (fedmq_error_t){};
    self->state = FEDMQ_CONNECTION_UP;
    self->has_welcome = self->reconnect.has_connected = true;
    self->failed_attempt_count = self->failed_handshake_count = 0;
    self->heartbeat_ms = heartbeat_ms;
    self->next_ping_ms = self->last_receive_ms + heartbeat_ms;
    fedmq_transfer_manager_start(&self->transfers, cipher, fedmq_get_flag(fields, "bulk"));
    return true;
}

/* A kit on a read-only volume must not stop its client, so a failed write is only a warning. */
static bool on_receipt(fedmq_client_connection_t *self, fedmq_value_t fields, fedmq_error_t *err)
{
    const uint8_t *receipt = fedmq_get_required_bytes(fields, "receipt", sizeof(fedmq_receipt_t));
    if (!fedmq_message_check(fields.message, err))
        return false;
    if (!fedmq_receipt_cache_add(&self->receipts, self->kit_path, receipt, err))
        fedmq_client_connection_warn(
            self,
            "keeping the broker's receipts only in memory (%s); FEDMQ_RECEIPTS names another file",
            err->text);
    return true;
}

static bool on_message(fedmq_client_connection_t *self, fedmq_received_message_t **message_p,
                       fedmq_error_t *err)
{
    fedmq_message_t *message = &(*message_p)->message;
    if (strcmp(message->type, "close") == 0) {
        if (fedmq_get_success(message->fields, err))
            fedmq_fail(err, FEDMQ_RESTARTED, "closed the connection");
        return false;
    }
    if (self->state != FEDMQ_CONNECTION_UP)
        return strcmp(message->type, "welcome") != 0 || on_welcome(self, message->fields, err);
    if (strcmp(message->type, "ping") == 0) {
        auto pong = fedmq_begin_message("pong");
        fedmq_client_connection_send(self, &pong);
        return true;
    }
    if (strcmp(message->type, "pong") == 0) {
        self->control.activity.has_heartbeat = true;
        uint64_t heartbeat_ms = fedmq_get_choice(message->fields, "heartbeat_ms", UINT32_MAX);
        self->heartbeat_ms = heartbeat_ms ? heartbeat_ms : self->heartbeat_ms;
        return true;
    }
    if (strcmp(message->type, "receipt") == 0)
        return on_receipt(self, message->fields, err);
    if (fedmq_transfer_manager_handles_message(message))
        return fedmq_transfer_manager_on_message(&self->transfers, message, err);
    return self->callbacks->on_message(self->owner, message_p, err);
}

static bool on_frame(fedmq_client_connection_t *self, zmq_msg_t *frame, fedmq_error_t *err)
{
    if (self->state == FEDMQ_CONNECTION_UP &&
        fedmq_is_chunk(zmq_msg_data(frame), zmq_msg_size(frame)))
        return fedmq_transfer_manager_on_chunk(&self->transfers, frame) ||
               fedmq_fail(err, FEDMQ_RESTARTED, "sent an invalid chunk");
    FEDMQ_AUTO(fedmq_received_message_destroy) auto message = parse_frame(frame, err);
    return message && on_message(self, &message, err);
}

static void receive_frames(fedmq_client_connection_t *self, size_t max_frames, uint64_t now_ms)
{
    FEDMQ_AUTO(zmq_msg_close) zmq_msg_t frame;
    zmq_msg_init(&frame);
    while (max_frames-- > 0 &&
           (self->state == FEDMQ_CONNECTION_CONNECTING || self->state == FEDMQ_CONNECTION_UP) &&
           fedmq_connect_attempt_receive(&self->control, &frame)) {
        self->last_receive_ms = now_ms;
        fedmq_error_t err;
        if (on_frame(self, &frame, &err))
            continue;
        if (err.code == FEDMQ_RESTARTED)
            schedule_retry(self, err.text, now_ms);
        else
            fedmq_client_connection_close(self, &err);
    }
}

/* True if the key in the kit file has changed since the file was read. */
static bool reload_key(fedmq_client_connection_t *self)
{
    fedmq_kit_t kit;
    bool is_new = self->kit_path && fedmq_kit_load(self->kit_path, &kit, &(fedmq_error_t){}) &&
                  strcmp(kit.name, self->kit.name) == 0 &&
                  memcmp(kit.public_key, self->kit.public_key, sizeof kit.public_key) != 0;
    if (is_new) {
        memcpy(self->kit.public_key, kit.public_key, sizeof kit.public_key);
        memcpy(self->kit.secret_key, kit.secret_key, sizeof kit.secret_key);
    }
    sodium_memzero(&kit, sizeof kit);
    return is_new;
}

#define NO_LISTENER "nothing is listening there"

static const char *describe_no_listener(const fedmq_client_connection_t *self)
{
    if (self->reconnect.has_connected)
        return NO_LISTENER;
    if (fedmq_address_is_loopback(&self->target.address))
        return NO_LISTENER ". Start the broker; if it is on another machine, put its address in "
                           "the kit or in FEDMQ_ADDRESS";
    return NO_LISTENER ". Start the broker, with `listen: \"*:PORT\"` in its broker.yaml, and "
                       "check the kit's address and the firewall";
}

static void on_address_unreachable(fedmq_client_connection_t *self, uint64_t now_ms)
{
    if (self->target.forward || ++self->unreachable_count >= self->target.address_count) {
        schedule_retry(self, describe_no_listener(self), now_ms);
        return;
    }
    fedmq_target_advance(&self->target);
    self->state = FEDMQ_CONNECTION_DOWN;
    disconnect(self);
    self->next_attempt_ms = now_ms;
}

static void on_attempt_ended(fedmq_client_connection_t *self, fedmq_attempt_state_t state,
                             uint64_t now_ms)
{
    const fedmq_error_t *failure = fedmq_forwarder_get_failure(self->control.forwarder);
    bool has_connected = self->reconnect.has_connected;
    if (state == FEDMQ_ATTEMPT_KEY_REJECTED && reload_key(self)) {
        schedule_retry(self, "the kit has a new key", now_ms);
    } else if (state == FEDMQ_ATTEMPT_KEY_REJECTED) {
        close_permanently(self, FEDMQ_DENIED,
                          "refused this kit's key, which is unknown or revoked; ask the admin for "
                          "`fedmq site invite`");
    } else if (failure && failure->code == FEDMQ_DENIED && !has_connected) {
        /* After a successful connection a denial may be temporary, like an expired certificate. */
        close_permanently(self, FEDMQ_UNREACHABLE, failure->text);
    } else if (failure) {
        schedule_retry(self, failure->text, now_ms);
    } else if (state == FEDMQ_ATTEMPT_NO_LISTENER) {
        on_address_unreachable(self, now_ms);
    } else if (state == FEDMQ_ATTEMPT_HANDSHAKE_FAILED) {
        self->failed_handshake_count++;
        self->max_handshake_ms = FEDMQ_MAX(
            self->max_handshake_ms, FEDMQ_MIN(now_ms - self->last_receive_ms, WELCOME_TIMEOUT_MS));
        const char *cause = "handshake failed: this kit has the wrong broker key, the broker has "
                            "too many connections, or that is not a fedmq broker";
        schedule_retry(self, has_connected ? "handshake failed" : cause, now_ms);
    } else {
        schedule_retry(self, "the connection was lost", now_ms);
    }
}

static const char *describe_no_response(const fedmq_client_connection_t *self)
{
    return self->reconnect.has_connected
               ? "no response"
               : "no response. Check the kit's address, and that the firewall allows this port";
}

static void on_timeout(fedmq_client_connection_t *self, uint64_t now_ms)
{
    if (self->has_greeting)
        close_permanently(self, FEDMQ_DENIED,
                          "wrong broker key: this kit is for another broker, or the broker was "
                          "reinitialized; get a kit from this broker's admin");
    else
        schedule_retry(self, describe_no_response(self), now_ms);
}

static void sample_activity(fedmq_client_connection_t *self, uint64_t now_ms)
{
    bool is_control_active = fedmq_connect_attempt_sample_activity(&self->control);
    bool is_bulk_active = fedmq_channel_selector_sample_activity(&self->transfers.channel, now_ms);
    if (is_control_active || is_bulk_active)
        self->last_receive_ms = now_ms;
    if (self->transfers.channel.state == FEDMQ_CHANNEL_BULK ? is_bulk_active : is_control_active)
        fedmq_transfer_manager_record_activity(&self->transfers);
}

static void process_events(fedmq_client_connection_t *self, uint64_t now_ms)
{
    fedmq_attempt_state_t state = fedmq_connect_attempt_get_state(&self->control);
    bool has_ended = state != FEDMQ_ATTEMPT_ACTIVE;
    self->control.socket.is_pending |= has_ended; /* the last message may give the reason */
    if (self->state == FEDMQ_CONNECTION_PROBING)
        self->has_greeting |= fedmq_connect_attempt_receive_greeting(&self->control);
    receive_frames(self, has_ended ? SIZE_MAX : FRAMES_PER_STEP, now_ms);
    if (self->state == FEDMQ_CONNECTION_UP && !has_ended) {
        if (now_ms >= self->next_ping_ms)
            sample_activity(self, now_ms);
        fedmq_transfer_manager_step(&self->transfers, now_ms);
    }

    if (self->state == FEDMQ_CONNECTION_DOWN || self->state == FEDMQ_CONNECTION_CLOSED)
        return;
    if (has_ended) {
        on_attempt_ended(self, state, now_ms);
    } else if (now_ms >= self->last_receive_ms + fedmq_client_connection_get_timeout_ms(self)) {
        on_timeout(self, now_ms);
    } else if (self->state == FEDMQ_CONNECTION_UP && now_ms >= self->next_ping_ms) {
        self->next_ping_ms = now_ms + self->heartbeat_ms;
        auto ping = fedmq_begin_message("ping");
        fedmq_client_connection_send(self, &ping);
        fedmq_channel_selector_send_heartbeat(&self->transfers.channel);
    }
}

static uint64_t get_next_step_ms(const fedmq_client_connection_t *self)
{
    uint64_t timeout_ms = self->last_receive_ms + fedmq_client_connection_get_timeout_ms(self);
    if (self->state == FEDMQ_CONNECTION_UP) {
        uint64_t transfer_ms = fedmq_transfer_manager_get_deadline_ms(&self->transfers);
        return FEDMQ_MIN(FEDMQ_MIN(timeout_ms, self->next_ping_ms), transfer_ms);
    }
    uint64_t due_ms = self->state == FEDMQ_CONNECTION_DOWN ? self->next_attempt_ms : timeout_ms;
    return self->reconnect.has_connected ? due_ms : FEDMQ_MIN(due_ms, self->deadline_ms);
}

uint64_t fedmq_client_connection_step(fedmq_client_connection_t *self)
{
    uint64_t now_ms = fedmq_get_time_ms();
    if (self->state == FEDMQ_CONNECTION_DOWN && now_ms >= self->next_attempt_ms)
        start_attempt(self, now_ms);
    if (self->state != FEDMQ_CONNECTION_DOWN && self->state != FEDMQ_CONNECTION_CLOSED)
        process_events(self, now_ms);
    if (!self->reconnect.has_connected && now_ms >= self->deadline_ms) {
        bool is_resolving = self->target.resolver && !self->target.current;
        const char *cause = is_resolving ? "no response from DNS" : describe_no_response(self);
        fedmq_error_t error =
            self->failure.code ? self->failure : make_error(self, FEDMQ_UNREACHABLE, cause);
        fedmq_client_connection_close(self, &error);
    }
    if (self->state != FEDMQ_CONNECTION_CLOSED)
        return get_next_step_ms(self);
    disconnect(self);
    return FEDMQ_FOREVER;
}
