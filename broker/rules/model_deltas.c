/* A step whose Δ is Σ scale·(to − from), for updates that were trained from different models. */
#include "broker/rules/step.h"
#include "common/reduce/convert.h"

#include <float.h>

typedef struct {
    const fedmq_model_delta_t *deltas;
    size_t count;
    double total_scale;
} source_t;

/* A stale delta may start from a NaN or Inf that the model has since replaced with a number. It
 * then counts as starting from that number. */
FEDMQ_VECTORISED static void rebase_non_finite(const double *restrict base, size_t count,
                                               double *restrict from, double *restrict to)
{
    for (size_t i = 0; i < count; i++) {
        double fallback = fabs(from[i]) <= DBL_MAX ? to[i] : base[i];
        to[i] = fabs(to[i]) <= DBL_MAX ? to[i] : fallback;
        from[i] = fabs(from[i]) <= DBL_MAX ? from[i] : base[i];
    }
}

static void read_delta(const fedmq_model_delta_t *model_delta, const fedmq_block_t *block,
                       double *from, double *to)
{
    fedmq_widen(block->dtype, model_delta->from->values->data + block->offset, block->count, from);
    fedmq_widen(block->dtype, model_delta->to->values->data + block->offset, block->count, to);
    fedmq_restore_unrounded(model_delta->to, model_delta->from, block->dtype, block->offset,
                            block->count, to);
    rebase_non_finite(block->base, block->count, from, to);
}

FEDMQ_VECTORISED static void add_delta(const double *restrict from, const double *restrict to,
                                       size_t count, double scale, double *restrict delta)
{
    for (size_t i = 0; i < count; i++)
        delta[i] += scale * (to[i] - from[i]);
}

/* Sums the differences from the first `to`, so that a value on which all agree keeps its bits. */
static void get_mean(const void *user, const fedmq_block_t *block, double *mean)
{
    const source_t *source = user;
    alignas(64) double first[FEDMQ_BLOCK_VALUES], from[FEDMQ_BLOCK_VALUES], to[FEDMQ_BLOCK_VALUES];
    read_delta(source->deltas, block, from, first);
    memcpy(mean, first, block->count * sizeof *mean);
    for (size_t i = 1; i < source->count; i++) {
        read_delta(&source->deltas[i], block, from, to);
        add_delta(first, to, block->count, source->deltas[i].scale / source->total_scale, mean);
    }
}

static void get_delta(const void *user, const fedmq_block_t *block, double *delta)
{
    const source_t *source = user;
    if (block->role == FEDMQ_BUFFER) {
        get_mean(source, block, delta);
        fedmq_compute_delta(block->base, false, block->count, delta);
        return;
    }
    alignas(64) double from[FEDMQ_BLOCK_VALUES], to[FEDMQ_BLOCK_VALUES];
    memset(delta, 0, block->count * sizeof *delta);
    for (size_t i = 0; i < source->count; i++) {
        read_delta(&source->deltas[i], block, from, to);
        add_delta(from, to, block->count, source->deltas[i].scale, delta);
    }
}

static bool average_non_floats(const fedmq_segment_map_t *segment_map, const source_t *source,
                               uint8_t *result, fedmq_error_t *err)
{
    FEDMQ_AUTO_FREE fedmq_term_t *terms = fedmq_alloc(source->count, sizeof *terms);
    for (size_t index = 0; index < segment_map->count; index++) {
        const fedmq_segment_t *segment = &segment_map->segments[index];
        if (segment->role != FEDMQ_NOT_FLOAT)
            continue;
        for (size_t i = 0; i < source->count; i++)
            terms[i] = (fedmq_term_t){source->deltas[i].to->values->data + segment->begin,
                                      .weight = source->deltas[i].scale};
        fedmq_fold_t fold = {.layout = segment_map->model->layout,
                             .begin = segment->begin,
                             .end = segment->end,
                             .base = segment_map->model->values->data + segment->begin,
                             .terms = terms,
                             .term_count = source->count,
                             .result = result + segment->begin};
        if (!fedmq_fold(&fold, err))
            return false;
    }
    return true;
}

fedmq_params_t *fedmq_apply_model_deltas(const fedmq_step_t *step,
                                         const fedmq_model_delta_t *deltas, size_t count,
                                         fedmq_buffer_pool_t *buffer_pool, fedmq_error_t *err)
{
    source_t source = {deltas, count, .total_scale = 0};
    for (size_t i = 0; i < count; i++)
        source.total_scale += deltas[i].scale;
    size_t bytes = step->segment_map.model->layout->bytes;
    FEDMQ_AUTO(fedmq_buffer_release)
    fedmq_buffer_t *values = fedmq_buffer_new(buffer_pool, bytes, err);
    bool ok = values && average_non_floats(&step->segment_map, &source, values->data, err) &&
              fedmq_step_take(step, 0, bytes, get_delta, get_mean, &source, values->data, err);
    return ok ? fedmq_step_create_model(step, values) : nullptr;
}
