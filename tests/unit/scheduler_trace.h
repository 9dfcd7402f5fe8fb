/* Runs scenarios against the scheduler, and compares its actions with the expected actions.
 *
 * Each line is "TIME EVENT => ACTIONS". Sites are lowercase letters and tasks are uppercase:
 *
 *     up a b | down a | leave a
 *     broadcast T a b timeout=100     likewise send and relay; see set_option
 *     respond a 1 | fail a 1          to assignment 1; reports "late" or "closed" unless open
 *     cancel T | abort T
 *     tick | late_tick
 *
 * Before each line but a late_tick, the scheduler ticks at every earlier deadline, so an action
 * that occurs earlier than expected fails the test. */
#pragma once

#include <stddef.h>

typedef struct {
    const char *name;
    const char *lines[16];
} scheduler_scenario_t;

/* Runs each scenario as a separate test, and returns the number of failures. */
int run_scenarios(const char *group, const scheduler_scenario_t *scenarios, size_t count);
