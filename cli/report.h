/* Prints the broker's JSON as lines and tables, with control characters sanitized. */
#pragma once

#include <jansson.h>
#include <stdio.h>

/* The string or the number at `key`, or "" or 0 if there is none. */
const char *fedmq_get_json_text(const json_t *object, const char *key);
double fedmq_get_json_number(const json_t *object, const char *key);

/* Takes ownership of `text`. */
void fedmq_print_line(FILE *stream, char *text);

/* Prints a line on stdout, and escapes the control characters that JSON permits: DEL and U+0080 to
 * U+009F. Returns false and sets errno on a write error. */
bool fedmq_print_json(const char *json);

/* Prints aligned columns on stdout, unless the header is the only row. Takes ownership of `rows`,
 * an array of equally long arrays of strings. */
void fedmq_print_table(json_t *rows, const char *indent);

/* Prints a history entry, and a line for each excluded site. */
void fedmq_print_task(FILE *stream, const char *indent, const json_t *task);

/* A fedmq_history_fn that stores evaluations in the JSON object `evaluations`, if any. */
void fedmq_collect_evaluation(const char *line, void *evaluations);

/* Prints a table with a row per model and site. Takes ownership of `evaluations`. */
void fedmq_print_evaluations(json_t *evaluations);
