/* Writes a control message. A nullptr key appends an item to the open list. Zero, false and nullptr
 * fields are omitted, since a missing field reads as those values. */
#pragma once

#include "common/error.h"

#include <msgpack.h>

enum { FEDMQ_MAX_BUILDER_DEPTH = 6 };

typedef struct {
    msgpack_sbuffer bytes;
    /* Private */
    struct {
        size_t header_offset;
        uint32_t count;
    } open[FEDMQ_MAX_BUILDER_DEPTH];
    size_t depth;
} fedmq_message_builder_t;

fedmq_message_builder_t fedmq_begin_message(const char *type);

/* Ends the message. The caller frees `bytes.data`. */
void fedmq_finish_message(fedmq_message_builder_t *self);

void fedmq_put_uint(fedmq_message_builder_t *self, const char *key, uint64_t value);
void fedmq_put_number(fedmq_message_builder_t *self, const char *key, double value);
void fedmq_put_flag(fedmq_message_builder_t *self, const char *key, bool value);
void fedmq_put_text(fedmq_message_builder_t *self, const char *key, const char *text);
void fedmq_put_bytes(fedmq_message_builder_t *self, const char *key, const void *bytes,
                     size_t count);
void fedmq_put_texts(fedmq_message_builder_t *self, const char *key, const char *const *texts,
                     size_t count);
void fedmq_put_metrics(fedmq_message_builder_t *self, const char *key,
                       const fedmq_metric_t *metrics, size_t count);

/* "code" and "text", if `err` is not nullptr. */
void fedmq_put_error(fedmq_message_builder_t *self, const fedmq_error_t *err);

/* Each container stays open until fedmq_put_end. */
void fedmq_put_map(fedmq_message_builder_t *self, const char *key);
void fedmq_put_list(fedmq_message_builder_t *self, const char *key);
void fedmq_put_end(fedmq_message_builder_t *self);
