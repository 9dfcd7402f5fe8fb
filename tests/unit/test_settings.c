#include "broker/controllers/settings.h"
#include "common/alloc.h"
#include "common/limits.h"

#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

/* Parses a valid job, overridden by `changes`: JSON members, with ' for ". */
static bool parse_changed_settings(const char *changes, fedmq_settings_t *settings,
                                   fedmq_error_t *err)
{
    char *text = fedmq_format("{'name':'j','workflow':'fedavg','model':'m','rounds':3,"
                              "'min_sites':4%s%s}",
                              *changes ? "," : "", changes);
    for (char *quote = text; (quote = strchr(quote, '\''));)
        *quote = '"';
    json_t *json = json_loads(text, 0, nullptr); /* of two equal keys, the later wins */
    assert_non_null(json);
    free(text);
    text = json_dumps(json, 0);
    json_decref(json);
    bool ok = fedmq_settings_parse(settings, text, err);
    free(text);
    return ok;
}

static fedmq_settings_t parse_valid_settings(const char *changes)
{
    fedmq_settings_t settings;
    fedmq_error_t err;
    if (!parse_changed_settings(changes, &settings, &err))
        fail_msg("%s: %s", changes, err.text);
    return settings;
}

static void test_applies_defaults(void **)
{
    fedmq_settings_t settings = parse_valid_settings("'config':null");
    assert_int_equal(settings.checkpoint_every, 1);
    assert_int_equal(settings.site_timeout_ms, 600000);
    assert_int_equal(settings.round_timeout_ms, 0);
    assert_int_equal(settings.evaluate_every, 0);
    assert_null(settings.config);
    assert_string_equal(json_string_value(json_object_get(settings.models, "model")), "m");
    fedmq_settings_clear(&settings);

    settings = parse_valid_settings("'minimize':'loss','quorum':'all','trainable':'lora*'");
    assert_int_equal(settings.evaluate_every, 1);
    assert_int_equal(settings.quorum, FEDMQ_QUORUM_ALL);
    assert_int_equal(settings.trainable.count, 1);
    assert_string_equal(settings.trainable.items[0], "lora*");
    fedmq_settings_clear(&settings);
}

static void test_accepts_secure_evaluation_of_several_models(void **)
{
    fedmq_settings_t settings =
        parse_valid_settings("'workflow':'evaluate','rounds':null,'model':null,"
                             "'models':{'a':'x','b':'y'},'secure_aggregation':{'threshold':2}");
    assert_int_equal(settings.rules.secure.threshold, 2);
    fedmq_settings_clear(&settings);
}

static void test_parses_durations(void **)
{
    static const struct {
        const char *text;
        uint64_t expected_ms;
    } cases[] = {
        {"'10m'", 600000},    {"'1.5s'", 1500},    {"'500ms'", 500}, {"90", 90000},
        {"1.1", 1100},        {"'2 H'", 7200000},  {"'30'", 30000},  {"'1d'", 86400000},
        {"'1h30m'", 5400000}, {"'5 min'", 300000}, {"'none'", 0},    {"0", 0},
        {"1e-9", 1},
    };
    for (size_t i = 0; i < FEDMQ_COUNT(cases); i++) {
        char *change = fedmq_format("'round_timeout':%s", cases[i].text);
        fedmq_settings_t settings = parse_valid_settings(change);
        assert_int_equal(settings.round_timeout_ms, cases[i].expected_ms);
        fedmq_settings_clear(&settings);
        free(change);
    }
}

static void test_parses_sizes(void **)
{
    static const fedmq_key_t key = {.name = "size", .kind = FEDMQ_KIND_SIZE};
    static const struct {
        const char *text;
        uint64_t bytes;
    } cases[] = {
        {"512MiB", 536870912}, {"2GB", 2000000000}, {"1.5 Ki", 1536}, {"7", 7}, {"3kb", 3000},
    };
    for (size_t i = 0; i < FEDMQ_COUNT(cases); i++) {
        json_t *object = json_pack("{ss}", "size", cases[i].text);
        uint64_t bytes = 0;
        const char *invalid_key;
        fedmq_error_t err;
        assert_true(
            fedmq_schema_read(&(fedmq_schema_t){&key, 1, 1}, object, &bytes, &invalid_key, &err));
        assert_int_equal(bytes, cases[i].bytes);
        json_decref(object);
    }
}

static void test_normalizes_equivalent_values(void **)
{
    fedmq_settings_t first =
        parse_valid_settings("'site_timeout':'1.5m','rounds':1e3,'max_weight':5,'version':1");
    fedmq_settings_t second =
        parse_valid_settings("'max_weight':5.0,'site_timeout':90,'rounds':1000,'seed':null");
    assert_true(json_equal(first.json, second.json));
    assert_true(json_is_integer(json_object_get(first.json, "rounds")));
    fedmq_settings_clear(&first);
    fedmq_settings_clear(&second);
}

static void test_formats_shortest_exact_number(void **)
{
    json_t *numbers = json_pack("[f]", 0.05);
    char *text = fedmq_json_format(numbers);
    assert_string_equal(text, "[0.05]");
    free(text);
    json_array_set_new(numbers, 0, json_real(0.1 + 0.2));
    text = fedmq_json_format(numbers);
    assert_string_equal(text, "[0.30000000000000004]");
    free(text);
    json_decref(numbers);
}

