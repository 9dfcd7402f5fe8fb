#include "common/tensor/safetensors.h"
#include "tests/unit/store_fixture.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>

/* Headers are written here with ' for ". */
#define U8(name, size, begin, end)                                                                 \
    "'" name "':{'dtype':'U8','shape':[" #size "],'data_offsets':[" #begin "," #end "]}"

static char *convert_quotes(const char *text)
{
    char *json = fedmq_strdup(text);
    for (char *quote = json; (quote = strchr(quote, '\''));)
        *quote = '"';
    return json;
}

static void write_model(const char *path, const char *header, const char *data)
{
    char *file = fedmq_format("12345678%s%s", header, data);
    char *json = convert_quotes(file);
    memcpy(json, &(uint64_t){strlen(header)}, sizeof(uint64_t));
    assert_true(fedmq_file_replace(path, 0666, json, strlen(file), &err));
    free(json);
    free(file);
}

static void write_index(const char *text)
{
    char *json = convert_quotes(text);
    write_text("m/model.safetensors.index.json", json);
    free(json);
}

static void expect_values(const char *path, const char *values, const char *metadata)
{
    fedmq_params_t *params = fedmq_params_load(path, &err);
    assert_string_equal(params ? "" : err.text, "");
    assert_int_equal(fedmq_params_bytes(params), strlen(values));
    assert_memory_equal(fedmq_params_data(params), values, strlen(values));
    const char *found = fedmq_params_metadata(params);
    assert_string_equal(found ? found : "none", metadata);
    fedmq_params_release(&params);
}

static void expect_load_error(const char *path, const char *substring)
{
    assert_null(fedmq_params_load(path, &err));
    assert_contains(err.text, substring);
}

static void test_reads_any_order_spacing_and_alignment(void **)
{
    write_model(
        "f",
        " \r\n{ " U8("b", 2, 0, 2) " ,\n" U8("nil", 0, 2, 2) ",'__metadata__' : null," U8(
            "\\u00e9", 1, 7,
            8) ", " U8("a", 3, 4,
                       7) ",'':{'shape':[],'extra':1,'data_offsets':[2,4],'dtype':'I16'}}\t",
        "bbIIaaae");
    expect_values("f", "IIaaabbe", "none");
    write_model("f", "{}", "");
    expect_values("f", "", "none");
}

static void test_saves_canonical_bytes(void **)
{
    write_model(
        "f",
        "{" U8("b", 1, 0, 1) ",'__metadata__':{'z':'\\u0000', 'y':'\\u00e9', 'format':'tf'}," U8(
            "a\\n", 2, 1, 3) "}",
        "baa");
    write_model("expected",
                "{'__metadata__':{'format':'tf','y':'\xC3\xA9','z':'\\u0000'}," U8(
                    "a\\n", 2, 0, 2) "," U8("b", 1, 2, 3) "}",
                "aab");
    fedmq_params_t *params = fedmq_params_load("f", &err);
    assert_true(fedmq_params_save(params, "f", &err));
    size_t bytes, expected_bytes;
    char *saved = read_file("f", &bytes);
    char *expected = read_file("expected", &expected_bytes);
    assert_string_equal(saved + 8, expected + 8);
    assert_memory_equal(saved, expected, 8);
    assert_int_equal((bytes - 3) % 8, 0);
    free(saved);
    free(expected);
    fedmq_params_release(&params);
}

static void test_rejects_invalid_header_with_cause(void **)
{
    static const char *const cases[][3] = {
        {"", "", "'{' expected"},
        {"[]", "", "'{' expected"},
        {"{} {}", "", "the end expected"},
        {"{1:2}", "", "a name without NUL expected"},
        {"{" U8("a\\u0000", 1, 0, 1) "}", "x", "a name without NUL expected"},
        {"{" U8("\xFF", 1, 0, 1) "}", "x", "bad JSON at byte"},
        {"{'a' 1}", "", "':' expected"},
        {"{" U8("a", 1, 0, 1), "x", "',' or '}' expected"},
        {"{" U8("a", 1, 0, 1) ",}", "x", "bad JSON at byte"},
        {"{" U8("a", 1, 0, 1) "," U8("a", 1, 1, 2) "}", "xy", "\"a\": the name is used twice"},
        {"{" U8("a", 2, 0, 2) "," U8("b", 2, 1, 3) "}", "xyz", "\"b\": the data overlaps"},
        {"{" U8("a", 1, 1, 2) "}", "xy", "follows a gap"},
        {"{" U8("a", 1, 0, 1) "}", "xy", "lists 1 bytes of data, but 2 follow"},
        {"{" U8("a", 2, 0, 2) "}", "x", "truncated"},
        {"{" U8("a", 2, 0, 1) "}", "x", "take 2 bytes, but the offsets span 1"},
        {"{" U8("a", 1, 1, 0) "}", "x", "\"data_offsets\" must be"},
        {"{" U8("a", -1, 0, 1) "}", "x", "\"shape\" must be"},
        {"{" U8("a", 1.0, 0, 1) "}", "x", "\"shape\" must be"},
        {"{" U8("a", 4611686018427387904, 0, 0) "}", "", "past the limit"},
        {"{'\\u001b':7}", "", "tensor \"?\": \"dtype\" must be"},
        {"{'a':{'dtype':'F3'}}", "", "the type \"F3\" is not supported"},
        {"{'__metadata__':{'step':1}}", "", "\"step\" must be a string"},
        {"{'__metadata__':{},'__metadata__':{}}", "", "occurs twice"},
    };
    for (size_t i = 0; i < FEDMQ_COUNT(cases); i++) {
        write_model("f", cases[i][0], cases[i][1]);
        expect_load_error("f", cases[i][2]);
        assert_error(FEDMQ_INVALID, "f: ");
    }
    char *oversized = fedmq_format("{'a':{'shape':[%*s]}}", 1 << 20, "");
    write_model("f", oversized, "");
    expect_load_error("f", "past the limit of 65536 bytes");
    free(oversized);
}

