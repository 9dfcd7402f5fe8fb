#include "tunnel/tunnel_session.h"

#include "common/alloc.h"

#include <unistd.h>

constexpr uint64_t MAX_HOLD_US = 20'000'000; /* gateways close an idle request after 30 or 60 s */

void fedmq_tunnel_request_respond(fedmq_tunnel_request_t *self, fedmq_reply_kind_t reply,
                                  fedmq_segment_t *segment, uint64_t now_us)
{
    fedmq_header_t header = self->packet.header;
    header.reply = reply;
    header.acked_sequence = self->session ? self->session->reorder_buffer.next_sequence : 0;
    header.held_us = self->waiting_since_us ? (uint32_t)(now_us - self->waiting_since_us) : 0;
    self->response = segment ? segment : fedmq_segment_new(0);
    /* A segment keeps its first header, which another response may be sending. */
    if (!self->response->header[0])
        fedmq_segment_write_header(self->response, &header);
    self->on_response(self->owner);
}

static void detach_request(fedmq_tunnel_request_t *request)
{
    if (!request->session)
        return;
    LIST_REMOVE(request, link);
    request->session->request_count--;
    request->session = nullptr;
}

void fedmq_tunnel_request_end(fedmq_tunnel_request_t *self)
{
    detach_request(self);
    fedmq_segment_release(&self->packet.segment);
    fedmq_segment_release(&self->response);
}

static bool is_in_window(const fedmq_tunnel_session_t *self, const fedmq_header_t *header)
{
    if (header->reply || header->acked_sequence > self->next_sequence)
        return false;
    if (header->verb == FEDMQ_VERB_SEND)
        return header->sequence < self->reorder_buffer.next_sequence + FEDMQ_WINDOW;
    return header->verb == FEDMQ_VERB_POLL &&
           header->sequence <
               FEDMQ_MAX(self->acked_sequence, header->acked_sequence) + FEDMQ_WINDOW &&
           header->max_bytes > 0;
}

bool fedmq_tunnel_session_admit_request(fedmq_tunnel_session_t *self,
                                        fedmq_tunnel_request_t *request, size_t max_requests)
{
    const fedmq_header_t *header = &request->packet.header;
    request->rejection = !is_in_window(self, header)           ? FEDMQ_REPLY_GONE
                         : self->request_count >= max_requests ? FEDMQ_REPLY_BUSY
                                                               : FEDMQ_REPLY_NONE;
    if (request->rejection)
        return false;
    for (; self->acked_sequence < header->acked_sequence; self->acked_sequence++)
        fedmq_segment_release(&self->send_window[self->acked_sequence % FEDMQ_WINDOW]);
    request->session = self;
    LIST_INSERT_HEAD(&self->requests, request, link);
    self->request_count++;
    return true;
}

void fedmq_tunnel_session_handle_request(fedmq_tunnel_session_t *self,
                                         fedmq_tunnel_request_t *request, uint64_t now_us)
{
    request->waiting_since_us = now_us;
    if (request->packet.header.verb == FEDMQ_VERB_SEND)
        fedmq_reorder_buffer_put(&self->reorder_buffer, request->packet.header.sequence,
                                 &request->packet.segment);
    fedmq_tunnel_session_advance(self, now_us);
}

static bool is_pending(const fedmq_tunnel_request_t *request)
{
    return request->waiting_since_us && !request->response;
}

/* A poll implies all earlier polls, which may arrive later. */
static void read_segments(fedmq_tunnel_session_t *self, const fedmq_header_t *poll)
{
    while (!self->has_ended && self->next_sequence <= poll->sequence) {
        fedmq_segment_t **slot = &self->send_window[self->next_sequence % FEDMQ_WINDOW];
        self->has_ended = !fedmq_segment_fill(slot, self->socket,
                                              FEDMQ_MIN(poll->max_bytes, FEDMQ_MAX_SEGMENT_BYTES));
        if (!*slot)
            return;
        self->next_sequence++;
    }
}

static void respond_if_ready(fedmq_tunnel_session_t *self, fedmq_tunnel_request_t *request,
                             uint64_t now_us)
{
    uint64_t sequence = request->packet.header.sequence;
    bool is_poll = request->packet.header.verb == FEDMQ_VERB_POLL;
    /* A send is held only until its response leaves the site capacity for more. */
    if (!is_poll &&
        sequence < self->reorder_buffer.next_sequence + FEDMQ_WINDOW - FEDMQ_CONCURRENCY)
        fedmq_tunnel_request_respond(request, FEDMQ_REPLY_DONE, nullptr, now_us);
    else if (is_poll && sequence >= self->acked_sequence && sequence < self->next_sequence)
        fedmq_tunnel_request_respond(
            request, FEDMQ_REPLY_DONE,
            fedmq_segment_retain(self->send_window[sequence % FEDMQ_WINDOW]), now_us);
    else if (is_poll && sequence >= self->next_sequence && self->has_ended)
        fedmq_tunnel_request_respond(request, FEDMQ_REPLY_END, nullptr, now_us);
    else if ((is_poll && sequence < self->acked_sequence) ||
             now_us >= request->waiting_since_us + MAX_HOLD_US)
        fedmq_tunnel_request_respond(request, FEDMQ_REPLY_AGAIN, nullptr, now_us);
}

void fedmq_tunnel_session_advance(fedmq_tunnel_session_t *self, uint64_t now_us)
{
    fedmq_reorder_buffer_flush(&self->reorder_buffer, self->socket);
    fedmq_tunnel_request_t *request;
    LIST_FOREACH (request, &self->requests, link)
        if (is_pending(request) && request->packet.header.verb == FEDMQ_VERB_POLL)
            read_segments(self, &request->packet.header);
    LIST_FOREACH (request, &self->requests, link)
        if (is_pending(request))
            respond_if_ready(self, request, now_us);
}

void fedmq_tunnel_session_close(fedmq_tunnel_session_t *self, uint64_t now_us)
{
    for (fedmq_tunnel_request_t *request; (request = LIST_FIRST(&self->requests));) {
        detach_request(request);
        request->rejection = FEDMQ_REPLY_GONE;
        fedmq_segment_release(&request->packet.segment);
        if (is_pending(request))
            fedmq_tunnel_request_respond(request, FEDMQ_REPLY_GONE, nullptr, now_us);
    }
    fedmq_reorder_buffer_clear(&self->reorder_buffer);
    for (size_t i = 0; i < FEDMQ_WINDOW; i++)
        fedmq_segment_release(&self->send_window[i]);
    close(self->socket);
}
