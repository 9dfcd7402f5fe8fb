/* The limits on a site's messages, with a fixed clock and fake connections that do not read: real
 * peers would take too long on a loaded machine. The linker wraps the connection's functions. */
#include "broker/transport/state.h"
#include "common/alloc.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

enum { MAX_MESSAGES_PER_SECOND = 50000, MIB = 1 << 20 };

static fedmq_error_t close_cause;
static zmq_msg_t unread[512]; /* frames of a MiB */
static size_t unread_count;

typeof(fedmq_connection_send) __wrap_fedmq_connection_send;
typeof(fedmq_connection_drop) __wrap_fedmq_connection_drop;

bool __wrap_fedmq_connection_send(fedmq_connection_t *, zmq_msg_t *frame)
{
    if (zmq_msg_size(frame) == MIB) {
        assert_true(unread_count < FEDMQ_COUNT(unread));
        zmq_msg_init(&unread[unread_count]);
        return zmq_msg_move(&unread[unread_count++], frame) == 0;
    }
    fedmq_message_t message;
    assert_true(
        fedmq_message_open(&message, zmq_msg_data(frame), zmq_msg_size(frame), &close_cause));
    fedmq_get_success(message.fields, &close_cause);
    fedmq_message_close(&message);
    return zmq_msg_close(frame) == 0;
}

void __wrap_fedmq_connection_drop(fedmq_connection_t *connection, uint64_t)
{
    connection->owner = nullptr;
}

static bool on_hello(void *, fedmq_session_t *session, fedmq_value_t, fedmq_error_t *)
{
    fedmq_session_welcome(session, session);
    return true;
}

static void on_close(void *)
{
}

static void send_message(fedmq_transport_t *transport, fedmq_connection_t *connection,
                         const char *type)
{
    fedmq_message_builder_t builder = fedmq_begin_message(type);
    fedmq_put_uint(&builder, "version", FEDMQ_PROTOCOL_VERSION);
    fedmq_put_texts(&builder, "ciphers", (const char *[]){"xchacha20poly1305"}, 1);
    fedmq_finish_message(&builder);
    zmq_msg_t frame;
    fedmq_init_owned_frame(&frame, builder.bytes.data, builder.bytes.size);
    fedmq_on_control_frame(transport, connection, &frame);
    zmq_msg_close(&frame);
}

static const fedmq_kit_t kit = {.secret_key = {1}};

static int open_transport(void **state)
{
    fedmq_transport_t *transport = fedmq_transport_new(
        &(fedmq_transport_settings_t){.kit = &kit,
                                      .listen.host = "127.0.0.1",
                                      .in_process_endpoint = "inproc://test",
                                      .one_port = true,
                                      .events = {.on_hello = on_hello, .on_close = on_close}},
        &(fedmq_error_t){});
    *state = transport;
    return transport ? 0 : -1;
}

static int close_transport(void **state)
{
    fedmq_transport_t *transport = *state;
    fedmq_transport_stop(transport);
    fedmq_transport_destroy(&transport);
    while (unread_count > 0)
        zmq_msg_close(&unread[--unread_count]);
    return 0;
}

static void send_hello(fedmq_transport_t *transport, fedmq_connection_t *site, const char *name)
{
    const uint8_t key[FEDMQ_KEY_BYTES] = {(uint8_t)name[0]};
    fedmq_transport_enrol(transport, name, FEDMQ_ROLE_SITE, key);
    *site = (fedmq_connection_t){.router = &transport->control};
    zmq_z85_encode(site->user, key, sizeof key);
    send_message(transport, site, "hello");
}

static void test_closes_site_above_message_rate_limit(void **state)
{
    fedmq_transport_t *transport = *state;
    fedmq_connection_t site;
    send_hello(transport, &site, "a");
    fedmq_transport_process_events(transport, 1000);
    for (int i = 0; i < MAX_MESSAGES_PER_SECOND; i++)
        send_message(transport, &site, "offer");
    assert_non_null(site.owner);
    send_message(transport, &site, "offer");
    assert_null(site.owner);
    assert_string_equal(close_cause.text, "rate limit exceeded: over 50000 messages in a second");
}

static bool is_open_after_sending(fedmq_connection_t *site, int mib_count)
{
    for (int i = 0; i < mib_count && site->owner; i++)
        fedmq_session_send_buffer(site->owner, site, fedmq_buffer_new(nullptr, MIB, &close_cause),
                                  MIB);
    return site->owner != nullptr;
}

static void test_connections_of_a_site_share_send_queue_limit(void **state)
{
    static fedmq_connection_t connections[4], other;
    for (size_t i = 0; i < FEDMQ_COUNT(connections); i++) {
        send_hello(*state, &connections[i], "a");
        assert_int_equal(is_open_after_sending(&connections[i], 24), i < 3);
    }
    assert_int_equal(unread_count, 3 * 24 + 1);
    send_hello(*state, &other, "b");
    assert_true(is_open_after_sending(&other, 24));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_closes_site_above_message_rate_limit),
        cmocka_unit_test(test_connections_of_a_site_share_send_queue_limit),
    };
    return cmocka_run_group_tests(tests, open_transport, close_transport);
}
