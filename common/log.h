/* The stderr log of the broker and the command; libfedmq does not use it. Thread-safe. */
#pragma once

#include "common/error.h"

/* Writes one line with a timestamp. Control characters become '?'. */
void fedmq_log(fedmq_level_t level, const char *format, ...) FEDMQ_PRINTF(2);

/* For events that a peer can trigger repeatedly: at most 10 lines per second for each
 * `format` and thread. */
void fedmq_log_rate_limited(fedmq_level_t level, const char *format, ...) FEDMQ_PRINTF(2);

/* Formats lines as objects with "time", "level" and "message". Call before threads start. */
void fedmq_log_use_json(void);
bool fedmq_log_is_json(void);
