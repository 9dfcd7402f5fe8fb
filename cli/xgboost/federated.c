#include "cli/xgboost/federated.h"

#include "common/alloc.h"

#include <federated.pb-c.h>
#include <string.h>

#define SERVICE "/xgboost.collective.federated.Federated/"
#define LONG_DOUBLE FEDMQ_DTYPE_COUNT

static const char *const paths[] = {
    [FEDMQ_ALL_REDUCE] = SERVICE "Allreduce",
    [FEDMQ_ALL_GATHER] = SERVICE "Allgather",
    [FEDMQ_ALL_GATHER_V] = SERVICE "AllgatherV",
    [FEDMQ_BROADCAST_VALUES] = SERVICE "Broadcast",
};

/* Indexed by XGBoost's enumerators. */
static const fedmq_dtype_t dtypes[] = {FEDMQ_F16, FEDMQ_F32, FEDMQ_F64, LONG_DOUBLE,
                                       FEDMQ_I8,  FEDMQ_I16, FEDMQ_I32, FEDMQ_I64,
                                       FEDMQ_U8,  FEDMQ_U16, FEDMQ_U32, FEDMQ_U64};
static const fedmq_reduction_t reductions[] = {FEDMQ_REDUCE_MAX, FEDMQ_REDUCE_MIN,
                                               FEDMQ_REDUCE_SUM, FEDMQ_REDUCE_AND,
                                               FEDMQ_REDUCE_OR,  FEDMQ_REDUCE_XOR};

static bool read_reduction(fedmq_collective_t *collective, const Fedmq__Request *request,
                           fedmq_error_t *err)
{
    size_t type = (size_t)request->type_or_root, reduction = (size_t)request->reduction;
    if (type >= FEDMQ_COUNT(dtypes) || dtypes[type] == LONG_DOUBLE ||
        reduction >= FEDMQ_COUNT(reductions))
        return fedmq_reject(err, "Allreduce of type %d with operation %d is not supported",
                            request->type_or_root, request->reduction);
    collective->dtype = dtypes[type];
    collective->reduction = reductions[reduction];
    size_t value_bytes = fedmq_dtype_bytes(collective->dtype);
    collective->count = request->values.len / value_bytes;
    return request->values.len % value_bytes == 0 ||
           fedmq_reject(err, "%zu bytes is not a multiple of the size of %s", request->values.len,
                        fedmq_dtype_name(collective->dtype));
}

bool fedmq_federated_parse(fedmq_federated_call_t *self, const fedmq_grpc_call_t *call,
                           fedmq_error_t *err)
{
    *self = (fedmq_federated_call_t){};
    size_t operation = 0;
    while (operation < FEDMQ_COUNT(paths) && strcmp(paths[operation], call->path) != 0)
        operation++;
    if (operation == FEDMQ_COUNT(paths))
        return fedmq_fail(err, FEDMQ_NOT_FOUND,
                          "%s is not a method of the federated service of XGBoost 2.1 to 3.2",
                          call->path);
    Fedmq__Request *request = self->unpacked =
        fedmq__request__unpack(nullptr, call->bytes, call->message);
    if (!request)
        return fedmq_reject(err, "the request is malformed");

    self->sequence = request->sequence;
    self->collective = (fedmq_collective_t){.operation = (fedmq_operation_t)operation,
                                            .dtype = FEDMQ_U8,
                                            .values = request->values.data,
                                            .count = request->values.len,
                                            .claims_rank = true,
                                            .rank = (size_t)request->rank};
    if (operation == FEDMQ_BROADCAST_VALUES) {
        self->collective.root = (size_t)request->type_or_root;
        if (request->rank != request->type_or_root)
            self->collective.count = FEDMQ_ANY_COUNT;
    }
    return operation != FEDMQ_ALL_REDUCE || read_reduction(&self->collective, request, err);
}

void fedmq_federated_clear(fedmq_federated_call_t *self)
{
    fedmq__request__free_unpacked(FEDMQ_TAKE(&self->unpacked), nullptr);
}

bool fedmq_federated_respond(fedmq_grpc_t *grpc, const fedmq_collective_t *completed,
                             fedmq_error_t *err)
{
    Fedmq__Reply reply = FEDMQ__REPLY__INIT;
    reply.values = (ProtobufCBinaryData){
        completed->result_count * fedmq_dtype_bytes(completed->dtype), completed->result};
    size_t bytes = fedmq__reply__get_packed_size(&reply);
    if (bytes > INT32_MAX)
        return fedmq_reject(err, "XGBoost cannot receive a result of 2 GiB or more");
    fedmq__reply__pack(&reply, fedmq_grpc_submit_response(grpc, bytes));
    return true;
}
