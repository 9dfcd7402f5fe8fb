#include "tests/unit/store_fixture.h"

#include "broker/store/paths.h"

#include <stdio.h>

fedmq_store_t *store;
fedmq_error_t err;
const fedmq_address_t address = {.host = "example.org", .port = 7800};

static store_path_t directory_path;

int enter_directory(void **)
{
    directory_path = store_format_path("/tmp/fedmq-état 100%%s-XXXXXX");
    assert_non_null(mkdtemp(directory_path.text));
    assert_int_equal(chdir(directory_path.text), 0);
    assert_true(
        fedmq_store_create(directory_path.text, &address, (const char *[]){"a"}, 1, 0, &err));
    reopen_store();
    assert_true(save_job_state("job", FEDMQ_STATE_RUNNING));
    return 0;
}

int leave_directory(void **)
{
    fedmq_store_close(&store);
    return chdir("/") != 0 || !store_remove(directory_path.text, &err);
}

void reopen_store(void)
{
    fedmq_store_close(&store);
    store = fedmq_store_open(directory_path.text, &err);
    if (!store)
        fail_msg("%s", err.text);
}

fedmq_snapshot_t make_model(uint64_t round, size_t value_count, const char *metadata)
{
    int32_t *values = fedmq_alloc(value_count, sizeof *values);
    for (size_t i = 0; i < value_count; i++)
        values[i] = (int32_t)(round + i);
    const fedmq_tensor_t tensors[] = {
        {"steps", FEDMQ_U64, 0, nullptr, &round},
        {"weight", FEDMQ_I32, 1, (uint64_t[]){value_count}, values},
    };
    fedmq_snapshot_t model = {.params = fedmq_params_new(tensors, 2, &err), .round = round};
    free(values);
    model.params->metadata = fedmq_strdup(metadata);
    memset(model.id, (int)round, sizeof model.id);
    return model;
}

bool save_round(uint64_t round, size_t value_count)
{
    fedmq_snapshot_t model = make_model(round, value_count, "{\"note\":\"é\"}");
    bool ok = fedmq_store_save_model(store, "job", "model", &model, &err);
    fedmq_params_release(&model.params);
    return ok;
}

uint64_t load_round(void)
{
    fedmq_snapshot_t loaded = {};
    if (!fedmq_store_load_model(store, "job", "model", &loaded, &err))
        fail_msg("%s", err.text);
    fedmq_snapshot_t saved =
        make_model(loaded.round, fedmq_params_at(loaded.params, 1).shape[0], nullptr);
    assert_memory_equal(fedmq_params_layout_id(loaded.params), fedmq_params_layout_id(saved.params),
                        FEDMQ_ID_BYTES);
    assert_memory_equal(fedmq_params_data(loaded.params), fedmq_params_data(saved.params),
                        fedmq_params_bytes(saved.params));
    assert_string_equal(fedmq_params_metadata(loaded.params), "{\"note\":\"é\"}");
    assert_memory_equal(loaded.id, saved.id, sizeof saved.id);
    fedmq_params_release(&saved.params);
    fedmq_params_release(&loaded.params);
    return loaded.round;
}

bool save_job_state(const char *job, fedmq_job_state_t state)
{
    fedmq_job_record_t record = {.state = state};
    snprintf(record.name, sizeof record.name, "%s", job);
    return fedmq_store_save_record(store, &record, &err);
}

static bool add_name(const char *, const char *name, void *user, fedmq_error_t *)
{
    store_path_t *names = user;
    *names = store_format_path("%s%s ", names->text, name);
    return true;
}

const char *list_directory(const char *directory)
{
    static store_path_t names;
    *names.text = '\0';
    assert_true(store_visit_entries(directory, add_name, &names, &(fedmq_error_t){}));
    return names.text;
}

static FILE *open_file(const char *path, const char *mode)
{
    FILE *file = fopen(path, mode);
    assert_non_null(file);
    return file;
}

char *read_file(const char *path, size_t *bytes)
{
    FILE *file = open_file(path, "r");
    fseek(file, 0, SEEK_END);
    *bytes = (size_t)ftell(file);
    fseek(file, 0, SEEK_SET);
    char *data = fedmq_alloc(*bytes + 1, 1);
    assert_int_equal(fread(data, 1, *bytes, file), *bytes);
    fclose(file);
    return data;
}

void write_text(const char *path, const char *text)
{
    FILE *file = open_file(path, "w");
    fputs(text, file);
    fclose(file);
}

void flip_bits(const char *path, size_t offset, uint8_t mask)
{
    FILE *file = open_file(path, "r+");
    fseek(file, (long)offset, SEEK_SET);
    int byte = fgetc(file);
    assert_int_not_equal(byte, EOF);
    fseek(file, (long)offset, SEEK_SET);
    fputc(byte ^ mask, file);
    fclose(file);
}

void assert_contains(const char *text, const char *part)
{
    if (!strstr(text, part))
        fail_msg("\"%s\" does not contain \"%s\"", text, part);
}

void assert_error(fedmq_code_t code, const char *part)
{
    assert_contains(err.text, part);
    assert_int_equal(err.code, code);
}
