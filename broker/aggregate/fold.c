/* One pass over an aggregation's updates, in site-name order, on the pool's threads. */
#include "broker/aggregate/internal.h"

#include <assert.h>

enum { MAX_SPOOLED_TILES = 8 }; /* these tiles and the sums stay in the second-level cache */

typedef struct {
    fedmq_aggregation_t *aggregation; /* a reference; constant while threads read it */
    fedmq_updates_t updates;
    bool is_tiled; /* spooled updates, partials and steps use the sums of one tile at a time */
    size_t record_count;    /* spooled tiles that a thread holds at once */
    fedmq_totals_t totals;  /* including `updates` */
    fedmq_buffer_t *result; /* nullptr in an early fold */
    bool is_final;
} pass_t;

/* Per thread: spooled tiles, and one tile's sums if the aggregation has no `sums`. */
typedef struct {
    fedmq_term_t *terms;
    uint8_t *records, *sums;
} scratch_t;

static void fold_into_sums(fedmq_fold_t *fold, fedmq_error_t *err)
{
    fedmq_fold(fold, err);
    for (size_t term = 0; term < fold->term_count; term++)
        fedmq_totals_add(&fold->previous_totals, &fold->terms[term]);
    fold->term_count = 0;
}

static bool fold_range(const pass_t *pass, size_t begin, size_t end, const scratch_t *scratch,
                       fedmq_error_t *err)
{
    const fedmq_aggregation_t *aggregation = pass->aggregation;
    if (aggregation->is_masked)
        return fedmq_aggregation_add_masked(aggregation, &pass->updates, begin, end,
                                            scratch->records, pass->result, err);
    if (!fedmq_aggregation_add_unclipped(aggregation, &pass->updates, begin, end, scratch->records,
                                         err))
        return false;
    const fedmq_params_t *base = aggregation->base;
    uint8_t *sums = scratch->sums;
    if (aggregation->sums)
        sums = aggregation->sums->data + fedmq_get_sums_offset(aggregation->layout, begin);
    fedmq_fold_t fold = {.layout = aggregation->layout,
                         .begin = begin,
                         .end = end,
                         .base = base->layout->count > 0 ? base->values->data + begin : nullptr,
                         .terms = scratch->terms,
                         .previous_totals = aggregation->folded_totals,
                         .sums = sums};
    size_t record_count = 0;
    for (size_t i = 0; i < pass->updates.count; i++) {
        const fedmq_update_t *update = pass->updates.items[i];
        if (update->partial) {
            if (!fedmq_update_add_partial(update, &fold, err))
                return false;
            continue;
        }
        if (update->weight == 0)
            continue;
        if (!update->buffer && record_count == pass->record_count) {
            fold_into_sums(&fold, err);
            record_count = 0;
        }
        assert(update->buffer || scratch->records);
        uint8_t *record =
            update->buffer ? nullptr : scratch->records + record_count++ * FEDMQ_SPOOL_RECORD_BYTES;
        const uint8_t *values = fedmq_update_read(update, begin, end, record, err);
        if (!values)
            return false;
        scratch->terms[fold.term_count++] = (fedmq_term_t){values, update->weight, update->is_diff};
    }
    if (!pass->result)
        return fedmq_fold(&fold, err);
    if (aggregation->ends_in_partial) {
        fold_into_sums(&fold, err);
        size_t offset = fedmq_get_partial_offset(fold.layout, &fold.previous_totals, begin);
        fedmq_partial_write(&fold, pass->result->data + offset);
        return true;
    }
    fold.result = pass->result->data + begin;
    return fedmq_aggregation_finalize(aggregation, &fold, pass->totals.weight, err);
}

static size_t get_max_tile_sums_bytes(const fedmq_layout_t *layout, size_t begin, size_t end)
{
    size_t max_bytes = 0;
    for (size_t offset = begin; offset < end; offset += FEDMQ_TILE_BYTES) {
        size_t bytes = fedmq_get_sums_offset(layout, FEDMQ_MIN(offset + FEDMQ_TILE_BYTES, end)) -
                       fedmq_get_sums_offset(layout, offset);
        max_bytes = FEDMQ_MAX(max_bytes, bytes);
    }
    return max_bytes;
}

