/* Reading safetensors: one file, or shards with their index. */
#include "common/alloc.h"
#include "common/file.h"
#include "common/tensor/header.h"
#include "common/tensor/safetensors.h"
#include "common/text.h"

#include <dirent.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct fedmq_shard {
    char *path;
    int fd;
    uint64_t bytes;
    uint64_t data_offset;
} shard_t;

/* Bytes that are contiguous in both the layout and a file. Most models have one extent per type. */
typedef struct fedmq_extent {
    size_t offset, bytes;
    const shard_t *shard;
    uint64_t file_offset;
} extent_t;

/* The caller closes `shard`, even on failure. */
static bool open_shard(shard_t *shard, const char *path, fedmq_error_t *err)
{
    /* Without O_NONBLOCK, opening a named pipe would wait for its writer. */
    *shard = (shard_t){.path = fedmq_strdup(path)};
    shard->fd = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    struct stat status;
    if (shard->fd < 0 || fstat(shard->fd, &status) != 0)
        return fedmq_fail_errno(err, "cannot read %s", path);
    shard->bytes = (uint64_t)status.st_size;
    return S_ISREG(status.st_mode) ||
           fedmq_reject(err, "%s is not a regular file; save the model to a file", path);
}

static void close_shard(shard_t *shard)
{
    fedmq_close_descriptor(&shard->fd);
    free(shard->path);
}

static fedmq_buffer_t *read_bytes(const shard_t *shard, uint64_t offset, size_t bytes,
                                  fedmq_error_t *err)
{
    fedmq_buffer_t *text = fedmq_buffer_new(nullptr, bytes, err);
    if (text && !fedmq_file_read(shard->fd, shard->path, offset, text->data, bytes, err))
        fedmq_buffer_release(&text);
    return text;
}

static const char *get_advice(const shard_t *shard)
{
    char start[FEDMQ_FORMAT_PROBE_BYTES];
    ssize_t bytes = pread(shard->fd, start, sizeof start, 0);
    return bytes > 0 ? fedmq_describe_file_format(start, (size_t)bytes) : nullptr;
}

/* Prepends the path to a parse error, whose text is replaced if the format is detected. */
static bool report_parse_error(const shard_t *shard, fedmq_error_t *err)
{
    const char *advice = get_advice(shard);
    if (advice)
        fedmq_reject(err, "%s", advice);
    return fedmq_wrap(err, "%s", shard->path);
}

static bool find_data_offset(shard_t *shard, fedmq_error_t *err)
{
    uint64_t header_bytes = 0;
    if (shard->bytes < sizeof header_bytes)
        return fedmq_reject(err, "%s: the file is %s", shard->path,
                            shard->bytes == 0 ? "empty" : "too short to be safetensors");
    if (!fedmq_file_read(shard->fd, shard->path, 0, &header_bytes, sizeof header_bytes, err))
        return false;
    shard->data_offset = sizeof header_bytes + header_bytes;
    if (header_bytes > FEDMQ_MAX_HEADER_BYTES)
        fedmq_reject(err,
                     "this is not safetensors: it does not start with the length of a header, "
                     "which is at most %d",
                     FEDMQ_MAX_HEADER_BYTES);
    else if (shard->data_offset > shard->bytes)
        fedmq_reject(err,
                     "the header of %" PRIu64
                     " bytes is longer than the file; the file is truncated, so copy it again",
                     header_bytes);
    else
        return true;
    return report_parse_error(shard, err);
}

static bool add_shard(fedmq_safetensors_t *self, fedmq_catalog_t *catalog, const char *path,
                      fedmq_error_t *err)
{
    self->shards = fedmq_grow(self->shards, &self->shard_capacity, self->shard_count + 1,
                              sizeof *self->shards);
    shard_t *shard = &self->shards[self->shard_count++];
    if (!open_shard(shard, path, err) || !find_data_offset(shard, err))
        return false;
    size_t bytes = shard->data_offset - FEDMQ_HEADER_LENGTH_BYTES;
    FEDMQ_AUTO(fedmq_buffer_release)
    auto header = read_bytes(shard, FEDMQ_HEADER_LENGTH_BYTES, bytes, err);
    return header && (fedmq_catalog_add(catalog, (const char *)header->data, bytes,
                                        shard->bytes - shard->data_offset, err) ||
                      fedmq_wrap(err, "%s", path));
}

static json_t *read_index(const shard_t *file, fedmq_error_t *err)
{
    if (file->bytes > FEDMQ_MAX_HEADER_BYTES)
        return fedmq_reject_null(err, "%s: an index is limited to %d bytes", file->path,
                                 FEDMQ_MAX_HEADER_BYTES);
    FEDMQ_AUTO(fedmq_buffer_release) auto text = read_bytes(file, 0, file->bytes, err);
    json_t *shards = text ? fedmq_index_parse((const char *)text->data, text->bytes, err) : nullptr;
    if (text && !shards)
        report_parse_error(file, err);
    return shards;
}

