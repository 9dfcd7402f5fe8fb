/* Creation and opening of a state directory, the roster, and job records. */
#include "tests/unit/store_fixture.h"

#include <stdio.h>
#include <sys/stat.h>

#define KEY_A "Yne@$w-vo<fVvi]a<NY6T1ed:M$fCG*[IaLV{hID"
#define KEY_B "rq:rM>}U?@Lns47E1%kR.o@n%FcmmsL/@{H8]yf7"
#define ENTRY(name, role, key)                                                                     \
    "{\"name\":\"" name "\",\"role\":\"" role "\",\"public_key\":\"" key "\"}"
#define ROSTER(entries) "{\"version\":1,\"identities\":[" entries "]}"

static void assert_kit_is(const char *path, const fedmq_identity_t *identity, const char *name,
                          fedmq_role_t role)
{
    fedmq_kit_t kit;
    assert_true(fedmq_kit_load(path, &kit, &err));
    assert_string_equal(kit.name, name);
    assert_string_equal(identity->name, name);
    assert_int_equal(kit.role, role);
    assert_int_equal(identity->role, role);
    assert_string_equal(kit.address.host, address.host);
    assert_int_equal(kit.address.port, address.port);
    assert_memory_equal(kit.public_key, identity->public_key, FEDMQ_KEY_BYTES);
    assert_memory_equal(kit.broker_key, fedmq_store_get_broker_kit(store)->public_key,
                        FEDMQ_KEY_BYTES);
}

static void test_kits_match_roster_and_broker_key(void **)
{
    assert_string_equal(list_directory("."),
                        "admin.kit broker.key broker.lock jobs roster.json sites ");
    size_t count;
    const fedmq_identity_t *roster = fedmq_store_get_identities(store, &count);
    assert_int_equal(count, 2);
    assert_kit_is("admin.kit", &roster[0], "admin", FEDMQ_ROLE_ADMIN);
    assert_kit_is("sites/a.kit", &roster[1], "a", FEDMQ_ROLE_SITE);
}

static void test_files_have_no_group_or_other_permissions(void **)
{
    mode_t old_mask = umask(0);
    assert_true(fedmq_store_create("new/deep/", &address, (const char *[]){"a"}, 1, 0, &err));
    assert_true(save_round(1, SMALL_COUNT) && save_job_state("other", FEDMQ_STATE_RUNNING));
    fedmq_history_close(&(fedmq_history_t *){fedmq_history_open(store, "job", &err)});
    umask(old_mask);
    static const char *const paths[] = {
        "new/deep", "new/deep/broker.key", "new/deep/admin.kit", "new/deep/sites/a.kit", LATEST,
        HISTORY,    "jobs/other",          "jobs/other/job.json"};
    for (size_t i = 0; i < FEDMQ_COUNT(paths); i++) {
        struct stat status;
        assert_int_equal(stat(paths[i], &status), 0);
        assert_int_equal(status.st_mode & 077, 0);
    }
}

static void test_rejects_invalid_sites_before_writing(void **)
{
    static const char *const cases[][2] = {
        {"a", "duplicate site name \"a\""},   {"admin", "\"admin\" is reserved"},
        {"broker", "\"broker\" is reserved"}, {"../b", "site name \"../b\" must be"},
        {"", "site name \"\" must be"},
    };
    for (size_t i = 0; i < FEDMQ_COUNT(cases); i++) {
        assert_false(
            fedmq_store_create("new", &address, (const char *[]){"a", cases[i][0]}, 2, 0, &err));
        assert_error(FEDMQ_INVALID, cases[i][1]);
    }
    assert_false(fedmq_store_create("new", &address, nullptr, FEDMQ_MAX_SITES + 1, 0, &err));
    assert_error(FEDMQ_INVALID, "the limit is 50000");
    assert_int_not_equal(access("new", F_OK), 0);
}

static void test_no_key_or_kit_is_overwritten(void **)
{
    assert_false(fedmq_store_create(".", &address, nullptr, 0, 0, &err));
    assert_error(FEDMQ_EXISTS, "is already a state directory");
    write_text("jobs/admin.kit", "of another federation");
    assert_false(fedmq_store_create("jobs", &address, nullptr, 0, 0, &err));
    assert_error(FEDMQ_EXISTS, "jobs/admin.kit already exists");
    assert_string_equal(list_directory("jobs"), "admin.kit job ");
}

