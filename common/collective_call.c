#include "common/collective_call.h"

#include "common/alloc.h"

#include <inttypes.h>
#include <stdio.h>

const char *fedmq_get_operation_name(fedmq_operation_t operation)
{
    static const char *const names[] = {"all_reduce", "all_gather", "all_gather_v", "broadcast"};
    return (size_t)operation < FEDMQ_COUNT(names) ? names[operation] : nullptr;
}

const char *fedmq_get_reduction_name(fedmq_reduction_t reduction)
{
    static const char *const names[] = {"sum", "min", "max", "and", "or", "xor"};
    return (size_t)reduction < FEDMQ_COUNT(names) ? names[reduction] : nullptr;
}

static bool can_reduce(fedmq_reduction_t reduction, fedmq_dtype_t dtype)
{
    if (dtype <= FEDMQ_BF16)
        return reduction <= FEDMQ_REDUCE_MAX;
    return dtype < FEDMQ_BOOL || (dtype == FEDMQ_BOOL && reduction != FEDMQ_REDUCE_SUM);
}

static bool is_receiver(const fedmq_collective_call_t *self)
{
    return self->operation == FEDMQ_BROADCAST_VALUES && self->rank != self->root;
}

bool fedmq_collective_call_check(const fedmq_collective_call_t *self, fedmq_error_t *err)
{
    const char *name = fedmq_get_operation_name(self->operation);
    if (!name || !fedmq_get_reduction_name(self->reduction) ||
        (size_t)self->dtype >= FEDMQ_DTYPE_COUNT)
        return fedmq_reject(err, "the operation, reduction or type is unknown");
    if (self->operation == FEDMQ_ALL_REDUCE && !can_reduce(self->reduction, self->dtype))
        return fedmq_reject(err, "%s: \"%s\" does not apply to %s", name,
                            fedmq_get_reduction_name(self->reduction),
                            fedmq_dtype_name(self->dtype));
    if (self->count > FEDMQ_MAX_COLLECTIVE_BYTES / fedmq_dtype_bytes(self->dtype))
        return fedmq_reject(err, "%s: the values are more than the limit of 4 GiB", name);
    if (self->takes_any_count && !is_receiver(self))
        return fedmq_reject(err, "%s: this rank must give the count of its values", name);
    return true;
}

size_t fedmq_collective_call_get_bytes(const fedmq_collective_call_t *self)
{
    return is_receiver(self) ? 0 : self->count * fedmq_dtype_bytes(self->dtype);
}

bool fedmq_collective_call_needs_result(const fedmq_collective_call_t *self)
{
    return self->operation != FEDMQ_BROADCAST_VALUES || is_receiver(self);
}

char *fedmq_collective_call_describe(const fedmq_collective_call_t *self)
{
    char detail[48] = "", count[24] = "";
    if (self->operation == FEDMQ_ALL_REDUCE)
        snprintf(detail, sizeof detail, " (%s)", fedmq_get_reduction_name(self->reduction));
    if (self->operation == FEDMQ_BROADCAST_VALUES)
        snprintf(detail, sizeof detail, " (root %" PRIu64 ")", self->root);
    if (!self->takes_any_count)
        snprintf(count, sizeof count, "%" PRIu64 " ", self->count);
    return fedmq_format("%s%s of %s%s%s%s", fedmq_get_operation_name(self->operation), detail,
                        count, fedmq_dtype_name(self->dtype), *self->label ? " " : "", self->label);
}
