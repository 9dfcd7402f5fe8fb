/* The test is both the site and the proxy. */
#include "worker/connection/tcp_forward.h"

#include <netinet/in.h>
#include <poll.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <cmocka.h>

enum { SITE, FORWARDER, STOP_FD, DESCRIPTOR_COUNT };
enum { BLOCKED_TIMEOUT_MS = 50 };

static void *run_forwarder(void *argument)
{
    const int *descriptors = argument;
    atomic_uint_least64_t received_bytes = 0;
    fedmq_socks_forward(&(fedmq_address_t){.host = "broker", .port = 1}, descriptors[FORWARDER],
                        descriptors[STOP_FD], &received_bytes, &(fedmq_error_t){});
    return nullptr;
}

static int open_proxy_listener(void)
{
    struct sockaddr_in local_address = {.sin_family = AF_INET,
                                        .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    if (listener < 0 ||
        bind(listener, (struct sockaddr *)&local_address, sizeof local_address) != 0)
        abort();
    getsockname(listener, (struct sockaddr *)&local_address, &(socklen_t){sizeof local_address});
    listen(listener, 1);
    char address[sizeof "127.0.0.1:65535"];
    snprintf(address, sizeof address, "127.0.0.1:%d", ntohs(local_address.sin_port));
    setenv("FEDMQ_SOCKS_PROXY", address, true);
    return listener;
}

static void test_flushes_buffered_bytes_after_stop(void **)
{
    static char bytes[64 << 10];
    int listener = open_proxy_listener(),
        descriptors[DESCRIPTOR_COUNT] = {[STOP_FD] = eventfd(0, 0)};
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, descriptors), 0);
    pthread_t thread;
    pthread_create(&thread, nullptr, run_forwarder, descriptors);
    int proxy = accept(listener, nullptr, nullptr);
    static const uint8_t replies[2 + 10 + 1] = {5, 0, 5,
                                                0, 0, 1}; /* and one byte from the broker */
    assert_int_equal(write(proxy, replies, sizeof replies), sizeof replies);
    assert_int_equal(read(descriptors[SITE], bytes, 1), 1);
    assert_true(read(proxy, bytes, sizeof bytes) > 0);

    ssize_t pending_bytes = 0;
    while (poll(&(struct pollfd){descriptors[SITE], POLLOUT, 0}, 1, BLOCKED_TIMEOUT_MS) == 1)
        pending_bytes += send(descriptors[SITE], bytes, sizeof bytes, MSG_DONTWAIT);
    eventfd_write(descriptors[STOP_FD], 1);
    for (ssize_t count; (count = read(proxy, bytes, sizeof bytes)) > 0;)
        pending_bytes -= count;
    pthread_join(thread, nullptr);
    assert_int_equal(pending_bytes, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_flushes_buffered_bytes_after_stop),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
