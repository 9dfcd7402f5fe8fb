/* Encodes a payload, with error feedback. */
#include "common/codec/encoding.h"

#include <string.h>

size_t fedmq_count_residual_values(const fedmq_layout_t *layout)
{
    size_t count = 0;
    for (size_t i = 0; i < layout->count; i++)
        count += fedmq_count_floats(&layout->entries[i]);
    return count;
}

/* Returns the size of the tensor's blocks, or 0 if the codec declines. */
static size_t encode_tensor(const fedmq_codec_t *codec, const fedmq_entry_t *entry,
                            fedmq_encode_job_t job, size_t residual_index)
{
    const uint8_t *start = job.payload;
    for (size_t offset = entry->offset; offset < entry->offset + entry->bytes;) {
        fedmq_codec_block_t block = fedmq_get_codec_block(codec, entry, offset, job.base);
        float residual[FEDMQ_CODEC_BLOCK_VALUES] = {};
        size_t residual_bytes = block.value_count * sizeof(float);
        if (job.previous_residual)
            memcpy(residual, job.previous_residual + residual_index, residual_bytes);
        size_t encoded_bytes = codec->encode(&block, job.values + offset, residual, job.payload);
        if (encoded_bytes == 0)
            return 0;
        if (job.next_residual)
            memcpy(job.next_residual + residual_index, residual, residual_bytes);
        size_t padded_bytes = codec->get_max_encoded_bytes(&block);
        memset(job.payload + encoded_bytes, 0, padded_bytes - encoded_bytes);
        job.payload += padded_bytes;
        residual_index += block.value_count;
        offset += block.value_count * fedmq_dtype_bytes(block.dtype);
    }
    return (size_t)(job.payload - start);
}

void fedmq_encode(fedmq_encoding_t *encoding, fedmq_encode_job_t job)
{
    for (size_t i = 0, residual_index = 0; i < encoding->layout->count; i++) {
        const fedmq_entry_t *entry = &encoding->layout->entries[i];
        size_t bytes = fedmq_encoding_is_encoded(encoding, i)
                           ? encode_tensor(encoding->codec, entry, job, residual_index)
                           : 0;
        if (bytes == 0) {
            fedmq_encoding_skip_tensor(encoding, i);
            bytes = entry->bytes;
            memcpy(job.payload, job.values + entry->offset, bytes);
            if (job.next_residual)
                memset(job.next_residual + residual_index, 0,
                       fedmq_count_floats(entry) * sizeof(float));
        }
        job.payload += bytes;
        residual_index += fedmq_count_floats(entry);
    }
}
