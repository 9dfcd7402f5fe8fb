#include "common/alloc.h"
#include "common/kit.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cmocka.h>
#include <czmq.h>

/* The test keys of the zmq_curve(7) manual. */
#define PUBLIC "Yne@$w-vo<fVvi]a<NY6T1ed:M$fCG*[IaLV{hID"
#define SECRET "D:)Q[IlAW!ahhC2ac:9*A}h:p?([4%wOTJ%JR%cs"
#define BROKER "rq:rM>}U?@Lns47E1%kR.o@n%FcmmsL/@{H8]yf7"
#define WITH_HASH "rq:r#>}U?@Lns47E1%kR.o@n%FcmmsL/@{H8]yf#"

static const char valid_kit[] = "metadata\n"
                                "    version = \"1\"\n"
                                "    name = \"site-a\"\n"
                                "    role = \"site\"\n"
                                "    address = \"example.org:7800\"\n"
                                "    broker-key = \"" BROKER "\"\n"
                                "curve\n"
                                "    public-key = \"" PUBLIC "\"\n"
                                "    secret-key = \"" SECRET "\"\n";

static char directory[] = "/tmp/fedmq-kit-XXXXXX";
static char *path;

static int make_directory(void **)
{
    if (!mkdtemp(directory))
        return -1;
    path = fedmq_format("%s/clé.kit", directory);
    return 0;
}

static int remove_directory(void **)
{
    free(path);
    return rmdir(directory);
}

/* Loads the valid kit with the first occurrence of `from` replaced by `to`. */
static bool load_modified_kit(const char *from, const char *to, fedmq_kit_t *kit,
                              fedmq_error_t *err)
{
    const char *match = strstr(valid_kit, from);
    assert_non_null(match);
    FILE *file = fopen(path, "w");
    if (!file)
        abort();
    fprintf(file, "%.*s%s%s", (int)(match - valid_kit), valid_kit, to, match + strlen(from));
    fclose(file);
    bool ok = fedmq_kit_load(path, kit, err);
    unlink(path);
    return ok;
}

static void test_saves_private_czmq_certificate(void **)
{
    fedmq_kit_t kit;
    fedmq_kit_t reloaded;
    fedmq_error_t err;
    assert_true(load_modified_kit("example.org:7800", "[::1]:9", &kit, &err));
    assert_true(fedmq_kit_save(&kit, path, &err));
    assert_true(fedmq_kit_load(path, &reloaded, &err));
    assert_memory_equal(&kit, &reloaded, sizeof kit);

    struct stat status;
    assert_int_equal(stat(path, &status), 0);
    assert_int_equal(status.st_mode & 0777, 0600);
    assert_false(fedmq_kit_save(&kit, path, &err));
    assert_int_equal(err.code, FEDMQ_EXISTS);

    zcert_t *certificate = zcert_load(path);
    assert_non_null(certificate);
    assert_string_equal(zcert_public_txt(certificate), PUBLIC);
    assert_string_equal(zcert_secret_txt(certificate), SECRET);
    assert_string_equal(zcert_meta(certificate, "name"), "site-a");
    assert_string_equal(zcert_meta(certificate, "role"), "site");
    assert_string_equal(zcert_meta(certificate, "address"), "[::1]:9");
    assert_string_equal(zcert_meta(certificate, "broker-key"), BROKER);
    zcert_destroy(&certificate);
    unlink(path);
}

static void test_accepts_editor_variations(void **)
{
    static const char *const changes[][2] = {
        {"metadata\n", "\xEF\xBB\xBF"},
        {"\"site-a\"\n", "\"site-a\"\r\n"},
        {"\"site-a\"\n", "site-a\r\n"},
        {"    name = \"site-a\"", "\tname='site-a'  # our hospital"},
        {"curve\n", "\n# name = \"old\"\n    email = \"it's \"me\"\"\ncurve\n"},
        {SECRET "\"\n", SECRET "\""},
    };
    fedmq_kit_t expected;
    fedmq_kit_t kit;
    fedmq_error_t err;
    assert_true(load_modified_kit("", "", &expected, &err));
    for (size_t i = 0; i < FEDMQ_COUNT(changes); i++) {
        assert_true(load_modified_kit(changes[i][0], changes[i][1], &kit, &err));
        assert_memory_equal(&kit, &expected, sizeof kit);
    }
}

