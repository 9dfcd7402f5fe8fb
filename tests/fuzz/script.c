#include "tests/fuzz/script.h"

#include "common/alloc.h"

#include <jansson.h>
#include <msgpack.h>
#include <sodium.h>

enum { MAX_BYTES = 3 * FEDMQ_TILE_BYTES };

static void fill_zeros(void *bytes, size_t count)
{
    memset(bytes, 0, count);
}

static uint32_t get_zero_random(void)
{
    return 0;
}

static uint32_t get_zero_uniform(uint32_t)
{
    return 0;
}

void script_fix_randomness(void)
{
    static randombytes_implementation zeros = {
        .random = get_zero_random, .uniform = get_zero_uniform, .buf = fill_zeros};
    randombytes_set_implementation(&zeros);
}

static void pack_text(msgpack_packer *packer, const char *text, size_t length)
{
    if (text[0] != '#') {
        msgpack_pack_str_with_body(packer, text, length);
        return;
    }
    static uint8_t bytes[MAX_BYTES];
    char *count_end;
    size_t count = strtoul(text + 1, &count_end, 10) % MAX_BYTES;
    msgpack_pack_bin_with_body(packer, memset(bytes, (int)strtoul(count_end, nullptr, 10), count),
                               count);
}

static void pack_value(msgpack_packer *packer, json_t *value)
{
    const char *key;
    size_t index;
    json_t *element;
    if (json_is_object(value)) {
        msgpack_pack_map(packer, json_object_size(value));
        json_object_foreach (value, key, element) {
            pack_text(packer, key, strlen(key));
            pack_value(packer, element);
        }
    } else if (json_is_array(value)) {
        msgpack_pack_array(packer, json_array_size(value));
        json_array_foreach (value, index, element)
            pack_value(packer, element);
    } else if (json_is_string(value)) {
        pack_text(packer, json_string_value(value), json_string_length(value));
    } else if (json_is_integer(value)) {
        /* Jansson's integers are signed, so a `number` below -1 encodes 2^64 + number + 1. */
        json_int_t number = json_integer_value(value);
        (void)(number < -1 ? msgpack_pack_uint64(packer, (uint64_t)number + 1)
                           : msgpack_pack_int64(packer, number));
    } else if (json_is_real(value)) {
        msgpack_pack_double(packer, json_real_value(value));
    } else {
        (json_is_null(value)   ? msgpack_pack_nil
         : json_is_true(value) ? msgpack_pack_true
                               : msgpack_pack_false)(packer);
    }
}

static void make_message(json_t *object, zmq_msg_t *frame)
{
    msgpack_sbuffer buffer = {};
    pack_value(&(msgpack_packer){.data = &buffer, .callback = msgpack_sbuffer_write}, object);
    fedmq_init_copied_frame(frame, buffer.data, buffer.size);
    msgpack_sbuffer_destroy(&buffer);
}

static uint64_t get_array_number(const json_t *array, size_t index)
{
    return (uint64_t)json_integer_value(json_array_get(array, index));
}

static void make_chunk(const json_t *array, zmq_msg_t *frame)
{
    static const uint8_t zeros[MAX_BYTES];
    fedmq_chunk_t chunk = {.cipher = fedmq_find_cipher(SCRIPT_CIPHER),
                           .stream = (uint32_t)get_array_number(array, 0),
                           .serial = get_array_number(array, 1),
                           .offset = get_array_number(array, 2),
                           .bytes = get_array_number(array, 3) % MAX_BYTES};
    zmq_msg_init_size(frame, fedmq_chunk_get_frame_bytes(&chunk));
    fedmq_chunk_seal(&chunk, zeros, zmq_msg_data(frame));
}

bool script_read_frame(script_t *self, char *prefix, zmq_msg_t *frame)
{
    if (self->cursor == self->end)
        return false;
    *prefix = (char)*self->cursor++;
    const uint8_t *line = self->cursor, *newline = memchr(line, '\n', (size_t)(self->end - line));
    size_t length = (size_t)((newline ? newline : self->end) - line);
    self->cursor = newline ? newline + 1 : self->end;

    json_t *value = json_loadb((const char *)line, length, JSON_ALLOW_NUL, nullptr);
    zmq_msg_close(frame);
    if (json_is_object(value))
        make_message(value, frame);
    else if (json_is_array(value))
        make_chunk(value, frame);
    else
        fedmq_init_copied_frame(frame, line, length);
    json_decref(value);
    return true;
}