/* Checked per shard, so that an index cannot have one file read under many names. */
static bool check_against_index(const fedmq_catalog_t *catalog, size_t first_index, json_t *names,
                                const char *path, fedmq_error_t *err)
{
    for (size_t i = first_index; i < catalog->count; i++) {
        const char *name = catalog->entries[i].tensor.name;
        if (json_object_del(names, name) != 0)
            return fedmq_reject_text(
                err, "tensor \"%.200s\" is in %s, where the index does not list it", name, path);
    }
    return json_object_size(names) == 0 ||
           fedmq_reject_text(err, "tensor \"%.200s\" is not in %s, where the index lists it",
                             json_object_iter_key(json_object_iter(names)), path);
}

static bool add_indexed_shards(fedmq_safetensors_t *self, fedmq_catalog_t *catalog,
                               const char *index_path, fedmq_error_t *err)
{
    shard_t file;
    json_auto_t *shards = open_shard(&file, index_path, err) ? read_index(&file, err) : nullptr;
    close_shard(&file);
    const char *name;
    json_t *names;
    json_object_foreach (shards, name, names) {
        FEDMQ_AUTO_FREE char *path = fedmq_get_sibling_path(index_path, name);
        size_t first_index = catalog->count;
        if (!add_shard(self, catalog, path, err) ||
            !check_against_index(catalog, first_index, names, path, err))
            return false;
    }
    return shards != nullptr;
}

static int compare_extents(const void *left, const void *right)
{
    size_t left_offset = ((const extent_t *)left)->offset;
    size_t right_offset = ((const extent_t *)right)->offset;
    return (left_offset > right_offset) - (left_offset < right_offset);
}

/* The catalog lists each file's tensors in the order of their data. */
static void map_extents(fedmq_safetensors_t *self, const fedmq_catalog_t *catalog)
{
    size_t capacity = 0;
    extent_t *last = nullptr;
    for (size_t i = 0; i < catalog->count; i++) {
        const fedmq_header_entry_t *stored = &catalog->entries[i];
        const fedmq_entry_t *entry = fedmq_layout_find(self->layout, stored->tensor.name);
        const shard_t *shard = &self->shards[stored->file_index];
        if (entry->bytes == 0)
            continue;
        if (!last || last->shard != shard || last->offset + last->bytes != entry->offset) {
            self->extents =
                fedmq_grow(self->extents, &capacity, self->extent_count + 1, sizeof *last);
            last = &self->extents[self->extent_count++];
            *last = (extent_t){.offset = entry->offset,
                               .shard = shard,
                               .file_offset = shard->data_offset + stored->begin};
        }
        last->bytes += entry->bytes;
    }
    if (last)
        qsort(self->extents, self->extent_count, sizeof *last, compare_extents);
}

static fedmq_safetensors_t *open_model(const char *path, fedmq_error_t *err)
{
    FEDMQ_AUTO(fedmq_safetensors_close) fedmq_safetensors_t *self = fedmq_alloc(1, sizeof *self);
    FEDMQ_AUTO(fedmq_catalog_clear) fedmq_catalog_t catalog = {};
    bool is_index = fnmatch("*.json", path, FNM_CASEFOLD) == 0;
    if (!(is_index ? add_indexed_shards : add_shard)(self, &catalog, path, err))
        return nullptr;
    self->layout = fedmq_catalog_create_layout(&catalog, err);
    if (!self->layout) {
        fedmq_wrap(err, "%s", path);
        return nullptr;
    }
    self->metadata = FEDMQ_TAKE(&catalog.metadata);
    map_extents(self, &catalog);
    return FEDMQ_TAKE(&self);
}

/* The name of the next file that matches `pattern`, or nullptr. Valid until the next readdir. */
static const char *read_matching_name(DIR *stream, const char *pattern)
{
    for (const struct dirent *file; (file = readdir(stream));)
        if (fnmatch(pattern, file->d_name, FNM_PERIOD) == 0)
            return file->d_name;
    return nullptr;
}

/* For a directory without safetensors: names a model file of another format, if there is one. */
static void report_missing_model(DIR *stream, const char *directory, fedmq_error_t *err)
{
    static const char *const patterns[] = {
        "pytorch_model*.bin",
        "adapter_model.bin",
        "*.pt",
        "*.pth",
        "*.ckpt",
        "*.h5",
        "*.keras",
        "*.npz",
        "*.gguf",
        "*.bin",
        "*.msgpack",
        "*.onnx",
        "saved_model.pb",
    };
    fedmq_reject(err, "the directory %s holds no .safetensors file", directory);
    const char *name = nullptr;
    for (size_t i = 0; !name && i < FEDMQ_COUNT(patterns); i++) {
        rewinddir(stream);
        name = read_matching_name(stream, patterns[i]);
    }
    if (!name)
        return;
    FEDMQ_AUTO_FREE char *path = fedmq_format("%s/%s", directory, name);
    FEDMQ_AUTO(close_shard) shard_t shard;
    const char *advice =
        open_shard(&shard, path, &(fedmq_error_t){}) ? get_advice(&shard) : nullptr;
    fedmq_reject(
        err, "%s, but %s: %s", err->text, name,
        advice ?: "load it with the program that saved it, and save its tensors with fedmq.save");
}

