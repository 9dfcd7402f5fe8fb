#include "common/alloc.h"
#include "common/limits.h"
#include "common/reduce/format.h"
#include "tests/mean/exact.h"

#include <float.h>
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

static void expect_same_bits(const sample_t *sample, const uint8_t *expected, uint8_t *result,
                             const char *kernels, int seed)
{
    bool is_same = result && expected && memcmp(result, expected, sample->layout.bytes) == 0;
    free(result);
    if (!is_same)
        fail_msg("%s, seed %d: different bits with %s", fedmq_dtype_name(sample->dtype), seed,
                 kernels);
}

static size_t skip_kernel(const fedmq_pass_t *, size_t index)
{
    return index;
}

static void check_sample(fedmq_dtype_t dtype, int seed)
{
    static const fedmq_kernel_set_t scalar = {.block_values = 64, .fold = skip_kernel};
    fedmq_error_t err;
    sample_t *sample = sample_new(dtype, seed);
    uint8_t *expected = sample_fold(sample, &scalar, &err);
    if (!expected)
        fail_msg("%s, seed %d: %s", fedmq_dtype_name(dtype), seed, err.text);
    size_t wrong_index = exact_find_first_error(sample, expected);
    if (wrong_index < sample->count)
        fail_msg("%s, seed %d: value %zu is wrong", fedmq_dtype_name(dtype), seed, wrong_index);
    const fedmq_kernel_set_t *kernels;
    for (size_t p = 0; (kernels = fedmq_get_kernel_set(p)); p++) {
        expect_same_bits(sample, expected, sample_fold(sample, kernels, &err), kernels->name, seed);
        expect_same_bits(sample, expected, sample_fold_partitioned(sample, kernels, &err),
                         kernels->name, seed);
    }
    free(expected);
    sample_destroy(sample);
}

static void test_every_kernel_set_and_partition_matches_oracle(void **)
{
    for (fedmq_dtype_t dtype = 0; dtype <= FEDMQ_BOOL; dtype++) {
        for (int seed = 0; seed < SAMPLE_SEEDS; seed++)
            check_sample(dtype, seed);
    }
}

static fedmq_layout_t *create_layout(fedmq_dtype_t dtype, uint64_t count)
{
    fedmq_error_t err;
    return fedmq_layout_new(&(fedmq_tensor_t){"w", dtype, 1, &count, nullptr}, 1, &err);
}

/* The mean of each 16-bit float and its successor, at or very near a tie. Rounding to F32 first
 * would lose the distance from the tie. */
static void check_neighbours(fedmq_dtype_t dtype, uint16_t sign, int bias)
{
    size_t count = fedmq_get_format(dtype).exponent - 1;
    uint16_t *values = fedmq_alloc(count + 1, sizeof *values);
    uint16_t *result = fedmq_alloc(count, sizeof *result);
    for (size_t i = 0; i <= count; i++)
        values[i] = sign | i;
    fedmq_layout_t *layout = create_layout(dtype, count);
    fedmq_term_t terms[] = {{(uint8_t *)values, 0x3p30, false},
                            {(uint8_t *)(values + 1), 0x3p30 + bias, false}};
    fedmq_fold_t fold = {.layout = layout,
                         .end = layout->bytes,
                         .terms = terms,
                         .term_count = 2,
                         .result = (uint8_t *)result};
    const fedmq_kernel_set_t *kernels;
    for (size_t p = 0; (kernels = fedmq_get_kernel_set(p)); p++) {
        assert_true(fedmq_fold_with_kernels(kernels, &fold, &(fedmq_error_t){}));
        for (size_t i = 0; i < count; i++)
            assert_int_equal(result[i], values[i + (bias == 0 ? i % 2 : bias > 0)]);
    }
    fedmq_layout_release(&layout);
    free(values);
    free(result);
}

static void test_rounds_16_bit_floats_once_to_nearest_even(void **)
{
    for (int bias = -1; bias <= 1; bias++) {
        for (int sign = 0; sign <= 0x8000; sign += 0x8000) {
            check_neighbours(FEDMQ_F16, sign, bias);
            check_neighbours(FEDMQ_BF16, sign, bias);
        }
    }
}

enum { CASE_VALUES = 131, CASE_TERMS = 3 }; /* a full block in every kernel set, and a tail */

