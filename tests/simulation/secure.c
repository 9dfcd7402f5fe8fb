/* Runs with secure aggregation. No result identifies an update here, so each update is a function
 * of its site and round, and a model is compared with the mean of its outcome's accepted sites. */
#include "tests/simulation/oracle.h"
#include "worker/secure/secure_policy.h"
#include "worker/secure/unmask_log.h"

#include <inttypes.h>
#include <math.h>
#include <sodium.h>
#include <string.h>

enum { MAX_ROUNDS = 8, RANGE = 64, MAX_WEIGHT = 8 };

static struct {
    fedmq_cohort_t cohorts[SIM_MAX_SITES][MAX_ROUNDS]; /* on the sites' disks */
    uint64_t summed_sites[MAX_ROUNDS];                 /* a bit for each site */
} secure;

void sim_secure_choose_plan(void)
{
    memset(&secure, 0, sizeof secure);
    size_t count = sim_plan.site_count;
    bool is_secure = !sim_plan.builtin && !sim_plan.is_private && !sim_plan.leaf_count &&
                     count > 1 && sim_random_one_in(3);
    sim_plan.sites_require_secure_aggregation = is_secure && sim_random_one_in(3);
    sim_plan.has_range = sim_random_one_in(2);
    sim_plan.threshold =
        is_secure ? sim_random_range(sim_plan.sites_require_secure_aggregation ? 2 * count / 3 + 1
                                                                               : count / 2 + 1,
                                     count)
                  : 0;
}

/* ---- The sites' files ------------------------------------------------------------------------ */

static void set_signing_key(fedmq_kit_t *kit)
{
    memset(kit->signing_key, kit->name[0], sizeof kit->signing_key);
}

SIM_FAKE(bool, fedmq_kit_load, const char *path, fedmq_kit_t *kit, fedmq_error_t *err)
{
    bool is_loaded = __real_fedmq_kit_load(path, kit, err);
    if (is_loaded && sim_plan.sites_require_secure_aggregation && kit->role == FEDMQ_ROLE_SITE)
        set_signing_key(kit);
    return is_loaded;
}

SIM_FAKE(bool, fedmq_secure_policy_load, fedmq_secure_policy_t *self, const char *kit,
         fedmq_error_t *err)
{
    for (size_t site = 0; site < sim_plan.site_count; site++) {
        fedmq_kit_t other = {.name = {sim_site_names[site][0]}};
        set_signing_key(&other);
        fedmq_secure_policy_t *peer = fedmq_secure_policy_new(&other);
        char hex[2 * FEDMQ_KEY_BYTES + 1];
        sodium_bin2hex(hex, sizeof hex, fedmq_secure_policy_get_public_key(peer), FEDMQ_KEY_BYTES);
        json_object_set_new(self->roster, other.name, json_string(hex));
        fedmq_secure_policy_destroy(&peer);
    }
    return true;
}

SIM_FAKE(bool, fedmq_unmask_log_read, fedmq_unmask_log_t record, fedmq_cohort_t *cohort,
         fedmq_error_t *err)
{
    *cohort = secure.cohorts[sim_get_site_index(sim_get_current_process()->name)][record.round];
    return true;
}

SIM_FAKE(bool, fedmq_unmask_log_write, fedmq_unmask_log_t record, const fedmq_cohort_t *cohort,
         fedmq_error_t *err)
{
    if (!sim_get_current_process()->has_crashed)
        secure.cohorts[sim_get_site_index(sim_get_current_process()->name)][record.round] = *cohort;
    if (sim_is_fault_due(4))
        sim_inject_process_fault();
    return true;
}

/* ---- Rounds ---------------------------------------------------------------------------------- */

static float get_delta(size_t site, uint64_t round, size_t index)
{
    return (float)((index + 3) * (7 * site + 11 * round + 1) % (2 * RANGE + 1)) - RANGE;
}

static double get_weight(size_t site, uint64_t round)
{
    return (double)((site + round) % MAX_WEIGHT + 1);
}

