#include "tests/unit/scheduler_trace.h"

#include "broker/scheduler/scheduler.h"
#include "common/alloc.h"

#include <inttypes.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include <cmocka.h>

enum { MAX_WORDS = 16 };

typedef struct {
    fedmq_scheduler_t *scheduler;
    uint64_t now_ms;
    char trace[512];
} scenario_state_t;

static char task_names[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZ";

FEDMQ_PRINTF(2) static void append_trace(scenario_state_t *run, const char *format, ...)
{
    size_t used = strlen(run->trace);
    used += (size_t)snprintf(run->trace + used, 4, "%s", used > 0 ? ", " : "");
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(run->trace + used, sizeof run->trace - used, format, arguments);
    va_end(arguments);
}

static void trace_actions(scenario_state_t *run)
{
    static const char *const causes[] = {[FEDMQ_NO_RESPONSE_TIMEOUT] = "timeout",
                                         [FEDMQ_NO_RESPONSE_LOST] = "lost",
                                         [FEDMQ_NO_RESPONSE_SKIPPED] = "skipped",
                                         [FEDMQ_NO_RESPONSE_ENDED] = "ended"};
    for (fedmq_action_t action; fedmq_scheduler_take_action(run->scheduler, &action);) {
        char task = *(char *)action.user;
        char site = (char)('a' + action.site);
        if (action.kind == FEDMQ_ACTION_END)
            append_trace(run, "end %c %s", task, fedmq_status_name(action.status));
        else if (action.kind == FEDMQ_ACTION_NO_RESPONSE)
            append_trace(run, "no_response %c %s", site, causes[action.cause]);
        else
            append_trace(run, "%s %c %c%" PRIu64,
                         action.kind == FEDMQ_ACTION_ASSIGN ? "assign" : "withdraw", site, task,
                         action.assignment);
    }
}

static bool is_equal(const char *word, const char *expected)
{
    return strcmp(word, expected) == 0;
}

static fedmq_site_t parse_site(const char *word)
{
    return (fedmq_site_t)(*word - 'a');
}

static void set_option(fedmq_task_options_t *options, char *word)
{
    const char *key = strsep(&word, "=");
    uint64_t value = word ? strtoull(word, nullptr, 10) : 0;
    if (is_equal(key, "timeout"))
        options->timeout_ms = value;
    else if (is_equal(key, "site_timeout"))
        options->site_timeout_ms = value;
    else if (is_equal(key, "assignment_timeout"))
        options->assignment_timeout_ms = value;
    else if (is_equal(key, "result_timeout"))
        options->result_timeout_ms = value;
    else if (is_equal(key, "min"))
        options->min_responses = value;
    else if (is_equal(key, "wait"))
        options->wait_after_min_ms = value;
    else if (is_equal(key, "any"))
        options->order = FEDMQ_ORDER_ANY;
    else if (is_equal(key, "dynamic"))
        options->dynamic_targets = true;
    else if (is_equal(key, "stop_on_error"))
        options->stop_on_error = true;
    else
        fail_msg("unknown option %s", key);
}

static void open_task(scenario_state_t *run, fedmq_pattern_t pattern, char **words)
{
    fedmq_site_t targets[MAX_WORDS];
    fedmq_task_options_t options = {.id = (uint64_t)*words[0],
                                    .user = strchr(task_names, *words[0]),
                                    .pattern = pattern,
                                    .targets = targets};
    while (*++words) {
        if (strlen(*words) == 1)
            targets[options.target_count++] = parse_site(*words);
        else
            set_option(&options, *words);
    }
    fedmq_error_t err;
    if (!fedmq_scheduler_open_task(run->scheduler, &options, run->now_ms, &err))
        append_trace(run, "%s", err.text);
}

static void record_response(scenario_state_t *run, char **words, bool is_accepted)
{
    fedmq_site_t site = parse_site(words[0]);
    uint64_t assignment = strtoull(words[1], nullptr, 10);
    void *user = nullptr;
    fedmq_assignment_state_t state =
        fedmq_scheduler_get_assignment_state(run->scheduler, site, assignment, &user);
    if (state == FEDMQ_ASSIGNMENT_LATE)
        append_trace(run, "late for %c", *(char *)user);
    if (state == FEDMQ_ASSIGNMENT_CLOSED)
        append_trace(run, "closed");
    fedmq_scheduler_record_response(run->scheduler, site, assignment, is_accepted, run->now_ms);
}

static void apply_event(scenario_state_t *run, const char *verb, char **words)
{
    fedmq_scheduler_t *scheduler = run->scheduler;
    if (is_equal(verb, "up"))
        while (*words)
            fedmq_scheduler_connect_site(scheduler, parse_site(*words++), run->now_ms);
    else if (is_equal(verb, "down") || is_equal(verb, "leave"))
        fedmq_scheduler_disconnect_site(scheduler, parse_site(*words), is_equal(verb, "leave"),
                                        run->now_ms);
    else if (is_equal(verb, "broadcast"))
        open_task(run, FEDMQ_BROADCAST, words);
    else if (is_equal(verb, "send") || is_equal(verb, "relay"))
        open_task(run, is_equal(verb, "send") ? FEDMQ_SEND : FEDMQ_RELAY, words);
    else if (is_equal(verb, "respond") || is_equal(verb, "fail"))
        record_response(run, words, is_equal(verb, "respond"));
    else if (is_equal(verb, "cancel") || is_equal(verb, "abort"))
        fedmq_scheduler_cancel_task(
            scheduler, (uint64_t)*words[0],
            is_equal(verb, "abort") ? FEDMQ_STATUS_ABORTED : FEDMQ_STATUS_CANCELLED, run->now_ms);
    else if (!is_equal(verb, "tick") && !is_equal(verb, "late_tick"))
        fail_msg("unknown event %s", verb);
    else if (fedmq_scheduler_get_deadline_ms(scheduler) <= run->now_ms)
        fedmq_scheduler_tick(scheduler, run->now_ms);
}

static void tick_at_deadlines(scenario_state_t *run)
{
    for (uint64_t due_ms;
         (due_ms = fedmq_scheduler_get_deadline_ms(run->scheduler)) < run->now_ms;) {
        fedmq_scheduler_tick(run->scheduler, due_ms);
        trace_actions(run);
        if (*run->trace)
            fail_msg("unexpected actions: %" PRIu64 " tick => %s", due_ms, run->trace);
    }
}

static void run_line(scenario_state_t *run, const char *line)
{
    const char *arrow = strstr(line, " => ");
    int event_bytes = (int)(arrow ? (size_t)(arrow - line) : strlen(line));
    char text[1024];
    snprintf(text, sizeof text, "%.*s", event_bytes, line);
    char *words[MAX_WORDS];
    char *rest = text;
    for (size_t i = 0; i < MAX_WORDS; i++)
        words[i] = strsep(&rest, " ");

    *run->trace = '\0';
    run->now_ms = strtoull(words[0], nullptr, 10);
    if (!is_equal(words[1], "late_tick"))
        tick_at_deadlines(run);
    apply_event(run, words[1], words + 2);
    trace_actions(run);
    snprintf(text, sizeof text, "%.*s%s%s", event_bytes, line, *run->trace ? " => " : "",
             run->trace);
    assert_string_equal(text, line);
}

static void run_scenario(void **state)
{
    const scheduler_scenario_t *scenario = *state;
    scenario_state_t run = {.scheduler = fedmq_scheduler_new()};
    for (size_t i = 0; i < FEDMQ_COUNT(scenario->lines) && scenario->lines[i]; i++)
        run_line(&run, scenario->lines[i]);
    fedmq_scheduler_destroy(&run.scheduler);
}

int run_scenarios(const char *group, const scheduler_scenario_t *scenarios, size_t count)
{
    struct CMUnitTest *tests = fedmq_alloc(count, sizeof *tests);
    for (size_t i = 0; i < count; i++)
        tests[i] = (struct CMUnitTest){.name = scenarios[i].name,
                                       .test_func = run_scenario,
                                       .initial_state = (void *)&scenarios[i]};
    int failures = _cmocka_run_group_tests(group, tests, count, nullptr, nullptr);
    free(tests);
    return failures;
}
