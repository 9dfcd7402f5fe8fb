/* The ZAP handler accepts an enrolled key on the control channel, and a ticket on the bulk channel.
 * A ticket is sent in clear, so it only filters connections: each chunk is authenticated. */
#include "broker/transport/state.h"

#include <sodium.h>

enum { TICKET_BYTES = FEDMQ_TICKET_TEXT_BYTES / 2 };

/* The frames of a ZAP request. */
enum { VERSION, REQUEST, DOMAIN, ADDRESS, IDENTITY, MECHANISM, CREDENTIAL, PASSWORD, FRAME_COUNT };

typedef struct {
    char text[2 * FEDMQ_KEY_BYTES + 1];
} text_t;

/* A control connection's User-Id is its key, since a name can be reassigned after a handshake. */
static text_t get_user_id(const uint8_t *public_key)
{
    text_t user;
    zmq_z85_encode(user.text, public_key, FEDMQ_KEY_BYTES);
    return user;
}

void fedmq_transport_enrol(fedmq_transport_t *self, const char *name, fedmq_role_t role,
                           const uint8_t *public_key)
{
    if (zhashx_lookup(self->accounts_by_key, get_user_id(public_key).text))
        return;
    auto account = FEDMQ_NEW(fedmq_account_t, .role = role, .send_queue = fedmq_send_queue_new());
    snprintf(account->name, sizeof account->name, "%s", name);
    memcpy(account->public_key, public_key, sizeof account->public_key);
    zhashx_insert(self->accounts_by_key, get_user_id(public_key).text, account);
    if (role != FEDMQ_ROLE_INVITED)
        zhashx_update(self->accounts_by_name, name, account);
}

void fedmq_account_free(fedmq_account_t *self)
{
    fedmq_send_queue_release(&self->send_queue);
    free(self);
}

void fedmq_transport_revoke(fedmq_transport_t *self, const uint8_t *public_key,
                            const fedmq_error_t *cause)
{
    fedmq_account_t *account = zhashx_lookup(self->accounts_by_key, get_user_id(public_key).text);
    if (!account)
        return;
    zhashx_delete(self->accounts_by_key, get_user_id(public_key).text);
    if (account->role != FEDMQ_ROLE_INVITED)
        zhashx_delete(self->accounts_by_name, account->name);
    for (fedmq_session_t *session = LIST_FIRST(&self->sessions), *next; session; session = next) {
        next = LIST_NEXT(session, link);
        if (session->account == account)
            fedmq_session_close(session, cause);
    }
    account->is_revoked = true;
    if (account->session_count == 0)
        fedmq_account_free(account);
}

size_t fedmq_transport_count_sessions(const fedmq_transport_t *self, const uint8_t *public_key)
{
    const fedmq_account_t *account =
        zhashx_lookup(self->accounts_by_key, get_user_id(public_key).text);
    return account ? account->session_count : 0;
}

bool fedmq_transport_is_enrolled(const fedmq_transport_t *self, const char *name)
{
    return zhashx_lookup(self->accounts_by_name, name) != nullptr;
}

bool fedmq_transport_get_role(const fedmq_transport_t *self, const char *name, fedmq_role_t *role)
{
    const fedmq_account_t *account = zhashx_lookup(self->accounts_by_name, name);
    if (account)
        *role = account->role;
    return account != nullptr;
}

const char **fedmq_transport_list_leaves(const fedmq_transport_t *self, size_t *count)
{
    const char **names = fedmq_alloc(zhashx_size(self->accounts_by_name), sizeof *names);
    *count = 0;
    for (const fedmq_account_t *account = zhashx_first(self->accounts_by_name); account;
         account = zhashx_next(self->accounts_by_name))
        if (account->role == FEDMQ_ROLE_LEAF)
            names[(*count)++] = account->name;
    return names;
}

void fedmq_ticket_cancel(fedmq_session_t *session)
{
    zhashx_delete(session->transport->sessions_by_ticket, session->ticket);
}

void fedmq_ticket_issue(fedmq_session_t *session)
{
    uint8_t ticket[TICKET_BYTES];
    randombytes_buf(ticket, sizeof ticket);
    fedmq_ticket_cancel(session);
    sodium_bin2hex(session->ticket, sizeof session->ticket, ticket, sizeof ticket);
    session->is_ticket_used = false;
    zhashx_insert(session->transport->sessions_by_ticket, session->ticket, session);

    fedmq_message_builder_t builder = fedmq_begin_message("ticket");
    fedmq_put_bytes(&builder, "ticket", ticket, sizeof ticket);
    fedmq_session_send(session, &builder);
}

static bool frame_equals(zmq_msg_t *frame, const char *text)
{
    return zmq_msg_size(frame) == strlen(text) &&
           memcmp(zmq_msg_data(frame), text, strlen(text)) == 0;
}

/* The User-Id for the connection's messages, or nullptr to reject the connection. */
static const char *authenticate_peer(fedmq_transport_t *self, zmq_msg_t *frames, text_t *key)
{
    if (frame_equals(&frames[DOMAIN], "control") && frame_equals(&frames[MECHANISM], "CURVE")) {
        *key = get_user_id(zmq_msg_data(&frames[CREDENTIAL]));
        const fedmq_account_t *account = zhashx_lookup(self->accounts_by_key, key->text);
        if (!account)
            fedmq_log_rate_limited(FEDMQ_LOG_WARNING, "refused an unknown key from %.*s",
                                   (int)zmq_msg_size(&frames[ADDRESS]),
                                   (char *)zmq_msg_data(&frames[ADDRESS]));
        return account ? key->text : nullptr;
    }
    sodium_bin2hex(key->text, sizeof key->text, zmq_msg_data(&frames[PASSWORD]),
                   FEDMQ_MIN(zmq_msg_size(&frames[PASSWORD]), FEDMQ_KEY_BYTES));
    fedmq_session_t *session = zhashx_lookup(self->sessions_by_ticket, key->text);
    if (!frame_equals(&frames[DOMAIN], "bulk") || !session || session->is_ticket_used)
        return nullptr;
    session->is_ticket_used = true;
    return session->ticket;
}

static void send_zap_reply(fedmq_transport_t *self, zmq_msg_t *frames)
{
    text_t key;
    const char *user = authenticate_peer(self, frames, &key);
    const char *fields[] = {user ? "200" : "400", "", user ? user : "", ""};
    fedmq_socket_send(&self->zap, &frames[VERSION], true);
    fedmq_socket_send(&self->zap, &frames[REQUEST], true);
    for (size_t i = 0; i < FEDMQ_COUNT(fields); i++) {
        zmq_msg_t frame;
        fedmq_init_copied_frame(&frame, fields[i], strlen(fields[i]));
        fedmq_socket_send(&self->zap, &frame, i + 1 < FEDMQ_COUNT(fields));
    }
}

void fedmq_process_zap_requests(fedmq_transport_t *self)
{
    while (self->zap.is_pending) {
        zmq_msg_t frames[FRAME_COUNT];
        size_t count = 0;
        for (size_t i = 0; i < FRAME_COUNT; i++) {
            zmq_msg_init(&frames[i]);
            if (count == i && (i == 0 || zmq_msg_more(&frames[i - 1])))
                count += fedmq_socket_receive(&self->zap, &frames[i]);
        }
        if (count > 0)
            send_zap_reply(self, frames);
        for (size_t i = 0; i < FRAME_COUNT; i++)
            zmq_msg_close(&frames[i]);
    }
}
