/* A YAML file of settings, as JSON, with the line of each top-level key for errors. */
#pragma once

#include "common/schema.h"

typedef struct {
    const char *path;
    json_t *root;  /* an object */
    json_t *lines; /* private */
} fedmq_yaml_file_t;

/* `schema` only determines scalar types: `name: 2024` is text, and `rounds: "3"` is a number.
 * Borrows `path`. Close `self` even on failure. */
bool fedmq_yaml_file_load(fedmq_yaml_file_t *self, const char *path, const fedmq_schema_t *schema,
                          fedmq_error_t *err);
void fedmq_yaml_file_close(fedmq_yaml_file_t *self);

/* Prepends the path, and the line number of `key` if known, to the error. Returns false. */
bool fedmq_yaml_file_add_context(const fedmq_yaml_file_t *self, const char *key,
                                 fedmq_error_t *err);

/* Returns a copy of the NUL-terminated `text` with the same lines. In double-quoted scalars, each
 * surrogate pair becomes one escape, and characters that libyaml rejects or treats as line breaks
 * are escaped. Updates *bytes_p. The caller frees the copy. */
char *fedmq_yaml_rewrite_escapes(const char *text, size_t *bytes_p);
