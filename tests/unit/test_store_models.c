/* Checkpoints: their bytes, their ids, and recovery from corruption. */
#include "tests/unit/store_fixture.h"

#include <pthread.h>
#include <stdio.h>
#include <sys/resource.h>

/* Computed from docs/state-directory.md with Python's hashlib and xxhash. */
#define CHECKSUM "dd3da153893cd294e55f5add103577da"
#define CHECKSUM_AS_FORMAT_2 "e6c391dd5c01adaefe7c681b648da0c7"

static size_t get_file_bytes(const char *path)
{
    size_t bytes;
    free(read_file(path, &bytes));
    return bytes;
}

static void assert_falls_back(void)
{
    assert_int_equal(load_round(), 1);
    assert_error(FEDMQ_INVALID, "; using the previous checkpoint, of round 1");
    assert_contains(err.text, LATEST);
}

static void assert_unloadable(const char *cause)
{
    assert_false(fedmq_store_load_model(store, "job", "model", &(fedmq_snapshot_t){}, &err));
    assert_contains(err.text, cause);
    assert_int_not_equal(err.code, FEDMQ_NOT_FOUND);
}

static void test_loads_latest_round_after_restart(void **)
{
    static const size_t sizes[] = {0, SMALL_COUNT, LARGE_COUNT, (512 << 10) - 2};
    uint64_t round = 0;
    assert_false(fedmq_store_read_saved_round(store, "job", "model", &round));
    for (size_t i = 0; i < FEDMQ_COUNT(sizes); i++) {
        assert_true(save_round(UINT64_MAX - i, sizes[i]));
        reopen_store();
        err.code = FEDMQ_INVALID;
        assert_int_equal(load_round(), UINT64_MAX - i);
        assert_int_equal(err.code, FEDMQ_OK);
        assert_true(fedmq_store_read_saved_round(store, "job", "model", &round));
        assert_int_equal(round, UINT64_MAX - i);
    }
}

static void test_checkpoint_is_safetensors_with_known_checksum(void **)
{
    assert_true(save_round(7, SMALL_COUNT));
    fedmq_params_t *params = fedmq_params_load(LATEST, &err);
    assert_string_equal(fedmq_params_metadata(params),
                        "{\"fedmq.added\":\"format\",\"fedmq.checksum\":\"" CHECKSUM
                        "\",\"fedmq.format\":\"1\","
                        "\"fedmq.round\":\"7\",\"format\":\"pt\",\"note\":\"é\"}");
    fedmq_params_release(&params);
}

static void test_bytes_are_independent_of_id_history_and_json_formatting(void **)
{
    assert_true(save_round(1, SMALL_COUNT) && save_round(2, LARGE_COUNT));
    fedmq_snapshot_t copy = make_model(2, LARGE_COUNT,
                                       "{\"note\": \"\\u00e9\", \"fedmq.round\": \"9\", "
                                       "\"fedmq.checksum\": \"old\", \"fedmq.format\": \"0\"}");
    copy.id[0]++;
    assert_true(fedmq_store_save_model(store, "other", "best", &copy, &err));
    fedmq_params_release(&copy.params);
    size_t bytes;
    size_t copy_bytes;
    char *file = read_file(LATEST, &bytes);
    char *copy_file = read_file("jobs/other/best.safetensors", &copy_bytes);
    assert_int_equal(bytes, copy_bytes);
    assert_memory_equal(file, copy_file, bytes);
    free(file);
    free(copy_file);
}

static void test_round_trips_empty_model_without_metadata(void **)
{
    fedmq_snapshot_t model = {.params = fedmq_params_new(nullptr, 0, &err)};
    assert_true(fedmq_store_save_model(store, "job", "model", &model, &err));
    fedmq_params_release(&model.params);
    assert_true(fedmq_store_load_model(store, "job", "model", &model, &err));
    assert_int_equal(fedmq_params_count(model.params), 0);
    assert_null(fedmq_params_metadata(model.params));
    fedmq_params_release(&model.params);
}

