#include "broker/rules/step.h"

#include "broker/rules/model_state.h"
#include "broker/rules/privacy.h"
#include "common/reduce/convert.h"
#include "common/reduce/format.h"

#include <float.h>
#include <sodium.h>
#include <stdio.h>

/* ---- The state: one flat tensor per moment and float dtype ---------------------------------- */

typedef char moment_name_t[32];

static const char *format_moment_name(moment_name_t name, size_t moment, fedmq_dtype_t dtype)
{
    snprintf(name, sizeof(moment_name_t), "moment%zu.%s", moment + 1, fedmq_dtype_name(dtype));
    return name;
}

static fedmq_layout_t *create_state_layout(const fedmq_layout_t *model, size_t moment_count,
                                           fedmq_error_t *err)
{
    enum { MAX_COUNT = FEDMQ_MAX_MOMENTS * FEDMQ_DTYPE_COUNT };
    fedmq_tensor_t tensors[MAX_COUNT];
    moment_name_t names[MAX_COUNT];
    uint64_t lengths[MAX_COUNT];
    size_t count = 0;
    for (auto range = model->ranges; range < model->ranges + model->range_count; range++) {
        for (size_t m = 0; m < moment_count && fedmq_get_format(range->dtype).exponent;
             m++, count++) {
            lengths[count] = range->bytes / fedmq_dtype_bytes(range->dtype);
            tensors[count] = (fedmq_tensor_t){
                format_moment_name(names[count], m, range->declared_dtype),
                fedmq_get_state_dtype(range->dtype), .rank = 1, .shape = &lengths[count]};
        }
    }
    return fedmq_layout_new(tensors, count, err);
}

uint64_t fedmq_step_get_state_bytes(const fedmq_rules_t *rules, const fedmq_layout_t *model)
{
    size_t moment_count = rules->optimizer ? rules->optimizer->moment_count : 0;
    FEDMQ_AUTO(fedmq_layout_release)
    fedmq_layout_t *state =
        moment_count ? create_state_layout(model, moment_count, &(fedmq_error_t){}) : nullptr;
    return (state ? state->bytes : 0) + fedmq_get_residual_bytes(model);
}

static bool prepare_state(fedmq_step_t *self, fedmq_buffer_pool_t *buffer_pool, fedmq_error_t *err)
{
    const fedmq_params_t *model = self->segment_map.model, *previous = fedmq_get_rule_state(model);
    FEDMQ_AUTO(fedmq_layout_release)
    fedmq_layout_t *layout = create_state_layout(model->layout, self->optimizer->moment_count, err);
    if (!layout)
        return false;
    char id[2 * FEDMQ_ID_BYTES + 1];
    FEDMQ_AUTO_FREE char *metadata = fedmq_format(
        "{\"layout\":\"%s\",\"rule\":\"%s\"}",
        sodium_bin2hex(id, sizeof id, model->layout->id, FEDMQ_ID_BYTES), self->optimizer->name);
    if (previous && previous->metadata && strcmp(previous->metadata, metadata) == 0 &&
        fedmq_layout_equal(previous->layout, layout))
        self->previous_moments = previous->values->data;
    for (size_t m = 0; m < self->optimizer->moment_count; m++) {
        for (size_t i = 0; i < model->layout->range_count; i++) {
            fedmq_dtype_t dtype = model->layout->ranges[i].declared_dtype;
            auto entry = fedmq_layout_find(layout, format_moment_name((moment_name_t){}, m, dtype));
            self->moment_offsets[m][dtype] = entry ? entry->offset : 0;
        }
    }
    self->state = fedmq_params_allocate(layout, metadata, buffer_pool, err);
    return self->state != nullptr;
}

fedmq_step_t *fedmq_step_new(const fedmq_rules_t *rules, fedmq_params_t *model,
                             fedmq_buffer_pool_t *buffer_pool, fedmq_error_t *err)
{
    fedmq_step_t *self = FEDMQ_NEW(fedmq_step_t, fedmq_segment_map_new(model, rules),
                                   rules->privacy, .optimizer = rules->optimizer);
    memcpy(self->hyperparameters, rules->hyperparameters, sizeof self->hyperparameters);
    if (!fedmq_init_rounding(&self->rounding, model, buffer_pool, err) ||
        (self->optimizer && !prepare_state(self, buffer_pool, err)))
        fedmq_step_destroy(&self);
    return self;
}

void fedmq_step_destroy(fedmq_step_t **self_p)
{
    fedmq_step_t *self = *self_p;
    *self_p = nullptr;
    if (!self)
        return;
    fedmq_segment_map_clear(&self->segment_map);
    fedmq_params_release(&self->rounding.residual);
    fedmq_params_release(&self->state);
    free(self);
}

fedmq_params_t *fedmq_step_create_model(const fedmq_step_t *self, fedmq_buffer_t *values)
{
    const fedmq_params_t *base = self->segment_map.model;
    fedmq_params_t *model = fedmq_params_wrap(base->layout, values, base->metadata);
    fedmq_set_model_state(model, self->state, self->rounding.residual);
    return model;
}

