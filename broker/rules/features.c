#include "broker/rules/features.h"

#include "broker/rules/rules.h"

#define F(name) FEDMQ_FEATURE_##name

static const struct feature {
    fedmq_features_t flag;
    const char *name;
    const char *key; /* in a job file, if it differs from `name` */
} all_features[] = {
    {F(AGGREGATOR), .name = "an aggregator other than mean", .key = "aggregator"},
    {F(DELTA_AGGREGATOR), .name = "an aggregator that works on Δ", .key = "aggregator"},
    {F(SCAFFOLD), .name = "scaffold", .key = "aggregator"},
    {F(OPTIMIZER), .name = "optimizer"},
    {F(PRIVACY), .name = "privacy"},
    {F(SECURE_AGGREGATION), .name = "secure_aggregation"},
    {F(SECURE_RANGE), .name = "the range of secure_aggregation", .key = "secure_aggregation"},
    {F(COMPRESSION), .name = "compression"},
    {F(ERROR_FEEDBACK), .name = "compression with error feedback", .key = "compression"},
    {F(TIERS), .name = "tiers"},
    {F(SEND_OR_RELAY), .name = "a send or a relay"},
    {F(AGGREGATION), .name = "aggregate"},
    {F(METRICS_ONLY), .name = "metrics_only"},
    {F(EMPTY_MODEL), .name = "a mean without an initial model", .key = "model"},
    {F(REVIEW), .name = "a review of each result"},
    {F(REPRODUCIBLE), .name = "reproducible"},
    {F(MIN_RESPONSES), .name = "min_responses"},
    {F(APPLY), .name = "apply"},
    {F(FEDAVG), .name = "the fedavg workflow", .key = "workflow"},
    {F(FEDBUFF), .name = "fedbuff", .key = "workflow"},
    {F(CYCLIC), .name = "cyclic", .key = "workflow"},
    {F(COLLECTIVE), .name = "collective", .key = "workflow"},
    {F(EVALUATION), .name = "evaluation"},
    {F(SITES_PER_ROUND), .name = "sites_per_round"},
    {F(ORDER), .name = "order"},
    {F(SPARSE_CHECKPOINTS), .name = "a checkpoint_every other than 1", .key = "checkpoint_every"},
};

const fedmq_constraint_t fedmq_feature_constraints[] = {
    {F(AGGREGATION), FEDMQ_EXCLUDES, F(METRICS_ONLY) | F(SEND_OR_RELAY),
     "only the tensors that a broadcast returns can be averaged"},
    {F(AGGREGATOR) | F(PRIVACY), FEDMQ_REQUIRES, F(AGGREGATION),
     "the rule works on the updates of one broadcast"},
    {F(OPTIMIZER), FEDMQ_REQUIRES, F(AGGREGATION) | F(APPLY), "the step needs an aggregated Δ"},
    {F(SECURE_AGGREGATION), FEDMQ_REQUIRES, F(AGGREGATION) | F(METRICS_ONLY),
     "the broker can reveal only a sum"},
    {F(DELTA_AGGREGATOR) | F(OPTIMIZER) | F(PRIVACY) | F(SECURE_AGGREGATION), FEDMQ_EXCLUDES,
     F(EMPTY_MODEL), "the rule works on the differences from the model sent"},
    {F(SCAFFOLD), FEDMQ_EXCLUDES, F(FEDAVG),
     "the tasks need control variates; write workflow: scaffold"},
    {F(OPTIMIZER), FEDMQ_EXCLUDES, F(SCAFFOLD),
     "the control variates assume a plain step; set SCAFFOLD's learning_rate"},
    {F(PRIVACY), FEDMQ_EXCLUDES, F(AGGREGATOR),
     "the noise is calibrated for a sum of clipped updates"},
    {F(PRIVACY), FEDMQ_EXCLUDES, F(REPRODUCIBLE), "repeatable noise can be subtracted"},
    {F(PRIVACY), FEDMQ_EXCLUDES, F(REVIEW) | F(EVALUATION),
     "single updates and metrics have no noise; evaluate on data that needs no protection"},
    {F(SECURE_RANGE), FEDMQ_EXCLUDES, F(PRIVACY), "clip_norm is the range"},
    {F(SECURE_AGGREGATION), FEDMQ_EXCLUDES, F(AGGREGATOR) | F(SEND_OR_RELAY) | F(REVIEW),
     "the broker never sees a single site's update"},
    {F(SECURE_AGGREGATION), FEDMQ_EXCLUDES, F(COMPRESSION), "masked values are random"},
    {F(SECURE_AGGREGATION), FEDMQ_EXCLUDES, F(REPRODUCIBLE),
     "the rounding depends on which sites drop out"},
    {F(SPARSE_CHECKPOINTS), FEDMQ_EXCLUDES, F(SECURE_AGGREGATION),
     "repeating a lost round needs all of its sites again"},
    {F(ERROR_FEEDBACK), FEDMQ_EXCLUDES, F(REPRODUCIBLE),
     "a restart can lose the sites' int8 residuals; take bf16 or fp16"},
    {F(SITES_PER_ROUND), FEDMQ_EXCLUDES, F(ORDER), "order lists the sites of every round"},
    {F(AGGREGATOR) | F(PRIVACY) | F(SECURE_AGGREGATION) | F(EMPTY_MODEL) | F(REVIEW) | F(FEDBUFF),
     FEDMQ_EXCLUDES, F(TIERS), "a leaf sends only the sum of its sites' updates to the model sent"},
    {F(SEND_OR_RELAY) | F(REPRODUCIBLE) | F(MIN_RESPONSES) | F(CYCLIC) | F(COLLECTIVE),
     FEDMQ_EXCLUDES, F(TIERS), "the root cannot address or select the sites of a leaf"},
    {},
};

