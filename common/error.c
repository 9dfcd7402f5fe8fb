#include "common/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

bool fedmq_fail(fedmq_error_t *err, fedmq_code_t code, const char *format, ...)
{
    /* Formatted into a copy, since an argument may be err->text. */
    fedmq_error_t formatted = {.code = code};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(formatted.text, sizeof formatted.text, format, arguments);
    va_end(arguments);
    *err = formatted;
    return false;
}

static void prepend_context(fedmq_error_t *err, const char *format, va_list arguments)
{
    char context[sizeof err->text];
    vsnprintf(context, sizeof context, format, arguments);
    if (strlen(context) + strlen(": ") + strlen(err->text) < sizeof err->text)
        fedmq_fail(err, err->code, "%s: %s", context, err->text);
}

bool fedmq_fail_errno(fedmq_error_t *err, const char *format, ...)
{
    char cause[128];
    fedmq_fail(err, FEDMQ_SYSTEM, "%s", strerror_r(errno, cause, sizeof cause));
    va_list arguments;
    va_start(arguments, format);
    prepend_context(err, format, arguments);
    va_end(arguments);
    return false;
}

bool fedmq_wrap(fedmq_error_t *err, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    prepend_context(err, format, arguments);
    va_end(arguments);
    return false;
}

const char *fedmq_status_name(fedmq_status_t status)
{
    static const char *const names[] = {
        [FEDMQ_STATUS_OK] = "ok",           [FEDMQ_STATUS_TIMEOUT] = "timeout",
        [FEDMQ_STATUS_ERROR] = "error",     [FEDMQ_STATUS_CANCELLED] = "cancelled",
        [FEDMQ_STATUS_ABORTED] = "aborted", [FEDMQ_STATUS_SITE_LOST] = "site_lost",
    };
    return names[status];
}
