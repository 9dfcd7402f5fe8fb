/* Runs with differential privacy. noise_multiplier is 1 / clip_norm, so the noise on a sum has a
 * standard deviation of 1, and a wrong or missing update exceeds the noise. */
#include "tests/simulation/oracle.h"

#include <math.h>
#include <stdio.h>

/* Correct noise exceeds this many standard deviations with a probability below 1e-12. */
constexpr double MAX_DEVIATIONS = 8;
constexpr double MIN_NOISE_NORM = 0.05;

/* At a Rényi order α, epsilon is α·rho and a small term. For a rho as large as here, the lowest of
 * the standard orders gives the minimum. */
constexpr double MIN_RENYI_ORDER = 1.1;

static struct {
    double clip_norm, rho_per_model;
    size_t max_model_count; /* that max_epsilon allows */
    size_t released_count, max_round;
} privacy;

void sim_privacy_choose_plan(void)
{
    sim_plan.is_private = true;
    /* Some deltas have a larger norm, and some a smaller one. */
    privacy.clip_norm = round(500 * sqrt((double)sim_plan.value_count));
    privacy.rho_per_model = privacy.clip_norm * privacy.clip_norm / 2;
    privacy.max_model_count = sim_random_range(sim_plan.rounds - 1, sim_plan.rounds + 2);
    privacy.released_count = privacy.max_round = 0;
    snprintf(sim_plan.rules, sizeof sim_plan.rules,
             "{\"privacy\": {\"clip_norm\": %.17g, \"noise_multiplier\": %.17g, "
             "\"max_epsilon\": %.17g}}",
             privacy.clip_norm, 1 / privacy.clip_norm,
             MIN_RENYI_ORDER * privacy.rho_per_model * ((double)privacy.max_model_count + 0.5));
}

double sim_privacy_get_clip_factor(const sim_update_t *update)
{
    double squared_norm = 0;
    for (size_t i = 0; i < sim_plan.value_count; i++) {
        double delta = sim_update_get_delta(update, i);
        squared_norm += delta * delta;
    }
    return fmin(1, privacy.clip_norm / sqrt(squared_norm));
}

double sim_privacy_get_error_bound(void)
{
    return MAX_DEVIATIONS / (double)sim_plan.site_count;
}

static size_t count_charged_models(const fedmq_job_record_t *record)
{
    double count = record->privacy.rho / privacy.rho_per_model;
    SIM_CHECK(fabs(count - round(count)) < 1e-9, "rho=%g is the cost of %g models",
              record->privacy.rho, count);
    return (size_t)round(count);
}

bool sim_privacy_is_budget_spent(void)
{
    return count_charged_models(sim_disk_get_record()) == privacy.max_model_count;
}

void sim_privacy_check_record(const fedmq_job_record_t *record)
{
    size_t previous_count = count_charged_models(sim_disk_get_record());
    size_t count = count_charged_models(record);
    SIM_CHECK(count >= previous_count, "the recorded privacy cost fell from %zu to %zu models",
              previous_count, count);
    SIM_CHECK(count <= privacy.max_model_count,
              "the privacy budget is exceeded: %zu models are charged, and max_epsilon allows %zu",
              count, privacy.max_model_count);
}

void sim_privacy_check_release(const sim_model_t *model, const float *expected)
{
    size_t charged_count = count_charged_models(sim_disk_get_record());
    privacy.released_count++;
    SIM_CHECK(privacy.released_count <= charged_count,
              "a private model left the broker before its cost was on disk: released_count=%zu, "
              "charged_count=%zu",
              privacy.released_count, charged_count);

    double squared_norm = 0;
    for (size_t i = 0; i < sim_plan.value_count; i++) {
        double noise = ((double)model->values[i] - expected[i]) * (double)sim_plan.site_count;
        squared_norm += noise * noise;
    }
    double norm = sqrt(squared_norm), expected_norm = sqrt((double)sim_plan.value_count);
    SIM_CHECK(norm > MIN_NOISE_NORM && fabs(norm - expected_norm) < MAX_DEVIATIONS,
              "the noise has norm %g, expected about %g", norm, expected_norm);

    sim_count_event(SIM_PRIVATE_MODEL);
    if (model->update_count < sim_plan.site_count)
        sim_count_event(SIM_PRIVATE_DROPOUT);
    if (model->depth <= privacy.max_round)
        sim_count_event(SIM_PRIVATE_REPEAT);
    privacy.max_round = FEDMQ_MAX(privacy.max_round, model->depth);
}

void sim_privacy_check_outcome(const fedmq_outcome_t *outcome, const sim_model_t *model)
{
    SIM_CHECK(outcome->metric_count == 0, "the outcome of a private task has metrics");
    unsigned accepted_sites = 0, summed_sites = 0;
    for (size_t i = 0; i < outcome->result_count; i++) {
        const fedmq_result_t *result = &outcome->results[i];
        SIM_CHECK(result->weight == 0 && result->metric_count == 0 && !result->model,
                  "the private result of %s has a weight, metrics or values", result->site);
        if (!result->error && !result->late)
            accepted_sites |= 1U << sim_get_site_index(result->site);
    }
    for (size_t i = 0; model && i < model->update_count; i++)
        summed_sites |= 1U << model->updates[i]->site;
    SIM_CHECK(!model || summed_sites == accepted_sites,
              "a private model has summed_sites=%#x, and its outcome accepted_sites=%#x",
              summed_sites, accepted_sites);
}

void sim_privacy_finish(void)
{
    if (privacy.max_round < sim_plan.rounds)
        sim_count_event(SIM_BUDGET_SPENT);
}
