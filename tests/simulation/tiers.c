/* Runs with a root and one or two leaves. Each site connects to one of those brokers. */
#include "tests/simulation/oracle.h"

#include <stdio.h>
#include <string.h>

const sim_broker_t sim_brokers[] = {
    {"broker", ".", FEDMQ_DEFAULT_PORT},
    {"west", "west", FEDMQ_DEFAULT_PORT + 100},
    {"east", "east", FEDMQ_DEFAULT_PORT + 200},
};

/* Each leaf has at least one site. */
void sim_tiers_choose_plan(void)
{
    sim_plan.leaf_count = sim_random_range(1, FEDMQ_MIN(sim_plan.site_count, SIM_MAX_LEAVES));
    for (size_t site = 0; site < sim_plan.site_count; site++)
        sim_plan.site_brokers[site] =
            site < sim_plan.leaf_count ? site + 1 : sim_random_range(SIM_ROOT, sim_plan.leaf_count);
}

size_t sim_tiers_list_targets(const char *names[static SIM_MAX_SITES])
{
    size_t count = 0;
    for (size_t leaf = 1; leaf <= sim_plan.leaf_count; leaf++)
        names[count++] = sim_brokers[leaf].name;
    for (size_t site = 0; site < sim_plan.site_count; site++)
        if (sim_plan.site_brokers[site] == SIM_ROOT)
            names[count++] = sim_site_names[site];
    return count;
}

/* The name under which the root accounts for the site: its leaf's, or its own. */
static const char *get_target_name(size_t site)
{
    size_t broker = sim_plan.site_brokers[site];
    return broker == SIM_ROOT ? sim_site_names[site] : sim_brokers[broker].name;
}

static void check_not_missing(const fedmq_outcome_t *outcome, const sim_update_t *update)
{
    fedmq_name_t name;
    snprintf(name, sizeof name, "%s/%s", get_target_name(update->site),
             sim_site_names[update->site]);
    for (size_t i = 0; i < outcome->missing_count; i++)
        SIM_CHECK(strcmp(outcome->missing[i], name) != 0,
                  "update %zu counted, and %s is reported as missing", update->number, name);
}

/* Each metric has one sender, so its mean at the root still identifies an update. */
size_t sim_tiers_list_updates(const fedmq_outcome_t *outcome,
                              sim_update_t *updates[static SIM_MAX_SITES])
{
    size_t count = outcome->metric_count, attributed_count = 0;
    SIM_CHECK(count <= sim_plan.site_count, "an outcome has more metrics than there are sites");
    for (size_t u = 0; u < count; u++) {
        updates[u] = sim_oracle_find_metric_update(&outcome->metrics[u]);
        check_not_missing(outcome, updates[u]);
    }
    for (size_t i = 0; i < outcome->result_count; i++) {
        const fedmq_result_t *result = &outcome->results[i];
        if (result->error || result->late)
            continue;
        double expected_weight = 0;
        for (size_t u = 0; u < count; u++) {
            if (strcmp(get_target_name(updates[u]->site), result->site) != 0)
                continue;
            expected_weight += updates[u]->weight;
            attributed_count++;
        }
        SIM_CHECK(result->weight == expected_weight, "the result of %s has weight %g, expected %g",
                  result->site, result->weight, expected_weight);
    }
    SIM_CHECK(attributed_count == count, "an outcome has the metric of a rejected result");
    for (size_t i = 0; i < outcome->missing_count; i++)
        if (strchr(outcome->missing[i], '/'))
            sim_count_event(SIM_TIERED_DROPOUT);
    return count;
}
