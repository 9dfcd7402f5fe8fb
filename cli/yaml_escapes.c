/* Makes libyaml parse every JSON string as JSON defines it. */
#include "cli/yaml_file.h"

#include "common/alloc.h"
#include "common/text.h"

#include <string.h>
#include <yaml.h>

enum {
    UNIT_ESCAPE_BYTES = 6, /* a backslash, 'u' and four digits */
    CHARACTER_ESCAPE_BYTES = 10,
    HIGH_SURROGATE = 0xD800,
    LOW_SURROGATE = 0xDC00,
    SURROGATE_BITS = 10,
};

/* The payload bits of an escaped surrogate in the range that starts at `first`, or -1. */
static long read_surrogate(const char *text, long first)
{
    char digits[5] = "";
    if (strncmp(text, "\\u", 2) == 0)
        memcpy(digits, text + 2, strnlen(text + 2, 4));
    long bits = strtol(digits, nullptr, 16) - first;
    return bits >= 0 && bits < 1 << SURROGATE_BITS ? bits : -1;
}

/* Returns the byte count of the character at `text` if it needs an escape, and otherwise 0. */
static size_t read_unsupported_character(const char *text, long *code_point)
{
    const uint8_t *byte = (const uint8_t *)text;
    long high = read_surrogate(text, HIGH_SURROGATE);
    long low = high >= 0 ? read_surrogate(text + UNIT_ESCAPE_BYTES, LOW_SURROGATE) : -1;
    if (low >= 0) {
        *code_point = 0x10000 + (high << SURROGATE_BITS) + low;
        return 2 * (size_t)UNIT_ESCAPE_BYTES;
    }
    if (byte[0] == 0xC2 && byte[1] >= 0x80 && byte[1] < 0xA0) {
        *code_point = byte[1];
        return 2;
    }
    static const struct {
        const char *utf8;
        long code_point;
    } others[] = {{"\x7F", 0x7F},
                  {"\u2028", 0x2028},
                  {"\u2029", 0x2029},
                  {"\xEF\xBF\xBE", 0xFFFE},
                  {"\xEF\xBF\xBF", 0xFFFF}};
    for (size_t i = 0; i < FEDMQ_COUNT(others); i++) {
        *code_point = others[i].code_point;
        if (strncmp(text, others[i].utf8, strlen(others[i].utf8)) == 0)
            return strlen(others[i].utf8);
    }
    return 0;
}

/* Returns the end of the output. */
static char *rewrite_scalar(const char *text, const char *end, char *output)
{
    while (text < end) {
        long code_point;
        size_t length = read_unsupported_character(text, &code_point);
        if (length > 0) {
            output += snprintf(output, CHARACTER_ESCAPE_BYTES + 1, "\\U%08X", (unsigned)code_point);
        } else {
            length = *text == '\\' ? 2 : 1;
            output = mempcpy(output, text, length);
        }
        text += length;
    }
    return output;
}

/* Returns an ASCII copy with the same tokens and no surrogates: libyaml accepts the copy, and its
 * marks are byte offsets into `text`. */
static char *mask_text(const char *text, size_t bytes)
{
    char *masked = memcpy(fedmq_alloc(bytes + 1, 1), text, bytes);
    for (size_t i = 0; i < bytes; i++) {
        if ((uint8_t)text[i] >= 0x7F)
            masked[i] = 'x';
        else if (strncasecmp(text + i, "\\ud", 3) == 0)
            masked[i + 2] = '0';
    }
    return masked;
}

char *fedmq_yaml_rewrite_escapes(const char *text, size_t *bytes_p)
{
    size_t mark_bytes = strncmp(text, FEDMQ_BYTE_ORDER_MARK, 3) == 0 ? 3 : 0;
    size_t bytes = *bytes_p - mark_bytes, copied_bytes = 0;
    text += mark_bytes;
    FEDMQ_AUTO_FREE char *masked = mask_text(text, bytes);
    char *copy = fedmq_alloc(bytes + 1, CHARACTER_ESCAPE_BYTES), *output = copy;
    yaml_parser_t parser;
    yaml_token_t token;
    if (yaml_parser_initialize(&parser)) {
        yaml_parser_set_input_string(&parser, (const unsigned char *)masked, bytes);
        /* yaml_file.c reports syntax errors and excessive nesting, which is slow to scan. */
        while (parser.flow_level <= 2 * FEDMQ_MAX_NESTING && yaml_parser_scan(&parser, &token) &&
               token.type != YAML_STREAM_END_TOKEN) {
            if (token.type == YAML_SCALAR_TOKEN &&
                token.data.scalar.style == YAML_DOUBLE_QUOTED_SCALAR_STYLE) {
                output =
                    mempcpy(output, text + copied_bytes, token.start_mark.index - copied_bytes);
                copied_bytes = token.end_mark.index;
                output = rewrite_scalar(text + token.start_mark.index, text + copied_bytes, output);
            }
            yaml_token_delete(&token);
        }
        yaml_parser_delete(&parser);
    }
    output = mempcpy(output, text + copied_bytes, bytes - copied_bytes);
    *bytes_p = (size_t)(output - copy);
    return copy;
}
