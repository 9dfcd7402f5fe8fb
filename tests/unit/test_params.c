#include "common/alloc.h"
#include "common/limits.h"
#include "common/tensor/params.h"

#include <setjmp.h>
#include <sodium.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include <cmocka.h>

static const uint64_t vector_shape[] = {2};
static const uint64_t empty_shape[] = {3, 0};

static const fedmq_tensor_t model[] = {
    {"mask", FEDMQ_BOOL, 1, vector_shape, (uint8_t[]){1, 0}},
    {"lora.b", FEDMQ_F32, 1, vector_shape, (float[]){3, 4}},
    {"steps", FEDMQ_I64, 0, nullptr, (int64_t[]){7}},
    {"empty", FEDMQ_F32, 2, empty_shape, nullptr},
    {"lora.a[0]", FEDMQ_F32, 1, vector_shape, (float[]){1, 2}},
    {"half", FEDMQ_F16, 1, vector_shape, nullptr},
    {"wide", FEDMQ_BF16, 0, nullptr, (uint16_t[]){0x3F80}},
};

static fedmq_error_t err;

static void expect_error(const char *substring)
{
    if (!strstr(err.text, substring))
        fail_msg("\"%s\" lacks \"%s\"", err.text, substring);
}

static int make_model(void **state)
{
    *state = fedmq_params_new(model, FEDMQ_COUNT(model), &err);
    return *state == nullptr;
}

static int release_model(void **state)
{
    fedmq_params_release(&(fedmq_params_t *){*state});
    return 0;
}

static void test_orders_tensors_by_width_type_and_name(void **state)
{
    const fedmq_params_t *params = *state;
    static const char *const order[] = {"steps", "empty", "lora.a[0]", "lora.b",
                                        "wide",  "half",  "mask"};
    for (size_t i = 0; i < FEDMQ_COUNT(order); i++)
        assert_string_equal(fedmq_params_at(params, i).name, order[i]);
    const struct {
        int64_t steps;
        float lora[4];
        uint16_t halves[3];
        uint8_t mask[2];
    } expected = {7, {1, 2, 3, 4}, {0x3F80}, {1, 0}};
    assert_int_equal(fedmq_params_bytes(params), sizeof expected);
    assert_memory_equal(fedmq_params_data(params), &expected, sizeof expected);
    assert_int_equal(params->layout->range_count, 5);
    assert_int_equal(params->layout->ranges[1].offset, 8);
    assert_int_equal(params->layout->ranges[1].bytes, 16);
    assert_string_equal(fedmq_layout_locate(params->layout, 8)->name, "lora.a[0]");
    assert_string_equal(fedmq_layout_locate(params->layout, 31)->name, "mask");
    assert_null(fedmq_layout_find(params->layout, "lora"));
}

static void test_layout_id_is_the_documented_hash(void **)
{
    static const uint8_t description[] = "lora.b\0F32\0\1\0\0\0\0\0\0\0\2\0\0\0\0\0\0";
    uint8_t id[FEDMQ_ID_BYTES];
    crypto_generichash(id, sizeof id, description, sizeof description, nullptr, 0);
    fedmq_layout_t *layout = fedmq_layout_new(&model[1], 1, &err);
    assert_memory_equal(layout->id, id, sizeof id);
    fedmq_layout_release(&layout);
}

static void test_shares_cached_layout_only_if_it_matches(void **state)
{
    const fedmq_params_t *first = *state;
    fedmq_tensor_t tensors[FEDMQ_COUNT(model)];
    memcpy(tensors, model, sizeof model);
    fedmq_params_t *same =
        fedmq_params_copy_tensors(tensors, FEDMQ_COUNT(model), first->layout, nullptr, &err);
    assert_ptr_equal(same->layout, first->layout);
    assert_memory_equal(same->values->data, first->values->data, first->layout->bytes);
    fedmq_params_release(&same);

    tensors[1].dtype = FEDMQ_I32;
    fedmq_params_t *other =
        fedmq_params_copy_tensors(tensors, FEDMQ_COUNT(model), first->layout, nullptr, &err);
    assert_false(fedmq_layout_expect(first->layout, other->layout, &err));
    assert_string_equal(err.text, "the tensors differ: 1 of another type or shape (\"lora.b\" is "
                                  "I32 [2] instead of F32 [2])");
    fedmq_params_release(&other);

    tensors[1] = tensors[0];
    assert_null(
        fedmq_params_copy_tensors(tensors, FEDMQ_COUNT(model), first->layout, nullptr, &err));
    expect_error("\"mask\": the name is used twice");
}

static void test_layout_difference_lists_examples_and_counts(void **state)
{
    const fedmq_params_t *params = *state;
    fedmq_layout_t *empty_layout = fedmq_layout_new(nullptr, 0, &err);
    assert_false(fedmq_layout_expect(params->layout, empty_layout, &err));
    expect_error("7 missing (\"empty\", \"half\", \"lora.a[0]\", ...)");
    assert_true(fedmq_layout_expect_subset(params->layout, empty_layout, &err));
    fedmq_layout_release(&empty_layout);
}

