/* Gateways buffer bodies, so each body is short, and several requests are in flight to fill a link
 * with high latency. Every request is idempotent, and is retried if it fails. */
#include "tunnel/client.h"

#include "common/alloc.h"
#include "common/clock.h"
#include "tunnel/http_request.h"
#include "worker/connection/connect_attempt.h"

#include <sodium.h>
#include <string.h>
#include <sys/socket.h>

enum {
    /* On a slow link few bytes may be in flight: segments start at this size, and concurrency at
     * IDLE_REQUESTS. */
    MIN_SEGMENT_BYTES = 4 << 10,
    /* Concurrent segments arrive together, and heartbeats queue behind them. So a segment is sized
     * to take this long beyond two round trips. */
    SLACK_US = 15000,
    /* A proxy may delay every request, as by a delayed ACK, and smaller segments then lower the
     * throughput. So segments shrink below the soft minimum only if they take this long. */
    SLOW_US = 1000000,
    SOFT_MIN_SEGMENT_BYTES = 128 << 10,
    /* The concurrency while there is little data, since each request needs a connection. */
    IDLE_REQUESTS = 2,
    FIRST_RETRY_MS = 20,
    MAX_RETRY_MS = 1000,
    TIMEOUT_MS = 10000, /* of a request that keeps failing, as while a gateway restarts */
    HELD_MS = 1000,     /* a poll that stays open this long has reached the broker */
    MAX_POLL_MS = 1000,
};

typedef struct {
    fedmq_http_request_t request; /* first, for the cast from CURLINFO_PRIVATE */
    bool is_in_flight;
    uint64_t sent_ms;
    uint64_t retry_ms, failing_since_ms; /* 0 unless it has failed */
    size_t full_bytes;                   /* `segment_bytes` when the request started */
} slot_t;

typedef struct {
    slot_t slots[FEDMQ_CONCURRENCY];
    uint64_t next_sequence;
    size_t segment_bytes;
    size_t max_request_count; /* from 1 to FEDMQ_CONCURRENCY */
} direction_t;

typedef struct {
    const fedmq_address_t *url;
    int socket, stop_fd;
    atomic_uint_least64_t *received_bytes;
    CURLM *multi;
    uint8_t id[FEDMQ_TUNNEL_ID_BYTES];
    enum { OPENING, FORWARDING, CLOSING, CLOSED } state;
    direction_t up, down;
    fedmq_segment_t *unsent;
    fedmq_reorder_buffer_t reorder_buffer;
    uint64_t acked_sequence;    /* the broker has forwarded our segments below this */
    uint64_t end_sequence;      /* the first segment that the broker will never send */
    uint64_t prefetch_sequence; /* polls run at full concurrency up to this segment */
    uint64_t round_trip_us;
    uint64_t deadline_ms; /* set once `stop_fd` is signalled */
    bool has_socket_ended, is_socket_full;
} client_t;

enum { SLOT_COUNT = 2 * FEDMQ_CONCURRENCY };

static slot_t *get_slot(client_t *self, size_t index)
{
    return &(index < FEDMQ_CONCURRENCY ? &self->up : &self->down)->slots[index % FEDMQ_CONCURRENCY];
}

static void send_request(client_t *self, slot_t *slot)
{
    slot->request.header.acked_sequence = self->reorder_buffer.next_sequence;
    fedmq_http_request_prepare(&slot->request);
    curl_multi_add_handle(self->multi, slot->request.curl);
    slot->is_in_flight = true;
    slot->sent_ms = fedmq_get_time_ms();
    slot->retry_ms = 0;
}

static void cancel_request(client_t *self, slot_t *slot)
{
    if (slot->is_in_flight)
        curl_multi_remove_handle(self->multi, slot->request.curl);
    slot->is_in_flight = false;
    slot->retry_ms = 0;
}

