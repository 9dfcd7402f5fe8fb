/* SCAFFOLD's server step (Karimireddy et al. 2020): x += η·mean(Δx), and c += ΣΔc / N. */
#include "broker/rules/aggregator.h"

static double get_divisor(const fedmq_aggregation_rule_t *self, fedmq_tensor_role_t role,
                          double weight)
{
    if (role == FEDMQ_CONTROL)
        return (double)self->sites;
    return role == FEDMQ_BUFFER ? weight : weight / self->learning_rate;
}

const fedmq_aggregation_rule_t fedmq_aggregator_scaffold = {
    .descriptor.name = "scaffold",
    .descriptor.features =
        FEDMQ_FEATURE_AGGREGATOR | FEDMQ_FEATURE_DELTA_AGGREGATOR | FEDMQ_FEATURE_SCAFFOLD,
    .descriptor.keys = {{FEDMQ_RULE_KEY("learning_rate", learning_rate, NUMBER), .min = 1e-30,
                         .max = 1e30},
                        {FEDMQ_RULE_KEY("sites", sites, COUNT), .min = 1}},
    .learning_rate = 1,
    .get_divisor = get_divisor,
};
