/* Model files, beneath fedmq_params_load and fedmq_params_save. Errors name the file. */
#pragma once

#include "common/file.h"
#include "common/tensor/params.h"

/* accelerate and transformers reject a file whose metadata lacks this entry. "pt" stands for
 * tensors that need no conversion. */
#define FEDMQ_FRAMEWORK_KEY "format"
#define FEDMQ_DEFAULT_FRAMEWORK "pt"

/* A model whose headers have been read and checked, and whose values are still on disk. */
typedef struct {
    fedmq_layout_t *layout;
    char *metadata; /* a JSON object of strings, or nullptr */
    /* Private */
    struct fedmq_shard *shards;
    size_t shard_count, shard_capacity;
    struct fedmq_extent *extents;
    size_t extent_count;
} fedmq_safetensors_t;

/* `path` is a safetensors file, an index of shards (*.json), or a directory that contains either.
 * Keeps one descriptor open for each file. */
fedmq_safetensors_t *fedmq_safetensors_open(const char *path, fedmq_error_t *err);

/* The same, but reuses the parsed header of `reference` if both are single files with identical
 * headers, as is usual for files from one program. */
fedmq_safetensors_t *fedmq_safetensors_open_like(const char *path,
                                                 const fedmq_safetensors_t *reference,
                                                 fedmq_error_t *err);

void fedmq_safetensors_close(fedmq_safetensors_t **self_p);

/* Reads the layout's bytes from `begin` to `end` into `values`, in any file order. Thread-safe. */
bool fedmq_safetensors_read(const fedmq_safetensors_t *self, size_t begin, size_t end,
                            uint8_t *values, fedmq_error_t *err);

/* Writes the header; the values follow at *values_offset in the layout's order. The bytes depend
 * only on `layout` and the parsed `metadata`, which may be nullptr. Adds FEDMQ_FRAMEWORK_KEY to
 * metadata that lacks it. */
bool fedmq_safetensors_write_header(const fedmq_atomic_file_t *file, const fedmq_layout_t *layout,
                                    const char *metadata, uint64_t *values_offset,
                                    fedmq_error_t *err);

/* Writes header and values, with `metadata` instead of params->metadata. The caller syncs and
 * commits `file`. */
bool fedmq_safetensors_write(const fedmq_atomic_file_t *file, const fedmq_params_t *params,
                             const char *metadata, fedmq_error_t *err);
