/* Validation of names, and sanitization of untrusted text. */
#pragma once

#include "common/error.h"
#include "common/limits.h"

#define FEDMQ_BYTE_ORDER_MARK "\xEF\xBB\xBF" /* which an editor on Windows may add */
#define FEDMQ_DIGITS "0123456789"
#define FEDMQ_NAME_CHARACTERS                                                                      \
    "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz" FEDMQ_DIGITS "._-"

/* Holds the name of a site, a job, a task or a saved model. */
typedef char fedmq_name_t[FEDMQ_MAX_NAME_BYTES + 1];

/* True for [A-Za-z0-9][A-Za-z0-9_.-]{0,62}. `subject` begins the error, as in "job name". */
bool fedmq_name_check(const char *name, const char *subject, fedmq_error_t *err);

/* Replaces control characters and bytes that are not UTF-8 with '?', so that the text is safe in
 * a log line, on a terminal and in JSON. Returns `text`. */
char *fedmq_sanitize_text(char *text);

/* As fedmq_reject, with a sanitized message, which may therefore quote untrusted text. */
bool fedmq_reject_text(fedmq_error_t *err, const char *format, ...) FEDMQ_PRINTF(2);

/* True if the bytes are UTF-8 without a NUL. */
bool fedmq_text_is_valid(const char *text, size_t bytes);

/* The environment variable's value, or nullptr if it is unset or empty. */
const char *fedmq_get_variable(const char *name);

/* False for an empty text. */
bool fedmq_text_consists_of(const char *text, const char *characters);
