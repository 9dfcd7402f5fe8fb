/* Fuzzes the encoder and the decoder. The first bytes select the tensors and the piece size. The
 * rest, repeated, fills the base, the update and an arbitrary payload. */
#include "common/alloc.h"
#include "common/codec/decoder.h"
#include "common/codec/encoding.h"
#include "common/reduce/mean.h"
#include "common/transfer/chunk.h"

#include <assert.h>
#include <string.h>

enum { TENSOR_COUNT = 3, MAX_VALUES = 9000 }; /* of F64, more than a tile */

typedef struct {
    uint8_t codec_index, is_diff;
    uint16_t piece_bytes;
    struct {
        uint8_t dtype, is_skipped;
        uint16_t count;
    } tensors[TENSOR_COUNT];
} parameters_t;

typedef struct {
    uint8_t *values;
    size_t stored_bytes;
} sink_t;

/* The buffer has exactly `bytes`, so that the sanitizer detects an overrun. */
static uint8_t *fill_buffer(const uint8_t *data, size_t data_bytes, size_t *offset, size_t bytes)
{
    uint8_t *filled = fedmq_alloc(bytes, 1);
    for (size_t filled_bytes = 0, copy_bytes; filled_bytes < bytes;
         filled_bytes += copy_bytes, *offset = (*offset + copy_bytes) % data_bytes) {
        copy_bytes = FEDMQ_MIN(bytes - filled_bytes, data_bytes - *offset);
        memcpy(filled + filled_bytes, data + *offset, copy_bytes);
    }
    return filled;
}

static fedmq_encoding_t *create_encoding(const parameters_t *parameters)
{
    fedmq_tensor_t tensors[TENSOR_COUNT];
    uint64_t counts[TENSOR_COUNT];
    for (size_t i = 0; i < TENSOR_COUNT; i++) {
        counts[i] = parameters->tensors[i].count % MAX_VALUES;
        tensors[i] = (fedmq_tensor_t){&"abc"[i], parameters->tensors[i].dtype % FEDMQ_DTYPE_COUNT,
                                      1, &counts[i], nullptr};
    }
    fedmq_layout_t *layout = fedmq_layout_new(tensors, TENSOR_COUNT, &(fedmq_error_t){});
    if (!layout) /* an F4 or F6 tensor ends inside a byte */
        return nullptr;
    static const char *const names[] = {"bf16", "fp16", "int8"};
    const fedmq_codec_t *codec;
    if (!fedmq_find_codec(names[parameters->codec_index % FEDMQ_COUNT(names)], &codec,
                          &(fedmq_error_t){}))
        abort();
    fedmq_encoding_t *encoding = fedmq_encoding_new(codec, layout);
    fedmq_layout_release(&layout);
    for (size_t i = 0; i < TENSOR_COUNT; i++)
        if (parameters->tensors[i].is_skipped & 1)
            fedmq_encoding_skip_tensor(encoding, i);
    return encoding;
}

static bool store_tile(void *user, size_t offset, const uint8_t *values, size_t bytes,
                       fedmq_error_t *)
{
    sink_t *sink = user;
    assert(offset == sink->stored_bytes && offset % FEDMQ_TILE_BYTES == 0);
    memmove(sink->values + offset, values, bytes);
    sink->stored_bytes += bytes;
    return true;
}

static uint8_t *decode_payload(const fedmq_encoding_t *encoding, const uint8_t *payload,
                               const uint8_t *base, size_t piece_bytes, bool has_memory)
{
    sink_t sink = {.values = fedmq_alloc(encoding->layout->bytes, 1)};
    fedmq_decoder_output_t output = {base, has_memory ? sink.values : nullptr, store_tile, &sink};
    fedmq_decoder_t *decoder = fedmq_decoder_new(encoding);
    for (size_t offset = 0; offset < encoding->bytes; offset += piece_bytes)
        if (!fedmq_decoder_feed(decoder, payload + offset,
                                FEDMQ_MIN(piece_bytes, encoding->bytes - offset), &output,
                                &(fedmq_error_t){}))
            abort();
    fedmq_decoder_destroy(&decoder);
    assert(sink.stored_bytes == encoding->layout->bytes);
    return sink.values;
}

/* Memory and the spool get the same values for any `piece_bytes`. */
static uint8_t *decode_staged_and_spooled(const fedmq_encoding_t *encoding, const uint8_t *payload,
                                          const uint8_t *base, size_t piece_bytes)
{
    uint8_t *staged = decode_payload(encoding, payload, base, encoding->bytes, true);
    uint8_t *spooled = decode_payload(encoding, payload, base, piece_bytes, false);
    assert(memcmp(staged, spooled, encoding->layout->bytes) == 0);
    free(spooled);
    return staged;
}

/* Encoding does not change whether the broker accepts an update. */
static void check_round_trip(fedmq_encoding_t *encoding, const uint8_t *values, const uint8_t *base,
                             size_t piece_bytes)
{
    const fedmq_layout_t *layout = encoding->layout;
    uint8_t *payload = fedmq_alloc(layout->bytes, 1);
    float *residual = fedmq_alloc(fedmq_count_residual_values(layout), sizeof *residual);
    fedmq_encode(encoding, (fedmq_encode_job_t){values, base, nullptr, residual, payload});
    uint8_t *decoded = decode_staged_and_spooled(encoding, payload, base, piece_bytes);
    for (size_t i = 0; i < layout->count; i++) {
        const fedmq_entry_t *entry = &layout->entries[i];
        assert(fedmq_encoding_is_encoded(encoding, i) ||
               memcmp(decoded + entry->offset, values + entry->offset, entry->bytes) == 0);
    }
    fedmq_error_t err;
    assert(fedmq_values_check(layout, 0, layout->bytes, decoded, base, false, &err) ==
           fedmq_values_check(layout, 0, layout->bytes, values, base, false, &err));
    free(decoded);
    free(residual);
    free(payload);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    parameters_t parameters;
    if (bytes <= sizeof parameters)
        return 0;
    memcpy(&parameters, data, sizeof parameters);
    data += sizeof parameters;
    bytes -= sizeof parameters;
    fedmq_encoding_t *encoding = create_encoding(&parameters);
    if (!encoding)
        return 0;
    size_t offset = 0, piece_bytes = 1 + (size_t)parameters.piece_bytes;
    uint8_t *base = parameters.is_diff & 1
                        ? nullptr
                        : fill_buffer(data, bytes, &offset, encoding->layout->bytes);
    uint8_t *values = fill_buffer(data, bytes, &offset, encoding->layout->bytes);
    uint8_t *payload = fill_buffer(data, bytes, &offset, encoding->bytes);
    free(decode_staged_and_spooled(encoding, payload, base, piece_bytes));
    check_round_trip(encoding, values, base, piece_bytes);
    free(payload);
    free(values);
    free(base);
    fedmq_encoding_destroy(&encoding);
    return 0;
}
