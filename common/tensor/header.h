/* The JSON of safetensors: a file's header, and an index of shards. No I/O. */
#pragma once

#include "common/tensor/layout.h"

#include <jansson.h>

enum { FEDMQ_HEADER_LENGTH_BYTES = 8, FEDMQ_MAX_HEADER_BYTES = 100000000 };

/* One tensor in a header. */
typedef struct {
    fedmq_tensor_t tensor; /* owns its name and shape; no data */
    uint64_t begin, end;   /* within the data of its file */
    size_t file_index;
} fedmq_header_entry_t;

/* The contents of one model's headers. Zero-initialize before use. */
typedef struct {
    fedmq_header_entry_t *entries;
    size_t count, capacity;
    size_t file_count;
    char *metadata; /* of the first header that has any */
} fedmq_catalog_t;

/* Adds the header of the next file, whose tensors must cover its `data_bytes` exactly. */
bool fedmq_catalog_add(fedmq_catalog_t *self, const char *header, size_t header_bytes,
                       uint64_t data_bytes, fedmq_error_t *err);
fedmq_layout_t *fedmq_catalog_create_layout(const fedmq_catalog_t *self, fedmq_error_t *err);
void fedmq_catalog_clear(fedmq_catalog_t *self);

/* Inverts an index's `weight_map`: each key is a shard's path, relative and without "..", and each
 * value is an object whose keys are that shard's tensor names. */
json_t *fedmq_index_parse(const char *text, size_t bytes, fedmq_error_t *err);

/* Compact JSON with sorted keys, so equal metadata has equal bytes. `object` must contain only
 * strings, within FEDMQ_MAX_JSON_BYTES. The caller frees the result. */
char *fedmq_metadata_format(const json_t *object, fedmq_error_t *err);

/* The length of the prefix that identifies a format that is mistaken for safetensors. */
enum { FEDMQ_FORMAT_PROBE_BYTES = 512 };

/* The format and how to convert it, or nullptr if it is unknown. Call only after parsing as
 * safetensors has failed, since a valid file's first bytes are arbitrary. */
const char *fedmq_describe_file_format(const char *prefix, size_t bytes);
