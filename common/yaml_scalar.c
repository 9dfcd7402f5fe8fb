/* The rules are those of YAML 1.2, under which 1e-5 is a number, plus what people who know PyYAML
 * expect: yes, no, on and off are booleans, and digits may be grouped with '_'. */
#include "common/yaml_scalar.h"

#include "common/alloc.h"
#include "common/text.h"

#include <errno.h>
#include <math.h>
#include <string.h>

static bool matches_any(const char *text, const char *const *words)
{
    while (*words && strcasecmp(text, *words) != 0)
        words++;
    return *words != nullptr;
}

#define MATCHES_ANY(text, ...) matches_any(text, (const char *const[]){__VA_ARGS__, nullptr})

bool fedmq_yaml_scalar_is_null(const char *text)
{
    return MATCHES_ANY(text, "", "~", "null");
}

/* False if `text` is not a number. Otherwise sets *number, to nullptr if it is out of range. */
static bool parse_number(const char *text, json_t **number)
{
    const char *digits = text + (*text == '-' || *text == '+');
    *number = nullptr;
    /* "Infinity" and "NaN" are the spellings of Python's json.dumps. */
    if (MATCHES_ANY(digits, ".inf", ".nan") || strcmp(digits, "Infinity") == 0 ||
        strcmp(text, "NaN") == 0)
        return true;
    bool is_hex = strncmp(digits, "0x", 2) == 0;
    if (!strspn(digits, FEDMQ_DIGITS ".") ||
        (!is_hex && digits[strspn(digits, FEDMQ_DIGITS "_.eE+-")]))
        return false;
    FEDMQ_AUTO_FREE char *ungrouped = fedmq_alloc(strlen(text) + 1, 1);
    char *end = ungrouped;
    for (; *text; text++)
        if (*text != '_')
            *end++ = *text;
    errno = 0;
    long long integer = strtoll(ungrouped, &end, is_hex ? 16 : 10);
    if (!*end) {
        *number = errno ? nullptr : json_integer(integer);
    } else if (!is_hex) {
        double real = strtod(ungrouped, &end);
        *number = *end || isinf(real) ? nullptr : json_real(real);
    }
    return !*end;
}

json_t *fedmq_yaml_scalar_parse(const char *text, fedmq_error_t *err)
{
    if (fedmq_yaml_scalar_is_null(text))
        return json_null();
    if (MATCHES_ANY(text, "true", "yes", "on"))
        return json_true();
    if (MATCHES_ANY(text, "false", "no", "off"))
        return json_false();
    json_t *number;
    if (!parse_number(text, &number))
        return json_string(text);
    if (!number)
        fedmq_reject(err, "%.80s is not a finite 64-bit number; put it in quotes if it is text",
                     text);
    return number;
}
