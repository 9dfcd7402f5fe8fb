/* Types, and descriptions of single tensors. */
#include "common/tensor/layout.h"
#include "common/text.h"

#include <stdckdint.h>
#include <string.h>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "values are used as they are stored");

static const struct {
    const char *name;
    size_t bits;
} dtypes[FEDMQ_DTYPE_COUNT] = {
    [FEDMQ_F64] = {"F64", 64},
    [FEDMQ_F32] = {"F32", 32},
    [FEDMQ_F16] = {"F16", 16},
    [FEDMQ_BF16] = {"BF16", 16},
    [FEDMQ_I64] = {"I64", 64},
    [FEDMQ_I32] = {"I32", 32},
    [FEDMQ_I16] = {"I16", 16},
    [FEDMQ_I8] = {"I8", 8},
    [FEDMQ_U64] = {"U64", 64},
    [FEDMQ_U32] = {"U32", 32},
    [FEDMQ_U16] = {"U16", 16},
    [FEDMQ_U8] = {"U8", 8},
    [FEDMQ_BOOL] = {"BOOL", 8},
    [FEDMQ_C64] = {"C64", 64},
    [FEDMQ_F8_E4M3] = {"F8_E4M3", 8},
    [FEDMQ_F8_E5M2] = {"F8_E5M2", 8},
    [FEDMQ_F8_E8M0] = {"F8_E8M0", 8},
    [FEDMQ_F8_E4M3FNUZ] = {"F8_E4M3FNUZ", 8},
    [FEDMQ_F8_E5M2FNUZ] = {"F8_E5M2FNUZ", 8},
    [FEDMQ_F6_E2M3] = {"F6_E2M3", 6},
    [FEDMQ_F6_E3M2] = {"F6_E3M2", 6},
    [FEDMQ_F4] = {"F4", 4},
};

static bool is_known(fedmq_dtype_t dtype)
{
    return (unsigned)dtype < FEDMQ_DTYPE_COUNT;
}

const char *fedmq_dtype_name(fedmq_dtype_t dtype)
{
    return is_known(dtype) ? dtypes[dtype].name : "unknown";
}

size_t fedmq_dtype_bytes(fedmq_dtype_t dtype)
{
    return is_known(dtype) ? (dtypes[dtype].bits + 7) / 8 : 0;
}

fedmq_dtype_t fedmq_dtype_get_arithmetic(fedmq_dtype_t dtype)
{
    return dtype == FEDMQ_C64 ? FEDMQ_F32 : fedmq_dtype_is_opaque(dtype) ? FEDMQ_U8 : dtype;
}

bool fedmq_dtype_parse(const char *name, fedmq_dtype_t *dtype)
{
    for (fedmq_dtype_t candidate = 0; candidate < FEDMQ_DTYPE_COUNT; candidate++) {
        if (strcmp(name, dtypes[candidate].name) == 0) {
            *dtype = candidate;
            return true;
        }
    }
    return false;
}

size_t fedmq_tensor_values(const fedmq_tensor_t *tensor)
{
    size_t value_count = 1;
    for (size_t axis = 0; axis < tensor->rank; axis++)
        value_count *= tensor->shape[axis];
    return value_count;
}

size_t fedmq_tensor_bytes(const fedmq_tensor_t *tensor)
{
    size_t value_bits = is_known(tensor->dtype) ? dtypes[tensor->dtype].bits : 0;
    return (size_t)((uint64_t)fedmq_tensor_values(tensor) * value_bits / 8);
}

static bool check_tensor(const fedmq_tensor_t *tensor, fedmq_error_t *err)
{
    size_t name_bytes = strlen(tensor->name);
    if (name_bytes > FEDMQ_MAX_TENSOR_NAME_BYTES)
        return fedmq_reject(err, "the name has %zu bytes; the limit is %d", name_bytes,
                            FEDMQ_MAX_TENSOR_NAME_BYTES);
    if (!fedmq_text_is_valid(tensor->name, name_bytes))
        return fedmq_reject(err, "the name is not UTF-8");
    if (strcmp(tensor->name, FEDMQ_METADATA_KEY) == 0)
        return fedmq_reject(err, "safetensors reserves this name; choose another");
    if (!is_known(tensor->dtype))
        return fedmq_reject(err, "%d is not a type", (int)tensor->dtype);
    if (tensor->rank > FEDMQ_MAX_RANK)
        return fedmq_reject(err, "the shape has %zu dimensions; the limit is %d", tensor->rank,
                            FEDMQ_MAX_RANK);
    if (tensor->rank > 0 && !tensor->shape)
        return fedmq_reject(err, "a rank above 0 has no shape");
    /* The limit also applies to an empty tensor's other dimensions, as in NumPy. */
    size_t span_bytes = fedmq_dtype_bytes(tensor->dtype);
    for (size_t axis = 0; axis < tensor->rank; axis++) {
        if (tensor->shape[axis] > 0 && (ckd_mul(&span_bytes, span_bytes, tensor->shape[axis]) ||
                                        span_bytes > FEDMQ_MAX_MODEL_BYTES))
            return fedmq_reject(err, "the shape is past the limit of %d GiB",
                                (int)(FEDMQ_MAX_MODEL_BYTES >> 30));
    }
    size_t value_count = fedmq_tensor_values(tensor);
    if (value_count * dtypes[tensor->dtype].bits % 8 != 0)
        return fedmq_reject(err, "%zu values of %s do not fill whole bytes", value_count,
                            dtypes[tensor->dtype].name);
    return true;
}

bool fedmq_tensor_measure(const fedmq_tensor_t *tensor, size_t *bytes, fedmq_error_t *err)
{
    if (!tensor->name)
        return fedmq_reject(err, "a tensor has no name");
    if (!check_tensor(tensor, err))
        return fedmq_add_tensor_context(tensor->name, err);
    *bytes = fedmq_tensor_bytes(tensor);
    return true;
}

bool fedmq_add_tensor_context(const char *name, fedmq_error_t *err)
{
    fedmq_wrap(err, "tensor \"%.200s\"", name);
    fedmq_sanitize_text(err->text);
    return false;
}

fedmq_tensor_t fedmq_entry_get_tensor(const fedmq_entry_t *self, void *values)
{
    return (fedmq_tensor_t){
        .name = self->name,
        .dtype = self->declared_dtype,
        .rank = self->rank,
        .shape = self->shape,
        .data = values ? (uint8_t *)values + self->offset : nullptr,
    };
}

bool fedmq_entry_matches(const fedmq_entry_t *self, const fedmq_tensor_t *tensor)
{
    if (self->declared_dtype != tensor->dtype || self->rank != tensor->rank)
        return false;
    return self->rank == 0 || (tensor->shape && memcmp(self->shape, tensor->shape,
                                                       self->rank * sizeof *self->shape) == 0);
}
