/* Resolves the type of an unquoted YAML scalar, which libyaml leaves to its caller. */
#pragma once

#include "common/error.h"

#include <jansson.h>

/* A JSON null, boolean, number or string. Fails for a number that JSON cannot represent. */
json_t *fedmq_yaml_scalar_parse(const char *text, fedmq_error_t *err);

bool fedmq_yaml_scalar_is_null(const char *text);
