/* Krum (Blanchard et al. 2017) selects the update that is closest to its nearest neighbours. */
#include "broker/rules/aggregators/krum.h"

#include "common/alloc.h"

#include <math.h>

typedef struct {
    double value;
    size_t index;
} ranked_value_t;

/* A NaN, which only an overflow causes, sorts last. */
static int compare_ranked_values(const void *left, const void *right)
{
    const ranked_value_t *a = left, *b = right;
    double x = fmin(a->value, INFINITY), y = fmin(b->value, INFINITY);
    return x != y ? (x > y) - (x < y) : (a->index > b->index) - (a->index < b->index);
}

static double compute_score(const double *distances, size_t count, size_t index,
                            size_t neighbour_count, ranked_value_t *scratch)
{
    for (size_t other = 0; other < count; other++)
        if (other != index)
            scratch[other - (other > index)] =
                (ranked_value_t){distances[fedmq_get_pair_index(index, other)], other};
    qsort(scratch, count - 1, sizeof *scratch, compare_ranked_values);
    double score = 0;
    for (size_t i = 0; i < neighbour_count; i++)
        score += scratch[i].value;
    return score;
}

bool fedmq_krum_compute_weights(const fedmq_aggregation_rule_t *self, const double *distances,
                                size_t count, double *weights, fedmq_error_t *err)
{
    size_t byzantine = self->options[FEDMQ_KRUM_BYZANTINE].count;
    size_t keep = self->options[FEDMQ_KRUM_KEEP].count;
    if (byzantine == FEDMQ_KRUM_MAX_BYZANTINE) {
        byzantine = FEDMQ_MIN((FEDMQ_MAX(count, 3) - 3) / 2, count - FEDMQ_MIN(keep, count));
        keep = keep ? keep : count - 1; /* below 5 updates, `byzantine` is 0 and drops none */
    }
    if (count <= 2 * byzantine + 2)
        return fedmq_reject(err, "%s needs more than %zu updates, and has %zu",
                            self->descriptor.name, 2 * byzantine + 2, count);
    size_t honest_count = count - byzantine;
    FEDMQ_AUTO_FREE ranked_value_t *scores = fedmq_alloc(2 * count, sizeof *scores);
    for (size_t i = 0; i < count; i++)
        scores[i] = (ranked_value_t){
            compute_score(distances, count, i, honest_count - 2, scores + count), i};
    qsort(scores, count, sizeof *scores, compare_ranked_values);
    for (size_t i = 0; i < (keep ? FEDMQ_MIN(keep, honest_count) : honest_count); i++)
        weights[scores[i].index] = 1;
    return true;
}

bool fedmq_krum_validate(const fedmq_aggregation_rule_t *self, size_t site_count,
                         fedmq_error_t *err)
{
    size_t byzantine = self->options[FEDMQ_KRUM_BYZANTINE].count;
    size_t keep = self->options[FEDMQ_KRUM_KEEP].count;
    if (byzantine == FEDMQ_KRUM_MAX_BYZANTINE)
        byzantine = 0;
    return (site_count > 2 * byzantine + 2 && site_count >= keep + byzantine) ||
           fedmq_reject(
               err,
               "%s needs more than 2 * byzantine + 2 sites in a round, and at least keep + "
               "byzantine: site_count=%zu, byzantine=%zu, keep=%zu",
               self->descriptor.name, site_count, byzantine, keep);
}

const fedmq_aggregation_rule_t fedmq_aggregator_krum = {FEDMQ_KRUM_RULE("krum", 1)};
