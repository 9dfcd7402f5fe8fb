#include "common/wire/message.h"

#include "common/alloc.h"
#include "common/text.h"

#include <string.h>

enum { ZONE_BYTES = 960 }; /* fits a typical message and malloc's thread cache */

bool fedmq_message_open(fedmq_message_t *self, const void *bytes, size_t count, fedmq_error_t *err)
{
    if (!fedmq_validate_msgpack(bytes, count, err))
        return fedmq_wrap(err, "malformed message");
    *self = (fedmq_message_t){.fields = {.message = self, .object = &self->root, .key = "type"}};
    if (!msgpack_zone_init(&self->zone, ZONE_BYTES))
        fedmq_abort_out_of_memory();
    msgpack_unpack_return result = msgpack_unpack(bytes, count, nullptr, &self->zone, &self->root);
    if (result == MSGPACK_UNPACK_SUCCESS && self->root.type == MSGPACK_OBJECT_MAP)
        self->type = fedmq_get_text(self->fields, "type");
    if (self->type)
        return true;
    fedmq_message_close(self);
    if (result == MSGPACK_UNPACK_NOMEM_ERROR)
        return fedmq_fail(err, FEDMQ_SYSTEM, "out of memory for a message of %zu bytes", count);
    return fedmq_reject(err, "malformed message: the root must be a map with a \"type\"");
}

void fedmq_message_close(fedmq_message_t *self)
{
    msgpack_zone_destroy(&self->zone);
}

bool fedmq_message_check(const fedmq_message_t *self, fedmq_error_t *err)
{
    return !self->expected || fedmq_reject(err, "malformed \"%s\" message: \"%s\" must be %s",
                                           self->type, self->invalid_key, self->expected);
}

void *fedmq_message_alloc(fedmq_message_t *self, size_t count, size_t item_bytes)
{
    /* The zone aligns only to an int. */
    size_t alignment = sizeof(uint64_t), bytes = count * item_bytes;
    char *memory = msgpack_zone_malloc_no_align(&self->zone, bytes + alignment);
    if (!memory)
        fedmq_abort_out_of_memory();
    return memset(memory + -(uintptr_t)memory % alignment, 0, bytes);
}

static void mark_invalid(fedmq_value_t value, const char *expected)
{
    if (!value.message->expected) {
        value.message->invalid_key = value.key;
        value.message->expected = expected;
    }
}

static bool check_type(fedmq_value_t value, msgpack_object_type type, const char *expected)
{
    bool matches = value.object && value.object->type == type;
    if (value.object && !matches)
        mark_invalid(value, expected);
    return matches;
}

static fedmq_value_t get_child(fedmq_value_t parent, const msgpack_object *object)
{
    parent.object = object && object->type != MSGPACK_OBJECT_NIL ? object : nullptr;
    return parent;
}

fedmq_value_t fedmq_get_field(fedmq_value_t map, const char *key)
{
    size_t count = check_type(map, MSGPACK_OBJECT_MAP, "a map") ? map.object->via.map.size : 0;
    size_t length = strlen(key);
    map.key = key;
    for (size_t i = 0; i < count; i++) {
        const msgpack_object_kv *pair = &map.object->via.map.ptr[i];
        if (pair->key.type == MSGPACK_OBJECT_STR && pair->key.via.str.size == length &&
            memcmp(pair->key.via.str.ptr, key, length) == 0)
            return get_child(map, &pair->val);
    }
    return get_child(map, nullptr);
}

size_t fedmq_as_count(fedmq_value_t value)
{
    return check_type(value, MSGPACK_OBJECT_ARRAY, "a list") ? value.object->via.array.size : 0;
}

fedmq_value_t fedmq_get_item(fedmq_value_t list, size_t index)
{
    return get_child(list,
                     index < fedmq_as_count(list) ? &list.object->via.array.ptr[index] : nullptr);
}

uint64_t fedmq_as_uint(fedmq_value_t value)
{
    return check_type(value, MSGPACK_OBJECT_POSITIVE_INTEGER, "a whole number, not negative")
               ? value.object->via.u64
               : 0;
}

