/* Reads a control message: a msgpack map with a "type". docs/protocol.md lists the types.
 *
 * A field that is absent or nil reads as zero, false or nullptr. A field of the wrong type reads
 * the same and marks the message invalid, so read all fields and then call fedmq_message_check
 * once. Results are valid until the message is closed or its input bytes are freed.
 */
#pragma once

#include "common/error.h"

#include <msgpack.h>

enum { FEDMQ_PROTOCOL_VERSION = 1, FEDMQ_MISSED_HEARTBEATS = 6 };

typedef struct fedmq_message fedmq_message_t;

/* A reference to a value in a message. */
typedef struct {
    fedmq_message_t *message;
    const msgpack_object *object; /* nullptr when absent */
    const char *key;              /* the enclosing field, for errors */
} fedmq_value_t;

struct fedmq_message {
    const char *type;
    fedmq_value_t fields;
    /* Private */
    msgpack_zone zone;
    msgpack_object root;
    const char *invalid_key, *expected;
};

/* Call fedmq_message_close only if this succeeds. */
[[nodiscard]] bool fedmq_message_open(fedmq_message_t *self, const void *bytes, size_t count,
                                      fedmq_error_t *err);
void fedmq_message_close(fedmq_message_t *self);
bool fedmq_message_check(const fedmq_message_t *self, fedmq_error_t *err);

/* Zeroed memory that lives as long as the message. */
void *fedmq_message_alloc(fedmq_message_t *self, size_t count, size_t item_bytes);

fedmq_value_t fedmq_get_field(fedmq_value_t map, const char *key);
fedmq_value_t fedmq_get_item(fedmq_value_t list, size_t index);

/* The number of items in a list. */
size_t fedmq_as_count(fedmq_value_t value);
uint64_t fedmq_as_uint(fedmq_value_t value);
double fedmq_as_number(fedmq_value_t value);
/* UTF-8 without a NUL. */
char *fedmq_as_text(fedmq_value_t value);

static inline bool fedmq_has_field(fedmq_value_t map, const char *key)
{
    return fedmq_get_field(map, key).object != nullptr;
}

static inline uint64_t fedmq_get_uint(fedmq_value_t map, const char *key)
{
    return fedmq_as_uint(fedmq_get_field(map, key));
}

static inline double fedmq_get_number(fedmq_value_t map, const char *key)
{
    return fedmq_as_number(fedmq_get_field(map, key));
}

static inline char *fedmq_get_text(fedmq_value_t map, const char *key)
{
    return fedmq_as_text(fedmq_get_field(map, key));
}

bool fedmq_get_flag(fedmq_value_t map, const char *key);

/* As fedmq_get_text, but never nullptr: a missing field marks the message invalid. */
const char *fedmq_get_required_text(fedmq_value_t map, const char *key);

/* An integer from 0 to `max_value`. */
unsigned fedmq_get_choice(fedmq_value_t map, const char *key, unsigned max_value);

/* A binary of exactly `count` bytes. Otherwise nullptr, and the message is marked invalid. */
const uint8_t *fedmq_get_required_bytes(fedmq_value_t map, const char *key, size_t count);

/* A list of texts. */
const char **fedmq_get_texts(fedmq_value_t map, const char *key, size_t *count);

/* A map from names to numbers, within the limits. */
fedmq_metric_t *fedmq_get_metrics(fedmq_value_t map, const char *key, size_t *count);

/* False, with `err` set, if the map carries the "code" and "text" of an error. */
bool fedmq_get_success(fedmq_value_t map, fedmq_error_t *err);

/* True if the bytes are exactly one msgpack value, within the limits on nesting and values. */
bool fedmq_validate_msgpack(const uint8_t *bytes, size_t count, fedmq_error_t *err);
