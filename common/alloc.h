/* Small allocations, which abort on failure as libzmq's do, so none returns nullptr. Memory whose
 * size depends on a model comes from buffer.h, which reports failure. */
#pragma once

#include "common/error.h"

#include <stdlib.h>
#include <string.h>

#define FEDMQ_COUNT(array) (sizeof(array) / sizeof *(array))
#define FEDMQ_MIN(a, b) ((a) < (b) ? (a) : (b))
#define FEDMQ_MAX(a, b) ((a) > (b) ? (a) : (b))

/* For qsort, bsearch and tsearch: compares items that start with a uint64_t. */
int fedmq_compare_uint64(const void *left, const void *right);

/* For a local variable: calls destroy(&variable), or free(variable), when its scope ends. */
#define FEDMQ_AUTO(destroy) [[gnu::cleanup(destroy)]]
#define FEDMQ_AUTO_FREE FEDMQ_AUTO(fedmq_free_variable)

static inline void fedmq_free_variable(const void *variable)
{
    free(*(void *const *)variable);
}

/* Moves ownership: evaluates to *pointer_p, and sets *pointer_p to nullptr. */
#define FEDMQ_TAKE(pointer_p) ((typeof(*(pointer_p)))fedmq_take_pointer((void **)(pointer_p)))

static inline void *fedmq_take_pointer(void **pointer_p)
{
    void *pointer = *pointer_p;
    *pointer_p = nullptr;
    return pointer;
}

/* For any allocation that cannot report failure. Writes one line to stderr, without allocating. */
[[noreturn]] void fedmq_abort_out_of_memory(void);

/* As malloc: not zeroed. */
void *fedmq_alloc_uninitialized(size_t bytes) __attribute__((returns_nonnull));

/* Zeroed. Every result in this header is released with free(). */
void *fedmq_alloc(size_t count, size_t item_bytes) __attribute__((returns_nonnull));

/* Allocates a `type`, whose initializer is the remaining arguments. */
#define FEDMQ_NEW(type, ...)                                                                       \
    ((type *)memcpy(fedmq_alloc_uninitialized(sizeof(type)), &(type){__VA_ARGS__}, sizeof(type)))

/* Ensures capacity for `count` items, doubling *capacity as needed. New items are zeroed. */
[[nodiscard]] void *fedmq_grow(void *items, size_t *capacity, size_t count, size_t item_bytes)
    __attribute__((returns_nonnull));

/* Returns nullptr if `text` is nullptr. */
char *fedmq_strdup(const char *text);

char *fedmq_format(const char *format, ...) FEDMQ_PRINTF(1) __attribute__((returns_nonnull));
