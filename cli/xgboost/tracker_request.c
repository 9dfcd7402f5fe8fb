#include "cli/xgboost/tracker_request.h"

#include "common/alloc.h"
#include "common/text.h"

#include <jansson.h>
#include <string.h>

static bool read_handshake(fedmq_tracker_request_t *self, json_t *json, fedmq_error_t *err)
{
    const char *task_id;
    if (json_unpack(json, "{si si ss}", "rank", &self->rank, "world_size", &self->world_size,
                    "task_id", &task_id) != 0)
        return fedmq_reject(err, "the handshake needs rank, world_size and task_id");
    if (strlen(task_id) > FEDMQ_MAX_TASK_ID_BYTES)
        return fedmq_reject(err, "task_id is longer than %d bytes", FEDMQ_MAX_TASK_ID_BYTES);
    self->task_id = fedmq_strdup(task_id);
    return true;
}

static uint16_t get_port(const json_t *json, const char *key)
{
    json_int_t port = json_integer_value(json_object_get(json, key));
    return port > 0 && port <= UINT16_MAX ? (uint16_t)port : 0;
}

static bool read_command(fedmq_tracker_request_t *self, const json_t *json, fedmq_error_t *err)
{
    json_int_t kind = json_integer_value(json_object_get(json, "cmd"));
    self->port = get_port(json, "port");
    self->error_port = get_port(json, "error_port");
    self->text = fedmq_strdup(json_string_value(json_object_get(json, "msg")));
    if (kind < FEDMQ_TRACKER_REQUEST_START || kind > FEDMQ_TRACKER_REQUEST_PRINT)
        return fedmq_reject(err, "unknown command: cmd=%lld", kind);
    if (kind == FEDMQ_TRACKER_REQUEST_START &&
        (!self->port || !self->error_port || self->world_size != -1))
        return fedmq_reject(err, "a start needs port, error_port and world_size=-1");
    if (kind >= FEDMQ_TRACKER_REQUEST_ERROR && !self->text)
        return fedmq_reject(err, "an error or print command needs msg");
    self->kind = (fedmq_tracker_request_kind_t)kind;
    return true;
}

static bool read_message(fedmq_tracker_request_t *self, const char *bytes, size_t count,
                         fedmq_error_t *err)
{
    /* XGBoost copies text into JSON in any encoding, and an error report must not be lost. */
    FEDMQ_AUTO_FREE char *text = fedmq_format("%.*s", (int)count, bytes);
    if (!fedmq_text_is_valid(text, strlen(text)))
        fedmq_sanitize_text(text);
    json_auto_t *json = json_loads(text, JSON_ALLOW_NUL, nullptr);
    return !json           ? fedmq_reject(err, "the message is not JSON")
           : self->task_id ? read_command(self, json, err)
                           : read_handshake(self, json, err);
}

bool fedmq_tracker_request_read(fedmq_tracker_request_t *self, const void *bytes, size_t count,
                                fedmq_error_t *err)
{
    if (self->kind != FEDMQ_TRACKER_REQUEST_INCOMPLETE || count == 0)
        return true;
    self->unread = fedmq_grow(self->unread, &self->capacity, self->unread_bytes + count, 1);
    memcpy(self->unread + self->unread_bytes, bytes, count);
    self->unread_bytes += count;

    uint32_t prefix;
    while (self->kind == FEDMQ_TRACKER_REQUEST_INCOMPLETE && self->unread_bytes >= sizeof prefix) {
        memcpy(&prefix, self->unread, sizeof prefix);
        if (!self->has_magic && prefix != FEDMQ_TRACKER_MAGIC)
            return fedmq_reject(err, "the peer is not a worker of XGBoost 2.1 or later");
        if (self->has_magic && prefix > FEDMQ_MAX_TRACKER_MESSAGE_BYTES)
            return fedmq_reject(err, "the message is longer than 1 MiB");
        size_t frame_bytes = sizeof prefix + (self->has_magic ? prefix : 0);
        if (self->unread_bytes < frame_bytes)
            break;
        if (self->has_magic && !read_message(self, self->unread + sizeof prefix, prefix, err))
            return false;
        self->has_magic = true;
        self->unread_bytes -= frame_bytes;
        memmove(self->unread, self->unread + frame_bytes, self->unread_bytes);
    }
    return true;
}

void fedmq_tracker_request_clear(fedmq_tracker_request_t *self)
{
    free(self->task_id);
    free(self->text);
    free(self->unread);
    *self = (fedmq_tracker_request_t){};
}
