/* Writing safetensors. */
#include "common/alloc.h"
#include "common/tensor/header.h"
#include "common/tensor/safetensors.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* So that readers which map the file find each value aligned. */
enum { ALIGNMENT_BYTES = 8 };

static void print_entry(FILE *stream, const fedmq_entry_t *entry)
{
    json_auto_t *name = json_string_nocheck(entry->name);
    json_dumpf(name, stream, JSON_ENCODE_ANY);
    fprintf(stream, ":{\"dtype\":\"%s\",\"shape\":[", fedmq_dtype_name(entry->declared_dtype));
    for (size_t axis = 0; axis < entry->rank; axis++)
        fprintf(stream, "%s%" PRIu64, axis > 0 ? "," : "", entry->shape[axis]);
    fprintf(stream, "],\"data_offsets\":[%zu,%zu]}", entry->offset, entry->offset + entry->bytes);
}

static bool print_header(FILE *stream, const fedmq_layout_t *layout, const char *metadata,
                         fedmq_error_t *err)
{
    fprintf(stream, "%*s{", FEDMQ_HEADER_LENGTH_BYTES, "");
    if (metadata) {
        FEDMQ_AUTO_FREE char *canonical = fedmq_metadata_merge(
            "{\"" FEDMQ_FRAMEWORK_KEY "\":\"" FEDMQ_DEFAULT_FRAMEWORK "\"}", metadata, err);
        if (!canonical)
            return false;
        fprintf(stream, "\"" FEDMQ_METADATA_KEY "\":%s", canonical);
    }
    for (size_t i = 0; i < layout->count; i++) {
        if (metadata || i > 0)
            fputc(',', stream);
        print_entry(stream, &layout->entries[i]);
    }
    fputc('}', stream);
    fprintf(stream, "%*s", (int)(-ftell(stream) & (ALIGNMENT_BYTES - 1)), "");
    return (fflush(stream) == 0 && !ferror(stream)) ||
           fedmq_fail_errno(err, "cannot format the header");
}

bool fedmq_safetensors_write_header(const fedmq_atomic_file_t *file, const fedmq_layout_t *layout,
                                    const char *metadata, uint64_t *values_offset,
                                    fedmq_error_t *err)
{
    FEDMQ_AUTO_FREE char *header = nullptr;
    size_t bytes = 0;
    FILE *stream = open_memstream(&header, &bytes);
    if (!stream)
        return fedmq_fail_errno(err, "cannot write %s", file->path);
    bool ok = print_header(stream, layout, metadata, err) ||
              fedmq_wrap(err, "cannot write %s", file->path);
    fclose(stream);
    if (!ok)
        return false;
    uint64_t header_bytes = bytes - FEDMQ_HEADER_LENGTH_BYTES;
    memcpy(header, &header_bytes, sizeof header_bytes);
    *values_offset = bytes;
    return fedmq_atomic_file_write(file, 0, header, bytes, err);
}

bool fedmq_safetensors_write(const fedmq_atomic_file_t *file, const fedmq_params_t *params,
                             const char *metadata, fedmq_error_t *err)
{
    uint64_t offset = 0;
    return fedmq_safetensors_write_header(file, params->layout, metadata, &offset, err) &&
           fedmq_atomic_file_write(file, offset, params->values->data, params->layout->bytes, err);
}

bool fedmq_params_save(const fedmq_params_t *self, const char *path, fedmq_error_t *err)
{
    FEDMQ_AUTO(fedmq_atomic_file_close) auto file = fedmq_atomic_file_open(path, 0666, err);
    return file && fedmq_safetensors_write(file, self, self->metadata, err) &&
           fedmq_atomic_file_sync(file, err) && fedmq_atomic_file_commit(file, err);
}
