/* Seeded random events, checked against an oracle that models only the contract in scheduler.h. */
#include "broker/scheduler/scheduler.h"
#include "common/alloc.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

enum {
    SEED_COUNT = 2000,
    EVENT_COUNT = 300,
    SITE_COUNT = 5,
    MAX_TARGETS = 6,
    MAX_ASSIGNMENTS = 4096
};

#define CHECK(run, condition)                                                                      \
    do {                                                                                           \
        if (!(condition))                                                                          \
            fail_msg("seed %u: %s", (run)->seed, #condition);                                      \
    } while (0)

typedef struct {
    fedmq_task_options_t options;
    uint64_t opened_ms;
    bool is_open;
    bool is_listed[SITE_COUNT];
    int pending_counts[SITE_COUNT]; /* listings without a response or a FEDMQ_ACTION_NO_RESPONSE */
    uint64_t latest;
    uint64_t latest_ms;
    bool is_latest_complete;
} task_t;

typedef struct {
    task_t *task;
    fedmq_site_t site;
    uint64_t number;
    bool is_complete;
} oracle_assignment_t;

typedef struct {
    bool is_connected;
    oracle_assignment_t *current;
    bool is_withdrawn;
} site_t;

typedef struct {
    unsigned seed;
    unsigned random;
    fedmq_scheduler_t *scheduler;
    uint64_t now_ms;
    site_t sites[SITE_COUNT];
    task_t tasks[EVENT_COUNT];
    size_t task_count;
    oracle_assignment_t assignments[MAX_ASSIGNMENTS];
    size_t assignment_count;
} run_t;

static unsigned draw_index(run_t *run, size_t count)
{
    return (unsigned)rand_r(&run->random) % count;
}

static uint64_t draw_timeout(run_t *run)
{
    return draw_index(run, 2) ? 0 : 1 + draw_index(run, 60);
}

static fedmq_assignment_state_t get_expected_state(const oracle_assignment_t *assignment)
{
    if (assignment->is_complete || !assignment->task->is_open)
        return FEDMQ_ASSIGNMENT_CLOSED;
    return assignment->number == assignment->task->latest ? FEDMQ_ASSIGNMENT_OPEN
                                                          : FEDMQ_ASSIGNMENT_LATE;
}

static void complete_assignment(oracle_assignment_t *assignment)
{
    assignment->is_complete = true;
    assignment->task->is_latest_complete |= assignment->number == assignment->task->latest;
}

static oracle_assignment_t *find_assignment(run_t *run, const fedmq_action_t *action)
{
    for (size_t i = 0; i < run->assignment_count; i++)
        if (run->assignments[i].site == action->site &&
            run->assignments[i].number == action->assignment)
            return &run->assignments[i];
    return nullptr;
}

/* The oracle adds a dynamic target at the first action that names its site. */
static void add_dynamic_target(run_t *run, task_t *task, fedmq_site_t site)
{
    if (task->is_listed[site])
        return;
    CHECK(run, task->options.dynamic_targets);
    task->is_listed[site] = true;
    task->pending_counts[site] = 1;
}

static bool is_between_steps(const run_t *run, const task_t *task)
{
    uint64_t timeout_ms = task->options.result_timeout_ms;
    bool is_overdue = timeout_ms > 0 && run->now_ms > task->latest_ms + timeout_ms;
    return task->latest == 0 ||
           (task->options.pattern == FEDMQ_RELAY && (task->is_latest_complete || is_overdue));
}

/* True if `task` must assign `site` as soon as the site is ready. */
static bool must_assign(const run_t *run, const task_t *task, fedmq_site_t site)
{
    if (!task->is_open)
        return false;
    int waiting = task->pending_counts[site];
    for (size_t i = 0; waiting > 0 && i < run->assignment_count; i++)
        waiting -= run->assignments[i].task == task && run->assignments[i].site == site &&
                   !run->assignments[i].is_complete;
    return waiting > 0 && (task->options.pattern == FEDMQ_BROADCAST ||
                           (task->options.order == FEDMQ_ORDER_ANY && is_between_steps(run, task)));
}

static void check_assignment(run_t *run, task_t *task, const fedmq_action_t *action)
{
    site_t *site = &run->sites[action->site];
    void *user = nullptr;
    CHECK(run, site->is_connected);
    CHECK(run,
          fedmq_scheduler_get_assignment_state(run->scheduler, action->site, action->assignment,
                                               &user) == FEDMQ_ASSIGNMENT_OPEN);
    CHECK(run, user == task);
    if (site->current && site->current == find_assignment(run, action))
        return;
    CHECK(run, !site->current && !find_assignment(run, action));
    CHECK(run, task->options.pattern == FEDMQ_BROADCAST || is_between_steps(run, task));
    for (const task_t *older = run->tasks; older < task; older++)
        CHECK(run, !must_assign(run, older, action->site));
    CHECK(run, run->assignment_count < MAX_ASSIGNMENTS);
    site->current = &run->assignments[run->assignment_count++];
    site->is_withdrawn = false;
    *site->current = (oracle_assignment_t){task, action->site, action->assignment, false};
    task->latest = action->assignment;
    task->latest_ms = run->now_ms;
    task->is_latest_complete = false;
}

static void check_action(run_t *run, const fedmq_action_t *action)
{
    task_t *task = action->user;
    CHECK(run, task->is_open);
    if (action->kind == FEDMQ_ACTION_END) {
        for (size_t site = 0; site < SITE_COUNT; site++)
            CHECK(run, task->pending_counts[site] == 0);
        task->is_open = false;
        return;
    }
    add_dynamic_target(run, task, action->site);
    CHECK(run, task->pending_counts[action->site] > 0);
    site_t *site = &run->sites[action->site];
    oracle_assignment_t *assignment = find_assignment(run, action);
    if (action->kind == FEDMQ_ACTION_ASSIGN) {
        check_assignment(run, task, action);
    } else if (action->kind == FEDMQ_ACTION_WITHDRAW) {
        CHECK(run, assignment && assignment == site->current && !site->is_withdrawn);
        site->is_withdrawn = true;
    } else {
        CHECK(run, action->cause != FEDMQ_NO_RESPONSE_LOST || !site->is_connected);
        CHECK(run, !assignment || assignment != site->current || site->is_withdrawn);
        task->pending_counts[action->site]--;
        if (assignment)
            complete_assignment(assignment);
    }
}

static void check_invariants(run_t *run)
{
    for (fedmq_action_t action; fedmq_scheduler_take_action(run->scheduler, &action);)
        check_action(run, &action);
    CHECK(run, fedmq_scheduler_get_deadline_ms(run->scheduler) > run->now_ms);
    for (const task_t *task = run->tasks; task < run->tasks + run->task_count; task++) {
        if (!task->is_open)
            continue;
        CHECK(run, !task->options.timeout_ms || fedmq_scheduler_get_deadline_ms(run->scheduler) <=
                                                    task->opened_ms + task->options.timeout_ms);
        for (fedmq_site_t site = 0; site < SITE_COUNT; site++)
            if (run->sites[site].is_connected && !run->sites[site].current)
                CHECK(run, !must_assign(run, task, site));
    }
}

static void open_task(run_t *run)
{
    task_t *task = &run->tasks[run->task_count++];
    fedmq_site_t targets[MAX_TARGETS];
    fedmq_task_options_t *options = &task->options;
    *options = (fedmq_task_options_t){.id = run->task_count, .user = task, .targets = targets};
    options->pattern = draw_index(run, 3);
    options->order = draw_index(run, 2);
    options->dynamic_targets = options->pattern != FEDMQ_BROADCAST && draw_index(run, 4) == 0;
    options->target_count = draw_index(run, MAX_TARGETS) + !options->dynamic_targets;
    options->timeout_ms = 4 * draw_timeout(run);
    options->site_timeout_ms = draw_timeout(run);
    options->assignment_timeout_ms = draw_timeout(run);
    options->result_timeout_ms = draw_timeout(run);
    options->wait_after_min_ms = draw_timeout(run);
    options->min_responses = draw_index(run, 3);
    options->stop_on_error = draw_index(run, 4) == 0;
    for (size_t i = 0; i < options->target_count; i++) {
        fedmq_site_t site = targets[i] = draw_index(run, SITE_COUNT);
        task->pending_counts[site] += options->pattern != FEDMQ_BROADCAST || !task->is_listed[site];
        task->is_listed[site] = true;
    }
    task->is_open = true;
    task->opened_ms = run->now_ms;
    CHECK(run, fedmq_scheduler_open_task(run->scheduler, options, run->now_ms, &(fedmq_error_t){}));
    options->targets = nullptr;
}

static void record_response(run_t *run, oracle_assignment_t *assignment)
{
    fedmq_assignment_state_t state = fedmq_scheduler_get_assignment_state(
        run->scheduler, assignment->site, assignment->number, &(void *){});
    CHECK(run, state == get_expected_state(assignment));
    if (state != FEDMQ_ASSIGNMENT_CLOSED) {
        assignment->task->pending_counts[assignment->site]--;
        complete_assignment(assignment);
    }
    if (run->sites[assignment->site].current == assignment)
        run->sites[assignment->site].current = nullptr;
    fedmq_scheduler_record_response(run->scheduler, assignment->site, assignment->number,
                                    draw_index(run, 5) > 0, run->now_ms);
}

static void connect_site(run_t *run, fedmq_site_t id)
{
    fedmq_scheduler_tick(run->scheduler, run->now_ms);
    check_invariants(run);
    site_t *site = &run->sites[id];
    site->is_connected = true;
    if (site->current && get_expected_state(site->current) != FEDMQ_ASSIGNMENT_OPEN)
        site->current = nullptr;
    fedmq_scheduler_connect_site(run->scheduler, id, run->now_ms);
}

static void apply_random_event(run_t *run)
{
    run->now_ms += draw_index(run, 200) > 0 ? draw_index(run, 8) : draw_index(run, 20000);
    fedmq_site_t site = draw_index(run, SITE_COUNT);
    unsigned kind = draw_index(run, 20);
    if (kind < 3) {
        open_task(run);
    } else if (kind < 6) {
        connect_site(run, site);
    } else if (kind < 8) {
        run->sites[site].is_connected = false;
        fedmq_scheduler_disconnect_site(run->scheduler, site, draw_index(run, 3) == 0, run->now_ms);
    } else if (kind < 9) {
        fedmq_scheduler_cancel_task(run->scheduler, run->task_count - draw_index(run, 4),
                                    FEDMQ_STATUS_CANCELLED, run->now_ms);
    } else if (kind < 11 && run->assignment_count > 0) {
        record_response(run,
                        &run->assignments[run->assignment_count - 1 -
                                          draw_index(run, FEDMQ_MIN(run->assignment_count, 9))]);
    } else if (run->sites[site].current) {
        record_response(run, run->sites[site].current);
    } else {
        fedmq_scheduler_tick(run->scheduler, run->now_ms);
    }
    check_invariants(run);
}

/* Once every site is connected and responds, every task must end without a timeout. */
static void drain_tasks(run_t *run)
{
    for (fedmq_site_t site = 0; site < SITE_COUNT; site++) {
        connect_site(run, site);
        check_invariants(run);
    }
    for (size_t site = 0, idle_count = 0; idle_count < SITE_COUNT; site = (site + 1) % SITE_COUNT) {
        idle_count++;
        if (run->sites[site].current) {
            record_response(run, run->sites[site].current);
            check_invariants(run);
            idle_count = 0;
        }
    }
    for (size_t i = 0; i < run->task_count; i++)
        CHECK(run, !run->tasks[i].is_open);
    CHECK(run, fedmq_scheduler_get_deadline_ms(run->scheduler) == FEDMQ_NEVER);
}

static void test_invariants_hold_in_random_runs(void **)
{
    static run_t run;
    for (unsigned seed = 1; seed <= SEED_COUNT; seed++) {
        run = (run_t){.seed = seed, .random = seed, .scheduler = fedmq_scheduler_new()};
        for (size_t i = 0; i < EVENT_COUNT; i++)
            apply_random_event(&run);
        drain_tasks(&run);
        fedmq_scheduler_destroy(&run.scheduler);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_invariants_hold_in_random_runs)};
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
