/* An append-only JSON Lines file. Each entry has the format version and the time. */
#pragma once

#include "common/error.h"

#include <jansson.h>

/* Returns the descriptor, or -1. A new file gets mode 0600. */
int fedmq_jsonl_log_open(const char *path, fedmq_error_t *err);

/* Takes the reference to `fields`, an object. Uses one write, so processes can share the file. */
bool fedmq_jsonl_log_append(int fd, json_t *fields, fedmq_error_t *err);
