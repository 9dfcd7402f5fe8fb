/* Tensors in a message: their descriptions, and their values or the offer to transfer them. */
#pragma once

#include "common/tensor/params.h"
#include "common/wire/message.h"
#include "common/wire/message_builder.h"

/* Values of at most this size are sent in the message itself. */
enum { FEDMQ_INLINE_BYTES = 64 << 10 };

/* Either the inline values, or the id of the transfer that carries them. */
typedef struct {
    const uint8_t *values;
    uint64_t transfer;
    uint64_t window_bytes; /* the sender's maximum bytes in flight */
} fedmq_payload_t;

static inline bool fedmq_is_inline(size_t bytes)
{
    return bytes <= FEDMQ_INLINE_BYTES;
}

void fedmq_put_layout(fedmq_message_builder_t *builder, const fedmq_layout_t *layout);

/* A new reference to the layout in "tensors", or else to `default_layout`, which may be nullptr. */
fedmq_layout_t *fedmq_get_layout(fedmq_value_t map, fedmq_layout_t *default_layout,
                                 fedmq_error_t *err);

/* Writes the values if fedmq_is_inline, and otherwise the transfer offer. */
void fedmq_put_values(fedmq_message_builder_t *builder, const fedmq_buffer_t *values,
                      uint64_t transfer, uint64_t window_bytes);
bool fedmq_get_values(fedmq_value_t map, size_t bytes, fedmq_payload_t *payload,
                      fedmq_error_t *err);

/* Allocates params for `payload`, and copies its values if they are inline. */
fedmq_params_t *fedmq_create_payload_params(const fedmq_payload_t *payload, fedmq_layout_t *layout,
                                            const char *metadata, fedmq_buffer_pool_t *buffer_pool,
                                            fedmq_error_t *err);
