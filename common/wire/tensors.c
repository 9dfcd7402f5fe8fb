#include "common/wire/tensors.h"

#include "common/limits.h"

#include <string.h>

void fedmq_put_layout(fedmq_message_builder_t *builder, const fedmq_layout_t *layout)
{
    fedmq_put_list(builder, "tensors");
    for (size_t i = 0; i < layout->count; i++) {
        const fedmq_entry_t *entry = &layout->entries[i];
        fedmq_put_list(builder, nullptr);
        fedmq_put_text(builder, nullptr, entry->name);
        fedmq_put_text(builder, nullptr, fedmq_dtype_name(entry->declared_dtype));
        for (size_t axis = 0; axis < entry->rank; axis++)
            fedmq_put_uint(builder, nullptr, entry->shape[axis]);
        fedmq_put_end(builder);
    }
    fedmq_put_end(builder);
}

/* [name, type, dimensions...] */
static bool read_tensor(fedmq_value_t item, fedmq_tensor_t *tensor, fedmq_error_t *err)
{
    tensor->name = fedmq_as_text(fedmq_get_item(item, 0));
    const char *dtype = fedmq_as_text(fedmq_get_item(item, 1));
    if (!tensor->name || !dtype)
        return fedmq_reject(err, "each of \"tensors\" must start with name and type");
    if (!fedmq_dtype_parse(dtype, &tensor->dtype))
        return fedmq_reject(err, "tensor \"%.200s\" has the unknown type \"%.20s\"", tensor->name,
                            dtype);
    tensor->rank = fedmq_as_count(item) - 2;
    uint64_t *shape = fedmq_message_alloc(item.message, tensor->rank, sizeof *shape);
    for (size_t axis = 0; axis < tensor->rank; axis++)
        shape[axis] = fedmq_as_uint(fedmq_get_item(item, axis + 2));
    tensor->shape = shape;
    return fedmq_message_check(item.message, err);
}

fedmq_layout_t *fedmq_get_layout(fedmq_value_t map, fedmq_layout_t *default_layout,
                                 fedmq_error_t *err)
{
    fedmq_value_t list = fedmq_get_field(map, "tensors");
    if (!list.object && default_layout)
        return fedmq_layout_retain(default_layout);
    size_t count = fedmq_as_count(list);
    if (count > FEDMQ_MAX_TENSORS)
        return fedmq_reject_null(err, "%zu tensors are more than the limit of %d", count,
                                 FEDMQ_MAX_TENSORS);
    fedmq_tensor_t *tensors = fedmq_message_alloc(map.message, count, sizeof *tensors);
    for (size_t i = 0; i < count; i++)
        if (!read_tensor(fedmq_get_item(list, i), &tensors[i], err))
            return nullptr;

    /* The values follow in the sender's order, so a non-canonical order would misassign them. */
    fedmq_layout_t *layout = fedmq_layout_new(tensors, count, err);
    for (size_t i = 0; layout && i < count; i++) {
        if (strcmp(layout->entries[i].name, tensors[i].name) != 0) {
            fedmq_reject(err, "tensor \"%.200s\" is out of order", tensors[i].name);
            fedmq_layout_release(&layout);
        }
    }
    return layout;
}

void fedmq_put_values(fedmq_message_builder_t *builder, const fedmq_buffer_t *values,
                      uint64_t transfer, uint64_t window_bytes)
{
    if (fedmq_is_inline(values->bytes)) {
        fedmq_put_bytes(builder, "values", values->data, values->bytes);
    } else {
        fedmq_put_uint(builder, "transfer", transfer);
        fedmq_put_uint(builder, "window", window_bytes);
    }
}

bool fedmq_get_values(fedmq_value_t map, size_t bytes, fedmq_payload_t *payload, fedmq_error_t *err)
{
    *payload = (fedmq_payload_t){};
    if (fedmq_is_inline(bytes)) {
        payload->values = fedmq_get_required_bytes(map, "values", bytes);
    } else {
        payload->transfer = fedmq_get_uint(map, "transfer");
        payload->window_bytes = fedmq_get_uint(map, "window");
        if (payload->transfer == 0)
            return fedmq_reject(err, "%zu bytes of values need a \"transfer\"", bytes);
    }
    return fedmq_message_check(map.message, err);
}

fedmq_params_t *fedmq_create_payload_params(const fedmq_payload_t *payload, fedmq_layout_t *layout,
                                            const char *metadata, fedmq_buffer_pool_t *buffer_pool,
                                            fedmq_error_t *err)
{
    fedmq_params_t *params = fedmq_params_allocate(layout, metadata, buffer_pool, err);
    if (params && payload->values)
        memcpy(params->values->data, payload->values, layout->bytes);
    return params;
}
