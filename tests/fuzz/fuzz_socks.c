/* Fuzzes a SOCKS proxy's replies, with and without authentication. */
#include "worker/connection/tcp_forward.h"

#include <assert.h>
#include <netinet/in.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { MAX_BYTES = 4096 };

typedef struct {
    int listener;
    const uint8_t *data;
    size_t bytes;
} proxy_t;

static void *run_proxy(void *argument)
{
    const proxy_t *proxy = argument;
    int client = accept(proxy->listener, nullptr, nullptr);
    assert(client >= 0);
    send(client, proxy->data, proxy->bytes, MSG_NOSIGNAL);
    shutdown(client, SHUT_WR);
    for (char ignored[MAX_BYTES]; read(client, ignored, sizeof ignored) > 0;)
        continue;
    close(client);
    return nullptr;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    static int listener = -1;
    static struct sockaddr_in local_address = {.sin_family = AF_INET};
    if (listener < 0) {
        listener = socket(AF_INET, SOCK_STREAM, 0);
        local_address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
        if (listener < 0 ||
            bind(listener, (struct sockaddr *)&local_address, sizeof local_address) != 0 ||
            listen(listener, 1) != 0)
            abort();
        getsockname(listener, (struct sockaddr *)&local_address,
                    &(socklen_t){sizeof local_address});
    }
    int descriptors[2];
    if (bytes > MAX_BYTES || socketpair(AF_UNIX, SOCK_STREAM, 0, descriptors) != 0)
        return 0;
    char setting[64];
    snprintf(setting, sizeof setting, "%s127.0.0.1:%d", bytes % 2 ? "site:secret@" : "",
             ntohs(local_address.sin_port));
    setenv("FEDMQ_SOCKS_PROXY", setting, 1);
    pthread_t thread;
    proxy_t proxy = {listener, data, bytes};
    pthread_create(&thread, nullptr, run_proxy, &proxy);
    fedmq_error_t err = {};
    atomic_uint_least64_t received_bytes = 0;
    bool is_connected = fedmq_socks_forward(&(fedmq_address_t){.host = "broker", .port = 1},
                                            descriptors[0], -1, &received_bytes, &err);
    assert(is_connected || err.code != FEDMQ_OK);
    pthread_join(thread, nullptr);
    close(descriptors[0]);
    close(descriptors[1]);
    return 0;
}
