#include "cli/xgboost/grpc.h"

#include "common/alloc.h"

#include <arpa/inet.h>
#include <nghttp2/nghttp2.h>
#include <stdio.h>
#include <string.h>

enum {
    PREFIX_BYTES = 5, /* a message's compression flag and length */
    FRAME_BYTES = 1 << 20,
    BATCH_BYTES = 256 << 10,
};

typedef enum { IDLE, RECEIVING, WAITING, RESPONDING } state_t;

typedef struct {
    uint8_t *data;
    size_t count, capacity;
} bytes_t;

struct fedmq_grpc {
    nghttp2_session *session;
    state_t state;
    int32_t stream; /* of the current call; 0 once closed */
    char path[128];
    bytes_t message; /* the request, then the response, each with its prefix */
    size_t sent_bytes;
    bytes_t output;
};

#define HEADER(name, value)                                                                        \
    ((nghttp2_nv){(uint8_t *)(name), (uint8_t *)(value), strlen(name), strlen(value), 0})

static void append_bytes(bytes_t *self, const uint8_t *bytes, size_t count)
{
    self->data = fedmq_grow(self->data, &self->capacity, self->count + count + 1, 1);
    memcpy(self->data + self->count, bytes, count);
    self->count += count;
}

static void reject_stream(fedmq_grpc_t *self, int32_t stream, fedmq_grpc_status_t status,
                          const char *text)
{
    char code[4], escaped[3 * sizeof(fedmq_error_t)] = "", *end = escaped;
    snprintf(code, sizeof code, "%d", (int)status);
    for (; *text && end + sizeof "%FF" <= escaped + sizeof escaped; text++) {
        bool is_plain = *text >= ' ' && *text <= '~' && *text != '%';
        end += sprintf(end, is_plain ? "%c" : "%%%02X", (uint8_t)*text);
    }
    nghttp2_nv headers[] = {HEADER(":status", "200"), HEADER("content-type", "application/grpc"),
                            HEADER("grpc-status", code), HEADER("grpc-message", escaped)};
    nghttp2_submit_response(self->session, stream, headers, FEDMQ_COUNT(headers), nullptr);
}

void fedmq_grpc_reject(fedmq_grpc_t *self, fedmq_grpc_status_t status, const char *text)
{
    if (self->stream)
        reject_stream(self, self->stream, status, text);
    self->stream = 0;
    self->state = IDLE;
}

static int on_begin_headers(nghttp2_session *, const nghttp2_frame *frame, void *user)
{
    fedmq_grpc_t *self = user;
    if (frame->headers.cat != NGHTTP2_HCAT_REQUEST)
        return 0;
    if (self->state != IDLE) {
        reject_stream(self, frame->hd.stream_id, FEDMQ_GRPC_FAILED_PRECONDITION,
                      "a rank makes one call at a time");
        return 0;
    }
    self->state = RECEIVING;
    self->stream = frame->hd.stream_id;
    self->message.count = 0;
    *self->path = '\0';
    return 0;
}

static bool is_receiving(const fedmq_grpc_t *self, int32_t stream)
{
    return self->state == RECEIVING && stream == self->stream;
}

static int on_header(nghttp2_session *, const nghttp2_frame *frame, const uint8_t *name, size_t,
                     const uint8_t *value, size_t, uint8_t, void *user)
{
    fedmq_grpc_t *self = user;
    if (is_receiving(self, frame->hd.stream_id) && strcmp((const char *)name, ":path") == 0)
        snprintf(self->path, sizeof self->path, "%s", (const char *)value);
    return 0;
}

/* Includes the prefix. */
static size_t get_declared_bytes(const bytes_t *message)
{
    uint32_t length = 0;
    if (message->count >= PREFIX_BYTES)
        memcpy(&length, message->data + 1, sizeof length);
    return PREFIX_BYTES + (size_t)ntohl(length);
}

/* Memory grows with the received bytes, never with the declared length. */
static int on_data(nghttp2_session *, uint8_t, int32_t stream, const uint8_t *data, size_t bytes,
                   void *user)
{
    fedmq_grpc_t *self = user;
    if (!is_receiving(self, stream))
        return 0;
    append_bytes(&self->message, data, bytes);
    size_t declared = get_declared_bytes(&self->message);
    if (self->message.data[0] != 0)
        fedmq_grpc_reject(self, FEDMQ_GRPC_UNIMPLEMENTED, "messages must not be compressed");
    else if (declared - PREFIX_BYTES > INT32_MAX)
        fedmq_grpc_reject(self, FEDMQ_GRPC_RESOURCE_EXHAUSTED, "a message must be under 2 GiB");
    else if (self->message.count > declared)
        fedmq_grpc_reject(self, FEDMQ_GRPC_INVALID_ARGUMENT, "a call has one message");
    return 0;
}

static int on_frame(nghttp2_session *, const nghttp2_frame *frame, void *user)
{
    fedmq_grpc_t *self = user;
    if (frame->hd.type > NGHTTP2_HEADERS || !(frame->hd.flags & NGHTTP2_FLAG_END_STREAM) ||
        !is_receiving(self, frame->hd.stream_id))
        return 0;
    if (self->message.count == get_declared_bytes(&self->message))
        self->state = WAITING;
    else
        fedmq_grpc_reject(self, FEDMQ_GRPC_INVALID_ARGUMENT, "the message is truncated");
    return 0;
}

