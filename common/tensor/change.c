#include "common/tensor/change.h"

#include "common/alloc.h"

#include <string.h>

enum { SAMPLE_BYTES = 256, SAMPLE_STRIDE_BYTES = 64 << 10 };

bool fedmq_values_have_change(const uint8_t *values, const uint8_t *base, size_t bytes)
{
    if (bytes == 0)
        return false;
    if (base)
        return memcmp(values, base, bytes) != 0;
    return values[0] != 0 || memcmp(values, values + 1, bytes - 1) != 0;
}

bool fedmq_sample_has_change(const fedmq_layout_t *layout, size_t offset, const uint8_t *values,
                             const uint8_t *base, size_t bytes)
{
    for (size_t position = 0; position < bytes;) {
        if (fedmq_values_have_change(values + position, base ? base + position : nullptr,
                                     FEDMQ_MIN(bytes - position, SAMPLE_BYTES)))
            return true;
        const fedmq_entry_t *entry = fedmq_layout_locate(layout, offset + position);
        position = FEDMQ_MIN(position + SAMPLE_STRIDE_BYTES, entry->offset + entry->bytes - offset);
    }
    return false;
}
