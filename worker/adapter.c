#include "worker/adapter.h"

#include "common/alloc.h"

#include <string.h>

typedef struct {
    fedmq_tensor_t *items;
    size_t count;
} tensor_list_t;

/* A reply's tensors, by where their names occur. */
typedef struct {
    tensor_list_t sent;    /* in the task */
    tensor_list_t frozen;  /* only in the job's whole model */
    tensor_list_t unknown; /* in neither */
} partition_t;

static void append_tensor(tensor_list_t *list, fedmq_tensor_t tensor)
{
    list->items[list->count++] = tensor;
}

static bool partition_tensors(const fedmq_task_header_t *header, const fedmq_reply_t *reply,
                              size_t count, partition_t *partition, fedmq_error_t *err)
{
    for (size_t i = 0; i < count; i++) {
        fedmq_tensor_t tensor =
            reply->params ? fedmq_params_at(reply->params, i) : reply->tensors[i];
        if (!fedmq_tensor_measure(&tensor, &(size_t){}, err))
            return false;
        if (fedmq_layout_find(header->layout, tensor.name))
            append_tensor(&partition->sent, tensor);
        else if (fedmq_name_set_contains(&header->model_names, tensor.name))
            append_tensor(&partition->frozen, tensor);
        else
            append_tensor(&partition->unknown, tensor);
    }
    return true;
}

/* By value, since tied tensors stop sharing memory in a file or on their way from a GPU. */
static bool is_alias(const fedmq_tensor_t *left, const fedmq_tensor_t *right)
{
    if (left->dtype != right->dtype || left->rank != right->rank)
        return false;
    for (size_t axis = 0; axis < left->rank; axis++)
        if (left->shape[axis] != right->shape[axis])
            return false;
    return left->data == right->data ||
           (left->data && right->data &&
            memcmp(left->data, right->data, fedmq_tensor_bytes(left)) == 0);
}

static bool contains_alias(tensor_list_t list, const fedmq_tensor_t *tensor)
{
    for (size_t i = 0; i < list.count; i++)
        if (is_alias(&list.items[i], tensor))
            return true;
    return false;
}

/* One tensor that is not an alias gets the update rejected, so the search ends there. */
static void keep_unexpected_tensors(partition_t *partition)
{
    const fedmq_tensor_t *tensor = partition->unknown.items;
    const fedmq_tensor_t *end = tensor + partition->unknown.count;
    while (tensor < end &&
           (contains_alias(partition->sent, tensor) || contains_alias(partition->frozen, tensor)))
        tensor++;
    while (tensor < end)
        append_tensor(&partition->sent, *tensor++);
}

/* The saved model would have a trained and a stale copy of the same weights. Equal values prove no
 * tie here: a frozen tensor may be a copy of the initial model. */
static bool check_ties(const partition_t *partition, fedmq_error_t *err)
{
    for (size_t i = 0; i < partition->frozen.count; i++) {
        const fedmq_tensor_t *frozen = &partition->frozen.items[i];
        for (size_t j = 0; frozen->data && j < partition->sent.count; j++) {
            const fedmq_tensor_t *trained = &partition->sent.items[j];
            if (frozen->data != trained->data || fedmq_tensor_bytes(frozen) == 0 ||
                !is_alias(frozen, trained))
                continue;
            fedmq_fail(err, FEDMQ_REFUSED,
                       "frozen, but tied to the trainable \"%.200s\": make both trainable",
                       trained->name);
            return fedmq_add_tensor_context(frozen->name, err);
        }
    }
    return true;
}

static fedmq_params_t *convert_tensors(fedmq_adapter_t *self, fedmq_site_protocol_t *protocol,
                                       tensor_list_t sources, bool is_diff, fedmq_error_t *err)
{
    fedmq_layout_t *layout = protocol->task_header->layout;
    FEDMQ_AUTO_FREE fedmq_tensor_t *targets = fedmq_alloc(sources.count, sizeof *targets);
    for (size_t i = 0; i < sources.count; i++) {
        fedmq_tensor_t tensor = sources.items[i];
        const fedmq_entry_t *entry = fedmq_layout_find(layout, tensor.name);
        if (entry && entry->declared_dtype != tensor.dtype &&
            fedmq_dtype_is_convertible(entry->declared_dtype) &&
            fedmq_dtype_is_convertible(tensor.dtype)) {
            tensor.dtype = entry->declared_dtype;
            tensor.data = nullptr;
        }
        targets[i] = tensor;
    }
    fedmq_params_t *params =
        fedmq_params_copy_tensors(targets, sources.count, layout, protocol->buffer_pool, err);
    for (size_t i = 0; params && i < sources.count; i++)
        if (sources.items[i].data != targets[i].data &&
            !fedmq_float_converter_write(&self->converter, &sources.items[i], is_diff, params, err))
            fedmq_params_release(&params);
    return params;
}

/* True if adapting would change nothing. No name is looked up, so that the common case is fast. */
static bool needs_no_adaptation(const fedmq_layout_t *layout, const fedmq_reply_t *reply)
{
    unsigned float_types = 0; /* one bit per dtype */
    for (size_t i = 0; i < layout->range_count; i++)
        if (fedmq_dtype_is_convertible(layout->ranges[i].declared_dtype))
            float_types |= 1U << layout->ranges[i].declared_dtype;
    for (size_t i = 0; i < reply->tensor_count; i++)
        if (fedmq_dtype_is_convertible(reply->tensors[i].dtype))
            float_types |= 1U << reply->tensors[i].dtype;
    return !reply->params && reply->tensor_count <= layout->count &&
           (float_types & (float_types - 1)) == 0;
}

fedmq_params_t *fedmq_adapter_copy_reply(fedmq_adapter_t *self, fedmq_site_protocol_t *protocol,
                                         const fedmq_reply_t *reply, const char **cause,
                                         fedmq_error_t *err)
{
    fedmq_layout_t *layout = protocol->task_header->layout;
    if (needs_no_adaptation(layout, reply))
        return fedmq_params_copy_tensors(reply->tensors, reply->tensor_count, layout,
                                         protocol->buffer_pool, err);
    size_t count = reply->params ? fedmq_params_count(reply->params) : reply->tensor_count;
    FEDMQ_AUTO_FREE fedmq_tensor_t *items = fedmq_alloc(count, 3 * sizeof *items);
    partition_t partition = {{items, 0}, {items + count, 0}, {items + 2 * count, 0}};
    *cause = "a frozen tensor is tied to a trainable one: make both trainable";
    if (!partition_tensors(protocol->task_header, reply, count, &partition, err) ||
        (!self->has_checked_ties && !check_ties(&partition, err)))
        return nullptr;
    self->has_checked_ties |= partition.frozen.count > 0;
    *cause = "a value overflows the type of the model's tensor";
    keep_unexpected_tensors(&partition);
    return convert_tensors(self, protocol, partition.sent, reply->is_diff, err);
}
