/* The value types of fedmq.h: errors, tensors, metrics and task patterns. */
#ifndef FEDMQ_TYPES_H
#define FEDMQ_TYPES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FEDMQ_API __attribute__((visibility("default")))

/* Codes are sent on the wire: add new codes at the end. */
typedef enum {
    FEDMQ_OK,
    FEDMQ_INVALID,     /* an invalid argument, file or message */
    FEDMQ_SYSTEM,      /* a system call failed: disk, memory or network */
    FEDMQ_UNREACHABLE, /* no broker responded before the timeout */
    FEDMQ_DENIED,      /* the kit is unknown, in use, or lacks the role */
    FEDMQ_NOT_FOUND,   /* no such job or saved model */
    FEDMQ_EXISTS,      /* the name is already in use */
    FEDMQ_REFUSED,     /* the result was rejected; the worker can continue */
    FEDMQ_JOB_FAILED,  /* the job failed or was aborted */
    FEDMQ_TIMED_OUT,   /* the caller's timeout expired */
    FEDMQ_INTERRUPTED, /* `interrupted` returned true, or the broker is stopping */
    FEDMQ_RESTARTED,   /* the connection was lost, and with it the handles and open tasks */
    /* Failures of a collective job, which every rank receives */
    FEDMQ_RANKS_DISAGREE, /* on the operation, type, length, root or number of calls */
    FEDMQ_INVALID_RANK,   /* a site claimed another site's rank */
    FEDMQ_NO_SUCH_RANK,   /* no site holds the rank that a call names as root */
    FEDMQ_SITE_FAILED,    /* a site failed, left, disconnected or timed out */
    /* The task was rejected, since it would exceed the job's privacy budget */
    FEDMQ_BUDGET_SPENT,
} fedmq_code_t;

/* Branch on `code`; `text` is for people. */
typedef struct {
    fedmq_code_t code;
    char text[1024];
} fedmq_error_t;

/* The types of safetensors. FEDMQ_C64 is averaged as pairs of FEDMQ_F32. The types after it are not
 * averaged: a mean copies such tensors, and rejects an update that changes them. */
typedef enum {
    FEDMQ_F64,
    FEDMQ_F32,
    FEDMQ_F16,
    FEDMQ_BF16,
    FEDMQ_I64,
    FEDMQ_I32,
    FEDMQ_I16,
    FEDMQ_I8,
    FEDMQ_U64,
    FEDMQ_U32,
    FEDMQ_U16,
    FEDMQ_U8,
    FEDMQ_BOOL,
    FEDMQ_C64,
    FEDMQ_F8_E4M3,
    FEDMQ_F8_E5M2,
    FEDMQ_F8_E8M0,
    FEDMQ_F8_E4M3FNUZ,
    FEDMQ_F8_E5M2FNUZ,
    FEDMQ_F6_E2M3, /* four values in three bytes */
    FEDMQ_F6_E3M2,
    FEDMQ_F4, /* two values in a byte */
    FEDMQ_DTYPE_COUNT,
} fedmq_dtype_t;

/* A non-owning view of one tensor: row-major, little-endian and contiguous. */
typedef struct {
    const char *name;
    fedmq_dtype_t dtype;
    size_t rank;
    const uint64_t *shape;
    void *data;
} fedmq_tensor_t;

typedef struct {
    const char *name;
    double value;
} fedmq_metric_t;

typedef enum { FEDMQ_LOG_INFO, FEDMQ_LOG_WARNING, FEDMQ_LOG_ERROR } fedmq_level_t;

/* How a task is dispatched, how its results are aggregated, and how it ends. */
typedef enum { FEDMQ_BROADCAST, FEDMQ_SEND, FEDMQ_RELAY } fedmq_pattern_t;
typedef enum { FEDMQ_ORDER_SEQUENTIAL, FEDMQ_ORDER_ANY } fedmq_order_t;
typedef enum { FEDMQ_AGGREGATE_NONE, FEDMQ_AGGREGATE_MEAN } fedmq_aggregate_t;
typedef enum {
    FEDMQ_STATUS_OK,
    FEDMQ_STATUS_TIMEOUT,
    FEDMQ_STATUS_ERROR,
    FEDMQ_STATUS_CANCELLED,
    FEDMQ_STATUS_ABORTED,
    FEDMQ_STATUS_SITE_LOST,
} fedmq_status_t;

