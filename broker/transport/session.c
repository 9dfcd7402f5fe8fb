/* A session's identity, heartbeat interval and closing. */
#include "broker/transport/state.h"

enum {
    LINGER_MS = 2000,
    MAX_LINGER_BYTES = 1 << 20,  /* more is dropped, since the client may reconnect at once */
    HEARTBEATS_PER_SECOND = 200, /* over all sessions, so that an idle broker stays idle */
};

static uint64_t update_heartbeat_ms(fedmq_session_t *self)
{
    const fedmq_transport_t *transport = self->transport;
    uint64_t heartbeat_ms = FEDMQ_MAX(transport->settings.heartbeat_ms,
                                      transport->session_count * 1000 / HEARTBEATS_PER_SECOND);
    /* In-process clients cannot disconnect, but would time out after the process is suspended. */
    if (fedmq_session_get_info(self).is_in_process)
        heartbeat_ms = INT32_MAX;
    self->heartbeat_ms = FEDMQ_MAX(self->heartbeat_ms, heartbeat_ms);
    return heartbeat_ms;
}

uint64_t fedmq_session_get_timeout_ms(const fedmq_session_t *self)
{
    return FEDMQ_MISSED_HEARTBEATS * self->heartbeat_ms;
}

fedmq_session_info_t fedmq_session_get_info(const fedmq_session_t *self)
{
    return (fedmq_session_info_t){.name = self->account->name,
                                  .role = self->account->role,
                                  .public_key = self->account->public_key,
                                  .is_in_process = self->account == &self->transport->own_account,
                                  .cipher = fedmq_cipher_get_name(self->link_estimate.cipher),
                                  .has_bulk_channel = self->bulk != nullptr,
                                  .last_contact_ms = self->last_contact_ms,
                                  .sent_bytes = self->offered ? self->sender.received_bytes : 0,
                                  .offered_bytes = self->offered ? self->sender.total_bytes : 0};
}

void fedmq_session_welcome(fedmq_session_t *self, void *owner)
{
    self->owner = owner;
    self->pong_sent_ms = self->transport->now_ms;
    fedmq_message_builder_t welcome = fedmq_begin_message("welcome");
    fedmq_put_uint(&welcome, "version", FEDMQ_PROTOCOL_VERSION);
    fedmq_put_text(&welcome, "cipher", fedmq_cipher_get_name(self->link_estimate.cipher));
    fedmq_put_uint(&welcome, "heartbeat_ms", update_heartbeat_ms(self));
    fedmq_put_flag(&welcome, "bulk",
                   !self->transport->settings.one_port && !self->is_tunnelled &&
                       !fedmq_session_get_info(self).is_in_process);
    fedmq_session_send(self, &welcome);
}

void fedmq_session_drop_bulk(fedmq_session_t *self)
{
    if (self->bulk)
        fedmq_connection_drop(self->bulk, 0);
    self->bulk = nullptr;
}

/* `on_close` is called later, from fedmq_transport_process_events. */
void fedmq_session_close(fedmq_session_t *self, const fedmq_error_t *cause)
{
    if (self->is_closed)
        return;
    self->is_closed = true;
    LIST_REMOVE(self, link);
    LIST_INSERT_HEAD(&self->transport->closed_sessions, self, link);
    if (cause) {
        fedmq_message_builder_t builder = fedmq_begin_message("close");
        fedmq_put_error(&builder, cause);
        fedmq_session_send(self, &builder);
    }
    bool should_linger = cause &&
                         fedmq_send_queue_get_bytes(self->send_queue) <= MAX_LINGER_BYTES &&
                         !fedmq_session_is_site_over_limit(self);
    if (self->control)
        fedmq_connection_drop(self->control, should_linger ? LINGER_MS : 0);
    self->control = nullptr;
    fedmq_session_drop_bulk(self);
    fedmq_ticket_cancel(self);
}

void fedmq_session_disconnect(fedmq_session_t *self, const fedmq_error_t *cause)
{
    if (!self->is_closed && cause->code != FEDMQ_RESTARTED)
        fedmq_log_rate_limited(FEDMQ_LOG_WARNING, "closed the connection of %s: %s",
                               self->account->name, cause->text);
    fedmq_session_close(self, cause);
}

void fedmq_session_disconnect_bulk(fedmq_session_t *self, const char *cause)
{
    fedmq_log_rate_limited(FEDMQ_LOG_WARNING, "closed the bulk connection of %s: %s",
                           self->account->name, cause);
    fedmq_session_drop_bulk(self);
}

void fedmq_session_send_pong(fedmq_session_t *self)
{
    self->pong_sent_ms = self->transport->now_ms;
    fedmq_message_builder_t pong = fedmq_begin_message("pong");
    fedmq_put_uint(&pong, "heartbeat_ms", update_heartbeat_ms(self));
    fedmq_session_send(self, &pong);
}
