/* Scenarios for the collective state machine. Each step is "TIME EVENT [SITE ...] => ACTION". */
#include "broker/scheduler/collective_state.h"
#include "common/alloc.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include <cmocka.h>

typedef struct {
    const char *name;
    const char *steps[12];
} collective_scenario_t;

/* Sites a, b and c, with step_ms 10, call_ms 100, progress_ms 300 and site_ms 50. */
#define STARTED "0 begin"
#define DISAGREE "=> disagree: the ranks disagree on operation 0: "

/* clang-format off */
/* NOLINTBEGIN(bugprone-suspicious-missing-comma): long steps span lines */
static const collective_scenario_t scenarios[] = {
    {"all are configured before any is started", {
        "0 configured c", "1 configured a", "2 configured a", "3 configured b => start all"}},
    {"a site that is not configured in time is named", {
        "0 configured a", "0 configured c", "9 tick",
        "10 tick => failed: site b (rank 1) was not configured within 0.01 s (start_timeout)"}},
    {"starting has its own timeout", {
        "0 configured a", "0 configured b", "9 configured c => start all", "9 started a",
        "9 started b", "18 tick",
        "19 tick => failed: site c (rank 2) was not started within 0.01 s (start_timeout)"}},
    {"a rank may call before the others have started", {
        "0 configured a", "0 configured b", "0 configured c => start all", "0 started a",
        "0 call a => keep", "0 started b", "0 started c", "0 call c => keep", "0 call b => combine"}},
    {"a rank may not call before it has started", {
        "0 call a => disagree: site a (rank 0) makes call 0 out of sequence"}},
    {"the job finishes when all are done", {
        STARTED, "1 call a => keep", "1 call b => keep", "1 call c => combine", "2 combined",
        "3 done a", "3 done a", "3 bye a", "3 done b", "3 done c => finished", "4 call a"}},
    {"a resent call counts once", {
        STARTED, "1 call a => keep", "1 call a", "1 call a", "1 call b => keep",
        "1 call c => combine", "1 call a => resume"}},
    {"a result can be requested again while other ranks continue", {
        STARTED, "1 call a => keep", "1 call b => keep", "1 call c => combine", "2 combined",
        "3 call a sequence=1 => keep", "3 call b => resume", "3 call b sequence=1 => keep",
        "3 call c sequence=1 => combine"}},
    {"a call cannot skip a sequence number", {
        STARTED, "1 call b sequence=1 => disagree: site b (rank 1) makes call 1 out of sequence"}},
    {"a call cannot precede the result of the rank's previous call", {
        STARTED, "1 call b => keep",
        "1 call b sequence=1 => disagree: site b (rank 1) makes call 1 out of sequence"}},
    {"ranks disagree on the operation", {
        STARTED, "1 call a => keep", "1 call c operation=1 " DISAGREE "site c (rank 2) calls "
        "all_gather of 4 F64, but site a (rank 0) calls all_reduce (sum) of 4 F64"}},
    {"ranks disagree on the reduction", {
        STARTED, "1 call a => keep", "1 call b reduction=2 " DISAGREE "site b (rank 1) calls "
        "all_reduce (max) of 4 F64, but site a (rank 0) calls all_reduce (sum) of 4 F64"}},
    {"ranks disagree on the type", {
        STARTED, "1 call a => keep", "1 call b dtype=4 " DISAGREE "site b (rank 1) calls "
        "all_reduce (sum) of 4 I64, but site a (rank 0) calls all_reduce (sum) of 4 F64"}},
    {"ranks disagree on the length", {
        STARTED, "1 call a operation=1 => keep", "1 call b operation=1 count=5 " DISAGREE
        "site b (rank 1) calls all_gather of 5 F64, but site a (rank 0) calls all_gather of 4 F64"}},
    {"ranks disagree on the label", {
        STARTED, "1 call a => keep", "1 call b label=7 " DISAGREE "site b (rank 1) calls "
        "all_reduce (sum) of 4 F64 7, but site a (rank 0) calls all_reduce (sum) of 4 F64"}},
    {"ranks disagree on the root", {
        STARTED, "1 call a operation=3 => keep", "1 call b operation=3 root=1 " DISAGREE
        "site b (rank 1) calls broadcast (root 1) of 4 F64, but site a (rank 0) calls "
        "broadcast (root 0) of 4 F64"}},
    {"all_gather_v takes any lengths", {
        STARTED, "1 call a operation=2 count=0 => keep", "1 call b operation=2 count=9 => keep",
        "1 call c operation=2 => combine"}},
    {"a receiver without a count does not hide a count mismatch", {
        STARTED, "1 call b operation=3 any=1 => keep", "1 call a operation=3 => keep",
        "1 call c operation=3 count=5 " DISAGREE "site c (rank 2) calls broadcast (root 0) of "
        "5 F64, but site a (rank 0) calls broadcast (root 0) of 4 F64"}},
    {"a rank is done while another calls", {
        STARTED, "1 call a => keep", "2 done c " DISAGREE "site c (rank 2) is done, but site a "
        "(rank 0) calls all_reduce (sum) of 4 F64"}},
    {"a rank calls when another is done", {
        STARTED, "1 done c", "2 call a " DISAGREE "site c (rank 2) is done, but site a (rank 0) "
        "calls all_reduce (sum) of 4 F64"}},
    {"a site calls with another site's rank", {
        STARTED, "1 call a rank=1 => invalid: site a (rank 0) calls with the invalid rank 1"}},
    {"the root is out of range", {
        STARTED, "1 call a operation=3 root=3 => no such: site a (rank 0) names rank 3 as root, "
        "which is out of range"}},
    {"an exit code fails the job", {
        STARTED, "1 done b code=3 => failed: site b (rank 1) failed with exit code 3"}},
    {"exit code 101 means a failure to start", {
        STARTED, "1 done b code=101 => failed: site b (rank 1) could not start, with exit code 101"}},
    {"a rank cannot be done within a call", {
        STARTED, "1 call b => keep", "2 done b => failed: site b (rank 1) exited during operation 0"}},
    {"leaving fails the job immediately", {
        STARTED, "1 bye c => failed: site c (rank 2) left before it was done"}},
    {"a disconnected site has site_timeout to reconnect", {
        STARTED, "1 call b => keep", "5 down b", "30 down b", "54 tick",
        "55 tick => failed: site b (rank 1) has been disconnected for 0.05 s (site_timeout)"}},
    {"a site that reconnects is started again", {
        STARTED, "1 call b => keep", "5 down b", "40 configured b calls=1 => start one", "99 tick"}},
    {"a new process can take a rank that has made no call", {
        STARTED, "5 down b", "6 configured b => start one"}},
    {"a new process cannot take a rank that has called", {
        STARTED, "1 call b => keep", "5 down b",
        "6 configured b => failed: site b (rank 1) was restarted, and lost its state"}},
    {"a new process is rejected for a rank that is done", {
        STARTED, "1 call a => keep", "1 call b => keep", "1 call c => combine", "2 combined",
        "3 done b", "4 down b", "5 configured b => reject", "90 tick"}},
    {"max_call_interval excludes the wait within a call", {
        STARTED, "1 call a => keep", "1 call b => keep", "99 tick",
        "100 tick => failed: site c (rank 2) has made no call for 0.1 s (max_call_interval)"}},
    {"max_call_interval counts from the end of the download", {
        STARTED, "1 call a => keep", "1 call b => keep", "1 call c => combine", "150 tick",
        "150 combined", "200 receiving a", "200 receiving c", "249 tick",
        "250 tick => failed: site b (rank 1) has made no call for 0.1 s (max_call_interval)"}},
    {"progress_timeout names the rank that has not called", {
        STARTED, "1 call a => keep", "1 call c => keep", "299 receiving b", "299 tick",
        "300 tick => failed: no operation has finished for 0.3 s (progress_timeout), waiting for "
        "site b (rank 1)"}},
};
/* NOLINTEND(bugprone-suspicious-missing-comma) */
/* clang-format on */