typedef struct {
    const char *name;
    fedmq_dtype_t dtype;
    uint64_t base;
    struct {
        uint64_t bits;
        double weight;
        bool is_diff;
    } terms[CASE_TERMS];
    uint64_t mean;
    const char *error;
} case_t;

// clang-format off
static const case_t cases[] = {
    {"integers above 2^53", FEDMQ_I64, 0, {{(1LL << 62) + 1, 1, false}, {(1LL << 62) + 5, 3, false}},
     (1LL << 62) + 4, nullptr},
    {"the extremes of U64", FEDMQ_U64, 0, {{UINT64_MAX, 0.1, false}, {0, 0.1, false}}, 1ULL << 63, nullptr},
    {"a negative tie", FEDMQ_I8, 0, {{-2, 1, false}, {-3, 1, false}}, 0xFE, nullptr},
    {"the smallest weight breaks a tie", FEDMQ_I32, 0,
     {{2, 0x1p53, false}, {3, 0x1p53, false}, {3, 0x1p-1074, false}}, 3, nullptr},
    {"an unsigned diff downwards", FEDMQ_U8, 10, {{-4, 1, true}, {8, 1, false}}, 7, nullptr},
    {"a weighted majority", FEDMQ_BOOL, 0, {{0, 1, false}, {0, 1, false}, {1, 2.5, false}}, 1, nullptr},
    {"a tied vote", FEDMQ_BOOL, 1, {{1, 2, false}, {0, 2, false}}, 0, nullptr},
    {"any byte but 0 is true", FEDMQ_BOOL, 0, {{2, 2, false}, {0, 1, false}}, 1, nullptr},
    {"a diff flips a BOOL", FEDMQ_BOOL, 1, {{1, 1, true}}, 0, nullptr},
    {"a diff cancels the base", FEDMQ_F32, 0x7149F2CA, {{0xF149F2CA, 1, true}, {0x40000000, 1, false}},
     0x3F800000, nullptr},
    {"-0.0 under a diff of 0", FEDMQ_F32, 0x80000000, {{0, 7, true}}, 0x80000000, nullptr},
    {"one site keeps a mask", FEDMQ_F16, 0xFC00, {{0x3C00, 9, false}, {0xFC00, 1, false}}, 0xFC00, nullptr},
    {"every site drops a mask", FEDMQ_F16, 0xFC00, {{0x3C00, 1, false}, {0x4200, 1, false}}, 0x4000, nullptr},
    {"a diff beyond F64, and a mean within", FEDMQ_F64, 0x7FE0000000000000,
     {{0x7FE0000000000000, 1, true}, {0, 1, false}}, 0x7FE0000000000000, nullptr},
    {"F16 just within range", FEDMQ_F16, 0x7BFF, {{0x4BFF, 1, true}}, 0x7BFF, nullptr},
    {"F16 out of range", FEDMQ_F16, 0x7BFF, {{0x4C00, 1, true}}, 0,
     "tensor \"w\": the mean of value 0 is out of the range of F16"},
    {"BF16 out of range", FEDMQ_BF16, 0x7F7F, {{0x7F7F, 1, true}}, 0, "out of the range of BF16"},
    {"F32 out of range", FEDMQ_F32, 0xFF7FFFFF, {{0xFF7FFFFF, 1, true}}, 0, "out of the range of F32"},
    {"F64 out of range", FEDMQ_F64, 0x7FEFFFFFFFFFFFFF, {{0x7FD0000000000000, 1, true}}, 0,
     "out of the range of F64"},
    {"no weight", FEDMQ_F32, 0, {{0, 0, false}}, 0, "the weights sum to zero"},
};
// clang-format on

