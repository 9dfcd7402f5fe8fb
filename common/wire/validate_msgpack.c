/* msgpack-c allocates by the counts that a message declares, so five bytes can cost it gigabytes.
 * This validation allocates nothing, and runs before unpacking. */
#include "common/wire/message.h"

#include "common/limits.h"

/* What follows a format byte: a length, then either bytes or values in proportion to it. */
typedef struct {
    uint8_t length_bytes;
    uint8_t fixed_bytes;
    uint8_t values_per_item;
} format_t;

enum { FIRST_LONG_FORMAT = 0xC0, FIRST_NEGATIVE_INT = 0xE0 };

static const format_t long_formats[FIRST_NEGATIVE_INT - FIRST_LONG_FORMAT] = {
    {0, 0, 0}, {0, 0, 0}, {0, 0, 0}, {0, 0, 0},             /* nil, unused, false, true */
    {1, 0, 0}, {2, 0, 0}, {4, 0, 0},                        /* bin */
    {1, 1, 0}, {2, 1, 0}, {4, 1, 0},                        /* ext */
    {0, 4, 0}, {0, 8, 0},                                   /* float */
    {0, 1, 0}, {0, 2, 0}, {0, 4, 0}, {0, 8, 0},             /* uint */
    {0, 1, 0}, {0, 2, 0}, {0, 4, 0}, {0, 8, 0},             /* int */
    {0, 2, 0}, {0, 3, 0}, {0, 5, 0}, {0, 9, 0}, {0, 17, 0}, /* fixext */
    {1, 0, 0}, {2, 0, 0}, {4, 0, 0},                        /* str */
    {2, 0, 1}, {4, 0, 1},                                   /* array */
    {2, 0, 2}, {4, 0, 2},                                   /* map */
};

/* Skips one value's own bytes, and counts its children. False if the input is truncated. */
static bool skip_value(const uint8_t **cursor, const uint8_t *end, uint64_t *child_count)
{
    if (*cursor == end)
        return false;
    uint8_t format_byte = *(*cursor)++;
    format_t format = {};
    uint64_t length = 0;
    if (format_byte >= FIRST_LONG_FORMAT && format_byte < FIRST_NEGATIVE_INT) {
        format = long_formats[format_byte - FIRST_LONG_FORMAT];
    } else if (format_byte >= 0xA0 && format_byte < FIRST_LONG_FORMAT) {
        length = format_byte & 0x1F;
    } else if (format_byte >= 0x80 && format_byte < 0xA0) {
        length = format_byte & 0x0F;
        format.values_per_item = format_byte < 0x90 ? 2 : 1;
    }
    if (end - *cursor < format.length_bytes)
        return false;
    for (int i = 0; i < format.length_bytes; i++)
        length = length << 8 | *(*cursor)++;
    *child_count = length * format.values_per_item;
    uint64_t own_bytes = format.values_per_item ? 0 : length + format.fixed_bytes;
    if (own_bytes > (uint64_t)(end - *cursor))
        return false;
    *cursor += own_bytes;
    return true;
}

bool fedmq_validate_msgpack(const uint8_t *bytes, size_t count, fedmq_error_t *err)
{
    const uint8_t *cursor = bytes, *end = bytes + count;
    uint64_t remaining_counts[FEDMQ_MAX_NESTING + 1] = {1};
    uint64_t declared_count = 0;
    for (size_t depth = 0; depth > 0 || remaining_counts[0] > 0;) {
        if (remaining_counts[depth] == 0) {
            depth--;
            continue;
        }
        remaining_counts[depth]--;
        uint64_t child_count;
        if (!skip_value(&cursor, end, &child_count))
            return fedmq_reject(err, "the msgpack is truncated");
        declared_count += child_count;
        if (declared_count > FEDMQ_MAX_MESSAGE_VALUES)
            return fedmq_reject(err, "the msgpack has more than %d values",
                                FEDMQ_MAX_MESSAGE_VALUES);
        if (child_count > 0 && depth == FEDMQ_MAX_NESTING)
            return fedmq_reject(err, "the msgpack is nested more than %d deep", FEDMQ_MAX_NESTING);
        if (child_count > 0)
            remaining_counts[++depth] = child_count;
    }
    return cursor == end || fedmq_reject(err, "trailing bytes follow the msgpack");
}
