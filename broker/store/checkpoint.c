/* A checkpoint is a safetensors file whose metadata also has a format version, a round and a
 * checksum. Its bytes depend only on the tensors, the model's metadata and the round. */
#include "broker/store/internal.h"
#include "common/tensor/header.h"
#include "common/tensor/safetensors.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#define XXH_INLINE_ALL /* so that an XXH3_state_t can be on the stack */
#include <xxhash.h>

#define FORMAT_KEY "fedmq.format"
#define ROUND_KEY "fedmq.round"
#define STATE_KEY "fedmq.state"
#define CHECKSUM_KEY "fedmq.checksum"
#define ADDED_KEY "fedmq.added" /* present if the store added FEDMQ_FRAMEWORK_KEY */

enum {
    BLOCK_BYTES = 4096,
    MIN_DIRECT_BYTES = 2 << 20, /* a buffer of this size or more is page-aligned */
    CHUNK_BYTES = 256 << 10,    /* per read, so that the data is hashed while in the CPU cache */
};

/* ---- The checksum: of the layout, the metadata with format and round, and the values -------- */

static bool start_checksum(XXH3_state_t *hash, const fedmq_layout_t *layout, json_t *metadata,
                           fedmq_error_t *err)
{
    json_object_del(metadata, CHECKSUM_KEY);
    char *text = fedmq_metadata_format(metadata, err);
    if (!text)
        return false;
    XXH3_128bits_reset(hash);
    XXH3_128bits_update(hash, layout->id, sizeof layout->id);
    XXH3_128bits_update(hash, text, strlen(text));
    free(text);
    return true;
}

static store_checksum_t finish_checksum(const XXH3_state_t *hash)
{
    XXH128_hash_t digest = XXH3_128bits_digest(hash);
    store_checksum_t checksum;
    snprintf(checksum.hex, sizeof checksum.hex, "%016" PRIx64 "%016" PRIx64, digest.high64,
             digest.low64);
    return checksum;
}

store_checksum_t store_compute_tensor_checksum(const fedmq_params_t *params)
{
    XXH3_state_t hash;
    XXH3_128bits_reset(&hash);
    XXH3_128bits_update(&hash, params->layout->id, sizeof params->layout->id);
    XXH3_128bits_update(&hash, params->values->data, params->layout->bytes);
    return finish_checksum(&hash);
}

static json_t *parse_metadata(const char *text)
{
    return json_loads(text ? text : "{}", JSON_ALLOW_NUL, nullptr);
}

/* ---- Writing ------------------------------------------------------------------------------- */

/* Returns the model's metadata with the fields of `header`. The caller frees the result. */
static char *format_metadata(const fedmq_snapshot_t *model, checkpoint_header_t *header,
                             fedmq_error_t *err)
{
    const fedmq_params_t *params = model->params;
    json_auto_t *metadata = parse_metadata(params->metadata);
    json_object_set_new(metadata, FORMAT_KEY, json_sprintf("%d", STORE_FORMAT_VERSION));
    json_object_set_new(metadata, ROUND_KEY, json_sprintf("%" PRIu64, model->round));
    if (!json_object_get(metadata, FEDMQ_FRAMEWORK_KEY)) {
        json_object_set_new(metadata, FEDMQ_FRAMEWORK_KEY, json_string(FEDMQ_DEFAULT_FRAMEWORK));
        json_object_set_new(metadata, ADDED_KEY, json_string(FEDMQ_FRAMEWORK_KEY));
    }
    json_object_del(metadata, STATE_KEY);
    if (*header->state.hex)
        json_object_set_new(metadata, STATE_KEY, json_string(header->state.hex));
    XXH3_state_t hash;
    if (!start_checksum(&hash, params->layout, metadata, err))
        return nullptr;
    XXH3_128bits_update(&hash, params->values->data, params->layout->bytes);
    header->checksum = finish_checksum(&hash);
    header->round = model->round;
    json_object_set_new(metadata, CHECKSUM_KEY, json_string(header->checksum.hex));
    return fedmq_metadata_format(metadata, err);
}

