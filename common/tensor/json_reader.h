/* Reads a large JSON object one member at a time. Jansson's tree can be 75 times the size of the
 * document, so each key and value is parsed separately, within a limit. */
#pragma once

#include "common/error.h"

#include <jansson.h>

typedef struct {
    const char *text;
    size_t bytes;
    size_t offset;
} fedmq_json_reader_t;

/* Consumes the member's value, with fedmq_json_reader_read_value or
 * fedmq_json_reader_visit_members. */
typedef bool fedmq_json_member_fn(fedmq_json_reader_t *reader, const char *key, void *context,
                                  fedmq_error_t *err);

/* Visits each member of the next object, until `visit` fails. */
bool fedmq_json_reader_visit_members(fedmq_json_reader_t *self, fedmq_json_member_fn *visit,
                                     void *context, fedmq_error_t *err);

/* Reads the next value, of at most `max_bytes`. The caller releases the result. */
json_t *fedmq_json_reader_read_value(fedmq_json_reader_t *self, size_t max_bytes,
                                     fedmq_error_t *err);

/* Fails unless only white space is left. */
bool fedmq_json_reader_expect_end(fedmq_json_reader_t *self, fedmq_error_t *err);
