#include "broker/rules/rules.h"
#include "common/alloc.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include <cmocka.h>

#define F(name) FEDMQ_FEATURE_##name

static void print_names(FILE *stream, fedmq_features_t features, const char *separator)
{
    for (; features; features &= features - 1)
        fprintf(stream, "%s%s", fedmq_features_get_name(features),
                features & (features - 1) ? separator : " | ");
}

static char *format_table(void)
{
    char *table;
    FILE *stream = open_memstream(&table, &(size_t){});
    fputs("| Each of | Relation | Features | Reason |\n|---|---|---|---|\n", stream);
    for (const fedmq_constraint_t *row = fedmq_feature_constraints; row->subjects; row++) {
        bool is_exclusion = row->relation == FEDMQ_EXCLUDES;
        fputs("| ", stream);
        print_names(stream, row->subjects, ", ");
        fputs(is_exclusion ? "excludes | " : "requires | ", stream);
        print_names(stream, row->objects, is_exclusion ? ", " : " or ");
        fprintf(stream, "%s |\n", row->reason);
    }
    fputs("\n", stream); /* the table has no further rows */
    fclose(stream);
    return table;
}

static void test_documented_table_equals_constraints(void **)
{
    FILE *file = fopen(FEDMQ_SOURCE_DIRECTORY "/docs/algorithms.md", "r");
    if (!file)
        abort();
    char *page = nullptr, *expected = format_table();
    assert_true(getdelim(&page, &(size_t){}, '\0', file) > 0);
    fclose(file);
    if (!strstr(page, expected)) {
        fputs(expected, stderr);
        fail_msg("docs/algorithms.md lacks the table above");
    }
    free(expected);
    free(page);
}

static void test_check_names_both_features(void **)
{
    static const struct {
        fedmq_features_t features;
        const char *rules, *invalid_key, *message;
    } cases[] = {
        {F(AGGREGATION) | F(TIERS), "{\"optimizer\":\"momentum\",\"compression\":\"int8\"}",
         nullptr, nullptr},
        {F(AGGREGATION) | F(EMPTY_MODEL), "{\"aggregator\":\"median\"}", nullptr, nullptr},
        {F(AGGREGATION) | F(REPRODUCIBLE), "{\"compression\":\"bf16\"}", nullptr, nullptr},
        {F(APPLY), "{\"optimizer\":\"momentum\"}", nullptr, nullptr},
        {F(AGGREGATION) | F(EMPTY_MODEL), "{\"aggregator\":\"krum\"}", "aggregator",
         "krum cannot be combined with a mean without an initial model: "},
        {F(AGGREGATION) | F(TIERS), "{\"aggregator\":\"median\"}", "aggregator",
         "median cannot be combined with tiers: "},
        {F(AGGREGATION), "{\"aggregator\":\"scaffold\",\"optimizer\":\"momentum\"}", "optimizer",
         "optimizer cannot be combined with scaffold: "},
        {F(AGGREGATION) | F(REVIEW), "{\"privacy\":{\"clip_norm\":1,\"noise_multiplier\":1}}",
         "privacy", "privacy cannot be combined with a review of each result: "},
        {F(APPLY), "{\"aggregator\":\"median\"}", "aggregator", "median requires aggregate: "},
        {0, "{\"optimizer\":\"momentum\"}", "optimizer", "optimizer requires aggregate or apply: "},
    };
    for (size_t i = 0; i < FEDMQ_COUNT(cases); i++) {
        fedmq_rules_t rules;
        fedmq_error_t err = {};
        const char *invalid_key;
        assert_true(fedmq_rules_parse(&rules, cases[i].rules, &err));
        assert_int_equal(fedmq_features_check(cases[i].features, &rules, &invalid_key, &err),
                         !cases[i].message);
        if (cases[i].message) {
            assert_int_equal(err.code, FEDMQ_INVALID);
            assert_string_equal(invalid_key, cases[i].invalid_key);
            assert_memory_equal(err.text, cases[i].message, strlen(cases[i].message));
        }
        fedmq_rules_clear(&rules);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_documented_table_equals_constraints),
        cmocka_unit_test(test_check_names_both_features),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