static uint64_t get_option(const char *step, const char *key, uint64_t default_value)
{
    const char *found = strstr(step, key);
    return found ? strtoull(found + strlen(key), nullptr, 10) : default_value;
}

static fedmq_collective_action_t make_call(fedmq_collective_state_t *collective, size_t rank,
                                           const char *step)
{
    fedmq_collective_call_t arguments = {.rank = get_option(step, "rank=", rank),
                                         .sequence = get_option(step, "sequence=", 0),
                                         .operation = get_option(step, "operation=", 0),
                                         .reduction = get_option(step, "reduction=", 0),
                                         .root = get_option(step, "root=", 0),
                                         .dtype = get_option(step, "dtype=", 0),
                                         .count = get_option(step, "count=", 4),
                                         .takes_any_count = get_option(step, "any=", 0)};
    if (get_option(step, "label=", 0))
        snprintf(arguments.label, sizeof arguments.label, "%d", (int)get_option(step, "label=", 0));
    return fedmq_collective_state_on_call(collective, rank, &arguments);
}

static bool has_prefix(const char *event, const char *prefix)
{
    return strncmp(event, prefix, strlen(prefix)) == 0;
}

static fedmq_collective_action_t run_step(fedmq_collective_state_t *collective, const char *step)
{
    char *event;
    uint64_t now_ms = strtoull(step, &event, 10);
    const char *site = strchr(++event, ' ');
    size_t rank = site ? (size_t)(site[1] - 'a') : 0;
    if (has_prefix(event, "configured"))
        return fedmq_collective_state_on_configured(collective, rank, get_option(step, "calls=", 0),
                                                    now_ms);
    if (has_prefix(event, "started"))
        return fedmq_collective_state_on_started(collective, rank, now_ms);
    if (has_prefix(event, "call"))
        return make_call(collective, rank, step);
    if (has_prefix(event, "done"))
        return fedmq_collective_state_on_done(collective, rank, get_option(step, "code=", 0));
    if (has_prefix(event, "down") || has_prefix(event, "bye"))
        return fedmq_collective_state_on_disconnect(collective, rank, has_prefix(event, "bye"),
                                                    now_ms);
    if (has_prefix(event, "tick"))
        return fedmq_collective_state_tick(collective, now_ms);
    if (has_prefix(event, "combined")) {
        fedmq_collective_state_on_combined(collective, now_ms);
    } else if (has_prefix(event, "receiving")) {
        fedmq_collective_state_on_receiving(collective, rank, now_ms);
    } else {
        assert_string_equal(step, STARTED);
        for (rank = 0; rank < 3; rank++)
            fedmq_collective_state_on_configured(collective, rank, 0, now_ms);
        for (rank = 0; rank < 3; rank++)
            fedmq_collective_state_on_started(collective, rank, now_ms);
    }
    return FEDMQ_COLLECTIVE_WAIT;
}

