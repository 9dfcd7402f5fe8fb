/* Decides which updates are buffered, queued or spooled, and when to fold early.
 *
 * While links are fast, queueing an upload costs nothing, since earlier uploads saturate the
 * broker. When links are the bottleneck, queueing wastes time, so further updates are spooled. */
#include "broker/aggregate/internal.h"
#include "common/resources.h"

#include <assert.h>

enum {
    MIN_BUDGET_BYTES = 256 << 20,
    /* Outside the budget: the model sent, its successor, a checkpoint that is being written, one
     * that is queued, and a pooled buffer; and the frames in flight. */
    OTHER_MODELS = 5,
    OTHER_BYTES = 64 << 20,
    FOLD_BATCH_SIZE = 32, /* enough updates to amortize a pass over the sums */
    RATE_WINDOW_MS = 150,
    SLOW_BYTES_PER_MS = 200000, /* a disk keeps up with this */
};

/* Float32 sums and two updates, or four updates, plus a margin for a model's integers. */
constexpr double BUDGET_MODELS = 4.2;

static void adapt_budget(fedmq_memory_budget_t *self)
{
    uint64_t memory_bytes = self->memory_bytes, model_bytes = 0, rules_bytes = 0;
    if (memory_bytes == 0)
        return;
    for (size_t i = 0; i < self->demand_count; i++) {
        model_bytes = FEDMQ_MAX(model_bytes, self->demands[i].model_bytes);
        rules_bytes = FEDMQ_MAX(rules_bytes, self->demands[i].rules_bytes);
    }
    uint64_t requested_bytes = (uint64_t)(BUDGET_MODELS * (double)model_bytes);
    uint64_t held_bytes = OTHER_MODELS * model_bytes + rules_bytes + OTHER_BYTES;
    uint64_t other_bytes = FEDMQ_MAX(held_bytes, memory_bytes / 2);
    uint64_t available_bytes = memory_bytes - FEDMQ_MIN(other_bytes, memory_bytes);
    self->budget_bytes = FEDMQ_MIN(FEDMQ_MAX(requested_bytes, MIN_BUDGET_BYTES), available_bytes);
}

/* `demand_count` if `owner` has none. */
static size_t find_demand_index(const fedmq_memory_budget_t *self, const void *owner)
{
    size_t index = 0;
    while (index < self->demand_count && self->demands[index].owner != owner)
        index++;
    return index;
}

static void raise_demand(fedmq_memory_budget_t *self, const void *owner, uint64_t model_bytes,
                         uint64_t rules_bytes)
{
    size_t index = find_demand_index(self, owner);
    if (index == self->demand_count) {
        self->demands = fedmq_grow(self->demands, &self->demand_capacity, ++self->demand_count,
                                   sizeof *self->demands);
        self->demands[index] = (fedmq_memory_demand_t){.owner = owner};
    }
    fedmq_memory_demand_t *demand = &self->demands[index];
    demand->model_bytes = FEDMQ_MAX(demand->model_bytes, model_bytes);
    demand->rules_bytes = FEDMQ_MAX(demand->rules_bytes, rules_bytes);
    adapt_budget(self);
}

void fedmq_memory_budget_remove_demand(fedmq_memory_budget_t *self, const void *owner)
{
    size_t index = find_demand_index(self, owner);
    if (index == self->demand_count)
        return;
    self->demands[index] = self->demands[--self->demand_count];
    adapt_budget(self);
    self->is_pending = true;
}

/* Each model carries its optimizer's state. SCAFFOLD, whose variates are among the tensors, copies
 * the model to attach and to detach them, and a secure sum is decoded into a copy. */
void fedmq_memory_budget_allow_for(fedmq_memory_budget_t *self, const void *owner,
                                   const fedmq_layout_t *model, const fedmq_rules_t *rules)
{
    bool is_copied = fedmq_rules_get_features(rules) &
                     (FEDMQ_FEATURE_SCAFFOLD | FEDMQ_FEATURE_SECURE_AGGREGATION);
    uint64_t bytes =
        OTHER_MODELS * fedmq_step_get_state_bytes(rules, model) + (is_copied ? model->bytes : 0);
    raise_demand(self, owner, model->bytes, bytes);
}

fedmq_memory_budget_t *fedmq_memory_budget_new(uint64_t budget_bytes, const char *spool_directory,
                                               fedmq_buffer_pool_t *buffer_pool,
                                               fedmq_buffer_pool_t *state_pool, fedmq_pool_t *pool)
{
    auto self = FEDMQ_NEW(fedmq_memory_budget_t, budget_bytes,
                          .memory_bytes = budget_bytes ? 0 : fedmq_get_memory_bytes(),
                          .spool_directory = fedmq_strdup(spool_directory),
                          .buffer_pool = buffer_pool, .state_pool = state_pool, .pool = pool);
    adapt_budget(self);
    TAILQ_INIT(&self->pending_list);
    return self;
}

void fedmq_memory_budget_destroy(fedmq_memory_budget_t **self_p)
{
    if (*self_p) {
        free((*self_p)->spool_directory);
        free((*self_p)->demands);
    }
    free(*self_p);
    *self_p = nullptr;
}

static bool has_capacity(const fedmq_memory_budget_t *self, uint64_t bytes)
{
    return self->used_bytes + bytes <= self->budget_bytes;
}