static bool fold_partition(void *user, fedmq_partition_t partition, fedmq_error_t *err)
{
    const pass_t *pass = user;
    scratch_t scratch = {};
    FEDMQ_AUTO(fedmq_buffer_release) fedmq_buffer_t *memory = nullptr;
    size_t step_bytes = partition.end - partition.begin;
    if (pass->is_tiled) {
        size_t sums_bytes =
            get_max_tile_sums_bytes(pass->aggregation->layout, partition.begin, partition.end);
        memory = fedmq_buffer_new(nullptr,
                                  sums_bytes + pass->record_count * FEDMQ_SPOOL_RECORD_BYTES, err);
        if (!memory)
            return false;
        scratch.sums = memory->data;
        scratch.records = memory->data + sums_bytes;
        step_bytes = FEDMQ_TILE_BYTES;
    }
    scratch.terms = fedmq_alloc(pass->updates.count, sizeof *scratch.terms);
    for (size_t offset = partition.begin; offset < partition.end && err->code == FEDMQ_OK;
         offset += step_bytes)
        fold_range(pass, offset, FEDMQ_MIN(offset + step_bytes, partition.end), &scratch, err);
    free(scratch.terms);
    return err->code == FEDMQ_OK;
}

static void publish_result(fedmq_aggregation_t *aggregation, fedmq_buffer_t *result)
{
    fedmq_mean_fn *on_mean = aggregation->on_mean;
    aggregation->on_mean = nullptr;
    if (!on_mean)
        return;
    fedmq_layout_t *layout =
        aggregation->ends_in_partial
            ? fedmq_create_partial_layout(aggregation->layout, &aggregation->folded_totals,
                                          &aggregation->failure)
            : fedmq_layout_retain(aggregation->layout);
    FEDMQ_AUTO(fedmq_params_release) fedmq_params_t *mean = nullptr;
    if (aggregation->failure.code == FEDMQ_OK)
        mean = aggregation->step ? fedmq_step_create_model(aggregation->step, result)
                                 : fedmq_params_wrap(layout, result, aggregation->base->metadata);
    fedmq_layout_release(&layout);
    on_mean(aggregation->owner, mean, mean ? nullptr : &aggregation->failure);
}

static fedmq_totals_t compute_totals(const pass_t *pass)
{
    fedmq_totals_t totals = pass->aggregation->folded_totals;
    for (size_t i = 0; i < pass->updates.count; i++) {
        const fedmq_update_t *update = pass->updates.items[i];
        if (update->partial)
            fedmq_totals_merge(&totals, update->partial);
        else
            fedmq_totals_add(&totals, &(fedmq_term_t){nullptr, update->weight, update->is_diff});
    }
    return totals;
}

static void finish_pass(void *user, const fedmq_error_t *failure)
{
    pass_t *pass = user;
    fedmq_aggregation_t *aggregation = pass->aggregation;
    if (failure)
        aggregation->failure = *failure;
    aggregation->folded_totals = pass->totals;
    aggregation->is_folding = false;
    aggregation->budget->fold_count--;
    fedmq_updates_clear(&pass->updates);
    if (pass->is_final)
        publish_result(aggregation, pass->result);
    else
        fedmq_memory_budget_schedule(aggregation);
    fedmq_buffer_release(&pass->result);
    fedmq_aggregation_release(&pass->aggregation);
    free(pass);
}

static void move_updates(pass_t *pass, fedmq_updates_t *source)
{
    for (size_t i = 0; i < source->count; i++)
        fedmq_updates_add(&pass->updates, source->items[i]);
    source->count = 0;
}