static void test_model_without_saved_id_gets_random_id(void **)
{
    assert_true(save_round(1, SMALL_COUNT));
    assert_int_equal(rename(IDS, "stale"), 0);
    assert_true(save_round(2, SMALL_COUNT));
    assert_int_equal(unlink(IDS), 0);
    fedmq_snapshot_t loads[3];
    for (size_t i = 0; i < FEDMQ_COUNT(loads); i++) {
        assert_true(fedmq_store_load_model(store, "job", "model", &loads[i], &err));
        fedmq_params_release(&loads[i].params);
        if (i == 0)
            assert_int_equal(rename("stale", IDS), 0);
        else
            assert_memory_not_equal(loads[i].id, loads[i - 1].id, FEDMQ_ID_BYTES);
    }
}

static void test_any_flipped_bit_or_missing_byte_falls_back(void **)
{
    assert_true(save_round(1, SMALL_COUNT) && save_round(2, SMALL_COUNT));
    size_t bytes = get_file_bytes(LATEST);
    for (size_t bit = 0; bit < 8 * bytes; bit++) {
        flip_bits(LATEST, bit / 8, 1 << bit % 8);
        assert_falls_back();
        flip_bits(LATEST, bit / 8, 1 << bit % 8);
    }
    assert_int_equal(load_round(), 2);
    while (bytes-- > 0) {
        assert_int_equal(truncate(LATEST, (off_t)bytes), 0);
        assert_falls_back();
    }
    assert_int_equal(unlink(LATEST), 0);
    assert_falls_back();
    uint64_t round = 0;
    assert_true(fedmq_store_read_saved_round(store, "job", "model", &round));
    assert_int_equal(round, 1);
}

static void test_corruption_in_large_checkpoint_falls_back(void **)
{
    assert_true(save_round(1, SMALL_COUNT) && save_round(2, LARGE_COUNT));
    const size_t offsets[] = {2000, 4095, 4096, 1 << 20, get_file_bytes(LATEST) - 1};
    for (size_t i = 0; i < FEDMQ_COUNT(offsets); i++) {
        flip_bits(LATEST, offsets[i], 0x20);
        assert_falls_back();
        flip_bits(LATEST, offsets[i], 0x20);
    }
}

static void test_corrupt_checkpoint_never_becomes_previous(void **)
{
    for (int is_loaded = 0; is_loaded <= 1; is_loaded++) {
        assert_true(save_round(1, SMALL_COUNT) && save_round(2, LARGE_COUNT));
        flip_bits(LATEST, 1 << 20, 1);
        if (is_loaded)
            assert_falls_back();
        else
            reopen_store();
        assert_true(save_round(3, SMALL_COUNT));
        assert_int_equal(load_round(), 3);
        assert_int_equal(unlink(LATEST), 0);
        assert_falls_back();
    }
}

static void test_valid_checkpoint_becomes_previous_after_restart(void **)
{
    assert_true(save_round(0, SMALL_COUNT) && save_round(1, LARGE_COUNT));
    reopen_store();
    assert_true(save_round(2, SMALL_COUNT));
    assert_int_equal(unlink(LATEST), 0);
    assert_falls_back();
}

static void test_reports_loss_of_first_checkpoint(void **)
{
    assert_true(save_round(1, SMALL_COUNT));
    assert_int_equal(unlink(LATEST), 0);
    assert_falls_back();
}

static void test_loss_of_both_checkpoints_is_an_error(void **)
{
    assert_true(save_round(1, SMALL_COUNT) && save_round(2, SMALL_COUNT));
    flip_bits(LATEST, get_file_bytes(LATEST) - 1, 1);
    write_text(PREVIOUS, "");
    assert_unloadable("no usable checkpoint is left");
    assert_contains(err.text, LATEST " is corrupt: checksum mismatch");
    assert_contains(err.text, PREVIOUS ": the file is empty");
    assert_int_equal(unlink(LATEST), 0);
    assert_unloadable(LATEST " is missing");
    assert_int_equal(unlink(PREVIOUS), 0);
    assert_unloadable(PREVIOUS " is missing");
}

