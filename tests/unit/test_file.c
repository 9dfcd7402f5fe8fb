#include "common/file.h"
#include "tests/unit/store_fixture.h"

#include <fnmatch.h>
#include <sys/stat.h>

static void expect_text(const char *path, const char *expected)
{
    size_t bytes;
    char *text = read_file(path, &bytes);
    assert_string_equal(text, expected);
    free(text);
}

static void test_keeps_old_file_until_commit(void **)
{
    assert_int_equal(mkdir("d", 0700), 0);
    write_text("d/f", "old");
    for (int commits = 0; commits < 2; commits++) {
        fedmq_atomic_file_t *file = fedmq_atomic_file_open("d/f", 0666, &err);
        assert_int_equal(fnmatch("*/d/" FEDMQ_TEMPORARY_FILE_PATTERN, file->temporary_path, 0), 0);
        assert_true(fedmq_atomic_file_write(file, 1, "ew", 2, &err));
        assert_true(fedmq_atomic_file_write(file, 0, "n", 1, &err));
        assert_true(fedmq_atomic_file_sync(file, &err));
        expect_text("d/f", "old");
        if (commits)
            assert_true(fedmq_atomic_file_commit(file, &err));
        fedmq_atomic_file_close(&file);
        expect_text("d/f", commits ? "new" : "old");
        assert_string_equal(list_directory("d"), "f ");
    }
}

static void test_follows_link_and_keeps_private_mode(void **)
{
    assert_true(fedmq_file_replace("f", 0600, "old", 3, &err));
    assert_int_equal(symlink("f", "link"), 0);
    assert_true(fedmq_file_replace("link", 0666, "new", 3, &err));
    expect_text("f", "new");
    struct stat status;
    assert_int_equal(stat("f", &status), 0);
    assert_int_equal(status.st_mode & 0777, 0600);
}

static void test_errors_name_the_path(void **)
{
    assert_false(fedmq_file_replace("absent/f", 0666, "", 0, &err));
    assert_error(FEDMQ_SYSTEM, "cannot write absent/f: No such file");
    assert_false(fedmq_file_replace(".", 0666, "", 0, &err));
    assert_error(FEDMQ_INVALID, "cannot write .: it is a directory");
    assert_int_equal(mkfifo("pipe", 0600), 0);
    assert_false(fedmq_file_replace("pipe", 0666, "", 0, &err));
    assert_error(FEDMQ_INVALID, "cannot write pipe: it is a device or a pipe");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        STORE_TEST(test_keeps_old_file_until_commit),
        STORE_TEST(test_follows_link_and_keeps_private_mode),
        STORE_TEST(test_errors_name_the_path),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