/* Pads the header with spaces, as safetensors allows, to align the values to BLOCK_BYTES. */
static bool pad_header(const fedmq_atomic_file_t *file, uint64_t *values_offset, fedmq_error_t *err)
{
    char spaces[BLOCK_BYTES];
    size_t count = -*values_offset % BLOCK_BYTES;
    memset(spaces, ' ', count);
    *values_offset += count;
    uint64_t header_bytes = *values_offset - FEDMQ_HEADER_LENGTH_BYTES;
    return fedmq_atomic_file_write(file, *values_offset - count, spaces, count, err) &&
           fedmq_atomic_file_write(file, 0, &header_bytes, sizeof header_bytes, err);
}

/* Writes complete blocks with O_DIRECT: a copy into the page cache would cost more CPU time than
 * the rest of a save. Returns the bytes written, or 0 if O_DIRECT is unsupported. */
static size_t write_direct(const fedmq_atomic_file_t *file, uint64_t offset, const uint8_t *values,
                           size_t bytes)
{
    size_t aligned_bytes = bytes - bytes % BLOCK_BYTES;
    bool ok = fcntl(file->fd, F_SETFL, O_DIRECT) == 0 &&
              fedmq_atomic_file_write(file, offset, values, aligned_bytes, &(fedmq_error_t){});
    fcntl(file->fd, F_SETFL, 0);
    return ok ? aligned_bytes : 0;
}

static bool write_values(const fedmq_atomic_file_t *file, uint64_t offset,
                         const fedmq_params_t *params, fedmq_error_t *err)
{
    const uint8_t *values = params->values->data;
    size_t bytes = params->layout->bytes;
    size_t written_bytes = 0;
    if (bytes >= MIN_DIRECT_BYTES) {
        if (!pad_header(file, &offset, err))
            return false;
        written_bytes = write_direct(file, offset, values, bytes);
    }
    return fedmq_atomic_file_write(file, offset + written_bytes, values + written_bytes,
                                   bytes - written_bytes, err);
}

bool store_checkpoint_write(const fedmq_atomic_file_t *file, const fedmq_snapshot_t *model,
                            checkpoint_header_t *header, fedmq_error_t *err)
{
    char *metadata = format_metadata(model, header, err);
    if (!metadata)
        return fedmq_wrap(err, "cannot write %s", file->path);
    uint64_t offset = 0;
    bool ok = fedmq_safetensors_write_header(file, model->params->layout, metadata, &offset, err) &&
              write_values(file, offset, model->params, err);
    free(metadata);
    return ok;
}

/* ---- Reading ------------------------------------------------------------------------------- */

typedef struct {
    const char *path;
    fedmq_safetensors_t *file;
    json_t *metadata;
    uint64_t format;
    checkpoint_header_t *header;
} checkpoint_reader_t;

static bool read_number(const json_t *metadata, const char *key, uint64_t *number)
{
    const char *text = json_string_value(json_object_get(metadata, key));
    if (!text || *text < '0' || *text > '9')
        return false;
    char *end;
    *number = strtoull(text, &end, 10);
    return *end == '\0';
}

static bool read_checksum(const json_t *metadata, const char *key, store_checksum_t *checksum)
{
    const char *text = json_string_value(json_object_get(metadata, key));
    if (!text || strspn(text, "0123456789abcdef") != sizeof checksum->hex - 1)
        return false;
    snprintf(checksum->hex, sizeof checksum->hex, "%s", text);
    return true;
}

/* Only invalid content is corruption: a failed system call, even with EIO, may succeed later. */
static checkpoint_status_t classify_error(const fedmq_error_t *err)
{
    return err->code == FEDMQ_SYSTEM ? CHECKPOINT_UNREADABLE : CHECKPOINT_CORRUPT;
}

/* `buffer` holds all the values, or CHUNK_BYTES. */
static bool verify_checksum(const checkpoint_reader_t *self, const fedmq_buffer_t *buffer,
                            fedmq_error_t *err)
{
    size_t bytes = self->file->layout->bytes;
    XXH3_state_t hash;
    if (!start_checksum(&hash, self->file->layout, self->metadata, err))
        return false;
    for (size_t offset = 0; offset < bytes; offset += CHUNK_BYTES) {
        size_t end = FEDMQ_MIN(offset + CHUNK_BYTES, bytes);
        uint8_t *chunk = buffer->data + offset % buffer->bytes;
        if (!fedmq_safetensors_read(self->file, offset, end, chunk, err))
            return false;
        XXH3_128bits_update(&hash, chunk, end - offset);
    }
    return strcmp(finish_checksum(&hash).hex, self->header->checksum.hex) == 0 ||
           store_report_corruption(self->path, "checksum mismatch", err);
}