/* `direction` must have a free slot. Takes `body`, which may be nullptr. */
static bool start_request(client_t *self, direction_t *direction, fedmq_verb_t verb,
                          uint64_t sequence, fedmq_segment_t *body, fedmq_error_t *err)
{
    slot_t *slot = direction->slots;
    while (slot->request.body)
        slot++;
    fedmq_http_request_t *request = &slot->request;
    bool is_open = request->curl || fedmq_http_request_open(request, self->url, err);
    request->body = body ? body : fedmq_segment_new(0);
    request->header = (fedmq_header_t){
        .verb = verb, .sequence = sequence, .max_bytes = (uint32_t)direction->segment_bytes};
    memcpy(request->header.id, self->id, sizeof self->id);
    slot->full_bytes = direction->segment_bytes;
    if (is_open)
        send_request(self, slot);
    return is_open;
}

typedef struct {
    size_t count, short_count; /* of the slots in use, and of those without a full segment */
} request_counts_t;

static request_counts_t count_requests(const direction_t *direction)
{
    request_counts_t counts = {};
    for (size_t i = 0; i < FEDMQ_CONCURRENCY; i++) {
        const slot_t *slot = &direction->slots[i];
        counts.count += slot->request.body != nullptr;
        counts.short_count += slot->request.body && slot->request.body->bytes < slot->full_bytes;
    }
    return counts;
}

static bool has_full_segment(const client_t *self)
{
    return self->unsent && self->unsent->bytes >= self->up.segment_bytes;
}

static bool start_sends(client_t *self, fedmq_error_t *err)
{
    direction_t *up = &self->up;
    for (;;) {
        if (!self->has_socket_ended)
            self->has_socket_ended =
                !fedmq_segment_fill(&self->unsent, self->socket, up->segment_bytes);
        request_counts_t counts = count_requests(up);
        if (!self->unsent || up->next_sequence >= self->acked_sequence + FEDMQ_WINDOW ||
            counts.count >= up->max_request_count ||
            (!has_full_segment(self) && counts.short_count >= IDLE_REQUESTS))
            return true;
        fedmq_segment_t *body = FEDMQ_TAKE(&self->unsent);
        if (!start_request(self, up, FEDMQ_VERB_SEND, up->next_sequence++, body, err))
            return false;
    }
}

static bool start_polls(client_t *self, fedmq_error_t *err)
{
    direction_t *down = &self->down;
    while (down->next_sequence <
               FEDMQ_MIN(self->reorder_buffer.next_sequence + FEDMQ_WINDOW, self->end_sequence) &&
           count_requests(down).count < down->max_request_count &&
           count_requests(down).count <
               (down->next_sequence < self->prefetch_sequence ? FEDMQ_CONCURRENCY : IDLE_REQUESTS))
        if (!start_request(self, down, FEDMQ_VERB_POLL, down->next_sequence++, nullptr, err))
            return false;
    return true;
}

static void forward_partial_responses(client_t *self)
{
    for (size_t i = 0; i < FEDMQ_CONCURRENCY; i++) {
        slot_t *slot = &self->down.slots[i];
        *self->received_bytes += slot->request.received_bytes;
        slot->request.received_bytes = 0;
        const fedmq_segment_t *prefix = fedmq_http_request_get_prefix(&slot->request);
        if (slot->is_in_flight && prefix)
            fedmq_reorder_buffer_write_prefix(&self->reorder_buffer, slot->request.header.sequence,
                                              prefix, self->socket);
    }
}

static bool forward_bytes(client_t *self, fedmq_error_t *err)
{
    self->is_socket_full = !fedmq_reorder_buffer_flush(&self->reorder_buffer, self->socket);
    forward_partial_responses(self);
    if (self->reorder_buffer.next_sequence >= self->end_sequence) {
        self->state = CLOSED;
        return true;
    }
    if (!start_sends(self, err) || !start_polls(self, err))
        return false;
    if (!self->has_socket_ended || self->unsent || count_requests(&self->up).count > 0)
        return true;
    self->state = CLOSING;
    return start_request(self, &self->up, FEDMQ_VERB_CLOSE, 0, nullptr, err);
}

/* Only a full segment measures the link's capacity. A retried request is ignored, since its
 * `held_us` may be that of the first attempt. */
