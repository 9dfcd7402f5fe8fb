/* Invariants of all tasks, and broadcasts. */
#include "common/alloc.h"
#include "tests/unit/scheduler_trace.h"

/* clang-format off */
/* NOLINTBEGIN(bugprone-suspicious-missing-comma): long steps span lines */
static const scheduler_scenario_t scenarios[] = {
    {"a broadcast ends when all have responded", {
        "0 up a b",
        "0 broadcast T a b => assign a T1, assign b T1",
        "5 respond b 1",
        "9 respond a 1 => end T ok"}},
    {"a broadcast counts a repeated target once", {
        "0 up a b",
        "0 broadcast T a b a => assign a T1, assign b T1",
        "1 respond a 1",
        "2 respond b 1 => end T ok"}},
    {"a resent, unknown or misdirected response is ignored", {
        "0 up a b c",
        "0 broadcast T a b => assign a T1, assign b T1",
        "1 respond a 1",
        "2 respond a 1 => closed",
        "3 respond b 7 => closed",
        "4 respond c 1 => closed",
        "5 respond z 1 => closed",
        "6 respond b 1 => end T ok"}},
    {"a broadcast ends wait_after_min after min_responses", {
        "0 up a b c",
        "0 broadcast T a b c min=1 wait=10 => assign a T1, assign b T1, assign c T1",
        "5 respond a 1",
        "9 respond b 1",
        "15 tick => withdraw c T1, no_response c ended, end T ok",
        "16 respond c 1 => closed"}},
    {"the wait after min_responses ends early when all have responded", {
        "0 up a b",
        "0 broadcast T a b min=1 wait=10 => assign a T1, assign b T1",
        "5 respond a 1",
        "6 respond b 1 => end T ok",
        "99 tick"}},
    {"with no wait, min_responses ends the broadcast immediately", {
        "0 up a",
        "0 broadcast T a b min=1 => assign a T1",
        "5 respond a 1 => no_response b ended, end T ok"}},
    {"an error is a response, but not towards min_responses", {
        "0 up a b",
        "0 broadcast T a b min=1 => assign a T1, assign b T1",
        "1 fail a 1",
        "50 fail b 1 => end T ok"}},
    {"stop_on_error ends a broadcast", {
        "0 up a b",
        "0 broadcast T a b stop_on_error => assign a T1, assign b T1",
        "1 fail a 1 => withdraw b T1, no_response b ended, end T error"}},
    {"a task times out on its timer alone", {
        "7 up a",
        "7 broadcast T a b timeout=100 => assign a T1",
        "107 tick => withdraw a T1, no_response a timeout, no_response b timeout, end T timeout"}},
    {"a response counts before the timers that are due with it", {
        "0 up a",
        "0 broadcast T a timeout=100 => assign a T1",
        "100 respond a 1 => end T ok"}},
    {"the overall timeout ends the wait after min_responses", {
        "0 up a",
        "0 broadcast T a b min=1 wait=50 timeout=20 => assign a T1",
        "5 respond a 1",
        "20 tick => no_response b timeout, end T timeout"}},
    {"the largest timeouts do not wrap around", {
        "5 broadcast T a timeout=18446744073709551615 site_timeout=18446744073709551614",
        "999999 up a => assign a T1"}},
    {"a task is cancelled or aborted once", {
        "0 up a",
        "0 broadcast T a => assign a T1",
        "0 relay U a b",
        "1 cancel T => withdraw a T1, no_response a ended, end T cancelled",
        "2 cancel T",
        "3 abort U => no_response a ended, no_response b ended, end U aborted"}},
    {"a task needs targets and a unique id", {
        "0 relay T => the task has no targets: specify sites, or wait for sites to connect",
        "0 broadcast T dynamic => "
            "the task has no targets: specify sites, or wait for sites to connect",
        "0 send T a",
        "0 send T b => task 84 is already open",
        "1 cancel T => no_response a ended, end T cancelled",
        "2 send T b"}},
    {"a site gets its tasks one at a time, oldest first", {
        "0 broadcast T a",
        "1 send U a",
        "2 relay V a",
        "3 up a => assign a T1",
        "4 respond a 1 => end T ok, assign a U2",
        "5 respond a 2 => end U ok, assign a V3"}},
    {"an older relay that reaches a site later still comes first", {
        "0 up a b",
        "0 relay T a b => assign a T1",
        "0 send U b => assign b U2",
        "0 send V b",
        "1 respond a 1",
        "2 respond b 2 => end U ok, assign b T3",
        "3 respond b 3 => end T ok, assign b V4"}},
    {"a site stays busy with a withdrawn assignment until it responds", {
        "0 up a",
        "0 broadcast T a timeout=10 => assign a T1",
        "10 tick => withdraw a T1, no_response a timeout, end T timeout",
        "11 broadcast U a",
        "20 respond a 1 => closed, assign a U2"}},
    {"a site that reconnects gets its open assignment again", {
        "0 up a",
        "0 broadcast T a => assign a T1",
        "0 broadcast U a",
        "1 down a",
        "2 up a => assign a T1",
        "3 up a => assign a T1",
        "4 respond a 1 => end T ok, assign a U2"}},
    {"a site that reconnects is free of a closed assignment", {
        "0 up a",
        "0 broadcast T a timeout=10 => assign a T1",
        "0 broadcast U a",
        "5 down a",
        "10 up a => withdraw a T1, no_response a timeout, end T timeout, assign a U2",
        "11 respond a 1 => closed",
        "12 respond a 2 => end U ok"}},
    {"a site is lost site_timeout after it went down", {
        "0 up a b",
        "0 broadcast T a b site_timeout=100 => assign a T1, assign b T1",
        "10 down b",
        "50 down b",
        "60 respond a 1",
        "110 tick => withdraw b T1, no_response b lost, end T site_lost"}},
    {"a site that reconnects in time restarts site_timeout", {
        "0 up a",
        "0 broadcast T a site_timeout=100 => assign a T1",
        "10 down a",
        "109 up a => assign a T1",
        "500 down a",
        "600 tick => withdraw a T1, no_response a lost, end T site_lost"}},
    {"the time before a task opened counts against a site that was up once", {
        "0 up a",
        "10 down a",
        "60 broadcast T a site_timeout=100",
        "110 tick => no_response a lost, end T site_lost",
        "200 broadcast U a site_timeout=100 => no_response a lost, end U site_lost"}},
    {"a site that was never up is waited for from the opening, and only once", {
        "50 broadcast T a site_timeout=100",
        "149 tick",
        "150 tick => no_response a lost, end T site_lost",
        "155 broadcast U a site_timeout=100 => no_response a lost, end U site_lost",
        "160 up a",
        "165 broadcast V a site_timeout=100 => assign a V3",
        "170 down a",
        "270 tick => withdraw a V3, no_response a lost, end V site_lost"}},
    {"each task has its own site_timeout", {
        "0 up a",
        "0 down a",
        "0 broadcast T a site_timeout=300",
        "0 broadcast U a site_timeout=100",
        "0 broadcast V a",
        "100 tick => no_response a lost, end U site_lost",
        "300 tick => no_response a lost, end T site_lost",
        "9999999 up a => assign a V3"}},
    {"a leave releases open and later tasks immediately", {
        "0 up a",
        "0 broadcast T a => assign a T1",
        "5 leave a => withdraw a T1, no_response a lost, end T site_lost",
        "6 broadcast U a site_timeout=100 => no_response a lost, end U site_lost"}},
    {"a reconnection cancels a leave", {
        "0 up a",
        "5 leave a",
        "6 up a",
        "6 broadcast T a => assign a T1",
        "7 down a",
        "99999 tick"}},
    {"tasks that time out do not restart site_timeout", {
        "50 broadcast T a timeout=60 site_timeout=100",
        "110 tick => no_response a timeout, end T timeout",
        "110 broadcast U a timeout=60 site_timeout=100",
        "150 tick => no_response a lost, end U site_lost"}},
    {"a broadcast that loses a site is ok with min_responses", {
        "0 up a",
        "0 broadcast T a b min=1 wait=500 site_timeout=100 => assign a T1",
        "5 respond a 1",
        "100 tick => no_response b lost, end T ok"}},
    {"a lost site stays excluded", {
        "0 up a b",
        "0 broadcast T a b site_timeout=10 => assign a T1, assign b T1",
        "0 down b",
        "10 tick => withdraw b T1, no_response b lost",
        "20 up b",
        "21 respond b 1 => closed",
        "30 respond a 1 => end T site_lost"}},
};
/* NOLINTEND(bugprone-suspicious-missing-comma) */
/* clang-format on */

int main(void)
{
    return run_scenarios("tasks", scenarios, FEDMQ_COUNT(scenarios));
}
