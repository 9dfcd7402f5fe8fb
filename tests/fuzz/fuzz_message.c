/* One message's bytes, and the layout, payload and metrics in it. */
#include "common/limits.h"
#include "common/wire/message.h"
#include "common/wire/tensors.h"

#include <assert.h>

/* msgpack-c may reject what fedmq_validate_msgpack accepts, but must agree on the length. */
static void check_validation(const uint8_t *data, size_t bytes)
{
    if (!fedmq_validate_msgpack(data, bytes, &(fedmq_error_t){}))
        return;
    msgpack_unpacked unpacked;
    msgpack_unpacked_init(&unpacked);
    size_t end = 0;
    msgpack_unpack_return status = msgpack_unpack_next(&unpacked, (const char *)data, bytes, &end);
    assert(status == MSGPACK_UNPACK_PARSE_ERROR ||
           (status == MSGPACK_UNPACK_SUCCESS && end == bytes));
    msgpack_unpacked_destroy(&unpacked);
}

static void check_layout_round_trip(const fedmq_layout_t *layout)
{
    fedmq_message_builder_t builder = fedmq_begin_message("task");
    fedmq_put_layout(&builder, layout);
    fedmq_finish_message(&builder);
    fedmq_message_t message;
    fedmq_error_t err;
    bool is_open = fedmq_message_open(&message, builder.bytes.data, builder.bytes.size, &err);
    assert(is_open);
    fedmq_layout_t *reparsed = fedmq_get_layout(message.fields, nullptr, &err);
    assert(reparsed && fedmq_layout_expect(layout, reparsed, &err));
    fedmq_layout_release(&reparsed);
    fedmq_message_close(&message);
    free(builder.bytes.data);
}

static void read_tensors(fedmq_value_t fields)
{
    fedmq_error_t err;
    fedmq_layout_t *layout = fedmq_get_layout(fields, nullptr, &err);
    if (!layout)
        return;
    check_layout_round_trip(layout);
    fedmq_payload_t payload;
    if (fedmq_get_values(fields, layout->bytes, &payload, &err) && payload.transfer == 0) {
        fedmq_params_t *params =
            fedmq_create_payload_params(&payload, layout, nullptr, nullptr, &err);
        assert(params && memcmp(params->values->data, payload.values, layout->bytes) == 0);
        fedmq_params_release(&params);
    }
    fedmq_layout_release(&layout);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    check_validation(data, bytes);
    fedmq_message_t message;
    fedmq_error_t err;
    if (!fedmq_message_open(&message, data, bytes, &err))
        return 0;
    read_tensors(message.fields);
    size_t count;
    fedmq_get_texts(message.fields, "ciphers", &count);
    const fedmq_metric_t *metrics = fedmq_get_metrics(message.fields, "metrics", &count);
    for (size_t i = 0; i < count; i++)
        assert(strlen(metrics[i].name) <= FEDMQ_MAX_METRIC_NAME_BYTES);
    fedmq_get_success(message.fields, &err);
    fedmq_message_check(&message, &err);
    fedmq_message_close(&message);
    return 0;
}