/* The path of the only model in `directory`. The caller frees the result. */
static char *find_model(DIR *stream, const char *directory, fedmq_error_t *err)
{
    static const char *const patterns[] = {"model.safetensors", "model.safetensors.index.json",
                                           "*.safetensors.index.json", "*.safetensors"};
    for (size_t i = 0; i < FEDMQ_COUNT(patterns); i++) {
        rewinddir(stream);
        const char *name = read_matching_name(stream, patterns[i]);
        if (!name)
            continue;
        char *path = fedmq_format("%s/%s", directory, name);
        if (!read_matching_name(stream, patterns[i]))
            return path;
        free(path);
        return fedmq_reject_null(err, "%s holds several %s files; name the one to read", directory,
                                 patterns[i]);
    }
    report_missing_model(stream, directory, err);
    return nullptr;
}

fedmq_safetensors_t *fedmq_safetensors_open(const char *path, fedmq_error_t *err)
{
    DIR *directory = opendir(path);
    FEDMQ_AUTO_FREE char *model_path =
        directory ? find_model(directory, path, err) : fedmq_strdup(path);
    if (directory)
        closedir(directory);
    fedmq_safetensors_t *self = model_path ? open_model(model_path, err) : nullptr;
    if (!self)
        fedmq_sanitize_text(err->text);
    return self;
}

static bool have_same_header(const shard_t *shard, const shard_t *reference)
{
    if (shard->bytes != reference->bytes)
        return false;
    fedmq_error_t ignored;
    size_t bytes = reference->data_offset;
    FEDMQ_AUTO(fedmq_buffer_release) auto header = read_bytes(shard, 0, bytes, &ignored);
    FEDMQ_AUTO(fedmq_buffer_release) auto expected = read_bytes(reference, 0, bytes, &ignored);
    return header && expected && memcmp(header->data, expected->data, bytes) == 0;
}

fedmq_safetensors_t *fedmq_safetensors_open_like(const char *path,
                                                 const fedmq_safetensors_t *reference,
                                                 fedmq_error_t *err)
{
    shard_t shard;
    if (!open_shard(&shard, path, err) || reference->shard_count != 1 ||
        !have_same_header(&shard, reference->shards)) {
        close_shard(&shard);
        return fedmq_safetensors_open(path, err);
    }
    shard.data_offset = reference->shards->data_offset;
    fedmq_safetensors_t *self = fedmq_alloc(1, sizeof *self);
    *self = (fedmq_safetensors_t){
        .layout = fedmq_layout_retain(reference->layout),
        .metadata = fedmq_strdup(reference->metadata),
        .shards = memcpy(fedmq_alloc(1, sizeof shard), &shard, sizeof shard),
        .shard_count = 1,
        .shard_capacity = 1,
        .extents = fedmq_alloc(reference->extent_count, sizeof(extent_t)),
        .extent_count = reference->extent_count,
    };
    for (size_t i = 0; i < self->extent_count; i++) {
        self->extents[i] = reference->extents[i];
        self->extents[i].shard = self->shards;
    }
    return self;
}

void fedmq_safetensors_close(fedmq_safetensors_t **self_p)
{
    fedmq_safetensors_t *self = FEDMQ_TAKE(self_p);
    if (!self)
        return;
    for (size_t i = 0; i < self->shard_count; i++)
        close_shard(&self->shards[i]);
    fedmq_layout_release(&self->layout);
    free(self->metadata);
    free(self->shards);
    free(self->extents);
    free(self);
}

static int compare_offset(const void *offset_p, const void *extent_p)
{
    size_t offset = *(const size_t *)offset_p;
    const extent_t *extent = extent_p;
    return offset < extent->offset ? -1 : offset - extent->offset >= extent->bytes;
}

bool fedmq_safetensors_read(const fedmq_safetensors_t *self, size_t begin, size_t end,
                            uint8_t *values, fedmq_error_t *err)
{
    for (size_t offset = begin; offset < end;) {
        const extent_t *extent =
            bsearch(&offset, self->extents, self->extent_count, sizeof *extent, compare_offset);
        size_t bytes = FEDMQ_MIN(end, extent->offset + extent->bytes) - offset;
        if (!fedmq_file_read(extent->shard->fd, extent->shard->path,
                             extent->file_offset + (offset - extent->offset),
                             values + (offset - begin), bytes, err))
            return false;
        offset += bytes;
    }
    return true;
}

fedmq_params_t *fedmq_params_load(const char *path, fedmq_error_t *err)
{
    FEDMQ_AUTO(fedmq_safetensors_close) auto model = fedmq_safetensors_open(path, err);
    if (!model)
        return nullptr;
    fedmq_params_t *self = fedmq_params_allocate(model->layout, model->metadata, nullptr, err);
    if (self && !fedmq_safetensors_read(model, 0, model->layout->bytes, self->values->data, err))
        fedmq_params_release(&self);
    return self;
}