void fedmq_memory_budget_plan(fedmq_aggregation_t *aggregation)
{
    fedmq_memory_budget_t *self = aggregation->budget;
    size_t model_bytes = aggregation->layout->bytes;
    /* A rejected update may have defined an earlier layout. */
    fedmq_memory_budget_remove_demand(self, aggregation);
    raise_demand(self, aggregation, model_bytes, 0);

    size_t sums_bytes = aggregation->is_masked
                            ? model_bytes
                            : fedmq_get_sums_offset(aggregation->layout, model_bytes);
    bool all_fit = aggregation->site_count <= FOLD_BATCH_SIZE &&
                   has_capacity(self, aggregation->site_count * model_bytes);
    bool may_fold_early = !aggregation->is_reproducible && !aggregation->rule.reduce_range &&
                          !aggregation->rule.compute_weights;
    if (!all_fit && may_fold_early && has_capacity(self, sums_bytes + model_bytes)) {
        aggregation->sums_bytes = sums_bytes;
        self->used_bytes += sums_bytes;
    }
}

void fedmq_memory_budget_release(fedmq_memory_budget_t *self, size_t bytes)
{
    self->used_bytes -= bytes;
    self->is_pending = true;
}

void fedmq_memory_budget_schedule(fedmq_aggregation_t *aggregation)
{
    fedmq_memory_budget_t *self = aggregation->budget;
    self->is_pending = true;
    if (!aggregation->is_scheduled) {
        aggregation->is_scheduled = true;
        aggregation->references++;
        TAILQ_INSERT_TAIL(&self->pending_list, aggregation, link);
    }
}

static void allocate_storage(fedmq_update_t *self, fedmq_completion_t completion)
{
    fedmq_error_t err;
    size_t bytes = self->layout->bytes;
    if (!self->needs_memory && !has_capacity(self->budget, bytes)) {
        self->region = fedmq_spool_reserve(&self->aggregation->spool, bytes);
        self->stream.is_blocking = true;
    } else if ((self->buffer = fedmq_buffer_new(self->budget->buffer_pool, bytes, &err))) {
        self->stream.memory = self->decoder ? nullptr : self->buffer->data;
        if (self->aggregation) {
            self->budget->used_bytes += bytes;
            self->aggregation->arriving_count++;
        }
    }
    completion.run(completion.owner, self->buffer || self->stream.is_blocking ? nullptr : &err);
}

void fedmq_reserve_update_storage(fedmq_payload_stream_t *stream, fedmq_completion_t completion)
{
    auto self = (fedmq_update_t *)stream;
    if (self->needs_memory || fedmq_is_inline(stream->byte_count)) {
        allocate_storage(self, completion);
        return;
    }
    self->on_allocated = completion;
    TAILQ_INSERT_TAIL(&self->aggregation->waiting, self, link);
    fedmq_memory_budget_schedule(self->aggregation);
}

static bool will_release_buffer(const fedmq_aggregation_t *aggregation)
{
    return aggregation->sums_bytes > 0 &&
           (aggregation->is_folding || aggregation->arriving_count > 0 ||
            aggregation->buffered.count > 0);
}

static void allocate_queued_updates(fedmq_memory_budget_t *self, fedmq_aggregation_t *aggregation)
{
    while (!TAILQ_EMPTY(&aggregation->waiting)) {
        fedmq_update_t *update = TAILQ_FIRST(&aggregation->waiting);
        if (!has_capacity(self, update->layout->bytes) && will_release_buffer(aggregation) &&
            !self->are_links_slow)
            return;
        TAILQ_REMOVE(&aggregation->waiting, update, link);
        fedmq_completion_t completion = update->on_allocated;
        assert(completion.run);
        update->on_allocated = (fedmq_completion_t){};
        allocate_storage(update, completion);
    }
}

static bool is_fold_due(const fedmq_aggregation_t *aggregation)
{
    if (aggregation->is_folding)
        return false;
    if (aggregation->on_mean)
        return true;
    bool is_budget_needed = !TAILQ_EMPTY(&aggregation->waiting) && aggregation->arriving_count == 0;
    return aggregation->sums_bytes > 0 &&
           aggregation->buffered.count >= (is_budget_needed ? 1 : FOLD_BATCH_SIZE);
}

void fedmq_memory_budget_advance(fedmq_memory_budget_t *self)
{
    while (self->is_pending) {
        self->is_pending = false;
        for (fedmq_aggregation_t *next = TAILQ_FIRST(&self->pending_list); next;) {
            fedmq_aggregation_t *aggregation = next;
            allocate_queued_updates(self, aggregation);
            if (is_fold_due(aggregation))
                fedmq_aggregation_fold(aggregation);
            next = TAILQ_NEXT(aggregation, link);
            if (TAILQ_EMPTY(&aggregation->waiting) && !is_fold_due(aggregation)) {
                TAILQ_REMOVE(&self->pending_list, aggregation, link);
                aggregation->is_scheduled = false;
                fedmq_aggregation_release(&aggregation);
            }
        }
    }
    self->are_links_slow = false;
}

void fedmq_memory_budget_tick(fedmq_memory_budget_t *self, uint64_t moved_bytes, uint64_t now_ms)
{
    uint64_t elapsed_ms = now_ms - self->window_start_ms;
    if (!TAILQ_EMPTY(&self->pending_list) && self->fold_count == 0) {
        if (elapsed_ms < RATE_WINDOW_MS)
            return;
        self->are_links_slow =
            moved_bytes - self->window_start_bytes < elapsed_ms * SLOW_BYTES_PER_MS;
        self->is_pending = true;
    }
    self->window_start_ms = now_ms;
    self->window_start_bytes = moved_bytes;
}

void fedmq_memory_budget_get_usage(const fedmq_memory_budget_t *self, uint64_t *used_bytes,
                                   uint64_t *budget_bytes)
{
    *used_bytes = self->used_bytes;
    *budget_bytes = self->budget_bytes;
}
