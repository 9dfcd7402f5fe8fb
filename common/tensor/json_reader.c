#include "common/tensor/json_reader.h"

#include "common/alloc.h"
#include "common/limits.h"

#include <string.h>

/* An escape such as \u0001 takes six bytes for one. */
enum { MAX_KEY_BYTES = 6 * FEDMQ_MAX_TENSOR_NAME_BYTES + 2 };

static void skip_space(fedmq_json_reader_t *self)
{
    while (self->offset < self->bytes && self->text[self->offset] &&
           strchr(" \t\r\n", self->text[self->offset]))
        self->offset++;
}

static bool consume_character(fedmq_json_reader_t *self, char punctuation)
{
    skip_space(self);
    bool is_present = self->offset < self->bytes && self->text[self->offset] == punctuation;
    self->offset += is_present;
    return is_present;
}

static bool fail_expected(const fedmq_json_reader_t *self, const char *token, fedmq_error_t *err)
{
    return fedmq_reject(err, "bad JSON at byte %zu: %s expected", self->offset, token);
}

json_t *fedmq_json_reader_read_value(fedmq_json_reader_t *self, size_t max_bytes,
                                     fedmq_error_t *err)
{
    skip_space(self);
    size_t remaining_bytes = self->bytes - self->offset;
    json_error_t parse_error;
    json_t *value = json_loadb(self->text + self->offset, FEDMQ_MIN(remaining_bytes, max_bytes),
                               JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK | JSON_REJECT_DUPLICATES |
                                   JSON_ALLOW_NUL,
                               &parse_error);
    if (value)
        self->offset += (size_t)parse_error.position;
    else if (remaining_bytes > max_bytes && (size_t)parse_error.position >= max_bytes)
        fedmq_reject(err, "the JSON at byte %zu is past the limit of %zu bytes", self->offset,
                     max_bytes);
    else
        fedmq_reject(err, "bad JSON at byte %zu: %s", self->offset + (size_t)parse_error.position,
                     parse_error.text);
    return value;
}

static bool visit_member(fedmq_json_reader_t *self, fedmq_json_member_fn *visit, void *context,
                         fedmq_error_t *err)
{
    json_auto_t *key = fedmq_json_reader_read_value(self, MAX_KEY_BYTES, err);
    if (!key)
        return false;
    const char *text = json_string_value(key);
    if (!text || strlen(text) != json_string_length(key))
        return fail_expected(self, "a name without NUL", err);
    return consume_character(self, ':') ? visit(self, text, context, err)
                                        : fail_expected(self, "':'", err);
}

bool fedmq_json_reader_visit_members(fedmq_json_reader_t *self, fedmq_json_member_fn *visit,
                                     void *context, fedmq_error_t *err)
{
    if (!consume_character(self, '{'))
        return fail_expected(self, "'{'", err);
    if (consume_character(self, '}'))
        return true;
    do {
        if (!visit_member(self, visit, context, err))
            return false;
    } while (consume_character(self, ','));
    return consume_character(self, '}') || fail_expected(self, "',' or '}'", err);
}

bool fedmq_json_reader_expect_end(fedmq_json_reader_t *self, fedmq_error_t *err)
{
    skip_space(self);
    return self->offset == self->bytes || fail_expected(self, "the end", err);
}
