/* Reads and compares evaluations. */
#include "broker/controllers/best_model.h"

#include <math.h>

/* Frees `cause`. Returns false. */
static bool log_rejection(const fedmq_job_run_t *run, const json_t *evaluation, char *cause)
{
    fedmq_run_log(
        run, FEDMQ_LOG_WARNING, "round %lld: the evaluation of \"%s\" counts as no improvement: %s",
        json_integer_value(json_object_get(evaluation, "round")), run->settings->metric, cause);
    free(cause);
    return false;
}

static const double *find_metric(const fedmq_metric_t *metrics, size_t count, const char *name)
{
    for (size_t i = 0; i < count; i++)
        if (strcmp(metrics[i].name, name) == 0)
            return &metrics[i].value;
    return nullptr;
}

static bool is_secure(const fedmq_job_run_t *run)
{
    return run->settings->rules.secure.threshold > 0;
}

bool fedmq_is_metric_unknown(const fedmq_job_run_t *run, const fedmq_outcome_t *outcome)
{
    for (size_t i = 0; i < outcome->result_count; i++)
        if (find_metric(outcome->results[i].metrics, outcome->results[i].metric_count,
                        run->settings->metric))
            return false;
    return !is_secure(run) && outcome->missing_count == 0;
}

static bool add_result(const fedmq_job_run_t *run, json_t *self, const fedmq_result_t *result)
{
    json_t *sites = json_object_get(self, "sites"), *dropped = json_object_get(self, "dropped");
    const double *value = find_metric(result->metrics, result->metric_count, run->settings->metric);
    if (result->error || result->late)
        json_object_set_new(dropped, result->site, json_string("failed"));
    else if (is_secure(run))
        json_object_set_new(sites, result->site, json_pack("[ii]", 0, 0));
    else if (result->weight == 0)
        return true;
    else if (!value)
        json_object_set_new(dropped, result->site, json_string("omitted the metric"));
    else if (isfinite(*value))
        json_object_set_new(sites, result->site, json_pack("[ff]", result->weight, *value));
    else
        return log_rejection(run, self, fedmq_format("site %s reported %g", result->site, *value));
    return true;
}

json_t *fedmq_evaluation_read(const fedmq_job_run_t *run, const fedmq_outcome_t *outcome,
                              uint64_t round)
{
    json_auto_t *self = json_pack("{sI s{} s{}}", "round", (json_int_t)round, "sites", "dropped");
    bool is_valid = true;
    for (size_t i = 0; i < outcome->result_count; i++)
        is_valid &= add_result(run, self, &outcome->results[i]);
    for (size_t i = 0; i < outcome->missing_count; i++)
        json_object_set_new(json_object_get(self, "dropped"), outcome->missing[i],
                            json_string("did not answer"));
    const double *mean =
        find_metric(outcome->metrics, outcome->metric_count, run->settings->metric);
    bool has_mean = mean && isfinite(*mean) && json_object_size(json_object_get(self, "sites")) > 0;
    if (is_valid && has_mean) {
        json_object_set_new(self, "value", json_real(*mean));
        return json_incref(self);
    }
    const char *cause = is_secure(run) ? "a site has no finite value, or all weights are 0"
                                       : "no site with a weight above 0 sent it";
    if (is_valid)
        log_rejection(run, self, fedmq_strdup(cause));
    return nullptr;
}

/* ---- Comparison ------------------------------------------------------------------------------ */

/* Logs each site that is dropped from `candidate` and was not from `best`. */
static bool check_dropped_sites(const fedmq_job_run_t *run, json_t *candidate, json_t *best)
{
    bool is_complete = true;
    const char *site;
    json_t *cause;
    json_object_foreach (json_object_get(candidate, "dropped"), site, cause)
        if (!json_object_get(json_object_get(best, "dropped"), site))
            is_complete = log_rejection(run, candidate,
                                        fedmq_format("site %s %s", site, json_string_value(cause)));
    return is_complete;
}

