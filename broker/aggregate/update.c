#include "broker/aggregate/internal.h"
#include "broker/rules/model_state.h"
#include "common/tensor/change.h"

#include <stdio.h>

/* Proving that an update is unchanged reads the whole base. Above this size, only a sample is
 * compared for a site whose previous update was unchanged, as in a benchmark. */
enum { MAX_ALWAYS_COMPARED_BYTES = 4 << 20 };

static bool check_diff(const fedmq_update_header_t *header, fedmq_error_t *err)
{
    if (!header->is_diff)
        return true;
    if (header->base->layout->count == 0 && header->layout->count > 0)
        return fedmq_reject(err, "a diff needs a model to be added to, and none was sent");
    return fedmq_layout_expect_update(header->base->layout, header->layout, err);
}

static void leave_aggregation(fedmq_update_t *self)
{
    fedmq_aggregation_t *aggregation = self->aggregation;
    if (self->on_allocated.run)
        TAILQ_REMOVE(&aggregation->waiting, self, link);
    if (self->buffer) {
        fedmq_memory_budget_release(self->budget, self->layout->bytes);
        aggregation->arriving_count -= !self->is_accepted;
    }
    aggregation->update_count--;
    self->budget->is_pending = true;
}

void fedmq_update_release(fedmq_update_t **self_p)
{
    fedmq_payload_stream_release(&(fedmq_payload_stream_t *){(fedmq_payload_stream_t *)*self_p});
    *self_p = nullptr;
}

static void discard_region(void *update)
{
    fedmq_region_discard(&((const fedmq_update_t *)update)->region);
}

/* The reference to the aggregation keeps the spool open until discard_region has run. */
static void free_update(void *update)
{
    fedmq_update_t *self = update;
    if (self->aggregation)
        fedmq_aggregation_release(&self->aggregation);
    free(self);
}

static void destroy_update(fedmq_payload_stream_t *stream)
{
    auto self = (fedmq_update_t *)stream;
    if (self->aggregation)
        leave_aggregation(self);
    fedmq_buffer_release(&self->buffer);
    fedmq_params_release(&self->rounding.residual);
    fedmq_params_release(&self->base);
    fedmq_layout_release(&self->layout);
    fedmq_decoder_destroy(&self->decoder);
    free(self->partial);
    free(self->squared_norms);
    self->discard_work = (fedmq_work_t){.run = discard_region, .done = free_update, .user = self};
    if (self->stream.is_blocking && !self->is_accepted)
        fedmq_pool_submit(self->budget->pool, &self->discard_work);
    else
        free_update(self);
}

/* Converts a range of a diff into model values, in `buffer`. */
static bool add_base(const fedmq_update_t *self, size_t offset, const uint8_t *diff, size_t bytes,
                     fedmq_error_t *err)
{
    FEDMQ_AUTO(fedmq_buffer_release) fedmq_buffer_t *sums = nullptr;
    bool ok = true, has_residual = self->rounding.residual != nullptr;
    for (size_t begin = offset, end; ok && begin < offset + bytes; begin = end) {
        end = FEDMQ_MIN(begin + FEDMQ_TILE_BYTES, offset + bytes);
        fedmq_fold_t fold = {.layout = self->layout,
                             .begin = begin,
                             .end = end,
                             .base = self->base->values->data + begin,
                             .terms = &(fedmq_term_t){diff + (begin - offset), 1, .is_diff = true},
                             .term_count = 1,
                             .result = self->buffer->data + begin,
                             .keeps_narrow_sums = has_residual};
        size_t sums_bytes =
            fedmq_get_sums_offset(self->layout, end) - fedmq_get_sums_offset(self->layout, begin);
        if (has_residual && !fedmq_buffer_reserve(&sums, sums_bytes, err))
            return false;
        fold.sums = sums ? sums->data : nullptr;
        ok = fedmq_fold(&fold, err) && fedmq_round_means(&self->rounding, &fold, 1, err);
    }
    return ok;
}

static void detect_change(fedmq_update_t *self, size_t offset, const uint8_t *values, size_t bytes)
{
    if (self->has_change || !self->base)
        return;
    const uint8_t *base = self->is_diff ? nullptr : self->base->values->data + offset;
    if (self->is_sampled ? fedmq_sample_has_change(self->layout, offset, values, base, bytes)
                         : fedmq_values_have_change(values, base, bytes))
        self->has_change = true;
}