typedef enum {
    FEDMQ_SAVE_NOW,        /* the call returns once the model is durable */
    FEDMQ_SAVE_BACKGROUND, /* during the next round; a newer model replaces a queued one */
    FEDMQ_SAVE_AT_END,     /* when the job ends or the broker stops, unless replaced */
} fedmq_save_mode_t;

/* The operations of a collective job. */
typedef enum {
    FEDMQ_ALL_REDUCE,
    FEDMQ_ALL_GATHER,
    FEDMQ_ALL_GATHER_V,
    FEDMQ_BROADCAST_VALUES,
} fedmq_operation_t;
typedef enum {
    FEDMQ_REDUCE_SUM,
    FEDMQ_REDUCE_MIN,
    FEDMQ_REDUCE_MAX,
    FEDMQ_REDUCE_AND,
    FEDMQ_REDUCE_OR,
    FEDMQ_REDUCE_XOR,
} fedmq_reduction_t;

/* The exit code of a rank whose program could not be started. */
enum { FEDMQ_COULD_NOT_START = 101 };

/* "ok", "timeout", "error", "cancelled", "aborted" or "site_lost". */
FEDMQ_API const char *fedmq_status_name(fedmq_status_t status);

/* The name in safetensors ("F32"), and the bytes of one value, rounded up. */
FEDMQ_API const char *fedmq_dtype_name(fedmq_dtype_t dtype);
FEDMQ_API size_t fedmq_dtype_bytes(fedmq_dtype_t dtype);

/* The number of values in a tensor, and the size of its data. */
FEDMQ_API size_t fedmq_tensor_values(const fedmq_tensor_t *tensor);
FEDMQ_API size_t fedmq_tensor_bytes(const fedmq_tensor_t *tensor);

/* Named tensors in one block of memory, each aligned for its type. Reference-counted; any thread
 * may retain and release. */
typedef struct fedmq_params fedmq_params_t;

/* Copies `tensors`. A tensor whose `data` is NULL is filled with zeros. */
FEDMQ_API fedmq_params_t *fedmq_params_new(const fedmq_tensor_t *tensors, size_t count,
                                           fedmq_error_t *err);

/* Reads a safetensors file, an index of shards, or a directory that contains either. */
FEDMQ_API fedmq_params_t *fedmq_params_load(const char *path, fedmq_error_t *err);

/* Writes a safetensors file, replacing `path` atomically. */
FEDMQ_API bool fedmq_params_save(const fedmq_params_t *self, const char *path, fedmq_error_t *err);

FEDMQ_API fedmq_params_t *fedmq_params_retain(fedmq_params_t *self);

/* Releases the reference in *self_p, which may be NULL, and clears it. */
FEDMQ_API void fedmq_params_release(fedmq_params_t **self_p);

/* Tensors are ordered by the width of their type, widest first, then by type, then by name. */
FEDMQ_API size_t fedmq_params_count(const fedmq_params_t *self);
FEDMQ_API fedmq_tensor_t fedmq_params_at(const fedmq_params_t *self, size_t index);
FEDMQ_API bool fedmq_params_find(const fedmq_params_t *self, const char *name,
                                 fedmq_tensor_t *tensor);

/* The whole block: the tensors in order, without padding. */
FEDMQ_API void *fedmq_params_data(const fedmq_params_t *self);
FEDMQ_API size_t fedmq_params_bytes(const fedmq_params_t *self);

/* FEDMQ_ID_BYTES bytes that are equal exactly when names, types and shapes are. */
enum { FEDMQ_ID_BYTES = 16 };
FEDMQ_API const uint8_t *fedmq_params_layout_id(const fedmq_params_t *self);

/* The file's `__metadata__`, as a JSON object of strings; NULL when there is none. */
FEDMQ_API const char *fedmq_params_metadata(const fedmq_params_t *self);

#ifdef __cplusplus
}
#endif

#endif