double fedmq_as_number(fedmq_value_t value)
{
    switch (value.object ? value.object->type : MSGPACK_OBJECT_NIL) {
    case MSGPACK_OBJECT_POSITIVE_INTEGER:
        return (double)value.object->via.u64;
    case MSGPACK_OBJECT_NEGATIVE_INTEGER:
        return (double)value.object->via.i64;
    case MSGPACK_OBJECT_FLOAT32:
        return value.object->via.f64;
    default:
        return check_type(value, MSGPACK_OBJECT_FLOAT64, "a number") ? value.object->via.f64 : 0;
    }
}

char *fedmq_as_text(fedmq_value_t value)
{
    if (!check_type(value, MSGPACK_OBJECT_STR, "text"))
        return nullptr;
    msgpack_object_str text = value.object->via.str;
    if (!fedmq_text_is_valid(text.ptr, text.size)) {
        mark_invalid(value, "UTF-8 without a NUL");
        return nullptr;
    }
    return memcpy(fedmq_message_alloc(value.message, (size_t)text.size + 1, 1), text.ptr,
                  text.size);
}

static const char *require_text(fedmq_value_t value)
{
    const char *text = fedmq_as_text(value);
    if (!text)
        mark_invalid(value, "text");
    return text ?: "";
}

const char *fedmq_get_required_text(fedmq_value_t map, const char *key)
{
    return require_text(fedmq_get_field(map, key));
}

bool fedmq_get_flag(fedmq_value_t map, const char *key)
{
    fedmq_value_t value = fedmq_get_field(map, key);
    return check_type(value, MSGPACK_OBJECT_BOOLEAN, "true or false") && value.object->via.boolean;
}

unsigned fedmq_get_choice(fedmq_value_t map, const char *key, unsigned max_value)
{
    fedmq_value_t value = fedmq_get_field(map, key);
    uint64_t choice = fedmq_as_uint(value);
    if (choice <= max_value)
        return (unsigned)choice;
    mark_invalid(value, "one of the known choices");
    return 0;
}

const uint8_t *fedmq_get_required_bytes(fedmq_value_t map, const char *key, size_t count)
{
    fedmq_value_t value = fedmq_get_field(map, key);
    if (check_type(value, MSGPACK_OBJECT_BIN, "binary") && value.object->via.bin.size == count)
        return (const uint8_t *)value.object->via.bin.ptr;
    mark_invalid(value, "binary of the right length");
    return nullptr;
}

const char **fedmq_get_texts(fedmq_value_t map, const char *key, size_t *count)
{
    fedmq_value_t list = fedmq_get_field(map, key);
    *count = fedmq_as_count(list);
    const char **texts = fedmq_message_alloc(map.message, *count, sizeof *texts);
    for (size_t i = 0; i < *count; i++)
        texts[i] = require_text(fedmq_get_item(list, i));
    return texts;
}

fedmq_metric_t *fedmq_get_metrics(fedmq_value_t map, const char *key, size_t *count)
{
    fedmq_value_t value = fedmq_get_field(map, key);
    *count = check_type(value, MSGPACK_OBJECT_MAP, "a map") ? value.object->via.map.size : 0;
    bool is_within_limits = *count <= FEDMQ_MAX_METRICS;
    fedmq_metric_t *metrics =
        fedmq_message_alloc(map.message, is_within_limits ? *count : 0, sizeof *metrics);
    for (size_t i = 0; is_within_limits && i < *count; i++) {
        const msgpack_object_kv *pair = &value.object->via.map.ptr[i];
        metrics[i].name = require_text(get_child(value, &pair->key));
        metrics[i].value = fedmq_as_number(get_child(value, &pair->val));
        is_within_limits = strlen(metrics[i].name) <= FEDMQ_MAX_METRIC_NAME_BYTES;
    }
    if (!is_within_limits) {
        mark_invalid(value, "at most 1024 numbers, with names of at most 255 bytes");
        *count = 0;
    }
    return metrics;
}

bool fedmq_get_success(fedmq_value_t map, fedmq_error_t *err)
{
    uint64_t code = fedmq_get_uint(map, "code");
    if (code == FEDMQ_OK)
        return true;
    fedmq_fail(err, code <= FEDMQ_BUDGET_SPENT ? (fedmq_code_t)code : FEDMQ_INVALID, "%s",
               fedmq_get_required_text(map, "text"));
    fedmq_sanitize_text(err->text);
    return false;
}
