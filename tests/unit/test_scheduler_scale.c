/* The documented limits, at which a per-event cost linear in sites or tasks would take hours. */
#include "broker/scheduler/scheduler.h"
#include "common/alloc.h"
#include "common/limits.h"

#include <malloc.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

enum { TIMEOUT_MS = 1000 };

static fedmq_site_t all_sites[FEDMQ_MAX_SITES];

static int create_scheduler(void **state)
{
    *state = fedmq_scheduler_new();
    for (fedmq_site_t site = 0; site < FEDMQ_MAX_SITES; site++) {
        all_sites[site] = site;
        fedmq_scheduler_connect_site(*state, site, 0);
    }
    return 0;
}

static int destroy_scheduler(void **state)
{
    fedmq_scheduler_destroy(&(fedmq_scheduler_t *){*state});
    return 0;
}

static void open_task(fedmq_scheduler_t *scheduler, fedmq_task_options_t options)
{
    options.timeout_ms = options.site_timeout_ms = options.result_timeout_ms = TIMEOUT_MS;
    assert_true(fedmq_scheduler_open_task(scheduler, &options, 0, &(fedmq_error_t){}));
}

static fedmq_task_options_t make_send_options(fedmq_site_t site, uint64_t id)
{
    return (fedmq_task_options_t){
        .id = id, .pattern = FEDMQ_SEND, .targets = &all_sites[site], .target_count = 1};
}

/* Responds to every assignment, and checks the numbers of assignments and of ended tasks. */
static void respond_to_all(fedmq_scheduler_t *scheduler, size_t assignment_count, size_t task_count)
{
    for (fedmq_action_t action; fedmq_scheduler_take_action(scheduler, &action);) {
        if (action.kind == FEDMQ_ACTION_ASSIGN) {
            fedmq_scheduler_record_response(scheduler, action.site, action.assignment, true, 0);
            assignment_count--;
        } else {
            assert_int_equal(action.kind, FEDMQ_ACTION_END);
            assert_int_equal(action.status, FEDMQ_STATUS_OK);
            task_count--;
        }
    }
    assert_int_equal(assignment_count, 0);
    assert_int_equal(task_count, 0);
}

static void test_all_patterns_handle_max_sites_concurrently(void **state)
{
    static const fedmq_task_options_t patterns[] = {
        {.id = 1, .pattern = FEDMQ_RELAY, .order = FEDMQ_ORDER_ANY},
        {.id = 2, .pattern = FEDMQ_BROADCAST},
        {.id = 3, .pattern = FEDMQ_RELAY, .dynamic_targets = true},
    };
    for (size_t i = 0; i < FEDMQ_COUNT(patterns); i++) {
        fedmq_task_options_t options = patterns[i];
        options.targets = all_sites;
        options.target_count = FEDMQ_MAX_SITES;
        open_task(*state, options);
    }
    for (fedmq_site_t site = 0; site < FEDMQ_MAX_SITES; site++)
        open_task(*state, make_send_options(site, 10 + site));
    respond_to_all(*state, 4 * FEDMQ_MAX_SITES, 3 + FEDMQ_MAX_SITES);
}

static void test_enforces_max_open_tasks_for_reconnecting_site(void **state)
{
    for (uint64_t id = 0; id < FEDMQ_MAX_OPEN_TASKS; id++) {
        fedmq_scheduler_connect_site(*state, 0, 0);
        fedmq_scheduler_disconnect_site(*state, 0, false, 0);
        open_task(*state, make_send_options(0, id));
        while (fedmq_scheduler_take_action(*state, &(fedmq_action_t){}))
            continue;
    }
    fedmq_error_t err;
    fedmq_task_options_t excess_task = make_send_options(1, FEDMQ_MAX_OPEN_TASKS);
    assert_false(fedmq_scheduler_open_task(*state, &excess_task, 0, &err));
    assert_non_null(strstr(err.text, "100000 open tasks"));
    fedmq_scheduler_connect_site(*state, 0, 0);
    respond_to_all(*state, FEDMQ_MAX_OPEN_TASKS, FEDMQ_MAX_OPEN_TASKS);
}

static size_t get_heap_bytes(void)
{
    struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
}

static void test_memory_is_constant_over_a_million_tasks(void **state)
{
    size_t baseline_bytes = 0;
    for (uint64_t id = 0; id < 1000000; id++) {
        if (id == 1000)
            baseline_bytes = get_heap_bytes();
        open_task(*state, make_send_options(id % 100, id));
        respond_to_all(*state, 1, 1);
    }
    assert_in_range(get_heap_bytes(), 0, baseline_bytes + 4096);
}

int main(void)
{
#define TEST(name) cmocka_unit_test_setup_teardown(name, create_scheduler, destroy_scheduler)
    const struct CMUnitTest tests[] = {
        TEST(test_all_patterns_handle_max_sites_concurrently),
        TEST(test_enforces_max_open_tasks_for_reconnecting_site),
        TEST(test_memory_is_constant_over_a_million_tasks),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