static void test_rejects_second_broker_without_removing_temporary_files(void **)
{
    write_text("jobs/job/.fedmq-1.tmp", "being written");
    assert_null(fedmq_store_open(".", &err));
    assert_error(FEDMQ_EXISTS, "in use by another broker");
    assert_string_equal(list_directory("jobs/job"), ".fedmq-1.tmp job.json ");
}

static void test_open_requires_broker_key(void **)
{
    assert_null(fedmq_store_open("sites", &err));
    assert_error(FEDMQ_NOT_FOUND, "create one with `fedmq init`");
    assert_string_equal(list_directory("sites"), "a.kit ");
    assert_int_equal(rename("sites/a.kit", "sites/broker.key"), 0);
    assert_null(fedmq_store_open("sites", &err));
    assert_error(FEDMQ_INVALID, "is the kit of a, not the broker's key");
}

static void test_rejects_invalid_roster_with_cause(void **)
{
    static const char *const cases[][2] = {
        {"{\n\"version\"", "roster.json is corrupt: line 2"},
        {"[]", "no valid \"version\""},
        {"{\"version\":2}", "format version 2, and this fedmq reads version 1"},
        {"{\"version\":1}", "\"identities\" must be a list"},
        {ROSTER("{}"), "identity 1: Object item not found: name"},
        {ROSTER(ENTRY("a/b", "site", KEY_A)), "name \"a/b\" must be"},
        {ROSTER(ENTRY("a", "broker", KEY_A)), "the role of a must be site, leaf"},
        {ROSTER(ENTRY("a", "site", KEY_A "12345")), "the public_key of a is not a valid Z85 key"},
        {ROSTER(ENTRY("a", "site", KEY_A) "," ENTRY("a", "site", KEY_B)), "duplicate name \"a\""},
        {ROSTER(ENTRY("a", "site", KEY_A) "," ENTRY("b", "admin", KEY_A)), "of b is a duplicate"},
    };
    fedmq_store_close(&store);
    for (size_t i = 0; i < FEDMQ_COUNT(cases); i++) {
        write_text("roster.json", cases[i][0]);
        assert_null(fedmq_store_open(".", &err));
        assert_error(FEDMQ_INVALID, cases[i][1]);
    }
}

static void test_reads_roster_with_byte_order_mark_and_crlf(void **)
{
    write_text("roster.json", "\xEF\xBB\xBF" ROSTER("\r\n" ENTRY("z", "admin", KEY_A)) "\r\n");
    reopen_store();
    size_t count;
    assert_string_equal(fedmq_store_get_identities(store, &count)->name, "z");
    assert_int_equal(count, 1);
}

static void test_loads_records_sorted_by_name(void **)
{
    char settings[] = "{\"lr\": 1e-5, \"note\": \"é\"}";
    fedmq_job_record_t record = {.name = "Early",
                                 .state = FEDMQ_STATE_FAILED,
                                 .settings = settings,
                                 .error = (char[]){"truncated in \xC3"}};
    assert_true(fedmq_store_save_record(store, &record, &err));
    assert_true(save_job_state("job", FEDMQ_STATE_ABORTED));
    reopen_store();
    size_t count;
    fedmq_job_record_t *records = fedmq_store_load_jobs(store, &count, &err);
    assert_int_equal(count, 2);
    assert_string_equal(records[0].name, "Early");
    assert_string_equal(fedmq_get_job_state_name(records[0].state), "failed");
    assert_string_equal(records[0].settings, settings);
    assert_string_equal(records[0].error, "truncated in ?");
    assert_string_equal(fedmq_get_job_state_name(records[1].state), "aborted");
    assert_true(!records[1].settings && !records[1].error);
    fedmq_store_free_records(records, count);
}

static void test_rejects_settings_with_invalid_utf8(void **)
{
    fedmq_job_record_t record = {.name = "job", .settings = (char[]){"\"\xFF\""}};
    assert_false(fedmq_store_save_record(store, &record, &err));
    assert_error(FEDMQ_INVALID, "not UTF-8");
}

