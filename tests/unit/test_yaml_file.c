#include "broker/controllers/settings.h"
#include "cli/yaml_file.h"
#include "common/alloc.h"
#include "common/limits.h"
#include "tests/fuzz/memory_file.h"

#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

static bool load_text(const char *text, fedmq_yaml_file_t *file, fedmq_error_t *err)
{
    return fedmq_yaml_file_load(file, write_memory_file(text, strlen(text)), &fedmq_settings_schema,
                                err);
}

/* `expected_json` uses single quotes for double quotes. */
static void expect_json(const char *yaml, const char *expected_json)
{
    fedmq_yaml_file_t file;
    fedmq_error_t err;
    if (!load_text(yaml, &file, &err))
        fail_msg("%s: %s", yaml, err.text);
    char *text = fedmq_json_format(file.root);
    for (char *quote = text; (quote = strchr(quote, '"'));)
        *quote = '\'';
    assert_string_equal(text, expected_json);
    free(text);
    fedmq_yaml_file_close(&file);
}

static void expect_error(const char *yaml, const char *expected_error)
{
    fedmq_yaml_file_t file;
    fedmq_error_t err = {};
    if (load_text(yaml, &file, &err) || !strstr(err.text, expected_error) ||
        !strstr(err.text, file.path))
        fail_msg("%.200s: expected \"%s\", got \"%s\"", yaml, expected_error, err.text);
    fedmq_yaml_file_close(&file);
}

static void test_infers_scalar_types(void **)
{
    expect_json("x: [1e-5, 1E3, .5, -2., +7, 010, 1_000, 0x1F, !!float 1e-3]",
                "{'x':[1e-5,1000.0,0.5,-2.0,7,10,1000,31,0.001]}");
    expect_json("x: [true, No, ON, ~, null, '1', \"no\", !!str 2, y]",
                "{'x':[true,false,true,null,null,'1','no','2','y']}");
    expect_json("x: [1.2.3, 2024-01-02, e5, 1e, ., -, _1, 0x, nan, 10m, '1:30']",
                "{'x':['1.2.3','2024-01-02','e5','1e','.','-','_1','0x','nan','10m','1:30']}");
    expect_json("x: {1: a, no: b}", "{'x':{'1':'a','no':'b'}}");
}

static void test_schema_determines_scalar_types(void **)
{
    expect_json("name: 2024\nmodel: 1.10\nmaximize: no",
                "{'name':'2024','model':'1.10','maximize':'no'}");
    expect_json("order: [007, 1e5]\nmodels: {1: 2}", "{'order':['007','1e5'],'models':{'1':'2'}}");
    expect_json("rounds: '20'\nreproducible: \"false\"\nconfig: {name: 1, rounds: '2'}\nmodel:",
                "{'rounds':20,'reproducible':false,'config':{'name':1,'rounds':'2'},'model':null}");
}

static void test_accepts_bom_line_endings_and_json(void **)
{
    static const char *const documents[] = {
        "\xEF\xBB\xBFmodel: modèle\r\nrounds: 2\r\n",
        "# ours\n---\nmodel:   modèle  # the first\n\nrounds:\t2\n...\n",
        "model: modèle\rrounds: 2\r---\r",
        "{\n\t\"model\":\"mod\\u00e8le\",\n\t\"rounds\":2\n}",
    };
    for (size_t i = 0; i < FEDMQ_COUNT(documents); i++)
        expect_json(documents[i], "{'model':'modèle','rounds':2}");
    expect_json("# nothing\n", "{}");
}

static void test_expands_aliases_and_merge_keys(void **)
{
    expect_json("a: &a {p: 1, q: 2}\nb: {q: 3, <<: *a}\nc: {<<: [{p: 4}, *a]}\nd: *a",
                "{'a':{'p':1,'q':2},'b':{'q':3,'p':1},'c':{'p':4,'q':2},'d':{'p':1,'q':2}}");
}

static void test_reports_errors_with_line_numbers(void **)
{
    expect_error("a: 1\n\na: 2", "line 3: the key \"a\" is given twice");
    expect_error("a:\n  b: 1\n  'b': 2", "line 3: the key \"b\" is given twice");
    expect_error("a:\n\tb: 1", "line 2: YAML allows no tab");
    expect_error("a: 1\nb: 0.5\xC2\xA0", "line 2: this line has a no-break space");
    expect_error("a:\xC2\xA0x\nb: 1", "line 1: this line has a no-break space");
    expect_error("a: 1\nb: [1\nc: 2", "starts on line 2");
    expect_error("a: 1\nb: caf\xE9 noir\n", "line 2: invalid trailing UTF-8");
    expect_error("a: {lr:0.05}", "\"lr:0.05\" has no value");
    expect_error("a: {lr: 0,05}", "\"05\" has no value");
    expect_error("a: .inf", "not a finite");
    expect_error("a: 1e999", "not a finite");
    expect_error("a: 9223372036854775808", "not a finite");
    expect_error("a: \"x\\0y\"", "without NUL");
    expect_error("a: *lora", "put text that starts with * in quotes");
    expect_error("a: &a [*a]", "no &a comes before");
    expect_error("a: !!python/object:os.system x", "is not supported");
    expect_error("a: {<<: 1}", "can be merged");
    expect_error("```yaml\na: 1\n```", "line 1: text cannot start with a backtick");
    expect_error("// A job\n{\"a\": 1}", "line 1: a comment starts with #");
    expect_error("[a]: 1", "a key must be text");
    expect_error("name:fashion", "expected lines of `key: value`");
    expect_error("a: 1\n---\nb: 2", "line 3: a second document");
}

static void test_limits_nesting_size_and_alias_expansion(void **)
{
    expect_json("a: [[[[[[[[[[[[[[[1]]]]]]]]]]]]]]]", "{'a':[[[[[[[[[[[[[[[1]]]]]]]]]]]]]]]}");
    expect_error("a: [[[[[[[[[[[[[[[[1]]]]]]]]]]]]]]]]", "nests deeper than 16");
    expect_error("a: &a [[[[[[[[1]]]]]]]]\nb: [[[[[[[[*a]]]]]]]]",
                 "line 2: the value nests deeper");
    expect_error("a: &a [1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1]\n"
                 "b: &b [*a,*a,*a,*a,*a,*a,*a,*a,*a,*a,*a,*a,*a,*a,*a,*a]\n"
                 "c: &c [*b,*b,*b,*b,*b,*b,*b,*b,*b,*b,*b,*b,*b,*b,*b,*b]\n"
                 "d: &d [*c,*c,*c,*c,*c,*c,*c,*c,*c,*c,*c,*c,*c,*c,*c,*c]\n"
                 "e: &e [*d,*d,*d,*d,*d,*d,*d,*d,*d,*d,*d,*d,*d,*d,*d,*d]\n",
                 "line 5: with its aliases expanded");
    char *text = fedmq_format("a: %*s", FEDMQ_MAX_JSON_BYTES, "1");
    expect_error(text, "larger than");
    text[FEDMQ_MAX_JSON_BYTES] = '\0';
    memset(text + 3, '[', FEDMQ_MAX_JSON_BYTES - 3);
    expect_error(text, "nests deeper");
    free(text);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_infers_scalar_types),
        cmocka_unit_test(test_schema_determines_scalar_types),
        cmocka_unit_test(test_accepts_bom_line_endings_and_json),
        cmocka_unit_test(test_expands_aliases_and_merge_keys),
        cmocka_unit_test(test_reports_errors_with_line_numbers),
        cmocka_unit_test(test_limits_nesting_size_and_alias_expansion),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
