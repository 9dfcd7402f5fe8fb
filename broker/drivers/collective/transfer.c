#include "broker/drivers/collective/transfer.h"

#include "common/alloc.h"
#include "common/reduce/combine.h"

typedef struct {
    fedmq_collective_transfer_t *transfer;
    fedmq_session_t *session;
    fedmq_payload_t offer; /* inline values are in `copy` */
    uint8_t *copy;
    size_t copy_capacity;
    size_t bytes, offset;
    bool needs_result;
    fedmq_chunk_receiver_t *receiver; /* nullptr unless the input is being received */
} rank_input_t;

struct fedmq_collective_transfer {
    fedmq_transport_t *transport;
    fedmq_completion_t on_combined;
    fedmq_collective_call_t next_call, call; /* of any rank */
    fedmq_buffer_t *result;
    size_t ready_bytes;
    size_t complete_count; /* the leading inputs that have been received */
    size_t world_size;
    rank_input_t inputs[];
};

/* Writes one input into the result. Work on the pool can hold a sink beyond its transfer. */
typedef struct {
    fedmq_payload_stream_t stream;
    fedmq_buffer_t *result;
    fedmq_reduction_t reduction;
    fedmq_dtype_t dtype;
} sink_t;

fedmq_collective_transfer_t *fedmq_collective_transfer_new(fedmq_transport_t *transport,
                                                           size_t world_size,
                                                           fedmq_completion_t on_combined)
{
    fedmq_collective_transfer_t *self =
        fedmq_alloc(1, sizeof *self + world_size * sizeof(rank_input_t));
    self->transport = transport;
    self->on_combined = on_combined;
    self->world_size = world_size;
    for (size_t rank = 0; rank < world_size; rank++)
        self->inputs[rank].transfer = self;
    return self;
}

void fedmq_collective_transfer_destroy(fedmq_collective_transfer_t **self_p)
{
    fedmq_collective_transfer_t *self = *self_p;
    *self_p = nullptr;
    if (!self)
        return;
    for (rank_input_t *input = self->inputs; input < self->inputs + self->world_size; input++) {
        if (input->session)
            fedmq_session_offer(input->session, 0, nullptr, 0);
        fedmq_chunk_receiver_destroy(&input->receiver);
        free(input->copy);
    }
    fedmq_buffer_release(&self->result);
    free(self);
}

void fedmq_collective_transfer_add_input(fedmq_collective_transfer_t *self,
                                         const fedmq_collective_call_t *call,
                                         const fedmq_payload_t *payload)
{
    rank_input_t *input = &self->inputs[call->rank];
    self->next_call = *call;
    input->offer = *payload;
    input->bytes = fedmq_collective_call_get_bytes(call);
    input->needs_result = fedmq_collective_call_needs_result(call);
    if (!fedmq_is_inline(input->bytes))
        return;
    input->copy = fedmq_grow(input->copy, &input->copy_capacity, input->bytes, 1);
    input->offer.values = memcpy(input->copy, payload->values, input->bytes);
}

void fedmq_collective_transfer_set_session(fedmq_collective_transfer_t *self, size_t rank,
                                           fedmq_session_t *session)
{
    self->inputs[rank].session = session;
}

static bool is_complete(const fedmq_collective_transfer_t *self)
{
    return self->complete_count == self->world_size;
}

static bool is_reduction(const fedmq_collective_transfer_t *self)
{
    return self->call.operation == FEDMQ_ALL_REDUCE;
}

/* A chunked result is announced at once; an inline result, or none, only when it is complete. */
static bool is_result_chunked(const rank_input_t *input)
{
    return input->needs_result && !fedmq_is_inline(input->transfer->result->bytes);
}

static void announce_result(const rank_input_t *input)
{
    const fedmq_collective_transfer_t *self = input->transfer;
    uint64_t transfer_id = self->call.sequence + 1;
    uint64_t window_bytes = fedmq_transport_get_window_bytes(self->transport, self->world_size);
    fedmq_message_builder_t message = fedmq_begin_message("result");
    fedmq_put_uint(&message, "sequence", self->call.sequence);
    if (input->needs_result) {
        fedmq_put_uint(&message, "bytes", self->result->bytes);
        fedmq_put_values(&message, self->result, transfer_id, window_bytes);
    }
    if (is_result_chunked(input)) {
        fedmq_payload_stream_t *stream = fedmq_memory_stream_new(self->result);
        fedmq_session_offer(input->session, transfer_id, stream, window_bytes);
        fedmq_payload_stream_release(&stream);
        fedmq_session_set_byte_limit(input->session, self->ready_bytes);
    }
    fedmq_session_send(input->session, &message);
}

static size_t get_received_bytes(const rank_input_t *input)
{
    return input->receiver ? fedmq_chunk_receiver_get_received_bytes(input->receiver)
                           : input->bytes;
}