static char *describe_action(const fedmq_collective_state_t *collective,
                             fedmq_collective_action_t action)
{
    static const char *const action_names[] = {"",     "start all", "start one", "reject",
                                               "keep", "combine",   "resume",    "finished"};
    static const char *const causes[] = {[FEDMQ_RANKS_DISAGREE] = "disagree",
                                         [FEDMQ_INVALID_RANK] = "invalid",
                                         [FEDMQ_NO_SUCH_RANK] = "no such",
                                         [FEDMQ_SITE_FAILED] = "failed"};
    const fedmq_error_t *result = fedmq_collective_state_get_result(collective);
    return action == FEDMQ_COLLECTIVE_END && result->code
               ? fedmq_format("%s: %s", causes[result->code], result->text)
               : fedmq_strdup(action_names[action]);
}

static void test_scenario(void **state)
{
    const collective_scenario_t *scenario = *state;
    fedmq_collective_state_t *collective =
        fedmq_collective_state_new((const char *[]){"a", "b", "c"}, 3,
                                   (fedmq_collective_state_timeouts_t){10, 100, 300, 50}, 0);
    for (const char *const *step = scenario->steps; *step; step++) {
        const char *arrow = strstr(*step, " => ");
        char *action = describe_action(collective, run_step(collective, *step));
        if (strcmp(action, arrow ? arrow + strlen(" => ") : "") != 0)
            fail_msg("\"%s\" gave \"%s\"", *step, action);
        free(action);
    }
    fedmq_collective_state_destroy(&collective);
}

int main(void)
{
    struct CMUnitTest tests[FEDMQ_COUNT(scenarios)];
    for (size_t i = 0; i < FEDMQ_COUNT(scenarios); i++)
        tests[i] = (struct CMUnitTest){scenarios[i].name, test_scenario,
                                       .initial_state = (void *)&scenarios[i]};
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