static void test_corrupt_record_loads_as_failed_job_with_model(void **)
{
    static const char *const cases[][2] = {
        {"", "job.json is corrupt"},
        {"{\"version\":1,\"state\":\"runnimg\"}", "unknown state \"runnimg\""},
        {"{\"version\":1,\"state\":\"running\",\"setthngs\":\"{}\"}", "setthngs"},
        {"{\"version\":3}", "upgrade it"},
    };
    assert_true(save_round(1, SMALL_COUNT));
    for (size_t i = 0; i < FEDMQ_COUNT(cases); i++) {
        write_text("jobs/job/job.json", cases[i][0]);
        reopen_store();
        size_t count;
        fedmq_job_record_t *records = fedmq_store_load_jobs(store, &count, &err);
        assert_int_equal(count, 1);
        assert_int_equal(records->state, FEDMQ_STATE_FAILED);
        assert_contains(records->error, cases[i][1]);
        fedmq_store_free_records(records, count);
    }
    assert_int_equal(load_round(), 1);
}

static void test_opening_keeps_a_directory_without_a_record(void **)
{
    assert_true(save_round(1, SMALL_COUNT));
    assert_int_equal(unlink("jobs/job/job.json") | mkdir("jobs/lost+found", 0700), 0);
    write_text("jobs/notes.txt", "the operator's");
    size_t count;
    fedmq_job_record_t *records = fedmq_store_load_jobs(store, &count, &err);
    assert_non_null(records);
    assert_int_equal(count, 0);
    free(records);
    reopen_store();
    assert_string_equal(list_directory("jobs"), "job lost+found notes.txt ");
    assert_int_equal(load_round(), 1);
    assert_false(fedmq_store_check_name_unused(store, "job", &err));
    assert_error(FEDMQ_EXISTS, "belongs to no job");
}

static void test_job_with_history_keeps_model_without_record(void **)
{
    assert_true(save_round(1, SMALL_COUNT));
    write_text("jobs/job/history.jsonl", "{\"round\":1}\n");
    assert_int_equal(unlink("jobs/job/job.json"), 0);
    reopen_store();
    size_t count;
    fedmq_job_record_t *records = fedmq_store_load_jobs(store, &count, &err);
    assert_true(count == 1 && records[0].is_corrupt);
    free(records[0].error);
    free(records);
    assert_int_equal(load_round(), 1);
}

static void test_new_job_inherits_nothing_from_deleted_job(void **)
{
    assert_true(save_round(1, SMALL_COUNT) && save_round(2, SMALL_COUNT));
    assert_true(fedmq_store_delete_job(store, "job", &err));
    assert_true(fedmq_store_delete_job(store, "job", &err));
    assert_string_equal(list_directory("jobs"), "");
    assert_true(save_job_state("job", FEDMQ_STATE_RUNNING));
    assert_false(fedmq_store_load_model(store, "job", "model", &(fedmq_snapshot_t){}, &err));
    assert_error(FEDMQ_NOT_FOUND, "job job has no saved model");
}

static void test_rejects_path_traversal_in_names(void **)
{
    fedmq_snapshot_t model = make_model(1, SMALL_COUNT, nullptr);
    assert_false(fedmq_store_save_model(store, "job", "../model", &model, &err));
    assert_error(FEDMQ_INVALID, "model name");
    fedmq_params_release(&model.params);
    assert_false(fedmq_store_load_model(store, "..", "model", &model, &err));
    assert_error(FEDMQ_INVALID, "job name");
    assert_false(fedmq_store_delete_job(store, "../sites", &err));
    assert_false(save_job_state("", FEDMQ_STATE_RUNNING));
    assert_null(fedmq_history_open(store, "job/..", &err));
    assert_string_equal(list_directory("jobs"), "job ");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        STORE_TEST(test_kits_match_roster_and_broker_key),
        STORE_TEST(test_files_have_no_group_or_other_permissions),
        STORE_TEST(test_rejects_invalid_sites_before_writing),
        STORE_TEST(test_no_key_or_kit_is_overwritten),
        STORE_TEST(test_rejects_second_broker_without_removing_temporary_files),
        STORE_TEST(test_open_requires_broker_key),
        STORE_TEST(test_rejects_invalid_roster_with_cause),
        STORE_TEST(test_reads_roster_with_byte_order_mark_and_crlf),
        STORE_TEST(test_loads_records_sorted_by_name),
        STORE_TEST(test_rejects_settings_with_invalid_utf8),
        STORE_TEST(test_corrupt_record_loads_as_failed_job_with_model),
        STORE_TEST(test_opening_keeps_a_directory_without_a_record),
        STORE_TEST(test_job_with_history_keeps_model_without_record),
        STORE_TEST(test_new_job_inherits_nothing_from_deleted_job),
        STORE_TEST(test_rejects_path_traversal_in_names),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