static void test_errors_name_their_cause(void **)
{
    static const char *const cases[][2] = {
        {"'runds':1", "unknown key \"runds\"; the nearest known key is \"rounds\""},
        {"'num_rounds':1", "nearest known key is \"rounds\""},
        {"'min_clients':1", "nearest known key is \"min_sites\""},
        {"'Round-Timeout':1", "nearest known key is \"round_timeout\""},
        {"'a\\nb':1", "unknown key \"a?b\""},
        {"'version':2,'new':1", "format version 2"},
        {"'name':null", "name is missing"},
        {"'name':[2024]", "name must be text, not ["},
        {"'name':'../x'", "name \"../x\" must be"},
        {"'workflow':'gossip'", "workflow: \"gossip\" is not one of collective, cyclic, evaluate"},
        {"'workflow':'collective'", "model does not apply to the collective workflow"},
        {"'optimizer':{}", "the optimizer needs a name"},
        {"'privacy':{}", "privacy: clip_norm is missing"},
        {"'secure_aggregation':{}", "secure_aggregation: threshold is missing"},
        {"'model':null", "model is missing"},
        {"'rounds':null", "rounds is missing"},
        {"'rounds':0", "rounds must be at least 1"},
        {"'rounds':2.5", "rounds must be a whole number, not 2.5"},
        {"'rounds':'3 or 4'", "rounds must be a whole number"},
        {"'rounds':1e300", "rounds must be at most"},
        {"'min_sites':50001", "min_sites must be at most 50000"},
        {"'quorum':5", "quorum is more than"},
        {"'quorum':3,'sites_per_round':2", "quorum is more than"},
        {"'sites_per_round':5", "raise min_sites"},
        {"'round_timeout':-1", "round_timeout must be at least 0"},
        {"'round_timeout':'10 parsecs'", "must be a duration"},
        {"'round_timeout':'1m30'", "must be a duration"},
        {"'round_timeout':'1 30s'", "must be a duration"},
        {"'round_timeout':'1,5s'", "must be a duration"},
        {"'round_timeout':'nan'", "must be a duration"},
        {"'round_timeout':''", "must be a duration"},
        {"'reproducible':1", "must be true or false"},
        {"'max_weight':0", "must be above 0"},
        {"'config':[1]", "config must be names"},
        {"'config':{'a':[[[[[[[[[[[[[[[]]]]]]]]]]]]]]]}", "config nests deeper"},
        {"'trainable':[]", "must be a list"},
        {"'patience':2", "needs a metric"},
        {"'maximize':'a','minimize':'b'", "cannot be combined with maximize"},
        {"'maximize':'a','evaluate_every':0", "must be at least 1"},
        {"'workflow':null", "workflow is missing"},
        {"'buffer_size':2", "buffer_size does not apply to the fedavg workflow"},
        {"'workflow':'fedbuff','buffer_siz':2", "nearest known key is \"buffer_size\""},
        {"'workflow':'cyclic','order':['a'],'sites_per_round':1", "cannot be combined with order"},
        {"'model':null,'allow_empty_model':true,'optimizer':'momentum'",
         "without an initial model"},
        {"'order':['a']", "order does not apply to the fedavg workflow"},
        {"'workflow':'cyclic','order':['a b']", "site \"a b\" must be"},
        {"'workflow':'evaluate'", "rounds does not apply"},
        {"'workflow':'evaluate','rounds':null,'models':{'a':'x'}", "cannot be combined with model"},
        {"'workflow':'evaluate','rounds':null,'model':null,'models':{'../a':'x'}", "\"../a\""},
    };
    for (size_t i = 0; i < FEDMQ_COUNT(cases); i++) {
        fedmq_settings_t settings;
        fedmq_error_t err = {};
        if (parse_changed_settings(cases[i][0], &settings, &err) || !strstr(err.text, cases[i][1]))
            fail_msg("%s: expected \"%s\", got \"%s\"", cases[i][0], cases[i][1], err.text);
        assert_int_equal(err.code, FEDMQ_INVALID);
        fedmq_settings_clear(&settings);
    }
}

static void test_rejects_malformed_json(void **)
{
    char *oversized = fedmq_format("%*s", FEDMQ_MAX_JSON_BYTES + 1, "{}");
    const char *const cases[][2] = {
        {"", "not JSON"},
        {"{\"rounds\":1,\"rounds\":2}", "duplicate"},
        {"[]", "expected keys"},
        {oversized, "larger than"},
    };
    for (size_t i = 0; i < FEDMQ_COUNT(cases); i++) {
        fedmq_settings_t settings;
        fedmq_error_t err;
        assert_false(fedmq_settings_parse(&settings, cases[i][0], &err));
        assert_non_null(strstr(err.text, cases[i][1]));
        fedmq_settings_clear(&settings);
    }
    free(oversized);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_applies_defaults),
        cmocka_unit_test(test_accepts_secure_evaluation_of_several_models),
        cmocka_unit_test(test_parses_durations),
        cmocka_unit_test(test_parses_sizes),
        cmocka_unit_test(test_normalizes_equivalent_values),
        cmocka_unit_test(test_formats_shortest_exact_number),
        cmocka_unit_test(test_errors_name_their_cause),
        cmocka_unit_test(test_rejects_malformed_json),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
