/* Opens the sockets, and processes their events. */
#include "broker/transport/connection_limits.h"
#include "broker/transport/state.h"
#include "common/resources.h"

constexpr uint64_t SCAN_GROWTH_BYTES = 16 << 20; /* of resident memory, to scan the connections */

static bool open_router(fedmq_transport_t *self, fedmq_router_t *router, fedmq_error_t *err)
{
    bool is_bulk = router == &self->bulk;
    fedmq_router_events_t events = {is_bulk ? fedmq_on_bulk_frame : fedmq_on_control_frame,
                                    fedmq_on_connection_closed, fedmq_session_get_shared_counter,
                                    self};
    return fedmq_router_open(router, events,
                             is_bulk ? FEDMQ_MAX_FRAME_BYTES : FEDMQ_MAX_MESSAGE_BYTES, err);
}

/* The ZAP handler is bound first: without it, CURVE accepts any key. */
static bool open_sockets(fedmq_transport_t *self, fedmq_error_t *err)
{
    const fedmq_transport_settings_t *settings = &self->settings;
    if (!fedmq_socket_open(&self->zap, ZMQ_REP, err))
        return false;
    if (zmq_bind(self->zap.zmq, "inproc://zeromq.zap.01") != 0)
        return fedmq_fail_errno(err, "cannot start authentication");
    if (!open_router(self, &self->in_process, err) || !open_router(self, &self->control, err))
        return false;
    if (zmq_bind(self->in_process.socket.zmq, settings->in_process_endpoint) != 0)
        return fedmq_fail_errno(err, "cannot listen on %s", settings->in_process_endpoint);
    fedmq_socket_t *control = &self->control.socket, *bulk = &self->bulk.socket;
    fedmq_socket_set(control, ZMQ_CURVE_SERVER, 1);
    fedmq_socket_set_bytes(control, ZMQ_CURVE_SECRETKEY, settings->kit->secret_key,
                           FEDMQ_KEY_BYTES);
    fedmq_socket_set_bytes(control, ZMQ_ZAP_DOMAIN, "control", strlen("control"));
    if (!fedmq_router_listen(&self->control, &settings->listen, err))
        return false;
    if (settings->one_port)
        return true;

    if (!open_router(self, &self->bulk, err))
        return false;
    fedmq_socket_set(bulk, ZMQ_PLAIN_SERVER, 1);
    fedmq_socket_set_bytes(bulk, ZMQ_ZAP_DOMAIN, "bulk", strlen("bulk"));
    fedmq_address_t next_port = settings->listen;
    next_port.port++;
    return fedmq_router_listen(&self->bulk, &next_port, err) || fedmq_wrap(err, "the bulk port");
}

fedmq_transport_t *fedmq_transport_new(const fedmq_transport_settings_t *settings,
                                       fedmq_error_t *err)
{
    auto self = FEDMQ_NEW(fedmq_transport_t, *settings, .accounts_by_name = zhashx_new(),
                          .accounts_by_key = zhashx_new(), .sessions_by_ticket = zhashx_new());
    self->own_account = (fedmq_account_t){
        .name = "broker", .role = FEDMQ_ROLE_ADMIN, .send_queue = fedmq_send_queue_new()};
    if (!open_sockets(self, err))
        fedmq_transport_destroy(&self);
    return self;
}

static void free_closed_sessions(fedmq_transport_t *self)
{
    while (!LIST_EMPTY(&self->closed_sessions))
        fedmq_session_free(LIST_FIRST(&self->closed_sessions));
}

void fedmq_transport_stop(fedmq_transport_t *self)
{
    while (!LIST_EMPTY(&self->sessions))
        fedmq_session_close(LIST_FIRST(&self->sessions), nullptr);
    free_closed_sessions(self);
}

void fedmq_transport_destroy(fedmq_transport_t **self_p)
{
    fedmq_transport_t *self = *self_p;
    *self_p = nullptr;
    if (!self)
        return;
    fedmq_router_close(&self->bulk);
    fedmq_router_close(&self->control);
    fedmq_router_close(&self->in_process);
    fedmq_socket_close(&self->zap);
    zhashx_destroy(&self->sessions_by_ticket);
    for (void *account = zhashx_first(self->accounts_by_key); account;
         account = zhashx_next(self->accounts_by_key))
        fedmq_account_free(account);
    fedmq_send_queue_release(&self->own_account.send_queue);
    zhashx_destroy(&self->accounts_by_key);
    zhashx_destroy(&self->accounts_by_name);
    free(self);
}

fedmq_socket_t *fedmq_transport_get_socket(fedmq_transport_t *self, size_t index)
{
    fedmq_socket_t *sockets[FEDMQ_TRANSPORT_SOCKETS] = {
        &self->zap,         &self->control.socket, &self->control.monitor,
        &self->bulk.socket, &self->bulk.monitor,   &self->in_process.socket};
    return sockets[index];
}

bool fedmq_transport_is_pending(fedmq_transport_t *self)
{
    for (size_t i = 0; i < FEDMQ_TRANSPORT_SOCKETS; i++)
        if (fedmq_transport_get_socket(self, i)->is_pending)
            return true;
    return !LIST_EMPTY(&self->closed_sessions);
}

void fedmq_transport_process_events(fedmq_transport_t *self, uint64_t now_ms)
{
    self->now_ms = now_ms;
    fedmq_process_zap_requests(self);
    fedmq_router_process_events(&self->control, now_ms);
    fedmq_router_process_events(&self->bulk, now_ms);
    fedmq_router_process_events(&self->in_process, now_ms);
    free_closed_sessions(self);
}

static bool has_memory_grown(fedmq_transport_t *self)
{
    uint64_t bytes = fedmq_get_resident_bytes();
    bool has_grown = bytes > self->resident_bytes + SCAN_GROWTH_BYTES;
    if (has_grown || bytes < self->resident_bytes)
        self->resident_bytes = bytes;
    return has_grown;
}

void fedmq_transport_tick(fedmq_transport_t *self, uint64_t now_ms)
{
    self->now_ms = now_ms;
    bool has_grown = has_memory_grown(self);
    fedmq_limits_check(&self->control, has_grown, now_ms);
    fedmq_limits_check(&self->bulk, has_grown, now_ms);
    if (now_ms < self->checked_ms + self->settings.heartbeat_ms / 2)
        return;
    self->checked_ms = now_ms;
    for (fedmq_session_t *session = LIST_FIRST(&self->sessions), *next; session; session = next) {
        next = LIST_NEXT(session, link);
        fedmq_session_check(session);
    }
}

uint64_t fedmq_transport_get_moved_bytes(const fedmq_transport_t *self)
{
    return self->moved_bytes;
}
