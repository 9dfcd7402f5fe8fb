/* Masked updates: stored and folded early like other updates, but summed modulo 2^32. */
#include "broker/aggregate/internal.h"
#include "common/reduce/combine.h"

void fedmq_aggregation_expect_masked(fedmq_aggregation_t *self)
{
    self->is_masked = true;
}

bool fedmq_aggregation_add_masked(const fedmq_aggregation_t *self, const fedmq_updates_t *updates,
                                  size_t begin, size_t end, uint8_t *record, fedmq_buffer_t *result,
                                  fedmq_error_t *err)
{
    /* `result` may be an update's buffer, so each tile is written only after all are read. */
    alignas(64) uint32_t tile[FEDMQ_TILE_BYTES / sizeof(uint32_t)];
    for (size_t offset = begin; offset < end; offset += sizeof tile) {
        size_t bytes = FEDMQ_MIN(end - offset, sizeof tile);
        if (self->folded_totals.count > 0)
            memcpy(tile, self->sums->data + offset, bytes);
        else
            memset(tile, 0, bytes);
        for (size_t i = 0; i < updates->count; i++) {
            auto words = fedmq_update_read(updates->items[i], offset, offset + bytes, record, err);
            if (!words)
                return false;
            fedmq_combine(FEDMQ_REDUCE_SUM, FEDMQ_U32, (uint8_t *)tile, words, bytes);
        }
        if (result)
            fedmq_masks_apply(&self->masks, offset / sizeof *tile, tile, bytes / sizeof *tile);
        memcpy((result ? result : self->sums)->data + offset, tile, bytes);
    }
    return true;
}
