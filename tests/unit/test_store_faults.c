/* Injects SIGKILL or ENOSPC at each system call that modifies the state directory. The linker
 * redirects those calls to this file (--wrap). */
#include "tests/unit/store_fixture.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>

typedef enum { KILL, FULL_DISK } fault_t;

static struct {
    fault_t fault;
    int countdown; /* calls until the fault; ENOSPC then persists */
    bool is_triggered;
    bool lacks_features; /* a file system without hard links or direct writes */
    size_t direct_bytes;
    char calls[512];
} disk;

/* Returns true if `call` must fail. */
static bool inject_fault(const char *call, bool needs_space)
{
    size_t used = strlen(disk.calls);
    snprintf(disk.calls + used, sizeof disk.calls - used, "%s ", call);
    disk.is_triggered |= disk.countdown == 1;
    disk.countdown -= disk.countdown > 0;
    if (disk.is_triggered && disk.fault == KILL)
        raise(SIGKILL);
    if (disk.is_triggered && needs_space)
        errno = ENOSPC;
    return disk.is_triggered && needs_space;
}

#define DECLARE(type, name, parameters)                                                            \
    type __real_##name parameters;                                                                 \
    type __wrap_##name parameters;                                                                 \
    type __wrap_##name parameters

#define WRAP(name, needs_space, parameters, arguments)                                             \
    DECLARE(int, name, parameters)                                                                 \
    {                                                                                              \
        return inject_fault(#name, needs_space) ? -1 : __real_##name arguments;                    \
    }

WRAP(fsync, true, (int fd), (fd))
WRAP(fdatasync, true, (int fd), (fd))
WRAP(syncfs, true, (int fd), (fd))
WRAP(rename, true, (const char *from, const char *to), (from, to))
WRAP(unlink, false, (const char *path), (path))
WRAP(remove, false, (const char *path), (path))

DECLARE(int, link, (const char *from, const char *to))
{
    if (!disk.lacks_features)
        return inject_fault("link", true) ? -1 : __real_link(from, to);
    errno = EPERM;
    return -1;
}

/* The last write before the fault is a short write. */
DECLARE(ssize_t, pwrite, (int fd, const void *data, size_t bytes, off_t offset))
{
    if (inject_fault("pwrite", true))
        return -1;
    if (fcntl(fd, F_GETFL) & O_DIRECT) {
        errno = EINVAL;
        if (disk.lacks_features)
            return -1;
        disk.direct_bytes += bytes;
    }
    return __real_pwrite(fd, data, disk.countdown == 1 ? (bytes + 1) / 2 : bytes, offset);
}

/* Runs `operation` with `fault` at `call_number`. Returns false if it makes fewer calls. */
static bool run_with_fault(fault_t fault, int call_number, bool (*operation)(void))
{
    pid_t child = fault == KILL ? fork() : 0;
    if (child == 0) {
        disk.fault = fault;
        disk.countdown = call_number;
        bool ok = operation();
        bool is_triggered = disk.is_triggered;
        disk.countdown = disk.is_triggered = false;
        if (fault == KILL)
            _exit(!ok);
        if (!ok)
            assert_error(FEDMQ_SYSTEM, "No space left on device");
        assert_true(ok || is_triggered);
        return is_triggered;
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_true(status == 0 || WTERMSIG(status) == SIGKILL);
    return status != 0;
}

/* Injects both faults at every call of `operation`. `check` returns 0 for the old state and 1 for
 * the new. Both must occur, and the old never after the new. */
static void inject_every_fault(void (*prepare)(void), bool (*operation)(void),
                               int (*check)(fault_t))
{
    for (fault_t fault = KILL; fault <= FULL_DISK; fault++) {
        int outcome = 0;
        for (int call_number = 1, is_triggered = true; is_triggered; call_number++) {
            assert_true(fedmq_store_delete_job(store, "job", &err));
            assert_true(save_job_state("job", FEDMQ_STATE_RUNNING));
            prepare();
            is_triggered = run_with_fault(fault, call_number, operation);
            if (fault == KILL)
                reopen_store();
            int found = check(fault);
            assert_in_range(found, outcome, call_number == 1 ? 0 : 1);
            outcome = found;
        }
        assert_int_equal(outcome, 1);
    }
}

/* ---- Checkpoints --------------------------------------------------------------------------- */

static void save_nothing(void)
{
}

static void save_two_rounds(void)
{
    assert_true(save_round(1, SMALL_COUNT) && save_round(2, SMALL_COUNT));
}

static void save_valid_and_corrupt_round(void)
{
    assert_true(save_round(2, SMALL_COUNT) && save_round(9, SMALL_COUNT));
    flip_bits(LATEST, 20, 1);
    reopen_store();
}

static bool save_third_round(void)
{
    return save_round(3, LARGE_COUNT);
}

static int check_round_and_save_next(uint64_t round)
{
    assert_in_range(round, 2, 3);
    assert_null(strstr(list_directory("jobs/job"), ".tmp"));
    assert_true(save_round(4, SMALL_COUNT));
    assert_int_equal(load_round(), 4);
    return round == 3;
}

static int check_any_round(fault_t)
{
    return check_round_and_save_next(load_round());
}

static int check_latest_is_valid(fault_t)
{
    uint64_t round = load_round();
    assert_int_equal(err.code, FEDMQ_OK);
    return check_round_and_save_next(round);
}

static int check_first_round_or_none(fault_t fault)
{
    if (access(LATEST, F_OK) == 0)
        return check_latest_is_valid(fault);
    assert_false(fedmq_store_load_model(store, "job", "model", &(fedmq_snapshot_t){}, &err));
    assert_int_equal(err.code, FEDMQ_NOT_FOUND);
    return check_round_and_save_next(2);
}

static void test_save_leaves_old_or_new_round(void **)
{
    inject_every_fault(save_two_rounds, save_third_round, check_latest_is_valid);
}

static void test_first_save_is_atomic(void **)
{
    inject_every_fault(save_nothing, save_third_round, check_first_round_or_none);
}

static void test_save_over_corrupt_checkpoint_keeps_previous(void **)
{
    inject_every_fault(save_valid_and_corrupt_round, save_third_round, check_any_round);
}

static void test_saves_are_safe_without_hard_links_or_direct_writes(void **)
{
    disk.lacks_features = true;
    inject_every_fault(save_two_rounds, save_third_round, check_any_round);
    disk.lacks_features = false;
}

/* Durability across a power failure depends on this order, which SIGKILL cannot test. */
static void test_syncs_files_before_rename_and_directory_after(void **)
{
    save_two_rounds();
    write_text(HISTORY, "");
    *disk.calls = '\0';
    assert_true(save_round(3, SMALL_COUNT));
    assert_string_equal(disk.calls, "pwrite pwrite fsync "       /* the checkpoint */
                                    "fdatasync "                 /* the history */
                                    "pwrite fsync rename fsync " /* the ids */
                                    "unlink link rename fsync ");
}

static void test_large_values_bypass_the_page_cache(void **)
{
    int fd = open("probe", O_WRONLY | O_CREAT | O_DIRECT, 0600);
    if (fd < 0)
        skip();
    close(fd);
    disk.direct_bytes = 0;
    *disk.calls = '\0';
    assert_true(save_round(1, LARGE_COUNT));
    assert_int_equal(disk.direct_bytes, LARGE_COUNT * sizeof(int32_t) / 4096 * 4096);
}

/* ---- Records, history and new directories -------------------------------------------------- */

static bool finish_job(void)
{
    return save_job_state("job", FEDMQ_STATE_FINISHED);
}

static int check_job_state(fault_t)
{
    assert_string_equal(list_directory("jobs/job"), "job.json ");
    size_t count;
    fedmq_job_record_t *records = fedmq_store_load_jobs(store, &count, &err);
    fedmq_job_state_t found = records->state;
    fedmq_store_free_records(records, count);
    assert_int_not_equal(found, FEDMQ_STATE_FAILED);
    return found == FEDMQ_STATE_FINISHED;
}

static void test_record_save_is_atomic(void **)
{
    inject_every_fault(save_nothing, finish_job, check_job_state);
}

static bool delete_job(void)
{
    return fedmq_store_delete_job(store, "job", &err);
}

static int check_complete_job_or_none(fault_t)
{
    reopen_store();
    if (!*list_directory("jobs"))
        return 1;
    assert_string_equal(list_directory("jobs"), "job ");
    assert_int_equal(load_round(), 2);
    return 0;
}

static void test_job_deletion_is_atomic(void **)
{
    inject_every_fault(save_two_rounds, delete_job, check_complete_job_or_none);
}

static bool create_job(void)
{
    fedmq_named_snapshot_t model = {"model", make_model(0, SMALL_COUNT, "{\"note\":\"é\"}")};
    bool ok = fedmq_store_create_job(store, &(fedmq_job_record_t){.name = "job"}, &model, 1, &err);
    fedmq_params_release(&model.snapshot.params);
    return ok;
}

static void remove_job(void)
{
    assert_true(delete_job());
}

static int check_created_job_or_none(fault_t)
{
    reopen_store();
    if (!*list_directory("jobs"))
        return 0;
    assert_string_equal(list_directory("jobs"), "job ");
    assert_contains(list_directory("jobs/job"), "initial.json job.json ");
    assert_int_equal(load_round(), 0);
    return 1;
}

static void test_job_creation_is_atomic(void **)
{
    inject_every_fault(remove_job, create_job, check_created_job_or_none);
}

static void write_one_line(void)
{
    write_text(HISTORY, "{\"round\":1}\n");
}

static bool append_line(void)
{
    fedmq_history_t *history = fedmq_history_open(store, "job", &err);
    bool ok = history && fedmq_history_append(history, "{\"round\":2}", &err);
    fedmq_history_close(&history);
    return ok;
}

static int check_complete_lines(fault_t fault)
{
    if (fault == KILL)
        fedmq_history_close(&(fedmq_history_t *){fedmq_history_open(store, "job", &err)});
    char *text = read_file(HISTORY, &(size_t){});
    bool has_both = strcmp(text, "{\"round\":1}\n{\"round\":2}\n") == 0;
    if (!has_both)
        assert_string_equal(text, "{\"round\":1}\n");
    free(text);
    return has_both;
}

static void test_history_never_keeps_part_of_a_line(void **)
{
    inject_every_fault(write_one_line, append_line, check_complete_lines);
}

/* Inside the job's directory, which is deleted before each attempt. */
static bool create_directory(void)
{
    return fedmq_store_create("jobs/job/new", &address, (const char *[]){"a", "b"}, 2, 0, &err);
}

static int check_created_or_creatable(fault_t fault)
{
    fedmq_store_t *opened = fedmq_store_open("jobs/job/new", &err);
    if (opened) {
        fedmq_store_close(&opened);
        assert_string_equal(list_directory("jobs/job/new/sites"), "a.kit b.kit ");
        return 1;
    }
    assert_int_equal(err.code, FEDMQ_NOT_FOUND);
    bool was_killed_between_renames = fault == KILL && access("jobs/job/new/sites", F_OK) == 0;
    assert_int_equal(create_directory(), !was_killed_between_renames);
    if (was_killed_between_renames)
        assert_error(FEDMQ_EXISTS, "already exists; move it");
    return 0;
}

static void test_directory_creation_completes_or_can_be_retried(void **)
{
    inject_every_fault(save_nothing, create_directory, check_created_or_creatable);
}

static void test_sync_count_is_independent_of_site_count(void **)
{
    *disk.calls = '\0';
    assert_true(fedmq_store_create("none", &address, nullptr, 0, 0, &err));
    char *calls = fedmq_strdup(disk.calls);
    *disk.calls = '\0';
    assert_true(fedmq_store_create("three", &address, (const char *[]){"a", "b", "c"}, 3, 0, &err));
    assert_string_equal(disk.calls, calls);
    assert_contains(calls, "syncfs");
    free(calls);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        STORE_TEST(test_save_leaves_old_or_new_round),
        STORE_TEST(test_first_save_is_atomic),
        STORE_TEST(test_save_over_corrupt_checkpoint_keeps_previous),
        STORE_TEST(test_saves_are_safe_without_hard_links_or_direct_writes),
        STORE_TEST(test_syncs_files_before_rename_and_directory_after),
        STORE_TEST(test_large_values_bypass_the_page_cache),
        STORE_TEST(test_record_save_is_atomic),
        STORE_TEST(test_job_deletion_is_atomic),
        STORE_TEST(test_job_creation_is_atomic),
        STORE_TEST(test_history_never_keeps_part_of_a_line),
        STORE_TEST(test_directory_creation_completes_or_can_be_retried),
        STORE_TEST(test_sync_count_is_independent_of_site_count),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