bool fedmq_update_is_unchanged(const fedmq_update_t *self)
{
    return !self->has_change && self->layout->bytes > 0;
}

static bool store_values(void *update, size_t offset, const uint8_t *values, size_t bytes,
                         fedmq_error_t *err)
{
    fedmq_update_t *self = update;
    const uint8_t *base = self->base ? self->base->values->data + offset : nullptr;
    const fedmq_params_t *model = self->partial ? self->aggregation->base : nullptr;
    if (!(model ? fedmq_partial_check(model->layout, self->partial, offset, offset + bytes, values,
                                      model->values->data, err)
                : fedmq_values_check(self->layout, offset, offset + bytes, values, base,
                                     self->is_diff, err)))
        return false;
    if (self->aggregation && !self->partial &&
        !fedmq_values_check_opaque(self->layout, offset, offset + bytes, values, base,
                                   self->is_diff, err))
        return false;
    detect_change(self, offset, values, bytes);
    fedmq_update_measure(self, offset, values, bytes);
    if (!self->buffer)
        return fedmq_region_write(&self->region, offset, values, bytes, err);
    return self->aggregation || !self->is_diff || add_base(self, offset, values, bytes, err);
}

static bool write_update(fedmq_payload_stream_t *stream, fedmq_range_t range,
                         const uint8_t *payload, fedmq_error_t *err)
{
    auto self = (fedmq_update_t *)stream;
    if (!self->decoder)
        return store_values(self, range.offset, payload, range.byte_count, err);
    fedmq_decoder_output_t output = {.base = self->is_diff ? nullptr : self->base->values->data,
                                     .memory = self->buffer ? self->buffer->data : nullptr,
                                     .take = store_values,
                                     .sink = self};
    return fedmq_decoder_feed(self->decoder, payload, range.byte_count, &output, err);
}

fedmq_update_t *fedmq_update_new(fedmq_memory_budget_t *budget, fedmq_aggregation_t *aggregation,
                                 const fedmq_update_header_t *header, fedmq_error_t *err)
{
    if (!check_diff(header, err) ||
        (aggregation && !fedmq_aggregation_admit(aggregation, header, err)))
        return nullptr;
    static const fedmq_payload_stream_ops_t ops = {
        .reserve = fedmq_reserve_update_storage, .write = write_update, .destroy = destroy_update};
    const fedmq_encoding_t *encoding = header->encoding;
    size_t payload_bytes = encoding ? encoding->bytes : header->layout->bytes;
    fedmq_update_t *self =
        FEDMQ_NEW(fedmq_update_t, .stream = {&ops, payload_bytes, .references = 1},
                  .budget = budget, .aggregation = aggregation,
                  .layout = fedmq_layout_retain(header->layout), .weight = header->weight,
                  .is_diff = header->is_diff, .needs_memory = header->needs_memory || !aggregation);
    snprintf(self->site, sizeof self->site, "%s", header->site);
    if (fedmq_layout_equal(header->base->layout, self->layout))
        self->base = fedmq_params_retain(header->base);
    self->is_sampled = header->was_unchanged && self->layout->bytes > MAX_ALWAYS_COMPARED_BYTES;
    self->has_change = !self->base || header->partial;
    if (aggregation && aggregation->clip_norm > 0)
        self->squared_norms = fedmq_alloc(fedmq_count_tiles(self->layout->bytes), sizeof(double));
    if (header->partial)
        self->partial =
            memcpy(fedmq_alloc(1, sizeof *self->partial), header->partial, sizeof *self->partial);
    if (encoding)
        self->decoder = fedmq_decoder_new(encoding);
    if (!aggregation && self->is_diff &&
        !fedmq_init_rounding(&self->rounding, self->base, budget->state_pool, err))
        fedmq_update_release(&self);
    return self;
}

fedmq_params_t *fedmq_update_get_params(const fedmq_update_t *self)
{
    fedmq_params_t *params =
        fedmq_params_wrap(self->layout, self->buffer, self->base ? self->base->metadata : nullptr);
    if (self->base) /* a site that sends values has not seen the residual, which is thus kept */
        fedmq_set_model_state(params, nullptr,
                              self->is_diff ? self->rounding.residual
                                            : fedmq_get_residual(self->base));
    return params;
}