/* ---- A block ------------------------------------------------------------------------------- */

static bool is_frozen(const fedmq_step_t *self, const fedmq_block_t *block)
{
    return self->privacy.clip_norm > 0 && block->role != FEDMQ_PARAMETER;
}

/* A buffer's moments are written too, as zeros. */
static bool apply_optimizer(const fedmq_step_t *self, const fedmq_block_t *block, double *delta)
{
    alignas(64) double moments[FEDMQ_MAX_MOMENTS][FEDMQ_BLOCK_VALUES];
    fedmq_dtype_t dtype = fedmq_get_state_dtype(block->dtype);
    size_t offsets[FEDMQ_MAX_MOMENTS], count = self->optimizer->moment_count;
    for (size_t m = 0; m < count; m++) {
        offsets[m] = self->moment_offsets[m][block->declared_dtype] +
                     block->index * fedmq_dtype_bytes(dtype);
        if (self->previous_moments && block->role == FEDMQ_PARAMETER)
            fedmq_widen(dtype, self->previous_moments + offsets[m], block->count, moments[m]);
        else
            memset(moments[m], 0, block->count * sizeof(double));
    }
    if (block->role == FEDMQ_PARAMETER)
        self->optimizer->step(self->hyperparameters, block->count, delta, moments[0], moments[1]);
    bool is_finite = true;
    for (size_t m = 0; m < count; m++)
        is_finite &=
            fedmq_narrow(dtype, moments[m], block->count, self->state->values->data + offsets[m]);
    return is_finite;
}

/* In this form a Δ of 0 keeps even the sign of a zero. */
FEDMQ_VECTORISED static void add_base(const double *restrict base, size_t count,
                                      double *restrict delta)
{
    for (size_t i = 0; i < count; i++)
        delta[i] = base[i] - (0 - delta[i]);
}

FEDMQ_VECTORISED static bool are_finite(const double *values, size_t count)
{
    uint64_t is_any_non_finite = 0;
    for (size_t i = 0; i < count; i++)
        is_any_non_finite |= !(fabs(values[i]) <= DBL_MAX);
    return !is_any_non_finite;
}

static void replace_non_finite(const fedmq_block_t *block, fedmq_delta_fn *get_mean,
                               const void *source, double *values)
{
    if (are_finite(block->base, block->count))
        return;
    alignas(64) double means[FEDMQ_BLOCK_VALUES];
    get_mean(source, block, means);
    for (size_t i = 0; i < block->count; i++)
        values[i] = isfinite(block->base[i]) ? values[i] : means[i];
}

bool fedmq_step_take(const fedmq_step_t *self, size_t begin, size_t end, fedmq_delta_fn *get_delta,
                     fedmq_delta_fn *get_mean, const void *source, uint8_t *result,
                     fedmq_error_t *err)
{
    const fedmq_privacy_t *privacy = &self->privacy;
    alignas(64) double delta[FEDMQ_BLOCK_VALUES];
    fedmq_block_t block;
    for (fedmq_block_start(&block, &self->segment_map, begin, end); fedmq_block_next(&block);) {
        uint8_t *values = result + (block.offset - begin);
        if (block.role == FEDMQ_NOT_FLOAT) {
            if (is_frozen(self, &block))
                memcpy(values, self->segment_map.model->values->data + block.offset, block.bytes);
            continue;
        }
        if (is_frozen(self, &block)) {
            memset(delta, 0, block.count * sizeof *delta);
        } else {
            get_delta(source, &block, delta);
            if (privacy->clip_norm > 0)
                fedmq_noise_add(delta, block.count,
                                privacy->noise_multiplier * privacy->clip_norm /
                                    (double)privacy->sites);
            fedmq_compute_delta(block.base, true, block.count, delta); /* 0 at a NaN or Inf */
        }
        if (self->optimizer && !apply_optimizer(self, &block, delta)) {
            fedmq_reject(err, "the optimizer's state is out of the range of its type");
            return fedmq_add_tensor_context(
                fedmq_layout_locate(self->segment_map.model->layout, block.offset)->name, err);
        }
        add_base(block.base, block.count, delta);
        if (get_mean && privacy->clip_norm == 0)
            replace_non_finite(&block, get_mean, source, delta);
        if (!fedmq_round_values(&self->rounding, block.dtype, block.offset, block.count, delta,
                                values, err))
            return false;
    }
    return true;
}

double fedmq_step_compute_squared_norm(const fedmq_step_t *self, size_t begin, size_t end,
                                       const uint8_t *values, bool is_diff)
{
    static const double zeros[FEDMQ_BLOCK_VALUES];
    alignas(64) double delta[FEDMQ_BLOCK_VALUES];
    double sum = 0;
    fedmq_block_t block;
    for (fedmq_block_start(&block, &self->segment_map, begin, end); fedmq_block_next(&block);) {
        if (block.role == FEDMQ_NOT_FLOAT || is_frozen(self, &block))
            continue;
        fedmq_block_compute_delta(&block, values + (block.offset - begin), is_diff, delta);
        sum += fedmq_compute_squared_distance(delta, zeros, block.count);
    }
    return sum;
}
