/* The store's parsers. The first byte selects a file, and the rest is its contents. */
#include "broker/store/history.h"
#include "broker/store/internal.h"
#include "common/alloc.h"

#include <assert.h>
#include <string.h>
#include <unistd.h>

static char directory[] = "/tmp/fedmq-fuzz-XXXXXX";
static fedmq_store_t *store;
static fedmq_error_t err;

static void remove_store(void)
{
    fedmq_store_close(&store);
    store_remove(directory, &err);
}

int LLVMFuzzerInitialize(int *, char ***)
{
    fedmq_snapshot_t model = {.params = fedmq_params_new(nullptr, 0, &err)};
    bool ok = mkdtemp(directory) &&
              fedmq_store_create(directory, &(fedmq_address_t){.host = "localhost", .port = 1},
                                 nullptr, 0, 0, &err) &&
              (store = fedmq_store_open(directory, &err)) &&
              fedmq_store_save_model(store, "job", "ids", &model, &err);
    assert(ok);
    fedmq_params_release(&model.params);
    return atexit(remove_store);
}

/* Overwrites in place: a file system may flush a file that is emptied and written again. */
static store_path_t write_file(const char *name, const void *data, size_t bytes)
{
    store_path_t path = store_get_job_path(store, "job", name);
    FILE *file = fopen(path.text, store_is_missing(path.text) ? "w" : "r+");
    bool ok = file && fwrite(data, 1, bytes, file) == bytes && fclose(file) == 0 &&
              truncate(path.text, (off_t)bytes) == 0;
    assert(ok);
    return path;
}

static void fuzz_record(const uint8_t *data, size_t bytes)
{
    write_file(STORE_RECORD_FILE, data, bytes);
    size_t count;
    fedmq_job_record_t *record = fedmq_store_load_jobs(store, &count, &err);
    assert(count == 1 && fedmq_get_job_state_name(record->state));
    assert(!record->error || fedmq_text_is_valid(record->error, strlen(record->error)));
    free(record->settings);
    free(record->error);
    free(record);
}

static void fuzz_roster(const uint8_t *data, size_t bytes)
{
    store_roster_t roster = {};
    bool ok = store_roster_load(&roster, write_file(STORE_ROSTER_FILE, data, bytes).text, &err);
    for (size_t i = 0; ok && i < roster.count; i++)
        assert(fedmq_name_check(roster.identities[i].name, "name", &err) &&
               roster.identities[i].role != FEDMQ_ROLE_BROKER);
    free(roster.identities);
}

static void fuzz_history(const uint8_t *data, size_t bytes)
{
    write_file(STORE_HISTORY_FILE, data, bytes);
    fedmq_history_t *history = fedmq_history_open(store, "job", &err);
    uint64_t offset = bytes % 7;
    for (bool is_at_end = false; !is_at_end;) {
        char *lines = fedmq_history_read(history, &offset, bytes % 50, &err);
        is_at_end = !*lines;
        assert(is_at_end || lines[strlen(lines) - 1] == '\n');
        free(lines);
    }
    free(fedmq_history_read_last(history));
    bool ok = fedmq_history_rewind(history, 2, &err);
    assert(ok);
    fedmq_history_close(&history);
}

static bool can_load(const char *name)
{
    fedmq_snapshot_t model = {};
    bool ok = fedmq_store_load_model(store, "job", name, &model, &err);
    assert(err.code != FEDMQ_NOT_FOUND);
    fedmq_params_release(&model.params);
    return ok;
}

static void fuzz_metadata(const uint8_t *data, size_t bytes)
{
    char *file = fedmq_format("LENGTH..{\"__metadata__\":%.*s}", (int)bytes, (const char *)data);
    size_t file_bytes = strlen(file);
    memcpy(file, &(uint64_t){file_bytes - sizeof(uint64_t)}, sizeof(uint64_t));
    write_file("model.safetensors", file, file_bytes);
    free(file);
    bool has_round = fedmq_store_read_saved_round(store, "job", "model", &(uint64_t){});
    bool is_loaded = can_load("model");
    assert(has_round || !is_loaded);
}

static void fuzz_ids(const uint8_t *data, size_t bytes)
{
    write_file("ids.safetensors.ids", data, bytes);
    bool is_loaded = can_load("ids");
    assert(is_loaded);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    static void (*const parsers[])(const uint8_t *, size_t) = {
        fuzz_record, fuzz_roster, fuzz_history, fuzz_metadata, fuzz_ids};
    if (bytes > 0)
        parsers[(uint8_t)(*data - '0') % FEDMQ_COUNT(parsers)](data + 1, bytes - 1);
    return 0;
}
