#include "common/tensor/header.h"

#include "common/alloc.h"
#include "common/limits.h"
#include "common/tensor/json_reader.h"

#include <inttypes.h>
#include <string.h>

enum { MAX_ENTRY_BYTES = 64 << 10 };

/* Writers that escape to ASCII need up to three times the bytes of UTF-8. */
enum { MAX_METADATA_BYTES = 3 * FEDMQ_MAX_JSON_BYTES };

typedef struct {
    fedmq_catalog_t *catalog;
    bool has_metadata;
} parser_state_t;

static bool read_sizes(const json_t *array, uint64_t *sizes)
{
    for (size_t i = 0; i < json_array_size(array); i++) {
        const json_t *item = json_array_get(array, i);
        if (!json_is_integer(item) || json_integer_value(item) < 0)
            return false;
        sizes[i] = (uint64_t)json_integer_value(item);
    }
    return json_is_array(array);
}

static bool read_fields(fedmq_header_entry_t *entry, const json_t *fields, fedmq_error_t *err)
{
    const char *dtype = json_string_value(json_object_get(fields, "dtype"));
    if (!dtype)
        return fedmq_reject(err, "\"dtype\" must be the name of a type");
    if (!fedmq_dtype_parse(dtype, &entry->tensor.dtype))
        return fedmq_reject(err, "the type \"%.40s\" is not supported", dtype);

    const json_t *dimensions = json_object_get(fields, "shape");
    entry->tensor.rank = json_array_size(dimensions);
    uint64_t *shape = fedmq_alloc(entry->tensor.rank, sizeof *shape);
    entry->tensor.shape = shape;
    if (!read_sizes(dimensions, shape))
        return fedmq_reject(err, "\"shape\" must be a list of sizes");

    const json_t *pair = json_object_get(fields, "data_offsets");
    uint64_t offsets[2] = {};
    if (json_array_size(pair) != 2 || !read_sizes(pair, offsets) || offsets[0] > offsets[1])
        return fedmq_reject(err, "\"data_offsets\" must be a begin and an end");
    entry->begin = offsets[0];
    entry->end = offsets[1];
    return true;
}

static bool check_size(const fedmq_header_entry_t *entry, fedmq_error_t *err)
{
    size_t bytes;
    if (!fedmq_tensor_measure(&entry->tensor, &bytes, err))
        return false;
    if (bytes == entry->end - entry->begin)
        return true;
    fedmq_reject(err, "the type and shape take %zu bytes, but the offsets span %" PRIu64, bytes,
                 entry->end - entry->begin);
    return fedmq_add_tensor_context(entry->tensor.name, err);
}

static bool read_entry(fedmq_catalog_t *self, fedmq_json_reader_t *reader, const char *name,
                       fedmq_error_t *err)
{
    if (self->count == FEDMQ_MAX_TENSORS)
        return fedmq_reject(err, "there are more than %d tensors, which is the limit",
                            FEDMQ_MAX_TENSORS);
    self->entries =
        fedmq_grow(self->entries, &self->capacity, self->count + 1, sizeof *self->entries);
    fedmq_header_entry_t *entry = &self->entries[self->count++];
    entry->tensor.name = fedmq_strdup(name);
    entry->file_index = self->file_count;
    json_auto_t *fields = fedmq_json_reader_read_value(reader, MAX_ENTRY_BYTES, err);
    return fields && read_fields(entry, fields, err) ? check_size(entry, err)
                                                     : fedmq_add_tensor_context(name, err);
}

static bool read_metadata(fedmq_catalog_t *self, fedmq_json_reader_t *reader, fedmq_error_t *err)
{
    json_auto_t *object = fedmq_json_reader_read_value(reader, MAX_METADATA_BYTES, err);
    if (!object)
        return fedmq_wrap(err, FEDMQ_METADATA_KEY);
    if (json_is_null(object))
        return true;
    FEDMQ_AUTO_FREE char *metadata = fedmq_metadata_format(object, err);
    if (!self->metadata)
        self->metadata = fedmq_strdup(metadata);
    return metadata != nullptr;
}

static bool read_member(fedmq_json_reader_t *reader, const char *key, void *context,
                        fedmq_error_t *err)
{
    parser_state_t *state = context;
    if (strcmp(key, FEDMQ_METADATA_KEY) != 0)
        return read_entry(state->catalog, reader, key, err);
    if (state->has_metadata)
        return fedmq_reject(err, FEDMQ_METADATA_KEY " occurs twice");
    state->has_metadata = true;
    return read_metadata(state->catalog, reader, err);
}

static int compare_offsets(const void *left_entry, const void *right_entry)
{
    const fedmq_header_entry_t *left = left_entry, *right = right_entry;
    if (left->begin != right->begin)
        return left->begin < right->begin ? -1 : 1;
    return (left->end > right->end) - (left->end < right->end);
}

static bool check_coverage(fedmq_catalog_t *self, size_t first_index, uint64_t data_bytes,
                           fedmq_error_t *err)
{
    if (self->count > first_index)
        qsort(self->entries + first_index, self->count - first_index, sizeof *self->entries,
              compare_offsets);
    uint64_t covered_bytes = 0;
    for (size_t i = first_index; i < self->count; i++) {
        const fedmq_header_entry_t *entry = &self->entries[i];
        if (entry->begin != covered_bytes) {
            fedmq_reject(err, "the data %s",
                         entry->begin < covered_bytes ? "overlaps another tensor"
                                                      : "follows a gap");
            return fedmq_add_tensor_context(entry->tensor.name, err);
        }
        covered_bytes = entry->end;
    }
    return covered_bytes == data_bytes ||
           fedmq_reject(
               err, "the header lists %" PRIu64 " bytes of data, but %" PRIu64 " follow it%s",
               covered_bytes, data_bytes,
               data_bytes < covered_bytes ? "; the file is truncated, so copy it again" : "");
}

bool fedmq_catalog_add(fedmq_catalog_t *self, const char *header, size_t header_bytes,
                       uint64_t data_bytes, fedmq_error_t *err)
{
    size_t first_index = self->count;
    fedmq_json_reader_t reader = {.text = header, .bytes = header_bytes};
    bool ok = fedmq_json_reader_visit_members(&reader, read_member,
                                              &(parser_state_t){.catalog = self}, err) &&
              fedmq_json_reader_expect_end(&reader, err) &&
              check_coverage(self, first_index, data_bytes, err);
    self->file_count++;
    return ok;
}

fedmq_layout_t *fedmq_catalog_create_layout(const fedmq_catalog_t *self, fedmq_error_t *err)
{
    FEDMQ_AUTO_FREE fedmq_tensor_t *tensors = fedmq_alloc(self->count, sizeof *tensors);
    for (size_t i = 0; i < self->count; i++)
        tensors[i] = self->entries[i].tensor;
    return fedmq_layout_new(tensors, self->count, err);
}

void fedmq_catalog_clear(fedmq_catalog_t *self)
{
    for (size_t i = 0; i < self->count; i++) {
        free((void *)self->entries[i].tensor.name);
        free((void *)self->entries[i].tensor.shape);
    }
    free(self->entries);
    free(self->metadata);
    *self = (fedmq_catalog_t){};
}