static void check_case(const case_t *test_case, const fedmq_kernel_set_t *kernels)
{
    fedmq_format_t format = fedmq_get_format(test_case->dtype);
    uint8_t base[8 * CASE_VALUES], result[8 * CASE_VALUES], values[CASE_TERMS][8 * CASE_VALUES];
    fedmq_term_t terms[CASE_TERMS];
    for (size_t t = 0; t < CASE_TERMS; t++) {
        terms[t] =
            (fedmq_term_t){values[t], test_case->terms[t].weight, test_case->terms[t].is_diff};
        for (size_t i = 0; i < CASE_VALUES; i++) {
            fedmq_format_store(format, base, i, test_case->base);
            fedmq_format_store(format, values[t], i, test_case->terms[t].bits);
        }
    }
    fedmq_layout_t *layout = create_layout(test_case->dtype, CASE_VALUES);
    fedmq_fold_t fold = {.layout = layout,
                         .end = layout->bytes,
                         .base = base,
                         .terms = terms,
                         .term_count = CASE_TERMS,
                         .result = result};
    fedmq_error_t err = {};
    bool ok = fedmq_fold_with_kernels(kernels, &fold, &err);
    fedmq_layout_release(&layout);
    if (test_case->error ? ok || !strstr(err.text, test_case->error) : !ok)
        fail_msg("%s, on %s: \"%s\"", test_case->name, kernels->name, err.text);
    for (size_t i = 0; ok && i < CASE_VALUES; i++) {
        if (fedmq_format_load(format, result, i) != test_case->mean)
            fail_msg("%s, on %s: value %zu is wrong", test_case->name, kernels->name, i);
    }
}

static void test_known_answers(void **)
{
    const fedmq_kernel_set_t *kernels;
    for (size_t p = 0; (kernels = fedmq_get_kernel_set(p)); p++) {
        for (size_t i = 0; i < FEDMQ_COUNT(cases); i++)
            check_case(&cases[i], kernels);
    }
}

static void test_ranges_span_several_types(void **)
{
    fedmq_error_t err;
    sample_t *samples[FEDMQ_BOOL + 1];
    fedmq_tensor_t tensors[FEDMQ_BOOL + 1];
    for (fedmq_dtype_t dtype = 0; dtype <= FEDMQ_BOOL; dtype++) {
        samples[dtype] = sample_new(dtype, 1);
        tensors[dtype] =
            (fedmq_tensor_t){fedmq_dtype_name(dtype), dtype, 1, &samples[dtype]->count, nullptr};
    }
    fedmq_layout_t *layout = fedmq_layout_new(tensors, FEDMQ_COUNT(tensors), &err);
    uint8_t *model = fedmq_alloc(layout->bytes, 1);
    for (size_t i = 0; i < layout->count; i++) {
        const fedmq_entry_t *entry = &layout->entries[i];
        memcpy(model + entry->offset, samples[entry->dtype]->base, entry->bytes);
        sample_destroy(samples[entry->dtype]);
    }
    uint8_t *sums = fedmq_alloc(fedmq_get_sums_offset(layout, layout->bytes), 1);
    uint8_t *result = fedmq_alloc(layout->bytes, 1);
    fedmq_term_t term = {model, 0.3, false};
    fedmq_fold_t fold = {.layout = layout,
                         .end = layout->bytes,
                         .base = model,
                         .terms = &term,
                         .term_count = 1,
                         .sums = sums};
    assert_true(fedmq_fold(&fold, &err));
    fedmq_totals_add(&fold.previous_totals, &term);
    for (; fold.begin < layout->bytes; fold.begin = fold.end) {
        fold.end = FEDMQ_MIN(fold.begin + 192, layout->bytes);
        term.values = fold.base = model + fold.begin;
        fold.sums = sums + fedmq_get_sums_offset(layout, fold.begin);
        fold.result = result + fold.begin;
        assert_true(fedmq_fold(&fold, &err));
    }
    assert_memory_equal(result, model, layout->bytes);
    fedmq_layout_release(&layout);
    free(model);
    free(sums);
    free(result);
}

/* Checks zeros with `bits` at `index`, against a base of zeros with `base_bits` there. */
static bool check_values(const fedmq_kernel_set_t *kernels, fedmq_dtype_t dtype, size_t index,
                         uint64_t bits, uint64_t base_bits, bool is_diff, fedmq_error_t *err)
{
    enum { COUNT = 1100 };
    uint8_t values[1 + 8 * COUNT] = {}, base[8 * COUNT] = {};
    fedmq_format_store(fedmq_get_format(dtype), values + 1, index, bits);
    fedmq_format_store(fedmq_get_format(dtype), base, index, base_bits);
    fedmq_layout_t *layout = create_layout(dtype, COUNT);
    bool ok = fedmq_values_check_with_kernels(kernels, layout, 64, layout->bytes, values + 1 + 64,
                                              base_bits ? base + 64 : nullptr, is_diff, err);
    fedmq_layout_release(&layout);
    return ok;
}

