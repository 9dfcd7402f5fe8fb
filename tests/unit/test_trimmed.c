#include "common/alloc.h"
#include "common/reduce/format.h"
#include "common/reduce/trimmed.h"
#include "tests/mean/exact.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

static int compare_values(const void *left, const void *right, void *dtype)
{
    return exact_compare(*(fedmq_dtype_t *)dtype, *(const uint64_t *)left,
                         *(const uint64_t *)right);
}

/* Each site's values, as the mean of its term alone. Returns the number of weighted terms. */
static size_t compute_rows(const sample_t *sample, uint8_t **rows)
{
    size_t count = 0;
    for (size_t i = 0; i < sample->term_count; i++) {
        sample_t single = *sample;
        single.terms[0] = (fedmq_term_t){sample->terms[i].values, 1, sample->terms[i].is_diff};
        single.term_count = 1;
        if (sample->terms[i].weight > 0)
            rows[count++] = sample_fold(&single, fedmq_get_kernel_set(0), &(fedmq_error_t){});
    }
    return count;
}

static void sort_rows(sample_t *sample, uint8_t **rows, size_t count)
{
    fedmq_format_t format = fedmq_get_format(sample->dtype);
    for (size_t index = 0; index < sample->count; index++) {
        uint64_t column[SAMPLE_MAX_TERMS];
        for (size_t i = 0; i < count; i++)
            column[i] = fedmq_format_load(format, rows[i], index);
        qsort_r(column, count, sizeof *column, compare_values, &sample->dtype);
        for (size_t i = 0; i < count; i++)
            fedmq_format_store(format, rows[i], index, column[i]);
    }
}

static void check_sample(fedmq_dtype_t dtype, int seed)
{
    sample_t *sample = sample_new(dtype, seed);
    uint8_t *rows[SAMPLE_MAX_TERMS];
    size_t count = compute_rows(sample, rows);
    sort_rows(sample, rows, count);
    size_t eighths = sample_pick(sample, 5);
    size_t trim = FEDMQ_MIN(count * eighths / 8, (count - 1) / 2);
    sample_t middle = *sample;
    middle.term_count = count - 2 * trim;
    for (size_t i = 0; i < middle.term_count; i++)
        middle.terms[i] = (fedmq_term_t){rows[trim + i], 1, false};
    /* test_mean checks the mean itself. */
    fedmq_error_t err = {};
    uint8_t *expected = sample_fold(&middle, fedmq_get_kernel_set(0), &err);

    const fedmq_kernel_set_t *kernels;
    for (size_t p = 0; (kernels = fedmq_get_kernel_set(p)); p++) {
        uint8_t *result = sample_fold_trimmed(sample, kernels, (double)eighths / 8, &err);
        if (!result || memcmp(result, expected, sample->layout.bytes) != 0)
            fail_msg("%s, seed %d, on %s: %s", fedmq_dtype_name(dtype), seed, kernels->name,
                     result ? "different bits" : err.text);
        free(result);
    }
    for (size_t i = 0; i < count; i++)
        free(rows[i]);
    free(expected);
    sample_destroy(sample);
}

static void test_every_kernel_set_matches_qsort(void **)
{
    for (fedmq_dtype_t dtype = 0; dtype <= FEDMQ_BOOL; dtype++) {
        for (int seed = 0; seed < SAMPLE_SEEDS; seed++)
            check_sample(dtype, seed);
    }
}

/* Each coordinate holds a random permutation of 0 to count - 1. */
static void check_network(sample_t *generator, size_t count)
{
    enum { MAX_ROWS = 140, COLUMNS = 256 };
    static alignas(64) uint8_t rows[MAX_ROWS][COLUMNS];
    const uint8_t *values[MAX_ROWS];
    for (size_t row = 0; row < count; row++) {
        values[row] = rows[row];
        for (size_t column = 0; column < COLUMNS; column++) {
            size_t other = sample_pick(generator, row + 1);
            rows[row][column] = rows[other][column];
            rows[other][column] = row;
        }
    }
    fedmq_get_kernel_set(0)->sort(
        &(fedmq_sort_t){FEDMQ_U8, COLUMNS, values, count, 0, *rows, COLUMNS});
    for (size_t i = 0; i < count * COLUMNS; i++)
        assert_int_equal(rows[i / COLUMNS][i % COLUMNS], i / COLUMNS);
}

static void test_network_sorts_any_term_count(void **)
{
    sample_t generator = {};
    for (size_t count = 1; count <= 140; count++)
        check_network(&generator, count);
}

/* The median of three F16 terms, each of one value throughout, written over the first. */
static bool compute_f16_median(uint16_t base, const uint16_t bits[3], bool are_diffs,
                               uint16_t *median, fedmq_error_t *err)
{
    enum { COUNT = 700, BEGIN = 64 };
    uint16_t values[4][COUNT];
    fedmq_term_t terms[3];
    for (size_t t = 0; t < 4; t++) {
        for (size_t i = 0; i < COUNT; i++)
            values[t][i] = t < 3 ? bits[t] : base;
    }
    for (size_t t = 0; t < 3; t++)
        terms[t] = (fedmq_term_t){(uint8_t *)values[t] + BEGIN, t == 0 ? 1e9 : 1, are_diffs};
    fedmq_layout_t *layout =
        fedmq_layout_new(&(fedmq_tensor_t){"w", FEDMQ_F16, 1, &(uint64_t){COUNT}, nullptr}, 1, err);
    fedmq_fold_t fold = {.layout = layout,
                         .begin = BEGIN,
                         .end = layout->bytes,
                         .base = (uint8_t *)values[3] + BEGIN,
                         .terms = terms,
                         .term_count = 3,
                         .result = (uint8_t *)values[0] + BEGIN};
    bool ok = fedmq_fold_trimmed(&fold, FEDMQ_MEDIAN_FRACTION, err);
    fedmq_layout_release(&layout);
    *median = values[0][COUNT - 1];
    assert_int_equal(values[0][BEGIN / 2 - 1], bits[0]);
    assert_int_equal(values[0][BEGIN / 2], *median);
    return ok;
}

static void test_median_ignores_one_outlier(void **)
{
    enum { ONE = 0x3C00, TWO = 0x4000, MAX = 0x7BFF, MINUS_INF = 0xFC00 };
    fedmq_error_t err;
    uint16_t median;
    assert_true(compute_f16_median(MAX, (uint16_t[]){MAX, 0, 0}, true, &median, &err));
    assert_int_equal(median, MAX);
    assert_true(
        compute_f16_median(MINUS_INF, (uint16_t[]){MINUS_INF, TWO, ONE}, false, &median, &err));
    assert_int_equal(median, ONE);
    assert_true(compute_f16_median(MINUS_INF, (uint16_t[]){ONE, MINUS_INF, MINUS_INF}, false,
                                   &median, &err));
    assert_int_equal(median, MINUS_INF);

    assert_false(compute_f16_median(MAX, (uint16_t[]){MAX, MAX, 0}, true, &median, &err));
    assert_string_equal(err.text, "tensor \"w\": the mean of value 32 is out of the range of F16");
}

static void test_trim_count_uses_decimal_fraction(void **)
{
    for (size_t count = 1; count < 1000; count++) {
        for (size_t percent = 0; percent < 50; percent++)
            assert_int_equal(fedmq_get_trim_count((double)percent / 100, count),
                             percent * count / 100);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_kernel_set_matches_qsort),
        cmocka_unit_test(test_network_sorts_any_term_count),
        cmocka_unit_test(test_median_ignores_one_outlier),
        cmocka_unit_test(test_trim_count_uses_decimal_fraction),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
