/* The kernels take full groups. A shorter group is padded with zeros, which change neither its
 * scale nor its codes. */
#include "common/codec/quantizer.h"

#include "common/alloc.h"
#include "common/reduce/format.h"
#include "common/reduce/kernel.h"

typedef struct {
    fedmq_quantizer_options_t options;
    size_t offset, bytes; /* of its values within the block */
    size_t encoded_offset, encoded_bytes;
    bool is_short;
} group_t;

static size_t get_encoded_bytes(const fedmq_codec_block_t *block, size_t value_count)
{
    size_t group_count = (value_count + FEDMQ_BLOCK_CODES - 1) / FEDMQ_BLOCK_CODES;
    size_t code_bytes = *(const fedmq_dtype_t *)block->codec->parameters == FEDMQ_I8 ? 1 : 2;
    return group_count * sizeof(float) + value_count * code_bytes;
}

size_t fedmq_get_quantized_bytes(const fedmq_codec_block_t *block)
{
    return get_encoded_bytes(block, block->value_count);
}

static const uint8_t *pad_group(const uint8_t *source, size_t bytes, double *scratch)
{
    return source ? memcpy(memset(scratch, 0, FEDMQ_BLOCK_CODES * sizeof *scratch), source, bytes)
                  : nullptr;
}

/* The group that starts with value `index`. */
static inline group_t get_group(const fedmq_codec_block_t *block, size_t index,
                                double *base_scratch)
{
    size_t count = FEDMQ_MIN(block->value_count - index, FEDMQ_BLOCK_CODES);
    size_t value_bytes = fedmq_get_format(block->dtype).bytes;
    const uint8_t *base = block->base ? block->base + index * value_bytes : nullptr;
    if (count < FEDMQ_BLOCK_CODES)
        base = pad_group(base, count * value_bytes, base_scratch);
    return (group_t){{*(const fedmq_dtype_t *)block->codec->parameters, block->dtype, base},
                     index * value_bytes,
                     count * value_bytes,
                     get_encoded_bytes(block, index),
                     get_encoded_bytes(block, count),
                     count < FEDMQ_BLOCK_CODES};
}

size_t fedmq_quantize_block(const fedmq_codec_block_t *block, const uint8_t *values,
                            float *residual, uint8_t *encoded)
{
    auto quantize = fedmq_get_kernel_set(0)->quantize;
    double base[FEDMQ_BLOCK_CODES], padded[FEDMQ_BLOCK_CODES];
    uint8_t codes[FEDMQ_MAX_ENCODED_BLOCK_BYTES];
    for (size_t index = 0; index < block->value_count; index += FEDMQ_BLOCK_CODES) {
        group_t group = get_group(block, index, base);
        const uint8_t *input = values + group.offset;
        uint8_t *output = encoded + group.encoded_offset;
        if (!quantize(group.options, group.is_short ? pad_group(input, group.bytes, padded) : input,
                      residual + index, group.is_short ? codes : output))
            return 0;
        if (group.is_short)
            memcpy(output, codes, group.encoded_bytes);
    }
    return fedmq_get_quantized_bytes(block);
}

bool fedmq_dequantize_block(const fedmq_codec_block_t *block, const uint8_t *encoded, size_t,
                            uint8_t *values, fedmq_error_t *)
{
    auto dequantize = fedmq_get_kernel_set(0)->dequantize;
    double base[FEDMQ_BLOCK_CODES], codes[FEDMQ_BLOCK_CODES], padded[FEDMQ_BLOCK_CODES];
    for (size_t index = 0; index < block->value_count; index += FEDMQ_BLOCK_CODES) {
        group_t group = get_group(block, index, base);
        const uint8_t *input = encoded + group.encoded_offset;
        if (group.is_short) {
            dequantize(group.options, pad_group(input, group.encoded_bytes, codes),
                       (uint8_t *)padded);
            memcpy(values + group.offset, padded, group.bytes);
        } else {
            dequantize(group.options, input, values + group.offset);
        }
    }
    return true;
}