static void adapt_to_link(client_t *self, direction_t *direction, const slot_t *slot, size_t bytes)
{
    uint64_t transit_us = fedmq_http_request_get_transit_us(&slot->request);
    if (slot->failing_since_ms || transit_us == 0)
        return;
    self->round_trip_us = FEDMQ_MIN(self->round_trip_us, transit_us);
    if (bytes < slot->full_bytes)
        return;
    uint64_t target_us = 2 * self->round_trip_us + SLACK_US;
    direction->max_request_count =
        transit_us > target_us + SLOW_US
            ? (direction->max_request_count + 1) / 2
            : FEDMQ_MIN(direction->max_request_count + 1, FEDMQ_CONCURRENCY);
    uint64_t min_bytes = FEDMQ_MIN(bytes * SLOW_US / transit_us, SOFT_MIN_SEGMENT_BYTES);
    uint64_t fitting_bytes = FEDMQ_MAX(bytes * target_us / transit_us, min_bytes);
    uint64_t next_bytes = (3 * direction->segment_bytes + FEDMQ_MIN(fitting_bytes, 4 * bytes)) / 4;
    direction->segment_bytes =
        FEDMQ_MIN(FEDMQ_MAX(next_bytes, MIN_SEGMENT_BYTES), FEDMQ_MAX_SEGMENT_BYTES);
}

static void on_success(client_t *self, slot_t *slot)
{
    fedmq_http_request_t *request = &slot->request;
    self->acked_sequence = FEDMQ_MAX(self->acked_sequence, request->response.header.acked_sequence);
    if (request->header.verb == FEDMQ_VERB_OPEN) {
        memcpy(self->id, request->response.header.id, sizeof self->id);
        self->round_trip_us = fedmq_http_request_get_transit_us(request);
        self->state = FORWARDING;
    } else if (request->header.verb == FEDMQ_VERB_SEND) {
        adapt_to_link(self, &self->up, slot, request->body->bytes);
    } else if (request->header.verb == FEDMQ_VERB_POLL) {
        adapt_to_link(self, &self->down, slot, request->response.segment->bytes);
        if (request->response.segment->bytes >= slot->full_bytes)
            self->prefetch_sequence = self->down.next_sequence + SLOT_COUNT;
        fedmq_reorder_buffer_put(&self->reorder_buffer, request->header.sequence,
                                 &request->response.segment);
    }
}

static void on_response(client_t *self, slot_t *slot)
{
    fedmq_http_request_t *request = &slot->request;
    fedmq_reply_kind_t reply = request->response.header.reply;
    if (reply == FEDMQ_REPLY_AGAIN) {
        slot->retry_ms = fedmq_get_time_ms() + FIRST_RETRY_MS;
        return;
    }
    if (reply == FEDMQ_REPLY_GONE || request->header.verb == FEDMQ_VERB_CLOSE)
        self->state = CLOSED;
    else if (reply == FEDMQ_REPLY_END)
        self->end_sequence = FEDMQ_MIN(self->end_sequence, request->header.sequence);
    else
        on_success(self, slot);
    fedmq_segment_release(&request->body);
}

/* False if the tunnel must be closed. The caller of the tunnel retries a failed open. */
static bool schedule_retry(client_t *self, slot_t *slot, const fedmq_error_t *failure)
{
    uint64_t now_ms = fedmq_get_time_ms();
    bool was_held =
        slot->request.header.verb == FEDMQ_VERB_POLL && now_ms >= slot->sent_ms + HELD_MS;
    if (!slot->failing_since_ms || was_held) /* a new outage */
        slot->failing_since_ms = now_ms;
    uint64_t failing_ms = now_ms - slot->failing_since_ms;
    slot->retry_ms = now_ms + FEDMQ_MIN(FIRST_RETRY_MS + failing_ms / 2, MAX_RETRY_MS);
    return self->state == FORWARDING && !self->deadline_ms && failure->code == FEDMQ_UNREACHABLE &&
           failing_ms < TIMEOUT_MS;
}

static bool process_responses(client_t *self, fedmq_error_t *err)
{
    for (CURLMsg *message;
         self->state != CLOSED && (message = curl_multi_info_read(self->multi, &(int){0}));) {
        char *private;
        curl_easy_getinfo(message->easy_handle, CURLINFO_PRIVATE, &private);
        slot_t *slot = (void *)private;
        bool is_valid = fedmq_http_request_check(&slot->request, message->data.result, err);
        cancel_request(self, slot);
        if (is_valid) {
            on_response(self, slot);
            slot->failing_since_ms = 0;
        } else if (!schedule_retry(self, slot, err)) {
            return false;
        }
    }
    return true;
}

