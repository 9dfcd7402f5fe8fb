#include "broker/aggregate/internal.h"

#include <unistd.h>

static void define_layout(fedmq_aggregation_t *self, fedmq_layout_t *layout)
{
    fedmq_memory_budget_release(self->budget, self->sums_bytes);
    self->sums_bytes = 0;
    fedmq_layout_release(&self->layout);
    self->layout = fedmq_layout_retain(layout);
    fedmq_memory_budget_plan(self);
}

fedmq_aggregation_t *fedmq_aggregation_new(fedmq_memory_budget_t *budget, fedmq_params_t *base,
                                           size_t site_count, const fedmq_rules_t *rules,
                                           bool is_reproducible, fedmq_error_t *err)
{
    fedmq_aggregation_t *self =
        FEDMQ_NEW(fedmq_aggregation_t, budget, .references = 1, .base = fedmq_params_retain(base),
                  .site_count = site_count, .is_reproducible = is_reproducible,
                  .spool = {budget->spool_directory, .file = -1});
    TAILQ_INIT(&self->waiting);
    if (fedmq_aggregation_apply_rules(self, rules, err))
        define_layout(self, base->layout);
    else
        fedmq_aggregation_release(&self);
    return self;
}

bool fedmq_aggregation_admit(fedmq_aggregation_t *self, const fedmq_update_header_t *header,
                             fedmq_error_t *err)
{
    bool is_undefined = self->base->layout->count == 0 && self->update_count == 0 && !self->sums;
    if (is_undefined && !header->partial)
        define_layout(self, header->layout);
    if (!(header->partial ? fedmq_aggregation_expect_partial(self, header, err)
                          : fedmq_layout_expect_update(self->layout, header->layout, err)))
        return false;
    self->references++;
    self->update_count++;
    return true;
}

void fedmq_aggregation_accept(fedmq_aggregation_t *self, fedmq_update_t *update)
{
    fedmq_aggregation_assign_weight(self, update);
    fedmq_payload_stream_retain(&update->stream);
    fedmq_updates_add(update->buffer ? &self->buffered : &self->spooled, update);
    update->is_accepted = true;
    self->arriving_count -= update->buffer != nullptr;
    if (self->sums_bytes > 0)
        fedmq_memory_budget_schedule(self);
}

void fedmq_aggregation_close(fedmq_aggregation_t *self, fedmq_mean_fn *on_mean, void *owner)
{
    self->on_mean = on_mean;
    self->owner = owner;
    fedmq_memory_budget_schedule(self);
}

void fedmq_aggregation_unmask(fedmq_aggregation_t *self, fedmq_masks_t *masks,
                              fedmq_mean_fn *on_sum, void *owner)
{
    self->masks = *masks; /* read only by the final pass, which has not begun */
    *masks = (fedmq_masks_t){};
    fedmq_aggregation_close(self, on_sum, owner);
}

void fedmq_updates_add(fedmq_updates_t *self, fedmq_update_t *update)
{
    self->items = fedmq_grow(self->items, &self->capacity, self->count + 1, sizeof update);
    self->items[self->count++] = update;
}

void fedmq_updates_clear(fedmq_updates_t *self)
{
    for (size_t i = 0; i < self->count; i++)
        fedmq_update_release(&self->items[i]);
    free(self->items);
    *self = (fedmq_updates_t){};
}

void fedmq_aggregation_destroy(fedmq_aggregation_t **self_p)
{
    fedmq_aggregation_t *self = *self_p;
    if (!self)
        return;
    self->on_mean = nullptr;
    fedmq_updates_clear(&self->buffered);
    fedmq_updates_clear(&self->spooled);
    fedmq_aggregation_release(self_p);
}

/* On the pool, since closing frees the file's blocks, which can take seconds. */
static void close_spool(void *aggregation)
{
    close(((const fedmq_aggregation_t *)aggregation)->spool.file);
}

void fedmq_aggregation_release(fedmq_aggregation_t **self_p)
{
    fedmq_aggregation_t *self = *self_p;
    *self_p = nullptr;
    if (--self->references > 0)
        return;
    fedmq_memory_budget_release(self->budget, self->sums_bytes);
    fedmq_memory_budget_remove_demand(self->budget, self);
    size_t tile_count = self->unclipped_sums ? fedmq_count_tiles(self->base->layout->bytes) : 0;
    for (size_t i = 0; i < tile_count; i++)
        free(self->unclipped_sums[i]);
    free(self->unclipped_sums);
    fedmq_step_destroy(&self->step);
    fedmq_masks_clear(&self->masks);
    fedmq_buffer_release(&self->sums);
    fedmq_layout_release(&self->layout);
    fedmq_params_release(&self->base);
    self->close_work = (fedmq_work_t){.run = close_spool, .done = free, .user = self};
    if (self->spool.file >= 0)
        fedmq_pool_submit(self->budget->pool, &self->close_work);
    else
        free(self);
}