static void test_rejects_invalid_tensors(void **)
{
    static const uint64_t oversized_shape[FEDMQ_MAX_RANK + 1] = {1ULL << 32, 1ULL << 32};
    static char long_name[FEDMQ_MAX_TENSOR_NAME_BYTES + 2];
    memset(long_name, 'x', sizeof long_name - 1);
    const struct {
        fedmq_tensor_t tensor;
        const char *substring;
    } cases[] = {
        {{.name = nullptr}, "no name"},
        {{.name = "caf\xE9"}, "\"caf?\": the name is not UTF-8"},
        {{.name = "__metadata__"}, "reserves"},
        {{.name = long_name}, "the limit is 4096"},
        {{.name = "w", .dtype = FEDMQ_DTYPE_COUNT}, "is not a type"},
        {{.name = "w", .rank = 1}, "no shape"},
        {{.name = "w", .rank = 2, .shape = oversized_shape}, "past the limit"},
        {{.name = "w", .rank = FEDMQ_COUNT(oversized_shape), .shape = oversized_shape},
         "33 dimensions"},
    };
    for (size_t i = 0; i < FEDMQ_COUNT(cases); i++) {
        assert_null(fedmq_params_new(&cases[i].tensor, 1, &err));
        expect_error(cases[i].substring);
    }
}

static void test_enforces_max_tensor_count(void **)
{
    size_t count = FEDMQ_MAX_TENSORS;
    char (*names)[8] = fedmq_alloc(count + 1, sizeof *names);
    fedmq_tensor_t *tensors = fedmq_alloc(count + 1, sizeof *tensors);
    for (size_t i = 0; i <= count; i++) {
        snprintf(names[i], sizeof *names, "%zu", i);
        tensors[i] = (fedmq_tensor_t){names[i], FEDMQ_U64, 0, nullptr, names[i]};
    }
    fedmq_params_t *params = fedmq_params_new(tensors, count, &err);
    fedmq_tensor_t found;
    assert_true(fedmq_params_find(params, "123456", &found));
    assert_string_equal(found.data, "123456");
    fedmq_params_release(&params);
    assert_null(fedmq_params_new(tensors, count + 1, &err));
    expect_error("the limit is 250000");
    free(tensors);
    free(names);
}

static void test_selects_and_merges_subset(void **state)
{
    const fedmq_params_t *params = *state;
    fedmq_params_t *subset =
        fedmq_params_select(params, (const char *[]){"*.b", "lora.a[0]"}, 2, &err);
    assert_memory_equal(fedmq_params_data(subset), ((float[]){1, 2, 3, 4}), 16);
    ((float *)fedmq_params_data(subset))[3] = 9;
    fedmq_params_t *merged = fedmq_params_merge(params, subset, nullptr, &err);
    uint8_t expected[32];
    memcpy(expected, fedmq_params_data(params), sizeof expected);
    memcpy(expected + 20, &(float){9}, sizeof(float));
    assert_memory_equal(fedmq_params_data(merged), expected, sizeof expected);

    assert_null(fedmq_params_merge(subset, params, nullptr, &err));
    expect_error("5 unexpected");
    assert_null(fedmq_params_select(params, (const char *[]){"*", "head.*"}, 2, &err));
    expect_error("no tensor matches \"head.*\"");
    fedmq_params_release(&merged);
    fedmq_params_release(&subset);
}

static void test_metadata_merges_into_sorted_strings(void **)
{
    char *merged =
        fedmq_metadata_merge("{\"b\": \"1\", \"c\": \"2\"}", "{\"c\": \"3\", \"a\": \"\"}", &err);
    assert_string_equal(merged, "{\"a\":\"\",\"b\":\"1\",\"c\":\"3\"}");
    free(merged);
    assert_null(fedmq_metadata_merge(nullptr, "{\"round\": 3}", &err));
    expect_error("\"round\" must be a string");
    assert_null(fedmq_metadata_merge("[", nullptr, &err));
    char *large = fedmq_format("{\"a\": \"%*s\"}", FEDMQ_MAX_JSON_BYTES, "");
    assert_null(fedmq_metadata_merge(large, nullptr, &err));
    expect_error("the limit is 1048576");
    free(large);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_orders_tensors_by_width_type_and_name),
        cmocka_unit_test(test_layout_id_is_the_documented_hash),
        cmocka_unit_test(test_shares_cached_layout_only_if_it_matches),
        cmocka_unit_test(test_layout_difference_lists_examples_and_counts),
        cmocka_unit_test(test_rejects_invalid_tensors),
        cmocka_unit_test(test_enforces_max_tensor_count),
        cmocka_unit_test(test_selects_and_merges_subset),
        cmocka_unit_test(test_metadata_merges_into_sorted_strings),
    };
    return cmocka_run_group_tests(tests, make_model, release_model);
}
