/* A set of tensor names as 64-bit hashes, which fits in a message with the largest layout. */
#pragma once

#include "common/tensor/layout.h"
#include "common/wire/message.h"
#include "common/wire/message_builder.h"

/* A zeroed set is empty. The caller clears each set that a function returns. */
typedef struct {
    uint64_t *hashes; /* ascending */
    size_t count;
} fedmq_name_set_t;

fedmq_name_set_t fedmq_name_set_new(const fedmq_layout_t *layout);
fedmq_name_set_t fedmq_name_set_copy(const fedmq_name_set_t *self);
void fedmq_name_set_clear(fedmq_name_set_t *self);
bool fedmq_name_set_contains(const fedmq_name_set_t *self, const char *name);

/* An empty set is omitted. */
void fedmq_put_name_set(fedmq_message_builder_t *builder, const char *key,
                        const fedmq_name_set_t *self);
fedmq_name_set_t fedmq_get_name_set(fedmq_value_t map, const char *key);
