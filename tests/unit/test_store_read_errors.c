/* A read error does not imply corruption. The linker redirects pread to this file (--wrap). */
#include "tests/unit/store_fixture.h"

#include <errno.h>
#include <stdio.h>
#include <sys/stat.h>

static int reads_until_error; /* 0 disables the error */
static int error_number;

ssize_t __real_pread(int fd, void *data, size_t bytes, off_t offset);
ssize_t __wrap_pread(int fd, void *data, size_t bytes, off_t offset);
ssize_t __wrap_pread(int fd, void *data, size_t bytes, off_t offset)
{
    bool fails = reads_until_error == 1;
    reads_until_error -= reads_until_error > 0;
    if (!fails)
        return __real_pread(fd, data, bytes, offset);
    errno = error_number;
    return -1;
}

static void save_two_rounds_with_state(void)
{
    for (uint64_t round = 1; round <= 2; round++) {
        fedmq_snapshot_t model = make_model(round, SMALL_COUNT, "{\"note\":\"é\"}");
        fedmq_snapshot_t state = make_model(round + 10, SMALL_COUNT, nullptr);
        fedmq_params_set_state(model.params, state.params);
        assert_true(fedmq_store_save_model(store, "job", "model", &model, &err));
        fedmq_params_release(&state.params);
        fedmq_params_release(&model.params);
    }
}

static void assert_load_fails(const char *cause)
{
    fedmq_snapshot_t model = {};
    assert_false(fedmq_store_load_model(store, "job", "model", &model, &err));
    assert_null(model.params);
    assert_error(FEDMQ_SYSTEM, cause);
    assert_null(strstr(err.text, "delete the job"));
}

/* read() on a directory fails with EISDIR, also inside stdio. */
static void make_unreadable(const char *path)
{
    assert_int_equal(rename(path, "original") | mkdir(path, 0700), 0);
}

static void make_readable(const char *path)
{
    assert_int_equal(rmdir(path) | rename("original", path), 0);
}

static void test_read_error_in_checkpoint_or_state_causes_no_fallback(void **)
{
    save_two_rounds_with_state();
    static const int errors[] = {ESTALE, EIO, ETIMEDOUT};
    enum { READ_COUNT = 6 }; /* length, header and values, of the model and of its state */
    for (size_t i = 0; i < FEDMQ_COUNT(errors); i++) {
        error_number = errors[i];
        for (int read = 1; read <= READ_COUNT; read++) {
            reads_until_error = read;
            assert_load_fails(strerror(error_number));
            assert_null(strstr(err.text, "corrupt"));
        }
    }
    assert_int_equal(load_round(), 2);
}

static void test_read_error_in_previous_checkpoint_is_not_reported_as_loss(void **)
{
    save_two_rounds_with_state();
    assert_int_equal(unlink(LATEST), 0);
    error_number = ESTALE;
    reads_until_error = 1;
    assert_load_fails(strerror(ESTALE));
}

static void test_read_error_gives_no_older_saved_round(void **)
{
    save_two_rounds_with_state();
    error_number = ESTALE;
    reads_until_error = 1;
    assert_false(fedmq_store_read_saved_round(store, "job", "model", &(uint64_t){}));
}

static void test_save_does_not_replace_an_unreadable_checkpoint(void **)
{
    save_two_rounds_with_state();
    reopen_store();
    error_number = ESTALE;
    reads_until_error = 1;
    assert_false(save_round(3, SMALL_COUNT));
    assert_error(FEDMQ_SYSTEM, strerror(ESTALE));
    assert_int_equal(load_round(), 2);
}

static void test_read_error_in_ids_gives_neither_a_new_id_nor_a_new_job(void **)
{
    save_two_rounds_with_state();
    make_unreadable(IDS);
    assert_load_fails(strerror(EISDIR));
    assert_int_equal(unlink(LATEST) | unlink(PREVIOUS), 0);
    assert_load_fails(strerror(EISDIR));
}

static void test_read_error_in_record_does_not_fail_the_job(void **)
{
    make_unreadable("jobs/job/job.json");
    size_t count;
    assert_null(fedmq_store_load_jobs(store, &count, &err));
    assert_error(FEDMQ_SYSTEM, strerror(EISDIR));
    make_readable("jobs/job/job.json");
    fedmq_job_record_t *records = fedmq_store_load_jobs(store, &count, &err);
    assert_int_equal(records->state, FEDMQ_STATE_RUNNING);
    fedmq_store_free_records(records, count);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        STORE_TEST(test_read_error_in_checkpoint_or_state_causes_no_fallback),
        STORE_TEST(test_read_error_in_previous_checkpoint_is_not_reported_as_loss),
        STORE_TEST(test_read_error_gives_no_older_saved_round),
        STORE_TEST(test_save_does_not_replace_an_unreadable_checkpoint),
        STORE_TEST(test_read_error_in_ids_gives_neither_a_new_id_nor_a_new_job),
        STORE_TEST(test_read_error_in_record_does_not_fail_the_job),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