static void test_hash_in_key_is_not_a_comment(void **)
{
    uint8_t expected[FEDMQ_KEY_BYTES];
    assert_non_null(zmq_z85_decode(expected, WITH_HASH));
    fedmq_kit_t kit;
    fedmq_error_t err;
    assert_true(load_modified_kit(BROKER, WITH_HASH, &kit, &err));
    assert_memory_equal(kit.broker_key, expected, sizeof expected);
    assert_true(load_modified_kit("\"" BROKER "\"", WITH_HASH " # unquoted", &kit, &err));
    assert_memory_equal(kit.broker_key, expected, sizeof expected);
}

static void test_rejects_corrupt_kit_without_quoting_keys(void **)
{
    static const char *const cases[][3] = {
        {"version = \"1\"", "", "not a kit"},
        {"\"1\"", "\"2\"", "format version 2"},
        {"\"1\"", "\"" SECRET "\"", "version is corrupt"},
        {"site-a", SECRET, "name is corrupt"},
        {"\"site\"", "\"" SECRET "\"", "role is corrupt"},
        {"example.org:7800", SECRET, "address must be"},
        {"role", "name", "line 4: name is given twice"},
        {"secret-key", "secret", "has no secret-key"},
        {SECRET "\"", SECRET, "line 9: expected secret-key"},
        {"%JR%cs", "%JR%c", "secret-key is corrupt"},
        {"%JR%cs", "%JR%c~", "secret-key is corrupt"},
        {PUBLIC, BROKER, "does not belong"},
    };
    for (size_t i = 0; i < FEDMQ_COUNT(cases); i++) {
        fedmq_kit_t kit;
        fedmq_error_t err;
        assert_false(load_modified_kit(cases[i][0], cases[i][1], &kit, &err));
        if (!strstr(err.text, cases[i][2]) || !strstr(err.text, path) || strstr(err.text, "IlAW"))
            fail_msg("expected \"%s\" in: %s", cases[i][2], err.text);
        assert_memory_equal(&kit, &(fedmq_kit_t){}, sizeof kit);
    }
}

static void test_parses_and_formats_addresses(void **)
{
    static const char *const valid[][2] = {
        {"10.0.0.1:80", "10.0.0.1:80"},
        {"broker.svc", "broker.svc:7700"},
        {"[::1]:7000", "[::1]:7000"},
        {"::1", "[::1]:7700"},
        {"[fe80::1%eth0]", "[fe80::1%eth0]:7700"},
        {"*:65533", "*:65533"},
        {"HTTPS://fl.example.org:443/", "https://fl.example.org"},
        {"http://fl.example.org:443/a/b//", "http://fl.example.org:443/a/b"},
        {"http://[::1]:65535", "http://[::1]:65535"},
    };
    static const char *const invalid[] = {
        "",
        ":7700",
        "a:",
        "a:0",
        "a:65534",
        "a:-1",
        "a:18446744073709559316",
        "[::1",
        "[a]:1",
        "a b:1",
        "a;b:770",
        "[::1]x",
        "a:1x",
        "tcp://a:1",
        "http://",
        "http://a:0",
        "http://a:65536",
        "http://u:p@a",
        "http://a/b c",
        "http://a/?b",
        "http://a/\"",
    };
    fedmq_address_t address;
    fedmq_error_t err;
    for (size_t i = 0; i < FEDMQ_COUNT(valid); i++) {
        assert_true(fedmq_address_parse_remote(valid[i][0], &address, &err));
        char *text = fedmq_address_format(&address);
        assert_string_equal(text, valid[i][1]);
        free(text);
    }
    for (size_t i = 0; i < FEDMQ_COUNT(invalid); i++)
        if (fedmq_address_parse_remote(invalid[i], &address, &err))
            fail_msg("\"%s\" was accepted", invalid[i]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_saves_private_czmq_certificate),
        cmocka_unit_test(test_accepts_editor_variations),
        cmocka_unit_test(test_hash_in_key_is_not_a_comment),
        cmocka_unit_test(test_rejects_corrupt_kit_without_quoting_keys),
        cmocka_unit_test(test_parses_and_formats_addresses),
    };
    return cmocka_run_group_tests(tests, make_directory, remove_directory);
}
