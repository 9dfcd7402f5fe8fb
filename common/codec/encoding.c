#include "common/codec/encoding.h"

#include "common/alloc.h"
#include "common/reduce/format.h"

static size_t get_bitmap_bytes(const fedmq_layout_t *layout)
{
    return (layout->count + 7) / 8;
}

static bool has_bit(const uint8_t *bitmap, size_t index)
{
    return bitmap[index / 8] >> index % 8 & 1;
}

size_t fedmq_count_floats(const fedmq_entry_t *entry)
{
    fedmq_format_t format = fedmq_get_format(entry->dtype);
    return format.exponent ? entry->bytes / format.bytes : 0;
}

fedmq_codec_block_t fedmq_get_codec_block(const fedmq_codec_t *codec, const fedmq_entry_t *entry,
                                          size_t offset, const uint8_t *base)
{
    size_t count = (entry->offset + entry->bytes - offset) / fedmq_dtype_bytes(entry->dtype);
    return (fedmq_codec_block_t){codec, entry->dtype, FEDMQ_MIN(count, FEDMQ_CODEC_BLOCK_VALUES),
                                 base ? base + offset : nullptr};
}

static size_t get_saved_bytes(const fedmq_codec_t *codec, const fedmq_entry_t *entry)
{
    size_t count = fedmq_count_floats(entry);
    if (count == 0)
        return 0;
    fedmq_codec_block_t full = fedmq_get_codec_block(codec, entry, entry->offset, nullptr),
                        last = full;
    last.value_count = (count - 1) % FEDMQ_CODEC_BLOCK_VALUES + 1;
    size_t encoded_bytes =
        (count - 1) / FEDMQ_CODEC_BLOCK_VALUES * codec->get_max_encoded_bytes(&full) +
        codec->get_max_encoded_bytes(&last);
    return entry->bytes - FEDMQ_MIN(encoded_bytes, entry->bytes);
}

fedmq_encoding_t *fedmq_encoding_new(const fedmq_codec_t *codec, fedmq_layout_t *layout)
{
    fedmq_encoding_t *self = fedmq_alloc(1, sizeof *self + get_bitmap_bytes(layout));
    *self = (fedmq_encoding_t){codec, fedmq_layout_retain(layout), layout->bytes};
    for (size_t i = 0; i < layout->count; i++) {
        size_t saved_bytes = get_saved_bytes(codec, &layout->entries[i]);
        self->bitmap[i / 8] |= (uint8_t)((saved_bytes > 0) << i % 8);
        self->bytes -= saved_bytes;
    }
    return self;
}

fedmq_encoding_t *fedmq_encoding_copy(const fedmq_encoding_t *self)
{
    if (!self)
        return nullptr;
    size_t bytes = sizeof *self + get_bitmap_bytes(fedmq_layout_retain(self->layout));
    return memcpy(fedmq_alloc(1, bytes), self, bytes);
}

void fedmq_encoding_destroy(fedmq_encoding_t **self_p)
{
    if (*self_p)
        fedmq_layout_release(&(*self_p)->layout);
    free(FEDMQ_TAKE(self_p));
}

bool fedmq_encoding_is_encoded(const fedmq_encoding_t *self, size_t index)
{
    return has_bit(self->bitmap, index);
}

void fedmq_encoding_skip_tensor(fedmq_encoding_t *self, size_t index)
{
    if (!fedmq_encoding_is_encoded(self, index))
        return;
    self->bitmap[index / 8] ^= (uint8_t)(1 << index % 8);
    self->bytes += get_saved_bytes(self->codec, &self->layout->entries[index]);
}

void fedmq_put_encoding(fedmq_message_builder_t *builder, const fedmq_encoding_t *self)
{
    if (!self)
        return;
    fedmq_put_text(builder, "compression", self->codec->name);
    fedmq_put_bytes(builder, "packed", self->bitmap, get_bitmap_bytes(self->layout));
}

bool fedmq_get_encoding(fedmq_value_t map, fedmq_layout_t *layout, fedmq_encoding_t **self_p,
                        fedmq_error_t *err)
{
    *self_p = nullptr;
    const char *name = fedmq_get_text(map, "compression");
    const uint8_t *bitmap =
        name ? fedmq_get_required_bytes(map, "packed", get_bitmap_bytes(layout)) : nullptr;
    if (!name || !bitmap)
        return fedmq_message_check(map.message, err);
    const fedmq_codec_t *codec;
    if (!fedmq_find_codec(name, &codec, err))
        return fedmq_wrap(err, "\"compression\"");
    if (!codec)
        return true;
    *self_p = fedmq_encoding_new(codec, layout);
    for (size_t i = 0; i < layout->count; i++) {
        if (!has_bit(bitmap, i)) {
            fedmq_encoding_skip_tensor(*self_p, i);
        } else if (!fedmq_encoding_is_encoded(*self_p, i)) {
            fedmq_encoding_destroy(self_p);
            fedmq_reject(err, "only floats that %s makes smaller can be in \"packed\"", name);
            return fedmq_add_tensor_context(layout->entries[i].name, err);
        }
    }
    return true;
}