static int on_stream_close(nghttp2_session *, int32_t stream, uint32_t, void *user)
{
    fedmq_grpc_t *self = user;
    if (stream != self->stream)
        return 0;
    self->stream = 0;
    if (self->state != WAITING)
        self->state = IDLE;
    return 0;
}

static ssize_t get_max_frame_bytes(nghttp2_session *, uint8_t, int32_t, int32_t, int32_t,
                                   uint32_t max_frame_bytes, void *)
{
    return FEDMQ_MIN(max_frame_bytes, BATCH_BYTES);
}

fedmq_grpc_t *fedmq_grpc_new(void)
{
    fedmq_grpc_t *self = fedmq_alloc(1, sizeof *self);
    nghttp2_session_callbacks *callbacks;
    if (nghttp2_session_callbacks_new(&callbacks) != 0)
        fedmq_abort_out_of_memory();
    nghttp2_session_callbacks_set_on_begin_headers_callback(callbacks, on_begin_headers);
    nghttp2_session_callbacks_set_on_header_callback(callbacks, on_header);
    nghttp2_session_callbacks_set_on_data_chunk_recv_callback(callbacks, on_data);
    nghttp2_session_callbacks_set_on_frame_recv_callback(callbacks, on_frame);
    nghttp2_session_callbacks_set_on_stream_close_callback(callbacks, on_stream_close);
    nghttp2_session_callbacks_set_data_source_read_length_callback(callbacks, get_max_frame_bytes);
    if (nghttp2_session_server_new(&self->session, callbacks, self) != 0)
        fedmq_abort_out_of_memory();
    nghttp2_session_callbacks_del(callbacks);

    /* The complete request is buffered anyway, so flow control would only add latency. */
    nghttp2_settings_entry settings[] = {
        {NGHTTP2_SETTINGS_MAX_CONCURRENT_STREAMS, 8},
        {NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE, NGHTTP2_MAX_WINDOW_SIZE},
        {NGHTTP2_SETTINGS_MAX_FRAME_SIZE, FRAME_BYTES},
    };
    nghttp2_submit_settings(self->session, 0, settings, FEDMQ_COUNT(settings));
    nghttp2_session_set_local_window_size(self->session, 0, 0, NGHTTP2_MAX_WINDOW_SIZE);
    return self;
}

void fedmq_grpc_destroy(fedmq_grpc_t **self_p)
{
    fedmq_grpc_t *self = FEDMQ_TAKE(self_p);
    if (!self)
        return;
    nghttp2_session_del(self->session);
    free(self->message.data);
    free(self->output.data);
    free(self);
}

bool fedmq_grpc_receive(fedmq_grpc_t *self, const uint8_t *bytes, size_t count)
{
    return nghttp2_session_mem_recv(self->session, bytes, count) >= 0 &&
           nghttp2_session_want_read(self->session);
}

/* nghttp2 returns one frame at a time; batching sends a small response in one packet. */
size_t fedmq_grpc_get_output(fedmq_grpc_t *self, const uint8_t **bytes)
{
    self->output.count = 0;
    const uint8_t *frame;
    for (ssize_t count; self->output.count < BATCH_BYTES &&
                        (count = nghttp2_session_mem_send(self->session, &frame)) > 0;)
        append_bytes(&self->output, frame, (size_t)count);
    *bytes = self->output.data;
    return self->output.count;
}

bool fedmq_grpc_get_call(const fedmq_grpc_t *self, fedmq_grpc_call_t *call)
{
    if (self->state != WAITING)
        return false;
    *call = (fedmq_grpc_call_t){self->path, self->message.data + PREFIX_BYTES,
                                self->message.count - PREFIX_BYTES};
    return true;
}

bool fedmq_grpc_is_cancelled(const fedmq_grpc_t *self)
{
    return self->state == WAITING && !self->stream;
}

static ssize_t read_response(nghttp2_session *session, int32_t stream, uint8_t *frame,
                             size_t capacity, uint32_t *flags, nghttp2_data_source *, void *user)
{
    fedmq_grpc_t *self = user;
    size_t bytes = FEDMQ_MIN(capacity, self->message.count - self->sent_bytes);
    memcpy(frame, self->message.data + self->sent_bytes, bytes);
    self->sent_bytes += bytes;
    if (self->sent_bytes == self->message.count) {
        *flags |= NGHTTP2_DATA_FLAG_EOF | NGHTTP2_DATA_FLAG_NO_END_STREAM;
        nghttp2_nv success = HEADER("grpc-status", "0");
        nghttp2_submit_trailer(session, stream, &success, 1);
    }
    return (ssize_t)bytes;
}

uint8_t *fedmq_grpc_submit_response(fedmq_grpc_t *self, size_t bytes)
{
    bytes_t *message = &self->message;
    message->count = PREFIX_BYTES + bytes;
    message->data = fedmq_grow(message->data, &message->capacity, message->count, 1);
    memcpy(message->data + 1, &(uint32_t){htonl((uint32_t)bytes)}, sizeof(uint32_t));
    self->sent_bytes = 0;
    self->state = self->stream ? RESPONDING : IDLE;
    nghttp2_nv headers[] = {HEADER(":status", "200"), HEADER("content-type", "application/grpc")};
    if (self->stream)
        nghttp2_submit_response(self->session, self->stream, headers, FEDMQ_COUNT(headers),
                                &(nghttp2_data_provider){.read_callback = read_response});
    return message->data + PREFIX_BYTES;
}