/* The mean overwrites an update's buffer, which saves memory and memory bandwidth. */
static fedmq_buffer_t *allocate_result(const pass_t *pass, fedmq_error_t *err)
{
    const fedmq_aggregation_t *aggregation = pass->aggregation;
    if (aggregation->ends_in_partial)
        return fedmq_buffer_new(aggregation->budget->buffer_pool,
                                fedmq_get_partial_offset(aggregation->layout, &pass->totals,
                                                         aggregation->layout->bytes),
                                err);
    if (pass->totals.count == 0 && !(aggregation->step && aggregation->step->privacy.sites > 0))
        return fedmq_reject_null(err, "the weights of the accepted updates sum to zero");
    for (size_t i = 0; i < pass->updates.count; i++) {
        fedmq_buffer_t *buffer = pass->updates.items[i]->buffer;
        if (buffer && !pass->updates.items[i]->partial && !fedmq_buffer_is_shared(buffer))
            return fedmq_buffer_retain(buffer);
    }
    return fedmq_buffer_new(aggregation->budget->buffer_pool, aggregation->layout->bytes, err);
}

static int compare_sites(const void *left, const void *right)
{
    return strcmp((*(fedmq_update_t *const *)left)->site, (*(fedmq_update_t *const *)right)->site);
}

static void collect_updates(pass_t *pass)
{
    fedmq_aggregation_t *aggregation = pass->aggregation;
    move_updates(pass, &aggregation->buffered);
    if (pass->is_final) {
        size_t spooled_count = aggregation->spooled.count;
        pass->is_tiled = spooled_count > 0 || aggregation->ends_in_partial ||
                         fedmq_aggregation_needs_unrounded_mean(aggregation);
        pass->record_count = aggregation->rule.reduce_range
                                 ? spooled_count
                                 : FEDMQ_MIN(spooled_count, MAX_SPOOLED_TILES);
        move_updates(pass, &aggregation->spooled);
    }
    for (size_t i = 0; i < pass->updates.count; i++)
        pass->is_tiled |= pass->updates.items[i]->partial != nullptr;
    if (pass->updates.count > 0)
        qsort(pass->updates.items, pass->updates.count, sizeof(fedmq_update_t *), compare_sites);
}

/* False after a failure, or if the aggregation was destroyed while weights were computed. */
static bool allocate_output(pass_t *pass)
{
    fedmq_aggregation_t *aggregation = pass->aggregation;
    fedmq_error_t *err = &aggregation->failure;
    if (err->code != FEDMQ_OK || (pass->is_final && !aggregation->on_mean))
        return false;
    if (pass->is_final)
        pass->result = allocate_result(pass, err);
    else if (!aggregation->sums)
        aggregation->sums =
            fedmq_buffer_new(aggregation->budget->buffer_pool, aggregation->sums_bytes, err);
    return err->code == FEDMQ_OK;
}

static void start_pass(void *user, const fedmq_error_t *failure)
{
    pass_t *pass = user;
    fedmq_pool_t *pool = pass->aggregation->budget->pool;
    size_t bytes = pass->aggregation->layout->bytes;
    pass->totals = compute_totals(pass);
    if (failure || !allocate_output(pass) || bytes == 0) {
        finish_pass(pass, failure);
        return;
    }
    size_t partition_count = fedmq_count_partitions(pool, bytes, FEDMQ_MAX(pass->updates.count, 1));
    if (pass->record_count > 0) /* even a small read of the spool must not block the event loop */
        partition_count = FEDMQ_MAX(partition_count, 1);
    fedmq_parallel_for(
        pool, (fedmq_parallel_for_t){bytes, partition_count, fold_partition, finish_pass, pass});
}

void fedmq_aggregation_fold(fedmq_aggregation_t *self)
{
    pass_t *pass = FEDMQ_NEW(pass_t, self, .is_final = self->on_mean != nullptr);
    self->references++;
    self->is_folding = true;
    self->budget->fold_count++;
    collect_updates(pass);
    if (self->rule.compute_weights)
        fedmq_aggregation_compute_weights(self, &pass->updates,
                                          (fedmq_completion_t){start_pass, pass});
    else
        start_pass(pass, nullptr);
}
