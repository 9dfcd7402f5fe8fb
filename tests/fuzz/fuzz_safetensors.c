/* Parses each input as a header, as an index of shards, and as a whole file. */
#include "common/alloc.h"
#include "common/tensor/header.h"
#include "common/tensor/safetensors.h"
#include "common/text.h"
#include "tests/fuzz/memory_file.h"

#include <string.h>

enum { MAX_DATA_BYTES = 4096 };

/* Saving adds "format" if that key is absent. */
static void check_metadata(const char *original_text, const char *reloaded_text)
{
    json_auto_t *expected = json_loads(original_text, JSON_ALLOW_NUL, nullptr);
    json_auto_t *actual = json_loads(reloaded_text, JSON_ALLOW_NUL, nullptr);
    json_object_update_missing_new(expected, json_pack("{ss}", "format", "pt"));
    assert(expected && json_equal(expected, actual));
}

static void check_round_trip(const fedmq_params_t *params)
{
    fedmq_error_t err;
    char *path = (char *)write_memory_file("", 0);
    FILE *file = fopen(path, "w");
    assert(file);
    bool ok = fedmq_safetensors_write(&(fedmq_atomic_file_t){.path = path, .fd = fileno(file)},
                                      params, params->metadata, &err);
    fclose(file);
    fedmq_params_t *reloaded = fedmq_params_load(path, &err);
    assert(ok && reloaded && fedmq_layout_equal(params->layout, reloaded->layout));
    assert(memcmp(params->values->data, reloaded->values->data, params->layout->bytes) == 0);
    if (params->metadata)
        check_metadata(params->metadata, reloaded->metadata);
    else
        assert(!reloaded->metadata);
    fedmq_params_release(&reloaded);
}

static void fuzz_file(const uint8_t *data, size_t bytes)
{
    fedmq_error_t err;
    fedmq_params_t *params = fedmq_params_load(write_memory_file(data, bytes), &err);
    if (params)
        check_round_trip(params);
    else
        assert(err.code == FEDMQ_INVALID && fedmq_text_is_valid(err.text, strlen(err.text)));
    fedmq_params_release(&params);
}

/* Adds the length prefix and the data that the header requires, which a fuzzer would not guess. */
static void fuzz_header(const uint8_t *header, size_t header_bytes)
{
    fedmq_catalog_t catalog = {};
    fedmq_catalog_add(&catalog, (const char *)header, header_bytes, 0, &(fedmq_error_t){});
    size_t data_bytes = 0;
    for (size_t i = 0; i < catalog.count; i++)
        data_bytes = FEDMQ_MAX(data_bytes, catalog.entries[i].end % MAX_DATA_BYTES);
    fedmq_catalog_clear(&catalog);

    size_t bytes = FEDMQ_HEADER_LENGTH_BYTES + header_bytes + data_bytes;
    uint8_t *file = fedmq_alloc(bytes, 1);
    for (size_t i = 0; i < bytes; i++)
        file[i] = (uint8_t)i;
    memcpy(file, &(uint64_t){header_bytes}, FEDMQ_HEADER_LENGTH_BYTES);
    memcpy(file + FEDMQ_HEADER_LENGTH_BYTES, header, header_bytes);
    fuzz_file(file, bytes);
    free(file);
}

static void fuzz_index(const uint8_t *text, size_t bytes)
{
    json_t *shards = fedmq_index_parse((const char *)text, bytes, &(fedmq_error_t){});
    for (void *iterator = json_object_iter(shards); iterator;
         iterator = json_object_iter_next(shards, iterator)) {
        char *enclosed = fedmq_format("/%s/", json_object_iter_key(iterator));
        assert(enclosed[1] != '/' && !strstr(enclosed, "/../"));
        free(enclosed);
    }
    json_decref(shards);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    fuzz_header(data, bytes);
    fuzz_index(data, bytes);
    fuzz_file(data, bytes);
    return 0;
}