static void test_a_newer_format_is_neither_skipped_nor_overwritten(void **)
{
    assert_true(save_round(1, SMALL_COUNT));
    fedmq_snapshot_t model =
        make_model(7, SMALL_COUNT,
                   "{\"fedmq.checksum\":\"" CHECKSUM_AS_FORMAT_2 "\","
                   "\"fedmq.format\":\"2\",\"fedmq.round\":\"7\",\"note\":\"é\"}");
    assert_true(fedmq_params_save(model.params, LATEST, &err));
    fedmq_params_release(&model.params);
    assert_unloadable("format version 2, and this fedmq reads version 1; upgrade it");
    assert_false(save_round(8, SMALL_COUNT));
    assert_error(FEDMQ_INVALID, "format version 2");
}

static void test_descriptor_exhaustion_is_not_corruption(void **)
{
    assert_true(save_round(1, SMALL_COUNT));
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, limit.rlim_max});
    bool ok = fedmq_store_load_model(store, "job", "model", &(fedmq_snapshot_t){}, &err);
    setrlimit(RLIMIT_NOFILE, &limit);
    assert_false(ok);
    assert_error(FEDMQ_SYSTEM, "Too many open files");
    assert_null(strstr(err.text, "backup"));
}

/* Returns `name` if every round was saved and loaded, or else nullptr. */
static void *save_and_load(void *name)
{
    fedmq_error_t thread_err;
    for (uint64_t round = 10; name && round < 20; round++) {
        fedmq_snapshot_t model = {.params = fedmq_params_new(nullptr, 0, &thread_err),
                                  .round = round};
        bool ok = fedmq_store_save_model(store, "job", name, &model, &thread_err);
        fedmq_params_release(&model.params);
        ok = ok && fedmq_store_load_model(store, "job", name, &model, &thread_err);
        fedmq_params_release(&model.params);
        name = ok && model.round == round ? name : nullptr;
    }
    return name;
}

static void test_concurrent_saves_with_similar_names_do_not_collide(void **)
{
    static char names[][32] = {"model.previous", "model.safetensors", "model.safetensors.previous"};
    assert_true(save_round(1, SMALL_COUNT) && save_round(2, SMALL_COUNT));
    pthread_t threads[FEDMQ_COUNT(names)];
    for (size_t i = 0; i < FEDMQ_COUNT(names); i++)
        assert_int_equal(pthread_create(&threads[i], nullptr, save_and_load, names[i]), 0);
    for (size_t i = 0; i < FEDMQ_COUNT(names); i++) {
        void *result;
        pthread_join(threads[i], &result);
        assert_non_null(result);
    }
    assert_int_equal(load_round(), 2);
    assert_int_equal(unlink(LATEST), 0);
    assert_falls_back();
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        STORE_TEST(test_loads_latest_round_after_restart),
        STORE_TEST(test_checkpoint_is_safetensors_with_known_checksum),
        STORE_TEST(test_bytes_are_independent_of_id_history_and_json_formatting),
        STORE_TEST(test_round_trips_empty_model_without_metadata),
        STORE_TEST(test_model_without_saved_id_gets_random_id),
        STORE_TEST(test_any_flipped_bit_or_missing_byte_falls_back),
        STORE_TEST(test_corruption_in_large_checkpoint_falls_back),
        STORE_TEST(test_corrupt_checkpoint_never_becomes_previous),
        STORE_TEST(test_valid_checkpoint_becomes_previous_after_restart),
        STORE_TEST(test_reports_loss_of_first_checkpoint),
        STORE_TEST(test_loss_of_both_checkpoints_is_an_error),
        STORE_TEST(test_a_newer_format_is_neither_skipped_nor_overwritten),
        STORE_TEST(test_descriptor_exhaustion_is_not_corruption),
        STORE_TEST(test_concurrent_saves_with_similar_names_do_not_collide),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
