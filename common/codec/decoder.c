#include "common/codec/decoder.h"

#include "common/alloc.h"
#include "common/transfer/chunk.h"

#include <string.h>

struct fedmq_decoder {
    fedmq_encoding_t *encoding;
    size_t tensor_index;
    size_t decoded_bytes, emitted_bytes; /* of values */
    uint8_t *tile;          /* without `output->memory`: the values from `emitted_bytes` on */
    uint8_t *partial_block; /* an encoded block that spans pieces */
    size_t partial_bytes, partial_capacity;
};

fedmq_decoder_t *fedmq_decoder_new(const fedmq_encoding_t *encoding)
{
    return FEDMQ_NEW(fedmq_decoder_t, .encoding = fedmq_encoding_copy(encoding));
}

static void free_scratch(fedmq_decoder_t *self)
{
    free(FEDMQ_TAKE(&self->tile));
    free(FEDMQ_TAKE(&self->partial_block));
}

void fedmq_decoder_destroy(fedmq_decoder_t **self_p)
{
    fedmq_decoder_t *self = FEDMQ_TAKE(self_p);
    if (!self)
        return;
    fedmq_encoding_destroy(&self->encoding);
    free_scratch(self);
    free(self);
}

static uint8_t *get_values(const fedmq_decoder_t *self, const fedmq_decoder_output_t *output,
                           size_t offset)
{
    return output->memory ? output->memory + offset : self->tile + (offset - self->emitted_bytes);
}

/* Consumes at most one block of `piece`, or a tile if the tensor is not encoded, and reduces *bytes
 * to the size consumed. */
static bool decode_next(fedmq_decoder_t *self, const uint8_t *piece, size_t *bytes,
                        const fedmq_decoder_output_t *output, fedmq_error_t *err)
{
    const fedmq_entry_t *entry = &self->encoding->layout->entries[self->tensor_index];
    while (self->decoded_bytes == entry->offset + entry->bytes)
        entry = &self->encoding->layout->entries[++self->tensor_index];
    uint8_t *values = get_values(self, output, self->decoded_bytes);
    if (!fedmq_encoding_is_encoded(self->encoding, self->tensor_index)) {
        size_t end =
            FEDMQ_MIN(entry->offset + entry->bytes, self->emitted_bytes + FEDMQ_TILE_BYTES);
        *bytes = FEDMQ_MIN(*bytes, end - self->decoded_bytes);
        memcpy(values, piece, *bytes);
        self->decoded_bytes += *bytes;
        return true;
    }
    const fedmq_codec_t *codec = self->encoding->codec;
    auto block = fedmq_get_codec_block(codec, entry, self->decoded_bytes, output->base);
    size_t encoded_bytes = codec->get_max_encoded_bytes(&block);
    *bytes = FEDMQ_MIN(*bytes, encoded_bytes - self->partial_bytes);
    if (*bytes < encoded_bytes) {
        self->partial_block =
            fedmq_grow(self->partial_block, &self->partial_capacity, encoded_bytes, 1);
        memcpy(self->partial_block + self->partial_bytes, piece, *bytes);
        self->partial_bytes = (self->partial_bytes + *bytes) % encoded_bytes;
        if (self->partial_bytes > 0)
            return true;
        piece = self->partial_block;
    }
    self->decoded_bytes += block.value_count * fedmq_dtype_bytes(block.dtype);
    return codec->decode(&block, piece, encoded_bytes, values, err) ||
           fedmq_add_tensor_context(entry->name, err);
}

static bool emit_tiles(fedmq_decoder_t *self, const fedmq_decoder_output_t *output,
                       fedmq_error_t *err)
{
    size_t total_bytes = self->encoding->layout->bytes;
    while (self->emitted_bytes < total_bytes) {
        size_t offset = self->emitted_bytes;
        size_t bytes = FEDMQ_MIN(total_bytes - offset, FEDMQ_TILE_BYTES);
        if (self->decoded_bytes < offset + bytes)
            return true;
        if (!output->take(output->sink, offset, get_values(self, output, offset), bytes, err))
            return false;
        self->emitted_bytes += bytes;
        if (!output->memory)
            memmove(self->tile, self->tile + bytes, self->decoded_bytes - self->emitted_bytes);
    }
    free_scratch(self); /* the update may wait a long time for its fold */
    return true;
}

bool fedmq_decoder_feed(fedmq_decoder_t *self, const uint8_t *piece, size_t bytes,
                        const fedmq_decoder_output_t *output, fedmq_error_t *err)
{
    if (!output->memory && !self->tile)
        self->tile =
            fedmq_alloc_uninitialized(FEDMQ_TILE_BYTES + FEDMQ_CODEC_BLOCK_VALUES * sizeof(double));
    for (size_t offset = 0, used_bytes; offset < bytes; offset += used_bytes) {
        used_bytes = bytes - offset;
        if (!decode_next(self, piece + offset, &used_bytes, output, err) ||
            !emit_tiles(self, output, err))
            return false;
    }
    return true;
}