/* Returns the time of the next retry. */
static uint64_t send_due_retries(client_t *self, uint64_t now_ms)
{
    uint64_t next_ms = now_ms + MAX_POLL_MS;
    for (size_t i = 0; i < SLOT_COUNT; i++) {
        slot_t *slot = get_slot(self, i);
        if (slot->retry_ms > now_ms)
            next_ms = FEDMQ_MIN(next_ms, slot->retry_ms);
        else if (slot->retry_ms)
            send_request(self, slot);
    }
    return next_ms;
}

static void begin_shutdown(client_t *self)
{
    self->deadline_ms = fedmq_get_time_ms() + FEDMQ_GRACEFUL_CLOSE_MS;
    shutdown(self->socket, SHUT_RDWR); /* buffered bytes can still be read */
    if (self->state == OPENING)
        self->state = CLOSED;
}

static short get_socket_events(const client_t *self)
{
    if (self->state != FORWARDING)
        return 0;
    bool needs_input = !self->has_socket_ended && !has_full_segment(self);
    return (short)((needs_input ? CURL_WAIT_POLLIN : 0) |
                   (self->is_socket_full ? CURL_WAIT_POLLOUT : 0));
}

static void wait_for_events(client_t *self)
{
    uint64_t now_ms = fedmq_get_time_ms();
    if (self->deadline_ms && now_ms >= self->deadline_ms) {
        self->state = CLOSED;
        return;
    }
    uint64_t until_ms = send_due_retries(self, now_ms);
    short events = get_socket_events(self);
    struct curl_waitfd watched[] = {{self->deadline_ms ? -1 : self->stop_fd, CURL_WAIT_POLLIN, 0},
                                    {events ? self->socket : -1, events, 0}};
    if (self->deadline_ms)
        until_ms = FEDMQ_MIN(until_ms, self->deadline_ms);
    curl_multi_poll(self->multi, watched, FEDMQ_COUNT(watched), (int)(until_ms - now_ms), nullptr);
    if (watched[0].revents)
        begin_shutdown(self);
}

static bool run_tunnel(client_t *self, fedmq_error_t *err)
{
    if (!self->multi)
        return fedmq_fail(err, FEDMQ_SYSTEM, "cannot start libcurl");
    curl_multi_setopt(self->multi, CURLMOPT_MAXCONNECTS, (long)SLOT_COUNT);
    uint64_t nonce; /* its echo proves that the response is not from a cache */
    randombytes_buf(&nonce, sizeof nonce);
    if (!start_request(self, &self->up, FEDMQ_VERB_OPEN, nonce, nullptr, err))
        return false;
    while (self->state != CLOSED) {
        wait_for_events(self);
        curl_multi_perform(self->multi, &(int){0});
        if (!process_responses(self, err) ||
            (self->state == FORWARDING && !forward_bytes(self, err)))
            return false;
    }
    return true;
}

bool fedmq_tunnel_client_run(const fedmq_address_t *url, int socket, int stop_fd,
                             atomic_uint_least64_t *received_bytes, fedmq_error_t *err)
{
    const direction_t initial = {.segment_bytes = MIN_SEGMENT_BYTES,
                                 .max_request_count = IDLE_REQUESTS};
    auto self = FEDMQ_NEW(client_t, .url = url, .socket = socket, .stop_fd = stop_fd,
                          .multi = fedmq_create_curl_multi(), .received_bytes = received_bytes,
                          .up = initial, .down = initial, .end_sequence = UINT64_MAX);
    bool is_clean_close = run_tunnel(self, err) || self->state == CLOSING;
    fedmq_reorder_buffer_flush(&self->reorder_buffer, socket);
    for (size_t i = 0; i < SLOT_COUNT; i++) {
        cancel_request(self, get_slot(self, i));
        fedmq_http_request_close(&get_slot(self, i)->request);
    }
    curl_multi_cleanup(self->multi);
    fedmq_reorder_buffer_clear(&self->reorder_buffer);
    fedmq_segment_release(&self->unsent);
    free(self);
    return is_clean_close;
}

void fedmq_tunnel_client_install(void)
{
    fedmq_set_url_forwarder(fedmq_tunnel_client_run);
}
