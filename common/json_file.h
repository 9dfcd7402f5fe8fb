/* Reads a stored JSON file, and distinguishes a read error from invalid content. */
#pragma once

#include "common/error.h"

#include <jansson.h>

/* The caller releases the result. Fails with FEDMQ_NOT_FOUND if the file does not exist,
 * FEDMQ_INVALID for invalid JSON, and FEDMQ_SYSTEM if a read error leaves the content unknown. */
json_t *fedmq_load_json_file(const char *path, fedmq_error_t *err);