fedmq_features_t fedmq_rules_get_features(const fedmq_rules_t *rules)
{
    return rules->aggregator.descriptor.features | (rules->optimizer ? F(OPTIMIZER) : 0) |
           (fedmq_rules_are_private(rules) ? F(PRIVACY) : 0) |
           (rules->secure.threshold ? F(SECURE_AGGREGATION) : 0) |
           (rules->secure.range > 0 ? F(SECURE_RANGE) : 0) |
           (rules->compression ? F(COMPRESSION) : 0) |
           (rules->compression && rules->compression->has_error_feedback ? F(ERROR_FEEDBACK) : 0);
}

static const struct feature *find_lowest(fedmq_features_t features)
{
    const struct feature *feature = all_features;
    while (!(feature->flag & features))
        feature++;
    return feature;
}

const char *fedmq_features_get_name(fedmq_features_t features)
{
    return find_lowest(features)->name;
}

static const char *get_name_in_rules(fedmq_features_t features, const fedmq_rules_t *rules)
{
    return features & (F(AGGREGATOR) | F(DELTA_AGGREGATOR)) ? rules->aggregator.descriptor.name
                                                            : fedmq_features_get_name(features);
}

bool fedmq_features_check(fedmq_features_t features, const fedmq_rules_t *rules,
                          const char **invalid_key, fedmq_error_t *err)
{
    features |= fedmq_rules_get_features(rules);
    for (const fedmq_constraint_t *row = fedmq_feature_constraints; row->subjects; row++) {
        fedmq_features_t subjects = features & row->subjects, objects = features & row->objects;
        if (!subjects || (row->relation == FEDMQ_EXCLUDES) != (objects != 0))
            continue;
        const struct feature *subject = find_lowest(subjects);
        if (invalid_key)
            *invalid_key = subject->key ? subject->key : subject->name;
        if (objects)
            return fedmq_reject(err, "%s cannot be combined with %s: %s",
                                get_name_in_rules(subjects, rules),
                                get_name_in_rules(objects, rules), row->reason);
        fedmq_features_t alternative = row->objects & (row->objects - 1);
        return fedmq_reject(err, "%s requires %s%s%s: %s", get_name_in_rules(subjects, rules),
                            fedmq_features_get_name(row->objects), alternative ? " or " : "",
                            alternative ? fedmq_features_get_name(alternative) : "", row->reason);
    }
    return true;
}