static void check_index(const fedmq_kernel_set_t *kernels, fedmq_dtype_t dtype, size_t index)
{
    uint64_t inf = fedmq_get_format(dtype).exponent, sign = fedmq_get_format(dtype).sign;
    const struct {
        uint64_t bits, base_bits;
        bool is_diff;
        const char *rejected_as;
    } checks[] = {
        {sign | (inf - 1), 0, false, nullptr},
        {inf + 1, 0, false, "NaN"},
        {inf, 1, false, "Inf"},
        {sign | inf, inf, false, "-Inf"},
        {inf, inf, false, nullptr},
        {inf + 1, sign | (inf + 2), false, nullptr},
        {inf + 1, inf, false, "NaN"},
        {inf + 1, inf, true, nullptr},
        {inf + 1, 1, true, "NaN"},
        {1, inf, false, nullptr},
    };
    for (size_t i = 0; i < FEDMQ_COUNT(checks); i++) {
        fedmq_error_t err = {}, expected = {};
        if (checks[i].rejected_as)
            fedmq_fail(&expected, FEDMQ_INVALID, "tensor \"w\": value %zu is %s", index,
                       checks[i].rejected_as);
        bool ok = check_values(kernels, dtype, index, checks[i].bits, checks[i].base_bits,
                               checks[i].is_diff, &err);
        assert_string_equal(err.text, expected.text);
        assert_int_equal(ok, !checks[i].rejected_as);
    }
}

static void test_rejects_nan_and_inf_unless_in_base(void **)
{
    const fedmq_kernel_set_t *kernels;
    for (size_t p = 0; (kernels = fedmq_get_kernel_set(p)); p++) {
        for (fedmq_dtype_t dtype = FEDMQ_F64; dtype <= FEDMQ_BF16; dtype++) {
            for (size_t index = 33; index < 1100; index += 13)
                check_index(kernels, dtype, index);
        }
        assert_true(check_values(kernels, FEDMQ_I32, 99, UINT64_MAX, 0, false, &(fedmq_error_t){}));
    }
}

static void test_accepts_only_unchanged_opaque_types(void **)
{
    fedmq_error_t err;
    fedmq_layout_t *layout = create_layout(FEDMQ_F4, 2);
    uint8_t base = 0xF3, value = base, zero = 0, result = 0;
    fedmq_term_t terms[] = {{&value, 0.3, false}, {&zero, 7, true}};
    fedmq_fold_t fold = {.layout = layout,
                         .end = 1,
                         .base = &base,
                         .terms = terms,
                         .term_count = 2,
                         .result = &result};
    assert_int_equal(layout->bytes, 1);
    assert_true(fedmq_fold(&fold, &err));
    assert_int_equal(result, base);

    value++;
    assert_false(fedmq_fold(&fold, &err));
    assert_non_null(strstr(err.text, "tensor \"w\": F4 cannot be averaged, so it must be"));
    fold.base = nullptr;
    assert_false(fedmq_fold(&fold, &err));
    assert_non_null(strstr(err.text, "no initial model"));
    fedmq_layout_release(&layout);
}

static void test_rejects_weights_out_of_range(void **)
{
    fedmq_error_t err;
    assert_true(fedmq_weight_check(0, 10, &err));
    assert_true(fedmq_weight_check(FEDMQ_MAX_WEIGHT, FEDMQ_MAX_WEIGHT, &err));
    assert_false(fedmq_weight_check(-DBL_TRUE_MIN, 10, &err));
    assert_false(fedmq_weight_check(NAN, 10, &err));
    assert_false(fedmq_weight_check(10.5, 10, &err));
    assert_string_equal(err.text, "the weight is 10.5; it must be from 0 to 10");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_kernel_set_and_partition_matches_oracle),
        cmocka_unit_test(test_rounds_16_bit_floats_once_to_nearest_even),
        cmocka_unit_test(test_known_answers),
        cmocka_unit_test(test_ranges_span_several_types),
        cmocka_unit_test(test_rejects_nan_and_inf_unless_in_base),
        cmocka_unit_test(test_accepts_only_unchanged_opaque_types),
        cmocka_unit_test(test_rejects_weights_out_of_range),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
