/* The names, types and shapes of a model's tensors, and their offsets in its block of values.
 *
 * Tensors are contiguous, ordered by type width (widest first), then type name, then tensor name,
 * both bytewise. So each tensor is aligned, and the tensors of one type form one range. Immutable,
 * reference-counted and thread-safe. */
#pragma once

#include "common/error.h"

#include <stdatomic.h>

typedef struct {
    const char *name;
    fedmq_dtype_t declared_dtype; /* in files, messages and fedmq_tensor_t; `shape` counts these */
    fedmq_dtype_t dtype;          /* for arithmetic: see fedmq_dtype_get_arithmetic */
    size_t rank;
    const uint64_t *shape;
    size_t offset; /* in bytes */
    size_t bytes;
} fedmq_entry_t;

/* All tensors of one declared type. Several ranges may have the same arithmetic type. */
typedef struct {
    fedmq_dtype_t declared_dtype, dtype;
    size_t offset;
    size_t bytes;
} fedmq_dtype_range_t;

typedef struct {
    const fedmq_entry_t *entries;
    size_t count;
    size_t bytes;
    fedmq_dtype_range_t ranges[FEDMQ_DTYPE_COUNT];
    size_t range_count;
    /* BLAKE2b-128 of, for each entry: its name and its type's name, each ended by a NUL, then its
     * rank and its dimensions as little-endian 64-bit numbers. */
    uint8_t id[FEDMQ_ID_BYTES];
    /* Private */
    const fedmq_entry_t **sorted_entries;
    atomic_size_t references;
} fedmq_layout_t;

/* Where safetensors keeps a model's metadata. No tensor can have this name. */
#define FEDMQ_METADATA_KEY "__metadata__"

bool fedmq_dtype_parse(const char *name, fedmq_dtype_t *dtype);

/* True for the types that are not averaged. */
static inline bool fedmq_dtype_is_opaque(fedmq_dtype_t dtype)
{
    return dtype > FEDMQ_C64;
}

/* The type as which arithmetic reads a tensor's bytes: F32 for C64, whose values are pairs; U8 for
 * an opaque type, since every rule leaves equal integers as they are; otherwise the type itself. */
fedmq_dtype_t fedmq_dtype_get_arithmetic(fedmq_dtype_t dtype);

/* Rejects a tensor that no layout can hold; otherwise sets *bytes to the size of its values. */
bool fedmq_tensor_measure(const fedmq_tensor_t *tensor, size_t *bytes, fedmq_error_t *err);

/* Prepends the sanitized tensor `name` to the error. Returns false. */
bool fedmq_add_tensor_context(const char *name, fedmq_error_t *err);

/* The entry as a tensor within the block at `values`, or without data if that is nullptr. */
fedmq_tensor_t fedmq_entry_get_tensor(const fedmq_entry_t *self, void *values);

/* True if `tensor` has the entry's type and shape. */
bool fedmq_entry_matches(const fedmq_entry_t *self, const fedmq_tensor_t *tensor);

/* Sorts and copies `tensors`, whose `data` is ignored. Rejects duplicate names, invalid UTF-8, and
 * anything beyond limits.h. `count` may be 0. */
fedmq_layout_t *fedmq_layout_new(const fedmq_tensor_t *tensors, size_t count, fedmq_error_t *err);
fedmq_layout_t *fedmq_layout_retain(fedmq_layout_t *self);
void fedmq_layout_release(fedmq_layout_t **self_p);

bool fedmq_layout_equal(const fedmq_layout_t *self, const fedmq_layout_t *other);

/* True if equal. Otherwise fails with FEDMQ_INVALID, and lists the counts and first names of the
 * missing, unexpected and mismatched tensors in `actual`. */
bool fedmq_layout_expect(const fedmq_layout_t *self, const fedmq_layout_t *actual,
                         fedmq_error_t *err);

/* The same for a site's update, with the remedy in the error. */
bool fedmq_layout_expect_update(const fedmq_layout_t *self, const fedmq_layout_t *update,
                                fedmq_error_t *err);

/* nullptr if there is no such tensor. */
const fedmq_entry_t *fedmq_layout_find(const fedmq_layout_t *self, const char *name);

/* The tensor that contains the byte at `offset`, which is less than self->bytes. */
const fedmq_entry_t *fedmq_layout_locate(const fedmq_layout_t *self, size_t offset);

/* As fedmq_layout_expect, but `actual` may lack tensors. */
bool fedmq_layout_expect_subset(const fedmq_layout_t *self, const fedmq_layout_t *actual,
                                fedmq_error_t *err);
