
#include "broker/rules/control_variates.h"
#include "broker/rules/blocks.h"
#include "broker/rules/model_state.h"
#include "common/reduce/convert.h"

#define TABLE_TENSOR_NAME "ledger"

enum { ID_INDEX, MISS_COUNT_INDEX };

/* `rule_state` may be nullptr. */
static bool find_table_tensor(const fedmq_params_t *rule_state, fedmq_tensor_t *tensor)
{
    auto entry = rule_state ? fedmq_layout_find(rule_state->layout, TABLE_TENSOR_NAME) : nullptr;
    if (!entry || entry->dtype != FEDMQ_U8 || entry->rank != 1)
        return false;
    *tensor = fedmq_entry_get_tensor(entry, rule_state->values->data);
    return true;
}

json_t *fedmq_variate_table_read(const fedmq_params_t *model)
{
    fedmq_tensor_t tensor;
    json_t *self = find_table_tensor(fedmq_get_rule_state(model), &tensor)
                       ? json_loadb(tensor.data, tensor.shape[0], 0, nullptr)
                       : nullptr;
    return self ? self : json_pack("{s{}}", "sites");
}

bool fedmq_variate_table_attach(const json_t *self, fedmq_params_t *model, fedmq_params_t *residual,
                                fedmq_error_t *err)
{
    FEDMQ_AUTO_FREE char *text = json_dumps(self, JSON_COMPACT | JSON_SORT_KEYS);
    uint64_t bytes = strlen(text);
    fedmq_tensor_t tensor = {TABLE_TENSOR_NAME, FEDMQ_U8, .rank = 1, .shape = &bytes, .data = text};
    FEDMQ_AUTO(fedmq_params_release) fedmq_params_t *state = fedmq_params_new(&tensor, 1, err);
    if (state)
        fedmq_set_model_state(model, state, residual);
    return state != nullptr;
}

json_t *fedmq_variate_table_create_empty(void)
{
    return json_pack("{s{} sb}", "sites", "complete", true);
}

static json_t *find_entry(const json_t *self, const char *site)
{
    return json_object_get(json_object_get(self, "sites"), site);
}

bool fedmq_variate_table_find_id(const json_t *self, const char *site, json_int_t *id)
{
    const json_t *entry = find_entry(self, site), *value = json_array_get(entry, ID_INDEX);
    *id = json_integer_value(value);
    return entry ? json_is_integer(value) : json_is_true(json_object_get(self, "complete"));
}

void fedmq_variate_table_count_variate(json_t *self, const char *site, json_int_t id)
{
    json_object_set_new(json_object_get(self, "sites"), site,
                        json_pack("[oi]", id < 0 ? json_null() : json_integer(id), 0));
}

json_int_t fedmq_variate_table_count_miss(json_t *self, const char *site)
{
    json_t *count = json_array_get(find_entry(self, site), MISS_COUNT_INDEX);
    json_integer_set(count, json_integer_value(count) + 1);
    return json_integer_value(count);
}

bool fedmq_variate_table_has_all_ids(json_t *self)
{
    const char *site;
    json_t *entry;
    json_object_foreach (json_object_get(self, "sites"), site, entry)
        if (!json_is_integer(json_array_get(entry, ID_INDEX)))
            return false;
    return true;
}

static fedmq_params_t *create_params(const fedmq_tensor_t *tensors, size_t count,
                                     const char *metadata, fedmq_buffer_pool_t *buffer_pool,
                                     fedmq_error_t *err)
{
    fedmq_params_t *params = fedmq_params_copy_tensors(tensors, count, nullptr, buffer_pool, err);
    if (params)
        params->metadata = fedmq_strdup(metadata);
    return params;
}

/* The caller frees the tensor's name. */
static fedmq_tensor_t describe_variate(const fedmq_entry_t *entry, const fedmq_params_t *state)
{
    fedmq_tensor_t variate = fedmq_entry_get_tensor(entry, nullptr);
    variate.name = fedmq_format(FEDMQ_CONTROL_PREFIX "%s", entry->name);
    variate.dtype = fedmq_get_state_dtype(entry->declared_dtype);
    const fedmq_entry_t *saved = state ? fedmq_layout_find(state->layout, variate.name) : nullptr;
    if (saved && fedmq_entry_matches(saved, &variate))
        variate.data = state->values->data + saved->offset;
    return variate;
}