static size_t count_ready_bytes(const fedmq_collective_transfer_t *self)
{
    if (is_complete(self))
        return self->result->bytes;
    auto front = &self->inputs[is_reduction(self) ? self->world_size - 1 : self->complete_count];
    return front->offset + get_received_bytes(front);
}

static void publish_result(fedmq_collective_transfer_t *self)
{
    while (!is_complete(self) && !self->inputs[self->complete_count].receiver)
        self->complete_count++;
    size_t ready_bytes = count_ready_bytes(self);
    if (ready_bytes == self->ready_bytes && !is_complete(self))
        return;
    self->ready_bytes = ready_bytes;
    for (auto input = self->inputs; input < self->inputs + self->world_size; input++) {
        if (input->session && is_result_chunked(input))
            fedmq_session_set_byte_limit(input->session, ready_bytes);
        else if (input->session && is_complete(self))
            announce_result(input);
    }
    if (is_complete(self))
        self->on_combined.run(self->on_combined.owner, nullptr);
}

static void on_progress(void *owner)
{
    rank_input_t *input = owner, *next = input + 1;
    fedmq_collective_transfer_t *self = input->transfer;
    if (is_reduction(self) && next < self->inputs + self->world_size)
        fedmq_chunk_receiver_set_byte_limit(next->receiver, get_received_bytes(input));
    publish_result(self);
}

/* The sink cannot fail. */
static void on_received(void *owner, const fedmq_error_t *)
{
    rank_input_t *input = owner;
    fedmq_chunk_receiver_destroy(&input->receiver);
    on_progress(input);
}

static bool fold_chunk(fedmq_payload_stream_t *stream, fedmq_range_t range, const uint8_t *bytes,
                       fedmq_error_t *)
{
    auto sink = (const sink_t *)stream;
    fedmq_combine(sink->reduction, sink->dtype, sink->result->data + range.offset, bytes,
                  range.byte_count);
    return true;
}

static void destroy_sink(fedmq_payload_stream_t *stream)
{
    auto sink = (sink_t *)stream;
    fedmq_buffer_release(&sink->result);
    free(sink);
}

static void receive_input(fedmq_collective_transfer_t *self, rank_input_t *input)
{
    bool is_folded = is_reduction(self) && input != self->inputs;
    uint8_t *destination = self->result->data + input->offset;
    if (fedmq_is_inline(input->bytes)) {
        if (is_folded)
            fedmq_combine(self->call.reduction, self->call.dtype, destination, input->copy,
                          input->bytes);
        else
            memcpy(destination, input->copy, input->bytes);
        return;
    }
    static const fedmq_payload_stream_ops_t fold_ops = {.write = fold_chunk,
                                                        .destroy = destroy_sink},
                                            copy_ops = {.destroy = destroy_sink};
    fedmq_payload_stream_t stream = {is_folded ? &fold_ops : &copy_ops, input->bytes,
                                     .memory = is_folded ? nullptr : destination};
    sink_t *sink = FEDMQ_NEW(sink_t, stream, fedmq_buffer_retain(self->result),
                             self->call.reduction, self->call.dtype);
    input->receiver = fedmq_chunk_receiver_new(self->transport, &input->offer, &sink->stream,
                                               (fedmq_completion_t){on_received, input});
    fedmq_chunk_receiver_watch_progress(input->receiver, on_progress);
    if (is_folded)
        fedmq_chunk_receiver_set_byte_limit(input->receiver, 0);
}

void fedmq_collective_transfer_resume(fedmq_collective_transfer_t *self, size_t rank)
{
    rank_input_t *input = &self->inputs[rank];
    if (!input->session)
        return;
    if (input->receiver)
        fedmq_chunk_receiver_attach(input->receiver, input->session);
    if (is_result_chunked(input) || is_complete(self))
        announce_result(input);
}

bool fedmq_collective_transfer_begin(fedmq_collective_transfer_t *self, fedmq_error_t *err)
{
    self->call = self->next_call;
    size_t bytes = 0;
    for (rank_input_t *input = self->inputs; input < self->inputs + self->world_size; input++) {
        input->offset = is_reduction(self) ? 0 : bytes;
        bytes = input->offset + input->bytes;
    }
    if (bytes > FEDMQ_MAX_COLLECTIVE_BYTES)
        return fedmq_reject(err, "%s: a result of %zu bytes is over the limit of 4 GiB",
                            fedmq_get_operation_name(self->call.operation), bytes);
    if (!fedmq_buffer_reserve(&self->result, bytes, err))
        return false;
    self->ready_bytes = self->complete_count = 0;
    for (size_t rank = 0; rank < self->world_size; rank++) {
        receive_input(self, &self->inputs[rank]);
        fedmq_collective_transfer_resume(self, rank);
    }
    publish_result(self);
    return true;
}
