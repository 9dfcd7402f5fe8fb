#include "broker/rules/model_state.h"

#include "common/alloc.h"
#include "common/reduce/convert.h"

#define RESIDUAL_METADATA "{\"part\":\"residual\"}"

fedmq_params_t *fedmq_get_rule_state(const fedmq_params_t *model)
{
    const char *metadata = model->state ? model->state->metadata : nullptr;
    return metadata && strcmp(metadata, RESIDUAL_METADATA) == 0 ? nullptr : model->state;
}

fedmq_params_t *fedmq_get_residual(const fedmq_params_t *model)
{
    const fedmq_params_t *rule_state = fedmq_get_rule_state(model);
    return rule_state ? rule_state->state : model->state;
}

void fedmq_set_model_state(fedmq_params_t *model, const fedmq_params_t *rule_state,
                           fedmq_params_t *residual)
{
    FEDMQ_AUTO(fedmq_params_release) fedmq_params_t *previous = model->state;
    if (rule_state) /* a new list node that shares the values */
        model->state =
            fedmq_params_wrap(rule_state->layout, rule_state->values, rule_state->metadata);
    fedmq_params_set_state(rule_state ? model->state : model, residual);
}

/* ---- The residual ---------------------------------------------------------------------------- */

static fedmq_tensor_t describe_residual(const fedmq_entry_t *entry)
{
    fedmq_tensor_t tensor = fedmq_entry_get_tensor(entry, nullptr);
    tensor.dtype = FEDMQ_F32;
    return tensor;
}

/* The values of the model's tensor `entry` in `residual`. nullptr if there are none. */
static uint8_t *find_residual_values(const fedmq_params_t *residual, const fedmq_entry_t *entry)
{
    auto found = residual ? fedmq_layout_find(residual->layout, entry->name) : nullptr;
    fedmq_tensor_t expected = describe_residual(entry);
    bool is_match = found && fedmq_entry_matches(found, &expected);
    return is_match ? &residual->values->data[found->offset] : nullptr;
}

fedmq_params_t *fedmq_create_residual(const fedmq_layout_t *model,
                                      bool (*has_residual)(fedmq_dtype_t),
                                      fedmq_buffer_pool_t *buffer_pool, fedmq_error_t *err)
{
    FEDMQ_AUTO_FREE fedmq_tensor_t *tensors = fedmq_alloc(model->count, sizeof *tensors);
    size_t count = 0;
    for (size_t i = 0; i < model->count; i++)
        if (has_residual(model->entries[i].dtype))
            tensors[count++] = describe_residual(&model->entries[i]);
    FEDMQ_AUTO(fedmq_layout_release) fedmq_layout_t *layout = fedmq_layout_new(tensors, count, err);
    return layout ? fedmq_params_allocate(layout, RESIDUAL_METADATA, buffer_pool, err) : nullptr;
}

/* Consecutive values of one tensor. */
typedef struct {
    uint8_t *residual; /* nullptr if the tensor has none */
    size_t count, model_bytes;
} slice_t;

static slice_t find_slice(const fedmq_params_t *residual, const fedmq_layout_t *model,
                          size_t offset, size_t max_count)
{
    const fedmq_entry_t *entry = fedmq_layout_locate(model, offset);
    size_t width = fedmq_dtype_bytes(entry->dtype), first = (offset - entry->offset) / width;
    size_t count = FEDMQ_MIN(entry->bytes / width - first, max_count);
    uint8_t *values = find_residual_values(residual, entry);
    return (slice_t){values ? values + first * sizeof(float) : nullptr, count, count * width};
}

void fedmq_read_residual(const fedmq_params_t *model, size_t offset, size_t count, double *values)
{
    const fedmq_params_t *residual = fedmq_get_residual(model);
    for (size_t index = 0; index < count;) {
        slice_t slice = find_slice(residual, model->layout, offset, count - index);
        if (slice.residual)
            fedmq_widen(FEDMQ_F32, slice.residual, slice.count, values + index);
        else
            memset(values + index, 0, slice.count * sizeof *values);
        index += slice.count;
        offset += slice.model_bytes;
    }
}

void fedmq_write_residual(fedmq_params_t *residual, const fedmq_layout_t *model, size_t offset,
                          size_t count, const double *values)
{
    for (size_t index = 0; index < count;) {
        slice_t slice = find_slice(residual, model, offset, count - index);
        fedmq_narrow(FEDMQ_F32, values + index, slice.count, slice.residual);
        index += slice.count;
        offset += slice.model_bytes;
    }
}

/* ---- Merging --------------------------------------------------------------------------------- */

/* Lists the residual of each tensor of `base`, and counts those that are from `part`. */
static size_t list_residuals(const fedmq_params_t *base, const fedmq_params_t *part,
                             fedmq_tensor_t *tensors, size_t *from_part_count)
{
    size_t count = 0;
    for (size_t i = 0; i < base->layout->count; i++) {
        const fedmq_entry_t *entry = &base->layout->entries[i];
        uint8_t *values = fedmq_layout_find(part->layout, entry->name)
                              ? find_residual_values(fedmq_get_residual(part), entry)
                              : nullptr;
        *from_part_count += values != nullptr;
        tensors[count] = describe_residual(entry);
        tensors[count].data = values ?: find_residual_values(fedmq_get_residual(base), entry);
        count += tensors[count].data != nullptr;
    }
    return count;
}

bool fedmq_merge_model_states(fedmq_params_t *merged, const fedmq_params_t *base,
                              const fedmq_params_t *part, fedmq_buffer_pool_t *buffer_pool,
                              fedmq_error_t *err)
{
    FEDMQ_AUTO_FREE fedmq_tensor_t *tensors = fedmq_alloc(base->layout->count, sizeof *tensors);
    size_t part_count = 0, count = list_residuals(base, part, tensors, &part_count);
    fedmq_params_t *residual = count ? fedmq_get_residual(part_count ? part : base) : nullptr;
    /* The residuals are copied only if both models contribute, or the source has others. */
    FEDMQ_AUTO(fedmq_params_release) fedmq_params_t *copy = nullptr;
    if (residual && ((part_count > 0 && part_count < count) || residual->layout->count != count)) {
        residual = copy = fedmq_params_copy_tensors(tensors, count, nullptr, buffer_pool, err);
        if (!copy)
            return false;
        copy->metadata = fedmq_strdup(RESIDUAL_METADATA);
    }
    const fedmq_params_t *rule_state = fedmq_get_rule_state(part);
    fedmq_set_model_state(merged, rule_state ? rule_state : fedmq_get_rule_state(base), residual);
    return true;
}
