/* A leaf's partial sum is stored like any other update, and added to the sums. */
#include "broker/aggregate/internal.h"

void fedmq_aggregation_end_in_partial(fedmq_aggregation_t *self)
{
    self->ends_in_partial = true;
    fedmq_step_destroy(&self->step); /* only the root rounds */
}

const fedmq_totals_t *fedmq_aggregation_get_totals(const fedmq_aggregation_t *self)
{
    return &self->folded_totals;
}

bool fedmq_aggregation_expect_partial(const fedmq_aggregation_t *self,
                                      const fedmq_update_header_t *header, fedmq_error_t *err)
{
    FEDMQ_AUTO(fedmq_layout_release)
    fedmq_layout_t *layout = fedmq_create_partial_layout(self->layout, header->partial, err);
    return (layout && fedmq_layout_expect(layout, header->layout, err)) ||
           fedmq_wrap(err, "its partial does not fit the model");
}

/* The sums for one tile of the model are not aligned to the partial's tiles. */
static bool add_spooled(const fedmq_update_t *self, fedmq_fold_t *fold, size_t begin, size_t end,
                        fedmq_error_t *err)
{
    size_t aligned_begin = begin / FEDMQ_TILE_BYTES * FEDMQ_TILE_BYTES;
    size_t tiles_bytes = end - aligned_begin + FEDMQ_TILE_BYTES;
    FEDMQ_AUTO(fedmq_buffer_release)
    fedmq_buffer_t *scratch =
        fedmq_buffer_new(nullptr, tiles_bytes + FEDMQ_SPOOL_RECORD_BYTES, err);
    if (!scratch)
        return false;
    for (size_t offset = aligned_begin; offset < end; offset += FEDMQ_TILE_BYTES) {
        size_t bytes = FEDMQ_MIN((size_t)FEDMQ_TILE_BYTES, self->layout->bytes - offset);
        auto tile =
            fedmq_region_read(&self->region, offset, bytes, scratch->data + tiles_bytes, err);
        if (!tile)
            return false;
        memcpy(scratch->data + (offset - aligned_begin), tile, bytes);
    }
    fedmq_partial_add(fold, scratch->data + (begin - aligned_begin), self->partial);
    return true;
}

bool fedmq_update_add_partial(const fedmq_update_t *self, fedmq_fold_t *fold, fedmq_error_t *err)
{
    size_t begin = fedmq_get_partial_offset(fold->layout, self->partial, fold->begin);
    size_t end = fedmq_get_partial_offset(fold->layout, self->partial, fold->end);
    if (!self->buffer)
        return add_spooled(self, fold, begin, end, err);
    fedmq_partial_add(fold, self->buffer->data + begin, self->partial);
    return true;
}