static void test_rejects_other_file_types(void **)
{
    write_text("f", "");
    expect_load_error("f", "the file is empty");
    write_text("f", "<html>Not found</html>");
    expect_load_error("f", "this is not safetensors");
    write_model("f", "{      }", "");
    assert_int_equal(truncate("f", 12), 0);
    expect_load_error("f", "longer than the file");
    assert_int_equal(mkfifo("pipe", 0600), 0);
    expect_load_error("pipe", "not a regular file");
}

static void test_reads_offsets_beyond_4_gib(void **)
{
    const char *header =
        "{" U8("a", 5000000000, 0, 5000000000) "," U8("b", 3, 5000000000, 5000000003) "}";
    write_model("f", header, "");
    int fd = open("f", O_WRONLY);
    assert_int_equal(pwrite(fd, "abbb", 4, 8 + strlen(header) + 4999999999), 4);
    close(fd);
    fedmq_safetensors_t *model = fedmq_safetensors_open("f", &err);
    uint8_t values[5];
    assert_true(fedmq_safetensors_read(model, 4999999998, 5000000003, values, &err));
    assert_memory_equal(values, "\0abbb", sizeof values);
    assert_int_equal(truncate("f", 100), 0);
    assert_false(fedmq_safetensors_read(model, 0, sizeof values, values, &err));
    assert_error(FEDMQ_INVALID, "f ends early");
    fedmq_safetensors_close(&model);
}

static void test_checks_shards_against_index(void **)
{
    assert_int_equal(mkdir("m", 0700), 0);
    expect_load_error("m", "holds no .safetensors file");
    write_model("m/1.safetensors", "{" U8("a", 1, 0, 1) "," U8("c", 1, 1, 2) "}", "ac");
    expect_values("m", "ac", "none");
    write_model("blob", "{'__metadata__':{'k':'v'}," U8("b", 1, 0, 1) "}", "b");
    assert_int_equal(symlink("../blob", "m/2.safetensors"), 0);
    expect_load_error("m", "holds several *.safetensors files");
    write_index(
        "{'n':12,'weight_map':{'a':'1.safetensors','b':'2.safetensors','c':'1.safetensors'}}");
    expect_values("m", "abc", "{\"k\":\"v\"}");

    static const char *const cases[][2] = {
        {"{'weight_map':{'b':'../blob'}}", "must be in the index's directory"},
        {"{'weight_map':{'b':'/m/2.safetensors'}}", "must be in the index's directory"},
        {"{'weight_map':{'b':2}}", "must be the name of a file"},
        {"{'weight_map':{'b':'3.safetensors'}}", "m/3.safetensors: No such file"},
        {"{'weight_map':{'a':'1.safetensors'}}", "\"c\" is in m/1.safetensors, where"},
        {"{'weight_map':{'b':'2.safetensors','d':'2.safetensors'}}", "\"d\" is not in m/2"},
        {"{'weight_map':{'b':'2.safetensors','b':'./2.safetensors'}}", "twice"},
        {"{'architectures':[]}", "not an index of shards"},
        {"version https://git-lfs.github.com/spec/v1", "git lfs pull"},
    };
    for (size_t i = 0; i < FEDMQ_COUNT(cases); i++) {
        write_index(cases[i][0]);
        expect_load_error("m", cases[i][1]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        STORE_TEST(test_reads_any_order_spacing_and_alignment),
        STORE_TEST(test_saves_canonical_bytes),
        STORE_TEST(test_rejects_invalid_header_with_cause),
        STORE_TEST(test_rejects_other_file_types),
        STORE_TEST(test_reads_offsets_beyond_4_gib),
        STORE_TEST(test_checks_shards_against_index),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
