/* Applies the rules to each update's weight, and to each range in the final pass. */
#include "broker/aggregate/internal.h"
#include "common/reduce/convert.h"
#include "common/reduce/scalar.h"

static bool has_variates(const fedmq_segment_map_t *segment_map)
{
    for (size_t i = 0; i < segment_map->count; i++)
        if (segment_map->segments[i].role == FEDMQ_CONTROL)
            return true;
    return false;
}

bool fedmq_aggregation_apply_rules(fedmq_aggregation_t *self, const fedmq_rules_t *rules,
                                   fedmq_error_t *err)
{
    fedmq_features_t features = fedmq_rules_get_features(rules);
    self->rule = rules->aggregator;
    self->clip_norm = FEDMQ_MAX(self->rule.clip_norm, rules->privacy.clip_norm);
    self->is_unweighted = features & (FEDMQ_FEATURE_AGGREGATOR | FEDMQ_FEATURE_PRIVACY);
    self->takes_step = rules->optimizer || self->clip_norm > 0 || self->rule.get_divisor;
    if (!self->takes_step && !self->rule.compute_weights &&
        fedmq_get_residual_bytes(self->base->layout) == 0)
        return true;
    if (self->rule.clip_norm > 0)
        self->unclipped_sums =
            fedmq_alloc(fedmq_count_tiles(self->base->layout->bytes), sizeof(double *));
    self->step = fedmq_step_new(rules, self->base, self->budget->state_pool, err);
    return self->step &&
           (!(features & FEDMQ_FEATURE_SCAFFOLD) || has_variates(&self->step->segment_map) ||
            fedmq_reject(err,
                         "scaffold needs the model with its control variates: see with_control"));
}

void fedmq_update_measure(fedmq_update_t *self, size_t offset, const uint8_t *values, size_t bytes)
{
    for (size_t begin = offset; self->squared_norms && begin < offset + bytes;
         begin += FEDMQ_TILE_BYTES)
        self->squared_norms[begin / FEDMQ_TILE_BYTES] = fedmq_step_compute_squared_norm(
            self->aggregation->step, begin, FEDMQ_MIN(begin + FEDMQ_TILE_BYTES, offset + bytes),
            values + (begin - offset), self->is_diff);
}

/* Δ is clipped by lowering the weight of `update` but not the divisor. */
void fedmq_aggregation_assign_weight(fedmq_aggregation_t *self, fedmq_update_t *update)
{
    if (!self->is_unweighted || update->weight == 0)
        return;
    double squared_norm = 0;
    for (size_t i = 0; update->squared_norms && i < fedmq_count_tiles(update->layout->bytes); i++)
        squared_norm += update->squared_norms[i];
    update->weight =
        sqrt(squared_norm) > self->clip_norm ? self->clip_norm / sqrt(squared_norm) : 1;
    self->weighted_count++;
}

/* The divisor of Σ weight·Δ. */
static double get_divisor(const fedmq_aggregation_t *self, fedmq_tensor_role_t role, double weight)
{
    if (self->step->privacy.sites > 0)
        return (double)self->step->privacy.sites;
    if (self->clip_norm > 0)
        return (double)self->weighted_count;
    return self->rule.get_divisor ? self->rule.get_divisor(&self->rule, role, weight) : weight;
}

typedef struct {
    const fedmq_aggregation_t *aggregation;
    const fedmq_fold_t *fold;
    double weight;
} source_t;

FEDMQ_VECTORISED static void subtract_base(const uint8_t *restrict sums,
                                           const double *restrict base, size_t count, double weight,
                                           double factor, double *restrict delta)
{
    for (size_t i = 0; i < count; i++) {
        double sum;
        memcpy(&sum, sums + i * sizeof sum, sizeof sum);
        delta[i] = (sum - weight * base[i]) * factor;
    }
}

static void get_delta(const void *user, const fedmq_block_t *block, double *delta)
{
    const source_t *source = user;
    const fedmq_fold_t *fold = source->fold;
    double divisor = get_divisor(source->aggregation, block->role, source->weight);
    if (fedmq_fold_keeps_sums(fold, block->dtype)) {
        size_t offset = fedmq_get_sums_offset(fold->layout, block->offset) -
                        fedmq_get_sums_offset(fold->layout, fold->begin);
        subtract_base(fold->sums + offset, block->base, block->count,
                      source->weight * FEDMQ_WEIGHT_SCALE, 1 / (divisor * FEDMQ_WEIGHT_SCALE),
                      delta);
        return;
    }
    fedmq_block_compute_delta(block, fold->result + (block->offset - fold->begin), false, delta);
    for (size_t i = 0; divisor != source->weight && i < block->count; i++)
        delta[i] *= source->weight / divisor;
}

static void get_mean(const void *user, const fedmq_block_t *block, double *mean)
{
    const source_t *source = user;
    const fedmq_fold_t *fold = source->fold;
    if (fedmq_fold_keeps_sums(fold, block->dtype))
        fedmq_read_means(fold, source->weight, block->offset, block->count, mean);
    else
        fedmq_widen(block->dtype, fold->result + (block->offset - fold->begin), block->count, mean);
    fedmq_aggregation_unclip_means(source->aggregation, block, mean);
}

/* With privacy a round without weight must also give a model, since failing would leak data. */
static void get_zero_delta(const void *, const fedmq_block_t *block, double *delta)
{
    memset(delta, 0, block->count * sizeof *delta);
}

bool fedmq_aggregation_finalize(const fedmq_aggregation_t *self, fedmq_fold_t *fold, double weight,
                                fedmq_error_t *err)
{
    fold->keeps_narrow_sums = fedmq_aggregation_needs_unrounded_mean(self);
    if (weight == 0)
        return fedmq_step_take(self->step, fold->begin, fold->end, get_zero_delta, nullptr, nullptr,
                               fold->result, err);
    if (!(self->rule.reduce_range ? self->rule.reduce_range(&self->rule, fold, &weight, err)
                                  : fedmq_fold(fold, err)))
        return false;
    if (self->takes_step)
        return fedmq_step_take(self->step, fold->begin, fold->end, get_delta, get_mean,
                               &(source_t){self, fold, weight}, fold->result, err);
    return !fold->keeps_narrow_sums || fedmq_round_means(&self->step->rounding, fold, weight, err);
}
