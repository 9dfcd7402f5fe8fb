#include "common/wire/collective_call.h"

#include "common/tensor/layout.h"

#include <stdio.h>

void fedmq_put_collective_call(fedmq_message_builder_t *builder,
                               const fedmq_collective_call_t *call)
{
    fedmq_put_uint(builder, "rank", call->rank);
    fedmq_put_uint(builder, "sequence", call->sequence);
    fedmq_put_uint(builder, "operation", call->operation);
    fedmq_put_uint(builder, "reduction", call->reduction);
    fedmq_put_uint(builder, "root", call->root);
    fedmq_put_text(builder, "dtype", fedmq_dtype_name(call->dtype));
    fedmq_put_uint(builder, "count", call->count);
    fedmq_put_flag(builder, "any_count", call->takes_any_count);
    fedmq_put_text(builder, "label", *call->label ? call->label : nullptr);
}

bool fedmq_get_collective_call(fedmq_value_t map, fedmq_collective_call_t *call, fedmq_error_t *err)
{
    *call = (fedmq_collective_call_t){
        .rank = fedmq_get_uint(map, "rank"),
        .sequence = fedmq_get_uint(map, "sequence"),
        .operation = fedmq_get_choice(map, "operation", FEDMQ_BROADCAST_VALUES),
        .count = fedmq_get_uint(map, "count"),
        .takes_any_count = fedmq_get_flag(map, "any_count")};
    if (call->operation == FEDMQ_ALL_REDUCE)
        call->reduction = fedmq_get_choice(map, "reduction", FEDMQ_REDUCE_XOR);
    if (call->operation == FEDMQ_BROADCAST_VALUES)
        call->root = fedmq_get_uint(map, "root");
    if (!fedmq_dtype_parse(fedmq_get_required_text(map, "dtype"), &call->dtype))
        call->dtype = FEDMQ_DTYPE_COUNT;
    const char *label = fedmq_get_text(map, "label") ?: "";
    if ((size_t)snprintf(call->label, sizeof call->label, "%s", label) >= sizeof call->label)
        return fedmq_reject(err, "a label has at most %d bytes", FEDMQ_MAX_LABEL_BYTES);
    return fedmq_message_check(map.message, err) && fedmq_collective_call_check(call, err);
}
