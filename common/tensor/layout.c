/* Layout construction. */
#include "common/tensor/layout.h"

#include "common/alloc.h"
#include "common/text.h"

#include <sodium.h>
#include <stdckdint.h>
#include <string.h>

/* A message's overhead for each tensor, besides its name, and for each dimension. */
enum { TENSOR_OVERHEAD_BYTES = 8, DIMENSION_BYTES = 4 };

typedef struct {
    size_t name_bytes; /* with their NULs */
    size_t dimension_count;
} storage_size_t;

static bool measure_tensors(const fedmq_tensor_t *tensors, size_t count, storage_size_t *storage,
                            fedmq_error_t *err)
{
    if (count > FEDMQ_MAX_TENSORS)
        return fedmq_reject(err, "there are %zu tensors; the limit is %d", count,
                            FEDMQ_MAX_TENSORS);
    size_t model_bytes = 0;
    for (size_t i = 0; i < count; i++) {
        size_t bytes;
        if (!fedmq_tensor_measure(&tensors[i], &bytes, err))
            return false;
        if (ckd_add(&model_bytes, model_bytes, bytes) || model_bytes > FEDMQ_MAX_MODEL_BYTES)
            return fedmq_reject(err, "the tensors are past the limit of %d GiB",
                                (int)(FEDMQ_MAX_MODEL_BYTES >> 30));
        storage->name_bytes += strlen(tensors[i].name) + 1;
        storage->dimension_count += tensors[i].rank;
        if (storage->name_bytes + i * TENSOR_OVERHEAD_BYTES +
                storage->dimension_count * DIMENSION_BYTES >
            FEDMQ_MAX_LAYOUT_BYTES)
            return fedmq_reject(err,
                                "the names and shapes of the tensors are past the limit of %d MiB; "
                                "use fewer tensors or shorter names",
                                FEDMQ_MAX_LAYOUT_BYTES >> 20);
    }
    return true;
}

static int compare_names(const void *left, const void *right)
{
    return strcmp(((const fedmq_tensor_t *)left)->name, ((const fedmq_tensor_t *)right)->name);
}

static int compare_ranges(const void *left_range, const void *right_range)
{
    fedmq_dtype_t left = ((const fedmq_dtype_range_t *)left_range)->declared_dtype;
    fedmq_dtype_t right = ((const fedmq_dtype_range_t *)right_range)->declared_dtype;
    int width_order = (int)fedmq_dtype_bytes(right) - (int)fedmq_dtype_bytes(left);
    return width_order != 0 ? width_order : strcmp(fedmq_dtype_name(left), fedmq_dtype_name(right));
}

static void create_ranges(fedmq_layout_t *self, const fedmq_tensor_t *tensors, size_t count)
{
    bool is_listed[FEDMQ_DTYPE_COUNT] = {};
    for (size_t i = 0; i < count; i++) {
        if (!is_listed[tensors[i].dtype])
            self->ranges[self->range_count++] =
                (fedmq_dtype_range_t){.declared_dtype = tensors[i].dtype,
                                      .dtype = fedmq_dtype_get_arithmetic(tensors[i].dtype)};
        is_listed[tensors[i].dtype] = true;
    }
    qsort(self->ranges, self->range_count, sizeof *self->ranges, compare_ranges);
}

/* The entries, their shapes and their names share one allocation, in that order. */
static void create_entries(fedmq_layout_t *self, const fedmq_tensor_t *sorted, size_t count,
                           storage_size_t storage)
{
    fedmq_entry_t *entries =
        fedmq_alloc(1, count * sizeof *entries + storage.dimension_count * sizeof(uint64_t) +
                           storage.name_bytes);
    uint64_t *shapes = (uint64_t *)(entries + count);
    char *names = (char *)(shapes + storage.dimension_count);
    self->entries = entries;
    self->sorted_entries = fedmq_alloc(count, sizeof(const fedmq_entry_t *));
    for (auto range = self->ranges; range < self->ranges + self->range_count; range++) {
        range->offset = self->bytes;
        for (size_t i = 0; i < count; i++) {
            const fedmq_tensor_t *tensor = &sorted[i];
            if (tensor->dtype != range->declared_dtype)
                continue;
            fedmq_entry_t *entry = &entries[self->count++];
            *entry = (fedmq_entry_t){
                .name = names,
                .declared_dtype = range->declared_dtype,
                .dtype = range->dtype,
                .rank = tensor->rank,
                .shape = shapes,
                .offset = self->bytes,
                .bytes = fedmq_tensor_bytes(tensor),
            };
            names = stpcpy(names, tensor->name) + 1;
            for (size_t axis = 0; axis < tensor->rank; axis++)
                *shapes++ = tensor->shape[axis];
            self->sorted_entries[i] = entry;
            self->bytes += entry->bytes;
        }
        range->bytes = self->bytes - range->offset;
    }
}

static void hash_entries(fedmq_layout_t *self)
{
    crypto_generichash_state hash;
    crypto_generichash_init(&hash, nullptr, 0, sizeof self->id);
    for (const fedmq_entry_t *entry = self->entries; entry < self->entries + self->count; entry++) {
        const char *dtype = fedmq_dtype_name(entry->declared_dtype);
        uint64_t rank = entry->rank;
        crypto_generichash_update(&hash, (const uint8_t *)entry->name, strlen(entry->name) + 1);
        crypto_generichash_update(&hash, (const uint8_t *)dtype, strlen(dtype) + 1);
        crypto_generichash_update(&hash, (const uint8_t *)&rank, sizeof rank);
        crypto_generichash_update(&hash, (const uint8_t *)entry->shape, rank * sizeof(uint64_t));
    }
    crypto_generichash_final(&hash, self->id, sizeof self->id);
}

static bool check_unique(const fedmq_tensor_t *sorted, size_t count, fedmq_error_t *err)
{
    for (size_t i = 1; i < count; i++)
        if (compare_names(&sorted[i - 1], &sorted[i]) == 0)
            return fedmq_reject_text(err, "tensor \"%.200s\": the name is used twice",
                                     sorted[i].name);
    return true;
}

fedmq_layout_t *fedmq_layout_new(const fedmq_tensor_t *tensors, size_t count, fedmq_error_t *err)
{
    storage_size_t storage = {};
    if (!measure_tensors(tensors, count, &storage, err))
        return nullptr;
    FEDMQ_AUTO_FREE fedmq_tensor_t *sorted = fedmq_alloc(count, sizeof *sorted);
    for (size_t i = 0; i < count; i++)
        sorted[i] = tensors[i];
    qsort(sorted, count, sizeof *sorted, compare_names);
    if (!check_unique(sorted, count, err))
        return nullptr;
    fedmq_layout_t *self = fedmq_alloc(1, sizeof *self);
    create_ranges(self, sorted, count);
    create_entries(self, sorted, count, storage);
    hash_entries(self);
    atomic_init(&self->references, 1);
    return self;
}

fedmq_layout_t *fedmq_layout_retain(fedmq_layout_t *self)
{
    atomic_fetch_add(&self->references, 1);
    return self;
}

void fedmq_layout_release(fedmq_layout_t **self_p)
{
    fedmq_layout_t *self = FEDMQ_TAKE(self_p);
    if (!self || atomic_fetch_sub(&self->references, 1) > 1)
        return;
    free((void *)self->entries);
    free((void *)self->sorted_entries);
    free(self);
}
