/* The input as a client's bytes after the HTTP/2 preface, through gRPC and protobuf. */
#include "cli/xgboost/federated.h"
#include "common/alloc.h"

#include <assert.h>
#include <string.h>

static const char preface[] = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0";

static void echo_call(fedmq_grpc_t *grpc, const fedmq_grpc_call_t *request)
{
    fedmq_federated_call_t call;
    fedmq_collective_t *collective = &call.collective;
    fedmq_error_t err;
    if (fedmq_federated_parse(&call, request, &err)) {
        collective->result = (void *)collective->values;
        collective->result_count = collective->count == FEDMQ_ANY_COUNT ? 0 : collective->count;
        assert(collective->result_count * fedmq_dtype_bytes(collective->dtype) <= request->bytes);
        fedmq_federated_respond(grpc, collective, &err);
    } else {
        fedmq_grpc_reject(grpc, FEDMQ_GRPC_INVALID_ARGUMENT, err.text);
    }
    fedmq_federated_clear(&call);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    fedmq_grpc_t *grpc = fedmq_grpc_new();
    bool is_open = fedmq_grpc_receive(grpc, (const uint8_t *)preface, sizeof preface - 1);
    size_t chunk_bytes = bytes % 61 + 1;
    for (size_t offset = 0; is_open && offset < bytes; offset += chunk_bytes) {
        is_open = fedmq_grpc_receive(grpc, data + offset, FEDMQ_MIN(chunk_bytes, bytes - offset));
        fedmq_grpc_call_t request;
        if (fedmq_grpc_get_call(grpc, &request))
            echo_call(grpc, &request);
        for (const uint8_t *output; fedmq_grpc_get_output(grpc, &output) > 0;)
            continue;
    }
    fedmq_grpc_destroy(&grpc);
    return 0;
}
