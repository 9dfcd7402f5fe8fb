/* Runs with compressed uploads, and the error bounds that docs/algorithms.md states. */
#include "common/transfer/chunk.h"
#include "tests/simulation/oracle.h"

#include <math.h>
#include <stdio.h>

static const struct {
    const char *name;
    size_t compression_ratio;
    /* A delta's error, as fractions of itself and of the largest delta. With int8 an upload has its
     * own error and the previous one's residual r, and r <= (max_delta + r) / 254. */
    double relative_error, block_error;
    sim_event_t event;
} codecs[] = {
    [SIM_BF16] = {"bf16", 2, 0x1p-8, 0, SIM_BF16_MEAN},
    [SIM_FP16] = {"fp16", 2, 0x1p-11, 0x1p-25, SIM_FP16_MEAN},
    [SIM_INT8] = {"int8", 4, 0, 2.0 / 253, SIM_INT8_MEAN},
};

/* The delta, the decoded value and both means are each rounded to float32. */
constexpr double FLOAT_ERROR = 4 * 0x1p-24;

static double max_delta; /* of the run's updates */

void sim_compression_choose_plan(void)
{
    sim_plan.codec = sim_random_range(SIM_BF16, SIM_INT8);
    sim_plan.is_lossless = sim_random_one_in(2);
    snprintf(sim_plan.rules, sizeof sim_plan.rules, "{\"compression\": \"%s\"}",
             codecs[sim_plan.codec].name);
    max_delta = 0;
    /* If the model needs chunks, so does the compressed upload. */
    size_t tile_values = FEDMQ_TILE_BYTES / sizeof(float);
    if (sim_plan.value_count > tile_values)
        sim_plan.value_count += (codecs[sim_plan.codec].compression_ratio - 1) * tile_values;
}

void sim_compression_add_update(const sim_update_t *update)
{
    for (size_t i = 0; !sim_plan.is_lossless && i < sim_plan.value_count; i++) {
        double magnitude = fabs(sim_update_get_delta(update, i));
        max_delta = FEDMQ_MAX(max_delta, magnitude);
    }
}

double sim_compression_get_error_bound(sim_update_t *const *updates, size_t count, size_t index)
{
    double weighted_sum = 0, total_weight = 0;
    for (size_t u = 0; u < count; u++) {
        weighted_sum += updates[u]->weight * fabs(sim_update_get_delta(updates[u], index));
        total_weight += updates[u]->weight;
    }
    double mean_magnitude = weighted_sum / total_weight;
    return codecs[sim_plan.codec].relative_error * mean_magnitude +
           codecs[sim_plan.codec].block_error * max_delta +
           FLOAT_ERROR * (mean_magnitude + fabsf(updates[0]->base->values[index]));
}

/* Only a rounding error proves that the uploads were compressed. */
void sim_compression_count_model(bool is_exact)
{
    if (sim_plan.is_lossless)
        sim_count_event(SIM_LOSSLESS_MEAN);
    else if (!is_exact)
        sim_count_event(codecs[sim_plan.codec].event);
}
