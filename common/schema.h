/* Reads a JSON object into a struct, by a table of its keys. */
#pragma once

#include "common/error.h"

#include <jansson.h>

/* The JSON type of a key, and the C type of its field. Pointers borrow from the JSON. */
typedef enum {
    FEDMQ_KIND_TEXT,     /* const char * */
    FEDMQ_KIND_TEXTS,    /* fedmq_texts_t: a list, or one text alone */
    FEDMQ_KIND_TEXT_MAP, /* json_t *: an object of texts */
    FEDMQ_KIND_OBJECT,   /* json_t *: an object of anything */
    FEDMQ_KIND_FLAG,     /* bool */
    FEDMQ_KIND_NUMBER,   /* double */
    FEDMQ_KIND_COUNT,    /* uint64_t */
    FEDMQ_KIND_DURATION, /* uint64_t milliseconds: "10m", "1.5s", or a number of seconds */
    FEDMQ_KIND_SIZE,     /* uint64_t bytes: "512MiB", or a number of bytes */
    FEDMQ_KIND_ANY,      /* none: the table's owner reads the value */
} fedmq_kind_t;

typedef struct {
    const char **items; /* the caller frees the array, even if reading failed */
    size_t count;
} fedmq_texts_t;

typedef struct {
    const char *name;
    size_t offset;
    fedmq_kind_t kind;
    unsigned scope;      /* defined by the table's owner: when the key applies */
    double min, max;     /* in the field's unit; a `max` of 0 stands for 2^53 */
    const char *keyword; /* such as "all": an alias for `keyword_value` */
    uint64_t keyword_value;
    bool is_required;
    bool allows_empty; /* FEDMQ_KIND_TEXTS: [] is valid */
} fedmq_key_t;

typedef struct {
    const fedmq_key_t *keys;
    size_t key_count;
    int version; /* the maximum value of the optional key "version" */
} fedmq_schema_t;

/* nullptr if there is no such key. */
const fedmq_key_t *fedmq_schema_find(const fedmq_schema_t *self, const char *name);

/* Converts each scalar to its key's type: "0.5" to a number, or 2024 to text. fedmq_schema_read
 * does this too. */
void fedmq_schema_coerce(const fedmq_schema_t *self, json_t *object);

/* Sets the fields of `target` whose keys are present and not null. Normalizes `object`, so that
 * "10m" equals 600. On failure *invalid_key names the rejected key. */
[[nodiscard]] bool fedmq_schema_read(const fedmq_schema_t *self, json_t *object, void *target,
                                     const char **invalid_key, fedmq_error_t *err);

/* An invalid combination of keys. */
typedef struct {
    const char *key;
    bool is_present;
    const char *message; /* printed after `key` */
} fedmq_conflict_t;

/* Fails with the first conflict whose `is_present` is true. */
bool fedmq_conflicts_check(const fedmq_conflict_t *conflicts, size_t count,
                           const char **invalid_key, fedmq_error_t *err);

/* Rejects more than FEDMQ_MAX_JSON_BYTES. `subject` is a plural noun that begins the error. */
json_t *fedmq_json_parse(const char *text, const char *subject, fedmq_error_t *err);

/* Compact JSON, with 0.05 as "0.05" if that round-trips. The caller frees the result. */
char *fedmq_json_format(const json_t *value);
