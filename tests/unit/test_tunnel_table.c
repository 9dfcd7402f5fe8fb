/* The limits on tunnels and connections, with a simulated clock. */
#include "tunnel/connection_limiter.h"
#include "tunnel/tunnel_table.h"

#include <netinet/in.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>

constexpr uint64_t SECOND_US = 1000000;

typedef struct {
    fedmq_tunnel_table_t *table;
    int listener, control;
    struct sockaddr_storage peer;
    fedmq_header_t header; /* with the id of the one tunnel */
    uint64_t now_us;
} fixture_t;

static void ignore_response(void *)
{
}

static void begin_request(fixture_t *self, fedmq_tunnel_request_t *request, fedmq_verb_t verb,
                          size_t bytes)
{
    fedmq_segment_t *body = fedmq_segment_new(bytes);
    memset(body->data, 0, bytes);
    body->bytes = bytes;
    self->header.verb = verb;
    fedmq_segment_write_header(body, &self->header);
    *request = (fedmq_tunnel_request_t){.on_response = ignore_response};
    fedmq_tunnel_table_feed(self->table, request, body->header, FEDMQ_HEADER_BYTES + bytes,
                            self->now_us);
    assert_true(fedmq_tunnel_table_handle_request(self->table, request, self->now_us));
    fedmq_segment_release(&body);
}

/* The reply is FEDMQ_REPLY_NONE if the request was still pending. */
static fedmq_header_t end_request(fedmq_tunnel_request_t *request)
{
    fedmq_packet_t response = {};
    if (request->response)
        fedmq_packet_feed(&response, request->response->header, FEDMQ_HEADER_BYTES, nullptr,
                          nullptr);
    fedmq_segment_release(&response.segment);
    fedmq_tunnel_request_end(request);
    return response.header;
}

static fedmq_header_t send_request(fixture_t *self, fedmq_verb_t verb, size_t bytes)
{
    fedmq_tunnel_request_t request;
    begin_request(self, &request, verb, bytes);
    return end_request(&request);
}

static void advance_clock(fixture_t *self, uint64_t seconds)
{
    self->now_us += seconds * SECOND_US;
    fedmq_tunnel_table_process_events(self->table, self->now_us);
}

static int create_fixture(void **state)
{
    fixture_t *self = *state = calloc(1, sizeof *self);
    struct sockaddr_in local = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    self->listener = socket(AF_INET, SOCK_STREAM, 0);
    if (self->listener < 0)
        return -1;
    assert_int_equal(bind(self->listener, (struct sockaddr *)&local, sizeof local), 0);
    getsockname(self->listener, (struct sockaddr *)&local, &(socklen_t){sizeof local});
    listen(self->listener, 1);
    self->table = fedmq_tunnel_table_new(
        &(fedmq_address_t){.host = "*", .port = ntohs(local.sin_port)}, &(fedmq_error_t){});
    self->now_us = SECOND_US;
    self->header.max_bytes = 100;
    memcpy(self->header.id, send_request(self, FEDMQ_VERB_OPEN, 0).id, sizeof self->header.id);
    self->control =
        accept(self->listener, (struct sockaddr *)&self->peer, &(socklen_t){sizeof self->peer});
    return 0;
}

static int destroy_fixture(void **state)
{
    fixture_t *self = *state;
    fedmq_tunnel_table_destroy(&self->table, self->now_us);
    close(self->control);
    close(self->listener);
    free(self);
    return 0;
}

static void test_closes_unauthenticated_tunnel_after_20_seconds(void **state)
{
    fixture_t *self = *state;
    advance_clock(self, 19);
    fedmq_tunnel_request_t poll;
    begin_request(self, &poll, FEDMQ_VERB_POLL, 0);
    assert_null(poll.response);
    advance_clock(self, 1);
    assert_int_equal(end_request(&poll).reply, FEDMQ_REPLY_GONE);
    assert_int_equal(read(self->control, &(char){}, 1), 0);
}

static void test_only_matching_peer_authenticates_tunnel(void **state)
{
    fixture_t *self = *state;
    struct sockaddr_storage other = self->peer;
    ((struct sockaddr_in *)&other)->sin_addr.s_addr ^= htonl(2);
    assert_false(fedmq_tunnel_table_admit(self->table, &other));
    assert_true(fedmq_tunnel_table_admit(self->table, &self->peer));
    advance_clock(self, 30);
    assert_int_equal(send_request(self, FEDMQ_VERB_SEND, 20000).reply, FEDMQ_REPLY_DONE);
}

