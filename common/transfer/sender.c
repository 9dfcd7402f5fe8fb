#include "common/transfer/sender.h"

#include "common/alloc.h"

#include <sodium.h>
#include <string.h>

fedmq_sender_t fedmq_make_sender(uint64_t transfer, uint64_t total_bytes, uint64_t window_bytes)
{
    return (fedmq_sender_t){.transfer = transfer,
                            .total_bytes = total_bytes,
                            .ready_bytes = total_bytes,
                            .window_bytes = window_bytes};
}

static bool is_boundary(const fedmq_sender_t *self, uint64_t offset)
{
    return offset == self->total_bytes ||
           (offset < self->total_bytes && offset % FEDMQ_TILE_BYTES == 0);
}

static bool apply_credit(fedmq_sender_t *self, fedmq_value_t fields, fedmq_error_t *err)
{
    uint64_t received = fedmq_get_uint(fields, "received");
    uint64_t limit = fedmq_get_uint(fields, "limit");
    uint64_t chunk_bytes = fedmq_get_uint(fields, "chunk");
    if (!fedmq_message_check(fields.message, err))
        return false;
    if (!is_boundary(self, received) || received > self->next.offset || !is_boundary(self, limit))
        return fedmq_reject(err, "invalid credit: \"received\" or \"limit\" is out of range");
    if (limit > received + self->window_bytes)
        return fedmq_reject(err, "invalid credit: \"limit\" exceeds the offered window");
    if (chunk_bytes == 0 || chunk_bytes > FEDMQ_MAX_CHUNK_BYTES || chunk_bytes % FEDMQ_TILE_BYTES)
        return fedmq_reject(err, "\"chunk\" must be a multiple of 64 KiB, up to 1 MiB");
    self->received_bytes = received;
    self->limit = limit;
    self->next.bytes = chunk_bytes;
    return true;
}

bool fedmq_sender_pull(fedmq_sender_t *self, const fedmq_cipher_t *cipher, fedmq_value_t fields,
                       fedmq_error_t *err)
{
    if (self->transfer == 0 || fedmq_get_uint(fields, "transfer") != self->transfer)
        return true;
    const uint8_t *key = fedmq_get_required_bytes(fields, "key", FEDMQ_SECRET_BYTES);
    uint32_t stream = fedmq_get_choice(fields, "stream", UINT32_MAX);
    self->next = (fedmq_chunk_t){.cipher = cipher, .offset = fedmq_get_uint(fields, "received")};
    if (!apply_credit(self, fields, err))
        return false;
    memcpy(self->next.key, key, sizeof self->next.key);
    self->next.stream = stream;
    return true;
}

bool fedmq_sender_credit(fedmq_sender_t *self, fedmq_value_t fields, fedmq_error_t *err)
{
    return self->next.stream == 0 || fedmq_get_uint(fields, "stream") != self->next.stream ||
           apply_credit(self, fields, err);
}

bool fedmq_sender_take_chunk(fedmq_sender_t *self, fedmq_chunk_t *chunk)
{
    uint64_t limit = FEDMQ_MIN(self->limit, self->ready_bytes);
    if (self->next.stream == 0 || self->next.offset >= limit)
        return false;
    *chunk = self->next;
    chunk->bytes = FEDMQ_MIN(chunk->bytes, limit - chunk->offset);
    self->next.offset += chunk->bytes;
    self->next.serial++;
    return true;
}

void fedmq_sender_stop_stream(fedmq_sender_t *self)
{
    sodium_memzero(&self->next, sizeof self->next);
}