/* True if a site that was dropped from `best` has evaluated `candidate`. A LEAF/SITE has no result
 * of its own, and counts as recovered unless it is dropped again. */
static bool has_recovered_site(json_t *candidate, json_t *best)
{
    const char *site;
    json_t *cause;
    json_object_foreach (json_object_get(best, "dropped"), site, cause)
        if (strchr(site, '/')
                ? !json_object_get(json_object_get(candidate, "dropped"), site)
                : json_object_get(json_object_get(candidate, "sites"), site) != nullptr)
            return true;
    return false;
}

static double get_number(const json_t *pair, size_t index)
{
    return json_number_value(json_array_get(pair, index));
}

/* The mean of `candidate` minus that of `best`, over their common sites. NaN unless those sites
 * have more than half of the weight of `best`. */
static double subtract_site_means(const fedmq_job_run_t *run, json_t *candidate, json_t *best)
{
    long double new_sum = 0, new_weight = 0, old_sum = 0, old_weight = 0, total_old_weight = 0;
    const char *site;
    json_t *old;
    json_object_foreach (json_object_get(best, "sites"), site, old) {
        const json_t *new = json_object_get(json_object_get(candidate, "sites"), site);
        total_old_weight += get_number(old, 0);
        /* A leaf whose weight has changed represents different sites. */
        if (!new || (run->has_leaves && get_number(new, 0) != get_number(old, 0)))
            continue;
        new_weight += get_number(new, 0);
        new_sum += (long double)get_number(new, 0) * get_number(new, 1);
        old_weight += get_number(old, 0);
        old_sum += (long double)get_number(old, 0) * get_number(old, 1);
    }
    return 2 * old_weight > total_old_weight
               ? (double)(new_sum / new_weight) - (double)(old_sum / old_weight)
               : NAN;
}

static double subtract_means(const fedmq_job_run_t *run, json_t *candidate, json_t *best)
{
    const json_t *best_sites = json_object_get(best, "sites");
    if (best_sites && !is_secure(run))
        return subtract_site_means(run, candidate, best);
    if (best_sites && !json_equal(best_sites, json_object_get(candidate, "sites")))
        return NAN;
    return json_number_value(json_object_get(candidate, "value")) -
           json_number_value(json_object_get(best, "value"));
}

static char *describe_site_change(json_t *candidate, json_t *best)
{
    const char *site, *changed_site = "*";
    json_t *old;
    json_object_foreach (json_object_get(best, "sites"), site, old) {
        const json_t *new = json_object_get(json_object_get(candidate, "sites"), site);
        if (!new || get_number(new, 0) != get_number(old, 0))
            changed_site = site;
    }
    return fedmq_format("its sites differ from those that evaluated round %lld, as in site %s",
                        json_integer_value(json_object_get(best, "round")), changed_site);
}

static void log_provisional_best(const fedmq_job_run_t *run, json_t *candidate)
{
    const char *site;
    json_t *cause;
    json_object_foreach (json_object_get(candidate, "dropped"), site, cause)
        fedmq_run_log(run, FEDMQ_LOG_WARNING,
                      "round %lld: site %s %s, so the model is the best by \"%s\" only until "
                      "that site evaluates one",
                      json_integer_value(json_object_get(candidate, "round")), site,
                      json_string_value(cause), run->settings->metric);
}

bool fedmq_evaluation_is_better(const fedmq_job_run_t *run, json_t *candidate, json_t *best)
{
    if (best && !check_dropped_sites(run, candidate, best))
        return false;
    if (!best || has_recovered_site(candidate, best)) {
        log_provisional_best(run, candidate);
        return true;
    }
    double difference = subtract_means(run, candidate, best);
    if (isnan(difference))
        return log_rejection(run, candidate, describe_site_change(candidate, best));
    return (run->settings->maximize ? difference : -difference) > run->settings->min_delta;
}
