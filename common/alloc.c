#include "common/alloc.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

int fedmq_compare_uint64(const void *left, const void *right)
{
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

void fedmq_abort_out_of_memory(void)
{
    fputs("fedmq: out of memory: an allocation failed; raise the memory limit of this process\n",
          stderr);
    abort();
}

static void *abort_if_null(void *allocation)
{
    if (!allocation)
        fedmq_abort_out_of_memory();
    return allocation;
}

void *fedmq_alloc_uninitialized(size_t bytes)
{
    return abort_if_null(malloc(FEDMQ_MAX(bytes, 1)));
}

void *fedmq_alloc(size_t count, size_t item_bytes)
{
    return abort_if_null(calloc(FEDMQ_MAX(count, 1), FEDMQ_MAX(item_bytes, 1)));
}

void *fedmq_grow(void *items, size_t *capacity, size_t count, size_t item_bytes)
{
    if (items && count <= *capacity)
        return items;
    size_t new_capacity = FEDMQ_MAX(count, *capacity * 2 + 4);
    char *resized = abort_if_null(reallocarray(items, new_capacity, item_bytes));
    memset(resized + *capacity * item_bytes, 0, (new_capacity - *capacity) * item_bytes);
    *capacity = new_capacity;
    return resized;
}

char *fedmq_strdup(const char *text)
{
    return text ? abort_if_null(strdup(text)) : nullptr;
}

char *fedmq_format(const char *format, ...)
{
    char *text = nullptr;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    return abort_if_null(length < 0 ? nullptr : text);
}