void sim_secure_send_update(size_t site, fedmq_task_t *task, bool has_nan)
{
    sim_oracle_find_expected_model(task->params);
    float *values = fedmq_params_data(task->params);
    for (size_t i = 0; i < sim_plan.value_count; i++)
        values[i] = has_nan ? NAN : get_delta(site, task->round, i);
    sim_sleep(sim_random_log_uniform(20 * SIM_MS));
    fedmq_reply_t reply = {.params = task->params,
                           .is_diff = true,
                           .weight = get_weight(site, task->round),
                           .metrics = &(fedmq_metric_t){"site", (double)site},
                           .metric_count = 1};
    fedmq_task_reply(task, &reply, &(fedmq_error_t){});
}

static void check_mean(const fedmq_outcome_t *outcome, const float *before, const float *after)
{
    uint64_t round = fedmq_model_round(outcome->model);
    double weights[SIM_MAX_SITES] = {}, total = 0, metric = 0;
    size_t count = 0;
    uint64_t sites = 0;
    for (const fedmq_result_t *result = outcome->results;
         result < outcome->results + outcome->result_count; result++) {
        size_t site = sim_get_site_index(result->site);
        SIM_CHECK(result->weight == 0 && result->metric_count == 0,
                  "a secure result has a weight or metrics");
        weights[site] = result->error || result->late ? 0 : get_weight(site, round);
        total += weights[site];
        metric += weights[site] * (double)site;
        count += weights[site] > 0;
        sites |= (uint64_t)(weights[site] > 0) << site;
    }
    SIM_CHECK(count >= sim_plan.threshold, "a sum of fewer sites than the threshold was unmasked");
    if (secure.summed_sites[round]) {
        SIM_CHECK(secure.summed_sites[round] == sites,
                  "round %" PRIu64 " was summed over two sets of sites", round);
        sim_count_event(SIM_SECURE_REPEAT);
    }
    secure.summed_sites[round] = sites;
    sim_count_event(count < sim_plan.site_count ? SIM_SECURE_DROPOUT : SIM_SECURE_SUM);
    SIM_CHECK(outcome->metric_count == 1 &&
                  fabs(outcome->metrics[0].value - metric / total) < 1e-12,
              "a metric is not the mean of the accepted sites");
    for (size_t i = 0; i < sim_plan.value_count; i++) {
        double sum = 0;
        for (size_t site = 0; site < sim_plan.site_count; site++)
            sum += weights[site] * get_delta(site, round, i);
        SIM_CHECK(fabs(after[i] - before[i] - sum / total) < 1e-3,
                  "a model is not the mean of the accepted updates");
    }
}

bool sim_secure_attempt_round(fedmq_controller_t *controller, fedmq_request_t request,
                              fedmq_model_t **model, fedmq_error_t *err)
{
    char *rules = fedmq_format("{\"secure_aggregation\": {\"threshold\": %zu, \"range\": %s}}",
                               sim_plan.threshold, sim_plan.has_range ? "64" : "null");
    request.rules = rules;
    request.aggregate = FEDMQ_AGGREGATE_MEAN;
    request.max_weight = MAX_WEIGHT;
    fedmq_outcome_t *outcome = fedmq_broadcast_model(controller, &request, err);
    free(rules);
    if (!outcome)
        return false;
    sim_trace("the secure round ends: %s", outcome->error ? outcome->error : "ok");
    SIM_CHECK(!outcome->error || !strstr(outcome->error, "cancel"), "%s", outcome->error);
    fedmq_params_t *before = outcome->model ? fedmq_model_params(*model, err) : nullptr;
    fedmq_params_t *after = before ? fedmq_model_params(outcome->model, err) : nullptr;
    bool ok = !outcome->model || after;
    if (after) {
        check_mean(outcome, fedmq_params_data(before), fedmq_params_data(after));
        sim_oracle_publish_model(after);
        fedmq_model_release(model);
        *model = fedmq_model_retain(outcome->model);
    }
    fedmq_params_release(&before);
    fedmq_params_release(&after);
    fedmq_outcome_destroy(&outcome);
    return ok;
}
