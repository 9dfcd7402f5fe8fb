/* "call" messages from three ranks, each preceded by a rank byte and a length byte. */
#include "broker/scheduler/collective_state.h"
#include "common/alloc.h"
#include "common/wire/collective_call.h"
#include "common/wire/tensors.h"

#include <assert.h>

enum { WORLD_SIZE = 3 };

/* The invariants that the transfer relies on to allocate and fill the result. */
static void check_agreement(const fedmq_collective_call_t *calls)
{
    for (size_t rank = 0; rank < WORLD_SIZE; rank++) {
        const fedmq_collective_call_t *call = &calls[rank], *root_call = &calls[calls->root];
        assert(call->rank == rank && call->sequence == root_call->sequence);
        assert(call->operation == root_call->operation && call->dtype == root_call->dtype);
        assert(call->operation == FEDMQ_ALL_GATHER_V || call->takes_any_count ||
               call->count == root_call->count);
        assert(fedmq_collective_call_get_bytes(call) <= FEDMQ_MAX_COLLECTIVE_BYTES);
    }
}

static bool read_call(const uint8_t *data, size_t bytes, fedmq_collective_call_t *call)
{
    fedmq_message_t message;
    fedmq_payload_t payload;
    fedmq_error_t err;
    if (!fedmq_message_open(&message, data, bytes, &err))
        return false;
    bool ok =
        fedmq_get_collective_call(message.fields, call, &err) &&
        fedmq_get_values(message.fields, fedmq_collective_call_get_bytes(call), &payload, &err);
    fedmq_message_close(&message);
    return ok;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    fedmq_collective_state_t *state = fedmq_collective_state_new(
        (const char *[]){"a", "b", "c"}, WORLD_SIZE, (fedmq_collective_state_timeouts_t){}, 0);
    for (size_t rank = 0; rank < WORLD_SIZE; rank++)
        fedmq_collective_state_on_configured(state, rank, 0, 0);
    for (size_t rank = 0; rank < WORLD_SIZE; rank++)
        fedmq_collective_state_on_started(state, rank, 0);

    fedmq_collective_call_t calls[WORLD_SIZE] = {}, call;
    for (size_t offset = 0; offset + 2 <= bytes; offset += 2 + (size_t)data[offset + 1]) {
        size_t rank = data[offset] % WORLD_SIZE;
        if (data[offset + 1] == 0)
            fedmq_collective_state_on_done(state, rank, 0);
        if (!read_call(data + offset + 2, FEDMQ_MIN(data[offset + 1], bytes - offset - 2), &call))
            continue;
        fedmq_collective_action_t action = fedmq_collective_state_on_call(state, rank, &call);
        if (action == FEDMQ_COLLECTIVE_KEEP || action == FEDMQ_COLLECTIVE_COMBINE)
            calls[rank] = call;
        if (action == FEDMQ_COLLECTIVE_COMBINE) {
            check_agreement(calls);
            fedmq_collective_state_on_combined(state, 0);
        }
    }
    fedmq_collective_state_destroy(&state);
    return 0;
}
