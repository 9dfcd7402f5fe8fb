#include "tests/unit/store_fixture.h"

#define LINE(round) "{\"round\":" #round "}\n"

static fedmq_history_t *open_history(const char *text)
{
    write_text(HISTORY, text);
    fedmq_history_t *history = fedmq_history_open(store, "job", &err);
    assert_non_null(history);
    return history;
}

static void assert_text_and_free(char *text, const char *expected)
{
    assert_non_null(text);
    assert_string_equal(text, expected);
    free(text);
}

static void close_and_assert_text(fedmq_history_t *history, const char *expected)
{
    fedmq_history_close(&history);
    assert_text_and_free(read_file(HISTORY, &(size_t){}), expected);
}

static void test_lines_are_appended_to_a_new_file(void **)
{
    fedmq_history_t *history = fedmq_history_open(store, "job", &err);
    assert_null(fedmq_history_read_last(history));
    assert_true(fedmq_history_append(history, "{\"round\":1}", &err));
    assert_false(fedmq_history_append(history, "{\n}", &err));
    assert_true(fedmq_history_append(history, "{\"round\":2}", &err));
    assert_text_and_free(fedmq_history_read_last(history), "{\"round\":2}");
    close_and_assert_text(history, LINE(1) LINE(2));
}

static void test_open_drops_incomplete_line(void **)
{
    close_and_assert_text(open_history(LINE(1) "{\"round\":2}"), LINE(1));
    close_and_assert_text(open_history("{\"rou"), "");
}

static void test_rewind_drops_trailing_later_and_corrupt_lines(void **)
{
    static const char *const cases[][2] = {
        {"", LINE(3)},
        {LINE(1) LINE(2) LINE(2), LINE(1) LINE(2) LINE(2) LINE(3)},
        {LINE(2) LINE(3) LINE(10), LINE(2) LINE(3)},
        {LINE(3) LINE(4), LINE(3)},
        {LINE(9) LINE(1) LINE(18446744073709551615), LINE(9) LINE(1) LINE(3)},
        {LINE(1) LINE(3) "und\":4}\n\n", LINE(1) LINE(3)},
        {"{\"a\":{\"round\":1},\"round\":5}\n", LINE(3)},
    };
    for (size_t i = 0; i < FEDMQ_COUNT(cases); i++) {
        fedmq_history_t *history = open_history(cases[i][0]);
        assert_true(fedmq_history_rewind(history, 2, &err));
        assert_true(fedmq_history_append(history, "{\"round\":3}", &err));
        close_and_assert_text(history, cases[i][1]);
    }
}

static void test_read_returns_complete_lines(void **)
{
    static const struct {
        uint64_t offset;
        size_t max_bytes;
        const char *text;
        uint64_t next;
    } cases[] = {
        {0, 0, LINE(1), 12}, {0, 12, LINE(1), 12}, {0, 13, LINE(1) LINE(2), 24},
        {1, 1, LINE(2), 24}, {11, 1, LINE(2), 24}, {12, SIZE_MAX, LINE(2) LINE(3), 36},
        {25, 99, "", 36},    {36, 99, "", 36},     {UINT64_MAX, 99, "", 36},
    };
    fedmq_history_t *history = open_history(LINE(1) LINE(2) LINE(3));
    for (size_t i = 0; i < FEDMQ_COUNT(cases); i++) {
        uint64_t offset = cases[i].offset;
        assert_text_and_free(fedmq_history_read(history, &offset, cases[i].max_bytes, &err),
                             cases[i].text);
        assert_int_equal(offset, cases[i].next);
    }
    fedmq_history_close(&history);
}

static void test_nul_bytes_do_not_hide_later_lines(void **)
{
    fedmq_history_t *history = open_history("x" LINE(1));
    flip_bits(HISTORY, 0, 'x');
    assert_text_and_free(fedmq_history_read(history, &(uint64_t){}, 99, &err), " " LINE(1));
    fedmq_history_close(&history);
}

static void test_handles_lines_longer_than_scan_block(void **)
{
    char *line = fedmq_format("{\"round\":2%20000s}", "");
    char *text = fedmq_format(LINE(1) "%s\n%s", line, line);
    fedmq_history_t *history = open_history(text);
    assert_text_and_free(fedmq_history_read_last(history), line);
    char *read = fedmq_history_read(history, &(uint64_t){1}, 1, &err);
    assert_int_equal(strlen(read), strlen(line) + 1);
    assert_true(fedmq_history_rewind(history, 1, &err));
    close_and_assert_text(history, LINE(1));
    free(read);
    free(text);
    free(line);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        STORE_TEST(test_lines_are_appended_to_a_new_file),
        STORE_TEST(test_open_drops_incomplete_line),
        STORE_TEST(test_rewind_drops_trailing_later_and_corrupt_lines),
        STORE_TEST(test_read_returns_complete_lines),
        STORE_TEST(test_nul_bytes_do_not_hide_later_lines),
        STORE_TEST(test_handles_lines_longer_than_scan_block),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
