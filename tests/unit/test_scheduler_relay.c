/* Relays: the window, late responses, errors and losses, and any order. */
#include "common/alloc.h"
#include "tests/unit/scheduler_trace.h"

/* clang-format off */
static const scheduler_scenario_t scenarios[] = {
    {"a relay visits its targets in order, one at a time", {
        "0 up a b c",
        "0 relay T c a b => assign c T1",
        "1 respond c 1 => assign a T2",
        "2 respond a 2 => assign b T3",
        "3 respond b 3 => end T ok"}},
    {"a site may be listed twice", {
        "0 up a b",
        "0 relay T a a b a => assign a T1",
        "1 respond a 1 => assign a T2",
        "2 respond a 1 => closed",
        "3 respond a 2 => assign b T3",
        "4 respond b 3 => assign a T4",
        "5 respond a 4 => end T ok"}},
    {"without an assignment_timeout the window stays at one target", {
        "0 up b",
        "0 relay T a b",
        "9999999 up a => assign a T1"}},
    {"the window grows from the scheduling, by one for each full timeout", {
        "5 up c",
        "5 relay T a b c assignment_timeout=10",
        "25 tick => no_response a skipped, no_response b skipped, assign c T1",
        "26 up a b",
        "27 respond c 1 => end T ok"}},
    {"a wide window takes whichever site becomes ready, and then shrinks", {
        "0 relay T a b c d assignment_timeout=10",
        "35 up b => no_response a skipped, assign b T1",
        "36 up d",
        "40 respond b 1",
        "50 tick => no_response c skipped, assign d T2"}},
    {"there is no window while a step is within its result_timeout", {
        "0 up a b",
        "0 relay T a b assignment_timeout=1 result_timeout=100 => assign a T1",
        "100 tick",
        "101 tick => assign b T2"}},
    {"without a result_timeout a step is waited for", {
        "0 up a b",
        "0 relay T a b assignment_timeout=1 => assign a T1",
        "9999999 respond a 1 => assign b T2"}},
    {"after a result_timeout the clock starts at the send time plus that timeout", {
        "0 up c",
        "0 relay T a b c assignment_timeout=10 result_timeout=100",
        "5 up a => assign a T1",
        "115 tick => no_response b skipped, assign c T2"}},
    {"the last target has two full timeouts", {
        "0 up a",
        "0 relay T a b assignment_timeout=10 => assign a T1",
        "5 respond a 1",
        "24 up b => assign b T2"}},
    {"a relay whose window is exhausted is ok if the last site assigned responded", {
        "0 up a",
        "0 relay T a b c assignment_timeout=10 => assign a T1",
        "5 respond a 1",
        "35 tick => no_response b skipped, no_response c skipped, end T ok"}},
    {"a relay whose window is exhausted is a timeout if that site did not", {
        "0 up a",
        "0 relay T a b assignment_timeout=10 result_timeout=5 => assign a T1",
        "25 tick => no_response b skipped, withdraw a T1, no_response a timeout, end T timeout"}},
    {"a relay that sent nothing is a timeout", {
        "0 relay T a b assignment_timeout=10",
        "30 tick => no_response a skipped, no_response b skipped, end T timeout"}},
    {"a relay ends when its last step is overdue", {
        "0 up a",
        "0 relay T a result_timeout=10 => assign a T1",
        "11 tick => withdraw a T1, no_response a timeout, end T timeout"}},
    {"a response to any but the latest assignment is late, and does not advance the relay", {
        "0 up a b c",
        "0 relay T a b c result_timeout=10 stop_on_error => assign a T1",
        "11 tick => assign b T2",
        "12 respond c 1 => closed",
        "12 fail a 1 => late for T",
        "13 respond a 1 => closed",
        "14 respond b 2 => assign c T3",
        "15 respond c 3 => end T ok"}},
    {"a reconnect repeats an overdue step only while it is the latest", {
        "0 up a",
        "0 relay T a b result_timeout=10 => assign a T1",
        "20 up a => assign a T1",
        "21 up b => assign b T2",
        "22 up a"}},
    {"an overdue step is withdrawn and reported only at the end", {
        "0 up a b",
        "0 relay T a b result_timeout=10 site_timeout=1 => assign a T1",
        "11 tick => assign b T2",
        "12 down a",
        "20 respond b 2 => withdraw a T1, no_response a timeout, end T ok",
        "21 respond a 1 => closed"}},
    {"an overdue response counts while it is the latest, and restarts the clock", {
        "0 up a d",
        "0 relay T a b c d result_timeout=10 assignment_timeout=10 => assign a T1",
        "25 respond a 1",
        "26 up c",
        "35 tick => no_response b skipped, assign c T2"}},
    {"a late site that reconnects is free, and can still respond late", {
        "0 up a b",
        "0 relay T a b result_timeout=10 => assign a T1",
        "0 send U a",
        "11 tick => assign b T2",
        "12 up a => assign a U3",
        "13 respond a 1 => late for T",
        "14 respond a 3 => end U ok",
        "15 respond b 2 => end T ok"}},
    {"a late site is ready for its second step once it has responded", {
        "0 up a b",
        "0 relay T a b a result_timeout=10 => assign a T1",
        "11 tick => assign b T2",
        "12 respond b 2",
        "13 respond a 1 => late for T, assign a T3"}},
    {"after a late tick the window still tries each width", {
        "0 up b",
        "0 relay T a b assignment_timeout=10",
        "500 late_tick => no_response a skipped, assign b T1"}},
    {"a late tick assigns nothing that it also ends", {
        "0 up b",
        "0 relay T a b assignment_timeout=10 timeout=50",
        "500 late_tick => no_response a timeout, no_response b timeout, end T timeout"}},
    {"a relay continues after an error", {
        "0 up a b",
        "0 relay T a b => assign a T1",
        "1 fail a 1 => assign b T2",
        "2 fail b 2 => end T ok"}},
    {"stop_on_error ends a relay at an error", {
        "0 up a b",
        "0 relay T a b stop_on_error => assign a T1",
        "1 fail a 1 => no_response b ended, end T error"}},
    {"a relay continues after a site that is lost while it holds the step", {
        "0 up a b",
        "0 relay T a b site_timeout=10 => assign a T1",
        "1 down a",
        "11 tick => withdraw a T1, no_response a lost, assign b T2",
        "12 down b",
        "22 tick => withdraw b T2, no_response b lost, end T site_lost"}},
    {"a relay continues after sites that are lost while the window waits", {
        "0 up c",
        "0 relay T a b c d site_timeout=10",
        "10 tick => no_response a lost, no_response b lost, assign c T1",
        "11 respond c 1 => no_response d lost, end T ok"}},
    {"a site may exceed site_timeout before its step", {
        "0 up a",
        "0 relay T a b site_timeout=10 => assign a T1",
        "500 up b",
        "501 respond a 1 => assign b T2"}},
    {"a loss in a wide window takes no time from the others", {
        "0 up b c",
        "0 down b",
        "20 relay T a b c site_timeout=25 assignment_timeout=10",
        "30 tick => no_response b lost",
        "40 tick => no_response a skipped, assign c T1"}},
    {"stop_on_error ends a relay at a loss", {
        "0 up b",
        "0 relay T a b site_timeout=10 stop_on_error",
        "10 tick => no_response a lost, no_response b ended, end T site_lost"}},
    {"in any order, the next is any ready target not yet visited", {
        "0 up b c",
        "0 relay T a b c any => assign b T1",
        "1 respond b 1 => assign c T2",
        "2 respond c 2",
        "9 up a => assign a T3",
        "10 respond a 3 => end T ok"}},
    {"in any order, a target that took other work meanwhile is waited for", {
        "0 up a b c",
        "0 relay T a b c any => assign a T1",
        "0 send U b => assign b U2",
        "1 respond a 1 => assign c T3",
        "2 respond c 3",
        "3 respond b 2 => end U ok, assign b T4"}},
    {"in any order, an overdue step is late once another is assigned", {
        "0 up a b",
        "0 relay T a b any result_timeout=10 => assign a T1",
        "11 tick => assign b T2",
        "12 respond a 1 => late for T",
        "13 respond b 2 => end T ok"}},
    {"in any order, the rest are skipped after one assignment_timeout", {
        "0 up b",
        "0 relay T a b c any assignment_timeout=10 => assign b T1",
        "50 respond b 1",
        "60 tick => no_response a skipped, no_response c skipped, end T ok"}},
    {"in any order, a lost target is not waited for", {
        "0 up b",
        "0 relay T a b any site_timeout=10 => assign b T1",
        "10 tick => no_response a lost",
        "11 respond b 1 => end T ok"}},
};
/* clang-format on */

int main(void)
{
    return run_scenarios("relay", scenarios, FEDMQ_COUNT(scenarios));
}