static void test_responds_to_idle_poll_before_gateway_timeout(void **state)
{
    fixture_t *self = *state;
    fedmq_tunnel_table_admit(self->table, &self->peer);
    fedmq_tunnel_request_t poll;
    begin_request(self, &poll, FEDMQ_VERB_POLL, 0);
    advance_clock(self, 20);
    fedmq_header_t response = end_request(&poll);
    assert_int_equal(response.reply, FEDMQ_REPLY_AGAIN);
    assert_int_equal(response.held_us, 20 * SECOND_US);
}

static void test_closes_idle_tunnel(void **state)
{
    fixture_t *self = *state;
    fedmq_tunnel_table_admit(self->table, &self->peer);
    advance_clock(self, 59);
    assert_int_equal(send_request(self, FEDMQ_VERB_POLL, 0).reply, FEDMQ_REPLY_NONE);
    advance_clock(self, 60);
    assert_int_equal(send_request(self, FEDMQ_VERB_POLL, 0).reply, FEDMQ_REPLY_GONE);
}

static void assert_max_pending(fixture_t *self, size_t max_count)
{
    fedmq_tunnel_request_t polls[FEDMQ_WINDOW];
    for (size_t i = 0; i < max_count; i++)
        begin_request(self, &polls[i], FEDMQ_VERB_POLL, 0);
    assert_int_equal(send_request(self, FEDMQ_VERB_POLL, 0).reply, FEDMQ_REPLY_BUSY);
    for (size_t i = 0; i < max_count; i++)
        assert_int_equal(end_request(&polls[i]).reply, FEDMQ_REPLY_NONE);
    assert_int_equal(send_request(self, FEDMQ_VERB_POLL, 0).reply, FEDMQ_REPLY_NONE);
}

static void test_limits_pending_requests(void **state)
{
    fixture_t *self = *state;
    assert_max_pending(self, 8);
    fedmq_tunnel_table_admit(self->table, &self->peer);
    assert_max_pending(self, 32);
}

static void test_holds_send_while_window_is_full(void **state)
{
    fixture_t *self = *state;
    fedmq_tunnel_request_t early_request;
    self->header.sequence = FEDMQ_WINDOW - FEDMQ_CONCURRENCY;
    begin_request(self, &early_request, FEDMQ_VERB_SEND, 1);
    assert_null(early_request.response);
    self->header.sequence = 0;
    assert_int_equal(send_request(self, FEDMQ_VERB_SEND, 1).reply, FEDMQ_REPLY_DONE);
    assert_int_equal(end_request(&early_request).acked_sequence, 1);
}

static void test_evicts_unauthenticated_connection_after_30_seconds(void **)
{
    fedmq_connection_limiter_t limiter;
    fedmq_connection_slot_t authenticated = {}, unauthenticated = {};
    fedmq_connection_limiter_init(&limiter, 10);
    fedmq_connection_limiter_add_slot(&limiter, &authenticated, 0);
    fedmq_connection_limiter_add_slot(&limiter, &unauthenticated, 0);
    fedmq_connection_limiter_mark_authenticated(&limiter, &authenticated);
    fedmq_connection_limiter_mark_unauthenticated(&limiter, &unauthenticated, 29 * SECOND_US);
    assert_null(fedmq_connection_limiter_evict(&limiter, 29 * SECOND_US));
    assert_ptr_equal(fedmq_connection_limiter_evict(&limiter, 30 * SECOND_US), &unauthenticated);
    assert_null(fedmq_connection_limiter_evict(&limiter, 30 * SECOND_US));
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, create_fixture, destroy_fixture)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_closes_unauthenticated_tunnel_after_20_seconds),
        TEST(test_only_matching_peer_authenticates_tunnel),
        TEST(test_responds_to_idle_poll_before_gateway_timeout),
        TEST(test_closes_idle_tunnel),
        TEST(test_limits_pending_requests),
        TEST(test_holds_send_while_window_is_full),
        cmocka_unit_test(test_evicts_unauthenticated_connection_after_30_seconds),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
