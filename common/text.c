#include "common/text.h"

#include <locale.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>

bool fedmq_name_check(const char *name, const char *subject, fedmq_error_t *err)
{
    return (strlen(name) <= FEDMQ_MAX_NAME_BYTES && !strchr("_.-", *name) &&
            fedmq_text_consists_of(name, FEDMQ_NAME_CHARACTERS)) ||
           fedmq_reject_text(err,
                             "%s \"%.80s\" must be 1 to %d letters, digits, '_', '.' or '-', and "
                             "start with a letter or digit",
                             subject, name, FEDMQ_MAX_NAME_BYTES);
}

static locale_t utf8_locale;

static void load_utf8_locale(void)
{
    utf8_locale = newlocale(LC_CTYPE_MASK, "C.UTF-8", (locale_t)0);
}

/* The length of the UTF-8 sequence at `text`, or 0 if it is invalid or NUL. */
static size_t decode_character(const char *text, size_t bytes, wchar_t *character)
{
    *character = (unsigned char)*text;
    if (*character < 0x80)
        return *character != 0;
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_utf8_locale);
    locale_t previous_locale = uselocale(utf8_locale);
    size_t length = mbrtowc(character, text, bytes, &(mbstate_t){});
    uselocale(previous_locale);
    return length <= bytes && *character <= 0x10FFFF ? length : 0;
}

char *fedmq_sanitize_text(char *text)
{
    for (size_t offset = 0, bytes = strlen(text); offset < bytes;) {
        wchar_t character;
        size_t length = decode_character(text + offset, bytes - offset, &character);
        if (length == 0 || character < 0x20 || (character >= 0x7F && character < 0xA0))
            text[offset++] = '?';
        else
            offset += length;
    }
    return text;
}

bool fedmq_reject_text(fedmq_error_t *err, const char *format, ...)
{
    char text[sizeof err->text];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    return fedmq_reject(err, "%s", fedmq_sanitize_text(text));
}

bool fedmq_text_is_valid(const char *text, size_t bytes)
{
    for (size_t offset = 0, length; offset < bytes; offset += length) {
        wchar_t character;
        length = decode_character(text + offset, bytes - offset, &character);
        if (length == 0)
            return false;
    }
    return true;
}

const char *fedmq_get_variable(const char *name)
{
    const char *value = getenv(name);
    return value && *value ? value : nullptr;
}

bool fedmq_text_consists_of(const char *text, const char *characters)
{
    return *text && !text[strspn(text, characters)];
}
