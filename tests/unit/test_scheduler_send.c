/* Sends, and dynamic targets. */
#include "common/alloc.h"
#include "tests/unit/scheduler_trace.h"

/* clang-format off */
static const scheduler_scenario_t scenarios[] = {
    {"a send goes to the first target", {
        "0 up a b",
        "0 send T b a => assign b T1",
        "5 respond b 1 => no_response a ended, end T ok"}},
    {"a sequential send waits for its window to reach a ready site", {
        "0 up b c",
        "0 send T a b c assignment_timeout=10",
        "10 tick => no_response a skipped, assign b T1",
        "11 up a",
        "50 respond b 1 => no_response c ended, end T ok"}},
    {"a send in any order takes the earliest that is ready", {
        "0 up c b",
        "0 send T a b c any => assign b T1",
        "1 up a",
        "2 respond b 1 => no_response a ended, no_response c ended, end T ok"}},
    {"a send in any order takes the first that becomes ready", {
        "0 send T a b any",
        "5 up b => assign b T1",
        "6 up a"}},
    {"a send without a ready site times out", {
        "0 send T a assignment_timeout=10",
        "0 send U a b any assignment_timeout=10",
        "10 tick => no_response a skipped, no_response b skipped, end U timeout",
        "20 tick => no_response a skipped, end T timeout"}},
    {"a send whose site fails is an error", {
        "0 up a b",
        "0 send T a b => assign a T1",
        "1 fail a 1 => no_response b ended, end T error"}},
    {"a send goes to no second site after its result_timeout", {
        "0 up a b",
        "0 send T a b result_timeout=10 => assign a T1",
        "11 tick => withdraw a T1, no_response a timeout, no_response b timeout, end T timeout"}},
    {"a send goes to no second site after losing the first", {
        "0 up a b",
        "0 send T a b any site_timeout=10 => assign a T1",
        "1 down a",
        "11 tick => withdraw a T1, no_response a lost, no_response b ended, end T site_lost"}},
    {"a send skips a target that is lost before it is chosen", {
        "0 up b",
        "0 send T a b site_timeout=10 stop_on_error",
        "10 tick => no_response a lost, assign b T1"}},
    {"a send that has its site ignores the loss of other targets", {
        "0 up a",
        "0 send T a b any site_timeout=10 => assign a T1",
        "99 respond a 1 => no_response b ended, end T ok"}},
    {"a send with every target lost ends as site_lost", {
        "0 send T a b any site_timeout=10",
        "10 tick => no_response a lost, no_response b lost, end T site_lost"}},
    {"two sends share two sites", {
        "0 send T a b any",
        "0 send U a b any",
        "1 up b => assign b T1",
        "2 up a => assign a U2"}},
    {"a site that becomes ready joins the end of a dynamic relay, once", {
        "0 up a",
        "0 relay T a b dynamic => assign a T1",
        "1 up c",
        "2 up c",
        "3 respond a 1",
        "4 up b => assign b T2",
        "5 respond b 2 => assign c T3",
        "6 respond c 3 => end T ok"}},
    {"sites that are ready join at the opening, and busy ones when they are free", {
        "0 up a b c",
        "0 send S a => assign a S1",
        "0 relay T c dynamic => assign c T2",
        "1 respond a 1 => end S ok",
        "2 respond c 2 => assign b T3",
        "3 respond b 3 => assign a T4",
        "4 respond a 4 => end T ok"}},
    {"without dynamic targets no site joins", {
        "0 up a b",
        "0 relay T a => assign a T1",
        "1 up c",
        "2 respond a 1 => end T ok"}},
    {"an empty dynamic list waits for its first site", {
        "0 relay T dynamic",
        "0 send U dynamic any",
        "500 up c => assign c T1",
        "501 up b => assign b U2",
        "502 up a",
        "503 respond b 2 => no_response c ended, end U ok",
        "504 respond c 1 => assign b T3"}},
    {"an empty dynamic list times out", {
        "0 relay T dynamic assignment_timeout=10",
        "10 tick => end T timeout"}},
    {"a new site takes the window index after the last target", {
        "0 relay T a dynamic assignment_timeout=10",
        "15 up b => no_response a skipped, assign b T1",
        "16 respond b 1 => end T ok"}},
    {"a new site joins a relay in any order", {
        "0 up a",
        "0 relay T a b any dynamic => assign a T1",
        "1 up c",
        "2 respond a 1 => assign c T2"}},
};
/* clang-format on */

int main(void)
{
    return run_scenarios("send", scenarios, FEDMQ_COUNT(scenarios));
}
