#include "common/wire/message_builder.h"

#include "common/alloc.h"
#include "common/text.h"

#include <assert.h>
#include <endian.h>
#include <string.h>

enum { INITIAL_BYTES = 512, ARRAY_32 = 0xDD, MAP_32 = 0xDF };

static int append_bytes(void *user, const char *bytes, size_t count)
{
    msgpack_sbuffer *buffer = user;
    if (msgpack_sbuffer_write(buffer, bytes, count) != 0)
        fedmq_abort_out_of_memory();
    return 0;
}

#define PACKER(builder) (&(msgpack_packer){&(builder)->bytes, append_bytes})

/* Counts the value in its container and writes `key`. Returns `self`. */
static fedmq_message_builder_t *begin_value(fedmq_message_builder_t *self, const char *key)
{
    if (self->depth > 0)
        self->open[self->depth - 1].count++;
    if (key)
        msgpack_pack_str_with_body(PACKER(self), key, strlen(key));
    return self;
}

/* The item count is unknown, so this writes the widest header and fedmq_put_end patches it. */
static void open_container(fedmq_message_builder_t *self, const char *key, uint8_t format)
{
    assert(self->depth < FEDMQ_MAX_BUILDER_DEPTH);
    begin_value(self, key);
    self->open[self->depth].header_offset = self->bytes.size;
    self->open[self->depth++].count = 0;
    append_bytes(&self->bytes, (const char[1 + sizeof(uint32_t)]){(char)format},
                 1 + sizeof(uint32_t));
}

void fedmq_put_map(fedmq_message_builder_t *self, const char *key)
{
    open_container(self, key, MAP_32);
}

void fedmq_put_list(fedmq_message_builder_t *self, const char *key)
{
    open_container(self, key, ARRAY_32);
}

void fedmq_put_end(fedmq_message_builder_t *self)
{
    assert(self->depth > 0);
    uint32_t count = htobe32(self->open[--self->depth].count);
    memcpy(self->bytes.data + self->open[self->depth].header_offset + 1, &count, sizeof count);
}

fedmq_message_builder_t fedmq_begin_message(const char *type)
{
    fedmq_message_builder_t self = {
        .bytes = {.data = fedmq_alloc(INITIAL_BYTES, 1), .alloc = INITIAL_BYTES}};
    fedmq_put_map(&self, nullptr);
    fedmq_put_text(&self, "type", type);
    return self;
}

void fedmq_finish_message(fedmq_message_builder_t *self)
{
    assert(self->depth == 1);
    fedmq_put_end(self);
}

void fedmq_put_uint(fedmq_message_builder_t *self, const char *key, uint64_t value)
{
    if (value != 0 || !key)
        msgpack_pack_uint64(PACKER(begin_value(self, key)), value);
}

void fedmq_put_number(fedmq_message_builder_t *self, const char *key, double value)
{
    msgpack_pack_double(PACKER(begin_value(self, key)), value);
}

void fedmq_put_flag(fedmq_message_builder_t *self, const char *key, bool value)
{
    if (value)
        msgpack_pack_true(PACKER(begin_value(self, key)));
}

void fedmq_put_text(fedmq_message_builder_t *self, const char *key, const char *text)
{
    if (text)
        msgpack_pack_str_with_body(PACKER(begin_value(self, key)), text, strlen(text));
}

void fedmq_put_bytes(fedmq_message_builder_t *self, const char *key, const void *bytes,
                     size_t count)
{
    msgpack_pack_bin_with_body(PACKER(begin_value(self, key)), bytes, count);
}

void fedmq_put_texts(fedmq_message_builder_t *self, const char *key, const char *const *texts,
                     size_t count)
{
    fedmq_put_list(self, key);
    for (size_t i = 0; i < count; i++)
        fedmq_put_text(self, nullptr, texts[i]);
    fedmq_put_end(self);
}

void fedmq_put_metrics(fedmq_message_builder_t *self, const char *key,
                       const fedmq_metric_t *metrics, size_t count)
{
    if (count == 0)
        return;
    fedmq_put_map(self, key);
    for (size_t i = 0; i < count; i++)
        fedmq_put_number(self, metrics[i].name, metrics[i].value);
    fedmq_put_end(self);
}

void fedmq_put_error(fedmq_message_builder_t *self, const fedmq_error_t *err)
{
    if (!err)
        return;
    fedmq_error_t sanitized = *err; /* truncation may have split a UTF-8 sequence */
    fedmq_put_uint(self, "code", sanitized.code);
    fedmq_put_text(self, "text", fedmq_sanitize_text(sanitized.text));
}
