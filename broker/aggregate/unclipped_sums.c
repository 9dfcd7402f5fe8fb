/* With clip_norm the fold weights each update by its clipping factor. A value that replaces a NaN
 * or Inf of the model has no Δ to clip, so such values are also summed here, with equal weights. */
#include "broker/aggregate/internal.h"
#include "common/reduce/convert.h"

/* A tile's sums are indexed by byte offset, in units of the narrowest float. */
enum { MIN_FLOAT_BYTES = 2, TILE_SUM_COUNT = FEDMQ_TILE_BYTES / MIN_FLOAT_BYTES };

static size_t get_sum_index(const fedmq_block_t *block, size_t index)
{
    size_t offset = block->offset + index * fedmq_dtype_bytes(block->dtype);
    return offset % FEDMQ_TILE_BYTES / MIN_FLOAT_BYTES;
}

/* The sums are allocated at the first replacement, so a mask takes no memory. */
static void add_tile(const fedmq_aggregation_t *self, size_t begin, size_t end, const uint8_t *tile)
{
    double **sums = &self->unclipped_sums[begin / FEDMQ_TILE_BYTES];
    alignas(64) double values[FEDMQ_BLOCK_VALUES];
    fedmq_block_t block;
    for (fedmq_block_start(&block, &self->step->segment_map, begin, end);
         fedmq_block_next(&block);) {
        if (block.role == FEDMQ_NOT_FLOAT)
            continue;
        fedmq_widen(block.dtype, tile + (block.offset - begin), block.count, values);
        for (size_t i = 0; i < block.count; i++) {
            if (isfinite(block.base[i]) || !isfinite(values[i]))
                continue;
            if (!*sums)
                *sums = fedmq_alloc(TILE_SUM_COUNT, sizeof **sums);
            (*sums)[get_sum_index(&block, i)] += values[i];
        }
    }
}

bool fedmq_aggregation_add_unclipped(const fedmq_aggregation_t *self,
                                     const fedmq_updates_t *updates, size_t begin, size_t end,
                                     uint8_t *record, fedmq_error_t *err)
{
    for (size_t tile_begin = begin; self->unclipped_sums && tile_begin < end;
         tile_begin += FEDMQ_TILE_BYTES) {
        size_t tile_end = FEDMQ_MIN(tile_begin + FEDMQ_TILE_BYTES, end);
        if (fedmq_values_check(self->layout, tile_begin, tile_end,
                               self->base->values->data + tile_begin, nullptr, false,
                               &(fedmq_error_t){}))
            continue; /* the base is finite */
        for (size_t i = 0; i < updates->count; i++) {
            const fedmq_update_t *update = updates->items[i];
            if (update->weight == 0 || update->is_diff)
                continue;
            const uint8_t *tile = fedmq_update_read(update, tile_begin, tile_end, record, err);
            if (!tile)
                return false;
            add_tile(self, tile_begin, tile_end, tile);
        }
    }
    return true;
}

void fedmq_aggregation_unclip_means(const fedmq_aggregation_t *self, const fedmq_block_t *block,
                                    double *means)
{
    const double *sums =
        self->unclipped_sums ? self->unclipped_sums[block->offset / FEDMQ_TILE_BYTES] : nullptr;
    for (size_t i = 0; sums && i < block->count; i++)
        if (!isfinite(block->base[i]) && isfinite(means[i]))
            means[i] = sums[get_sum_index(block, i)] / (double)self->weighted_count;
}
