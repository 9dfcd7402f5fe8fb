#include "tests/simulation/oracle.h"

#include <assert.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

enum { MAX_UPDATES = 4096, PREFIX_VALUE_COUNT = 8 };

static struct {
    sim_model_t *initial, *newest;
    sim_update_t *updates[MAX_UPDATES];
    size_t update_count, run_count;
} oracle;

/* From 1 to 1024. In a lossless run it is at most 127, which bf16 and fp16 represent exactly, and
 * every block of 256 values contains 127, so that the scale of int8 is 1. */
static float get_update_value(const sim_update_t *update, size_t index)
{
    uint32_t hash = update->start + (uint32_t)index * update->stride;
    hash *= hash;
    if (sim_plan.is_lossless)
        return index % 256 == 0 ? 127 : (float)(int)(hash >> 25);
    return (float)(int)((hash >> 22) + 1);
}

double sim_update_get_delta(const sim_update_t *self, size_t index)
{
    return (double)get_update_value(self, index) - (self->is_diff ? 0 : self->base->values[index]);
}

static void fill_values(const sim_update_t *update, float *values)
{
    for (size_t i = 0; i < sim_plan.value_count; i++)
        values[i] = get_update_value(update, i);
}

static sim_model_t *create_model(void)
{
    sim_model_t *self = sim_alloc(sizeof *self);
    self->values = sim_alloc(sim_plan.value_count * sizeof *self->values);
    self->previous = oracle.newest;
    return oracle.newest = self;
}

void sim_oracle_init(void)
{
    oracle.newest = nullptr;
    oracle.update_count = oracle.run_count = 0;
    oracle.initial = create_model();
    oracle.initial->is_published = true;
    fill_values(&(sim_update_t){.stride = (uint32_t)sim_random()}, oracle.initial->values);
}

fedmq_params_t *sim_oracle_create_initial_params(void)
{
    uint64_t count = sim_plan.value_count;
    return fedmq_params_new(&(fedmq_tensor_t){"w", FEDMQ_F32, 1, &count, oracle.initial->values}, 1,
                            &(fedmq_error_t){});
}

size_t sim_oracle_begin_run(void)
{
    return ++oracle.run_count;
}

/* Without privacy the sums are exact in a double, so nothing is rounded before the division. With
 * it, the clip factor replaces the weight, and the divisor is the number of sites. */
static void compute_mean(sim_update_t *const *updates, size_t count, float *means,
                         size_t value_count)
{
    double weights[SIM_MAX_SITES], divisor = 0, replaced_weight = 0;
    for (size_t u = 0; u < count; u++) {
        weights[u] = sim_plan.is_private ? updates[u]->clip_factor : updates[u]->weight;
        divisor += weights[u];
        replaced_weight += updates[u]->is_diff ? 0 : weights[u];
    }
    if (sim_plan.is_private)
        divisor = (double)sim_plan.site_count;
    const float *base = updates[0]->base->values;
    for (size_t i = 0; i < value_count; i++) {
        double sum = (divisor - replaced_weight) * base[i];
        for (size_t u = 0; u < count; u++)
            sum += weights[u] * get_update_value(updates[u], i);
        means[i] = (float)(sum / divisor);
    }
}

static bool are_equal(const void *left, const void *right, size_t value_count)
{
    return memcmp(left, right, value_count * sizeof(float)) == 0;
}

static sim_model_t *find_model(const float *values)
{
    sim_model_t *model = oracle.newest;
    while (model && !are_equal(model->values, values, sim_plan.value_count))
        model = model->previous;
    return model;
}

/* Compares the first `value_count` values, and leaves their exact means in `expected`. */
static bool is_mean(sim_update_t *const *updates, size_t count, const float *values,
                    float *expected, size_t value_count)
{
    compute_mean(updates, count, expected, value_count);
    if (!sim_plan.is_private && (!sim_plan.codec || sim_plan.is_lossless))
        return are_equal(values, expected, value_count);
    for (size_t i = 0; i < value_count; i++) {
        double bound = sim_plan.is_private ? sim_privacy_get_error_bound()
                                           : sim_compression_get_error_bound(updates, count, i);
        if (!(fabs((double)values[i] - expected[i]) <= bound))
            return false;
    }
    return true;
}

static sim_model_t *add_mean(sim_update_t *const *updates, size_t count, const float *values,
                             const float *expected)
{
    sim_model_t *model = create_model();
    memcpy(model->values, values, sim_plan.value_count * sizeof *values);
    model->depth = updates[0]->base->depth + 1;
    for (; model->update_count < count; model->update_count++)
        model->updates[model->update_count] = updates[model->update_count];
    if (sim_plan.is_private)
        sim_privacy_check_release(model, expected);
    if (sim_plan.codec)
        sim_compression_count_model(are_equal(values, expected, sim_plan.value_count));
    if (sim_plan.leaf_count)
        sim_count_event(SIM_TIERED_MEAN);
    return model;
}