static fedmq_params_t *make_params(const checkpoint_reader_t *self, fedmq_buffer_t *values)
{
    if (json_object_del(self->metadata, ADDED_KEY) == 0)
        json_object_del(self->metadata, FEDMQ_FRAMEWORK_KEY);
    json_object_del(self->metadata, FORMAT_KEY);
    json_object_del(self->metadata, ROUND_KEY);
    json_object_del(self->metadata, STATE_KEY);
    char *text = json_object_size(self->metadata) > 0
                     ? fedmq_metadata_format(self->metadata, &(fedmq_error_t){})
                     : nullptr;
    fedmq_params_t *params = fedmq_params_wrap(self->file->layout, values, text);
    free(text);
    return params;
}

static checkpoint_status_t read_values(const checkpoint_reader_t *self, fedmq_params_t **params,
                                       fedmq_error_t *err)
{
    fedmq_buffer_t *values =
        fedmq_buffer_new(nullptr, params ? self->file->layout->bytes : CHUNK_BYTES, err);
    if (!values)
        return CHECKPOINT_UNREADABLE;
    /* The checksum covers the format version, so a newer file is distinct from a corrupt digit. */
    checkpoint_status_t status =
        verify_checksum(self, values, err) ? CHECKPOINT_VALID : classify_error(err);
    if (status == CHECKPOINT_VALID && self->format != STORE_FORMAT_VERSION) {
        status = CHECKPOINT_UNREADABLE;
        store_report_unknown_format(self->path, self->format, err);
    }
    if (status == CHECKPOINT_VALID && params)
        *params = make_params(self, values);
    fedmq_buffer_release(&values);
    return status;
}

/* The caller closes the reader, even on failure. */
static checkpoint_status_t open_reader(checkpoint_reader_t *self, fedmq_error_t *err)
{
    *self->header = (checkpoint_header_t){};
    int fd = open(self->path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0 && errno == ENOENT) {
        fedmq_reject(err, "%s is missing", self->path);
        return CHECKPOINT_MISSING;
    }
    if (fd < 0) {
        fedmq_fail_errno(err, "cannot read %s", self->path);
        return CHECKPOINT_UNREADABLE;
    }
    close(fd);
    self->file = fedmq_safetensors_open(self->path, err);
    if (!self->file) {
        if (classify_error(err) == CHECKPOINT_CORRUPT)
            fedmq_wrap(err, "corrupt checkpoint");
        return classify_error(err);
    }
    self->metadata = parse_metadata(self->file->metadata);
    read_checksum(self->metadata, STATE_KEY, &self->header->state);
    if (read_checksum(self->metadata, CHECKSUM_KEY, &self->header->checksum) &&
        read_number(self->metadata, FORMAT_KEY, &self->format) &&
        read_number(self->metadata, ROUND_KEY, &self->header->round))
        return CHECKPOINT_VALID;
    store_report_corruption(self->path, "the metadata has no valid format, round or checksum", err);
    return CHECKPOINT_CORRUPT;
}

static void close_reader(checkpoint_reader_t *self)
{
    json_decref(self->metadata);
    fedmq_safetensors_close(&self->file);
}

checkpoint_status_t store_checkpoint_read(const char *path, fedmq_params_t **params,
                                          checkpoint_header_t *header, fedmq_error_t *err)
{
    [[gnu::cleanup(close_reader)]] checkpoint_reader_t reader = {.path = path, .header = header};
    checkpoint_status_t status = open_reader(&reader, err);
    return status == CHECKPOINT_VALID ? read_values(&reader, params, err) : status;
}

checkpoint_status_t store_checkpoint_read_header(const char *path, checkpoint_header_t *header,
                                                 fedmq_error_t *err)
{
    [[gnu::cleanup(close_reader)]] checkpoint_reader_t reader = {.path = path, .header = header};
    return open_reader(&reader, err);
}
