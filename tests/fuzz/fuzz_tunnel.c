/* Fuzzes a tunnel to an echo server with reordered and split requests. An input is a sequence of
 * steps: a byte that selects a request and an action, a length, and that many bytes of body. */
#include "common/alloc.h"
#include "tunnel/tunnel_session.h"

#include <assert.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum { REQUEST_COUNT = 8, STEP_US = 3000000 };
enum { FEED, FEED_AND_HANDLE, END, ECHO };

typedef struct {
    fedmq_tunnel_request_t request;
    fedmq_tunnel_session_t *session;
    bool is_handled;
} client_t;

/* The site's end must accept every response. */
static void check_response(void *owner)
{
    const fedmq_tunnel_request_t *request = &((client_t *)owner)->request;
    fedmq_packet_t response = {};
    fedmq_packet_feed(&response, request->response->header,
                      FEDMQ_HEADER_BYTES + request->response->bytes, nullptr, nullptr);
    assert(response.state == FEDMQ_PACKET_COMPLETE && response.header.reply &&
           response.header.verb == request->packet.header.verb &&
           response.header.sequence == request->packet.header.sequence);
    fedmq_segment_release(&response.segment);
}

static bool admit_request(void *user)
{
    client_t *client = user;
    return fedmq_tunnel_session_admit_request(client->session, &client->request, REQUEST_COUNT - 1);
}

static void reset_client(client_t *client, fedmq_tunnel_session_t *session)
{
    fedmq_tunnel_request_end(&client->request);
    *client = (client_t){{.on_response = check_response, .owner = client}, .session = session};
}

static void echo_bytes(int socket)
{
    char bytes[4096];
    ssize_t count = recv(socket, bytes, sizeof bytes, MSG_DONTWAIT);
    if (count > 0)
        send(socket, bytes, (size_t)count, MSG_DONTWAIT | MSG_NOSIGNAL);
    else
        shutdown(socket, SHUT_RDWR);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    int descriptors[2];
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, descriptors) != 0)
        abort();
    fedmq_tunnel_session_t session = {.socket = descriptors[0]};
    client_t clients[REQUEST_COUNT] = {};
    for (size_t i = 0; i < REQUEST_COUNT; i++)
        reset_client(&clients[i], &session);
    uint64_t now_us = STEP_US;
    for (size_t offset = 0; offset + 2 <= bytes; now_us += STEP_US) {
        client_t *client = &clients[data[offset] % REQUEST_COUNT];
        int step = data[offset] / REQUEST_COUNT % 4;
        size_t count = FEDMQ_MIN(data[offset + 1], bytes - offset - 2);
        if (step == END || (step != ECHO && client->is_handled))
            reset_client(client, &session);
        if (step == ECHO)
            echo_bytes(descriptors[1]);
        else
            fedmq_packet_feed(&client->request.packet, data + offset + 2, count, admit_request,
                              client);
        if (step == FEED_AND_HANDLE && client->request.session &&
            client->request.packet.state == FEDMQ_PACKET_COMPLETE) {
            client->is_handled = true;
            fedmq_tunnel_session_handle_request(&session, &client->request, now_us);
        }
        fedmq_tunnel_session_advance(&session, now_us);
        assert(session.acked_sequence <= session.next_sequence &&
               session.next_sequence <= session.acked_sequence + FEDMQ_WINDOW);
        offset += 2 + count;
    }
    fedmq_tunnel_session_close(&session, now_us);
    for (size_t i = 0; i < REQUEST_COUNT; i++)
        fedmq_tunnel_request_end(&clients[i].request);
    close(descriptors[1]);
    return 0;
}