sim_model_t *sim_oracle_match_mean(sim_update_t *const *updates, size_t count, const float *values)
{
    if (!is_mean(updates, count, values, (float[PREFIX_VALUE_COUNT]){}, PREFIX_VALUE_COUNT))
        return nullptr;
    float *expected = fedmq_alloc(sim_plan.value_count, sizeof *expected);
    sim_model_t *model = nullptr;
    if (is_mean(updates, count, values, expected, sim_plan.value_count) &&
        !(model = find_model(values)))
        model = add_mean(updates, count, values, expected);
    free(expected);
    return model;
}

void sim_oracle_publish_model(const fedmq_params_t *params)
{
    sim_model_t *model = create_model();
    memcpy(model->values, fedmq_params_data(params), fedmq_params_bytes(params));
    model->is_published = true;
}

const float *sim_get_values(const fedmq_params_t *params)
{
    SIM_CHECK(fedmq_params_bytes(params) == sim_plan.value_count * sizeof(float),
              "a model has %zu bytes for %zu values", (size_t)fedmq_params_bytes(params),
              sim_plan.value_count);
    return fedmq_params_data(params);
}

/* Tries every way to extend the `count` chosen updates to `total_count` with later sites'. */
static sim_model_t *search_updates(const float *values, sim_update_t **chosen, size_t count,
                                   size_t total_count)
{
    if (count == total_count)
        return sim_oracle_match_mean(chosen, count, values);
    assert(count < SIM_MAX_SITES);
    for (size_t i = oracle.update_count; i-- > 0;) {
        sim_update_t *update = oracle.updates[i];
        if (count > 0 &&
            (update->site <= chosen[count - 1]->site || update->base != chosen[0]->base ||
             strcmp(update->task, chosen[0]->task) != 0))
            continue;
        chosen[count] = update;
        sim_model_t *model = search_updates(values, chosen, count + 1, total_count);
        if (model)
            return model;
    }
    return nullptr;
}

/* Larger sets come first, since a subset of the updates can also be within a codec's bound. */
sim_model_t *sim_oracle_find_expected_model(const fedmq_params_t *params)
{
    const float *values = sim_get_values(params);
    sim_model_t *model = find_model(values);
    for (size_t count = sim_plan.site_count; !model && count > 0; count--)
        model = search_updates(values, (sim_update_t *[SIM_MAX_SITES]){}, 0, count);
    SIM_CHECK(model, "a model is not the mean of any updates");
    return model;
}

sim_update_t *sim_oracle_create_update(size_t site, fedmq_task_t *task, bool is_diff)
{
    SIM_CHECK(oracle.update_count < MAX_UPDATES, "no progress: update_count reached MAX_UPDATES");
    sim_update_t *self = sim_alloc(sizeof *self);
    self->number = oracle.update_count;
    self->site = site;
    self->process = sim_get_current_process();
    snprintf(self->task, sizeof self->task, "%s", task->name);
    self->round = task->round;
    self->base = sim_oracle_find_expected_model(task->params);
    self->start = (uint32_t)sim_random();
    self->stride = (uint32_t)sim_random();
    self->weight = (double)sim_random_range(1, 8);
    self->is_diff = is_diff;
    if (sim_plan.is_private)
        self->clip_factor = sim_privacy_get_clip_factor(self);
    if (sim_plan.codec)
        sim_compression_add_update(self);
    fill_values(self, fedmq_params_data(task->params));
    return oracle.updates[oracle.update_count++] = self;
}

sim_update_t *sim_oracle_find_metric_update(const fedmq_metric_t *metric)
{
    double number = metric->value;
    sim_update_t *update = number >= 0 && number < (double)oracle.update_count
                               ? oracle.updates[(size_t)number]
                               : nullptr;
    SIM_CHECK(update && (double)update->number == number &&
                  strcmp(metric->name, sim_site_names[update->site]) == 0,
              "no site sent the metric %s=%g", metric->name, number);
    return update;
}

sim_update_t *sim_oracle_find_result_update(const fedmq_result_t *result)
{
    SIM_CHECK(result->metric_count == 1, "the result of %s does not have exactly one metric",
              result->site);
    sim_update_t *update = sim_oracle_find_metric_update(result->metrics);
    SIM_CHECK(strcmp(result->site, sim_site_names[update->site]) == 0 &&
                  result->weight == update->weight,
              "the result for update %zu has the wrong site or weight", update->number);
    return update;
}

/* After a controller restart a task runs again, and may have another outcome. */
void sim_oracle_check_updates(void)
{
    for (size_t i = 0; oracle.run_count == 1 && i < oracle.update_count; i++) {
        const sim_update_t *update = oracle.updates[i];
        SIM_CHECK(!update->has_rejection_ack || !update->counted_in_run,
                  "update %zu counted, but its site got FEDMQ_REFUSED", i);
        for (size_t j = 0; j < i; j++) {
            const sim_update_t *earlier = oracle.updates[j];
            SIM_CHECK(earlier->process != update->process || earlier->round != update->round ||
                          strcmp(earlier->task, update->task) != 0,
                      "updates %zu and %zu: one process trained twice for one task", j, i);
        }
    }
}
