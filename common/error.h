/* Errors with a chain of causes. Each function returns false, to end a `return` statement. */
#pragma once

#include "fedmq_types.h"

#define FEDMQ_PRINTF(format_index) __attribute__((format(printf, format_index, format_index + 1)))

bool fedmq_fail(fedmq_error_t *err, fedmq_code_t code, const char *format, ...) FEDMQ_PRINTF(3);

/* For invalid input. */
#define fedmq_reject(err, ...) fedmq_fail(err, FEDMQ_INVALID, __VA_ARGS__)

/* FEDMQ_SYSTEM, with the text of errno after the message. */
bool fedmq_fail_errno(fedmq_error_t *err, const char *format, ...) FEDMQ_PRINTF(2);

/* For a function that returns a pointer: these evaluate to nullptr. */
#define fedmq_fail_null(...) (fedmq_fail(__VA_ARGS__), nullptr)
#define fedmq_reject_null(...) (fedmq_reject(__VA_ARGS__), nullptr)
#define fedmq_fail_errno_null(...) (fedmq_fail_errno(__VA_ARGS__), nullptr)

/* Prepends context and keeps the code. Omits the context if the text would overflow. */
bool fedmq_wrap(fedmq_error_t *err, const char *format, ...) FEDMQ_PRINTF(2);
