#include "broker/secure/graph.h"

#include "common/alloc.h"

#include <math.h>

/* The paper's γ, δ, 2^-σ and 2^-η. */
constexpr double COLLUDING = 0.1;
constexpr double DROPPING = 1.0 / 3;
constexpr double MAX_LEAK_PROBABILITY = 0x1p-40;
constexpr double MAX_FAILURE_PROBABILITY = 0x1p-30;

static double log_factorial(size_t n)
{
    return lgamma_r((double)n + 1, &(int){});
}

static double log_choose(size_t n, size_t k)
{
    return log_factorial(n) - log_factorial(k) - log_factorial(n - k);
}

/* The probability that exactly `hits` of the `neighbours` are among `marked` of the `others`. */
static double get_probability(size_t hits, size_t neighbours, size_t marked, size_t others)
{
    if (hits > marked || neighbours - hits > others - marked)
        return 0;
    return exp(log_choose(marked, hits) + log_choose(others - marked, neighbours - hits) -
               log_choose(others, neighbours));
}

/* The lowest threshold that keeps an update private: no group has that many colluders, and no run
 * of colluders and dropouts disconnects the ring. 0 if there is none. */
static size_t find_private_threshold(size_t site_count, size_t neighbours)
{
    size_t colluders = (size_t)(COLLUDING * (double)site_count);
    double probability = pow(COLLUDING + DROPPING, (double)neighbours / 2);
    for (size_t share_threshold = neighbours; share_threshold > 0; share_threshold--) {
        probability += get_probability(share_threshold, neighbours, colluders, site_count - 1);
        if (probability * (double)site_count >= MAX_LEAK_PROBABILITY)
            return share_threshold < neighbours ? share_threshold + 1 : 0;
    }
    return 0;
}

static bool is_recoverable(size_t site_count, size_t neighbours, size_t share_threshold)
{
    size_t survivors = (size_t)((1 - DROPPING) * (double)site_count);
    double probability = 0;
    for (size_t hits = 0; hits <= share_threshold; hits++)
        probability += get_probability(hits, neighbours, survivors, site_count - 1);
    return probability * (double)site_count < MAX_FAILURE_PROBABILITY;
}

fedmq_graph_t fedmq_graph_plan(size_t site_count, size_t threshold, size_t min_neighbours)
{
    for (size_t count = FEDMQ_MAX(min_neighbours + min_neighbours % 2, 2);
         site_count > FEDMQ_MAX_COMPLETE_SITES && count + 1 < site_count; count += 2) {
        size_t share_threshold = find_private_threshold(site_count, count);
        if (share_threshold > 0 && is_recoverable(site_count, count, share_threshold))
            return (fedmq_graph_t){site_count, count + 1, share_threshold};
    }
    return (fedmq_graph_t){site_count, site_count, threshold};
}