static bool has_variates(const fedmq_params_t *rule_state)
{
    for (size_t i = 0; rule_state && i < rule_state->layout->count; i++)
        if (fedmq_is_variate_name(rule_state->layout->entries[i].name))
            return true;
    return false;
}

fedmq_params_t *fedmq_attach_variates(const fedmq_params_t *model, fedmq_buffer_pool_t *buffer_pool,
                                      fedmq_error_t *err)
{
    const fedmq_layout_t *layout = model->layout;
    const fedmq_params_t *rule_state = fedmq_get_rule_state(model);
    FEDMQ_AUTO_FREE fedmq_tensor_t *tensors = fedmq_alloc(2 * layout->count, sizeof *tensors);
    size_t count = layout->count;
    bool ok = true;
    for (size_t i = 0; ok && i < layout->count; i++) {
        const fedmq_entry_t *entry = &layout->entries[i];
        tensors[i] = fedmq_params_at(model, i);
        if (fedmq_get_tensor_role(entry, &(fedmq_rules_t){}) == FEDMQ_PARAMETER)
            tensors[count++] = describe_variate(entry, rule_state);
        ok = !fedmq_is_variate_name(entry->name) ||
             fedmq_reject(err, "scaffold keeps such names for its control variates") ||
             fedmq_add_tensor_context(entry->name, err);
    }
    fedmq_params_t *attached =
        ok ? create_params(tensors, count, model->metadata, buffer_pool, err) : nullptr;
    json_auto_t *table = has_variates(rule_state) ? fedmq_variate_table_read(model)
                                                  : fedmq_variate_table_create_empty();
    if (attached && !fedmq_variate_table_attach(table, attached, fedmq_get_residual(model), err))
        fedmq_params_release(&attached);
    while (count > layout->count)
        free((char *)tensors[--count].name);
    return attached;
}

fedmq_params_t *fedmq_detach_variates(const fedmq_params_t *model, fedmq_buffer_pool_t *buffer_pool,
                                      fedmq_error_t *err)
{
    size_t count = model->layout->count, model_count = 0, first_variate_index = count;
    FEDMQ_AUTO_FREE fedmq_tensor_t *tensors = fedmq_alloc(count + 1, sizeof *tensors);
    for (size_t i = 0; i < count; i++) {
        fedmq_tensor_t tensor = fedmq_params_at(model, i);
        tensors[fedmq_is_variate_name(tensor.name) ? --first_variate_index : model_count++] =
            tensor;
    }
    count += find_table_tensor(fedmq_get_rule_state(model), &tensors[count]);
    FEDMQ_AUTO(fedmq_params_release)
    fedmq_params_t *state = create_params(tensors + model_count, count - model_count,
                                          "{\"rule\":\"scaffold\"}", buffer_pool, err);
    fedmq_params_t *detached =
        state ? create_params(tensors, model_count, model->metadata, buffer_pool, err) : nullptr;
    if (detached)
        fedmq_set_model_state(detached, state, fedmq_get_residual(model));
    return detached;
}

void fedmq_control_scale(fedmq_params_t *model, double factor)
{
    fedmq_rules_t rules = {.aggregator.descriptor.features = FEDMQ_FEATURE_SCAFFOLD};
    FEDMQ_AUTO(fedmq_segment_map_clear)
    fedmq_segment_map_t segment_map = fedmq_segment_map_new(model, &rules);
    double scaled[FEDMQ_BLOCK_VALUES];
    fedmq_block_t block;
    for (fedmq_block_start(&block, &segment_map, 0, model->layout->bytes);
         fedmq_block_next(&block);) {
        if (block.role != FEDMQ_CONTROL)
            continue;
        for (size_t i = 0; i < block.count; i++)
            scaled[i] = factor * block.base[i];
        fedmq_narrow(block.dtype, scaled, block.count, model->values->data + block.offset);
    }
}
