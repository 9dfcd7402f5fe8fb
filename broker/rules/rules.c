#include "broker/rules/rules.h"

#include "broker/rules/privacy.h"
#include "common/secure/shares.h"
#include "common/text.h"

#include <fnmatch.h>

/* The build lists the files of aggregators/ and optimizers/. */
#define AGGREGATOR(name) extern const fedmq_aggregation_rule_t fedmq_aggregator_##name;
#define OPTIMIZER(name) extern const fedmq_optimizer_t fedmq_optimizer_##name;
FEDMQ_AGGREGATORS
FEDMQ_OPTIMIZERS
#undef AGGREGATOR
#undef OPTIMIZER
#define AGGREGATOR(name) &fedmq_aggregator_##name,
#define OPTIMIZER(name) &fedmq_optimizer_##name,
static const void *const aggregators[] = {FEDMQ_AGGREGATORS};
static const void *const optimizers[] = {FEDMQ_OPTIMIZERS};

#define KEY(owner, field, type)                                                                    \
    .name = #field, .offset = offsetof(owner, field), .kind = FEDMQ_KIND_##type
#define POSITIVE .min = 1e-30, .max = 1e30

static const fedmq_key_t name_key = {.name = "name", .kind = FEDMQ_KIND_ANY};

static const char *get_name(const json_t *rule)
{
    return json_string_value(json_object_get(rule, "name"));
}

static bool read_keys(json_t *rule, const fedmq_key_t *keys, size_t count, void *target,
                      fedmq_error_t *err)
{
    fedmq_schema_t schema = {keys, count, .version = 1};
    return fedmq_schema_read(&schema, rule, target, &(const char *){}, err);
}

static bool read_aggregator(fedmq_rules_t *self, json_t *rule, fedmq_error_t *err)
{
    static const fedmq_registry_t registry = {"aggregator", aggregators, FEDMQ_COUNT(aggregators)};
    const fedmq_aggregation_rule_t *aggregator =
        fedmq_registry_find(&registry, get_name(rule), err);
    if (!aggregator)
        return false;
    self->aggregator = *aggregator;
    fedmq_schema_t shared = {&name_key, 1, .version = 1};
    return fedmq_descriptor_read_options(&aggregator->descriptor, &registry, &shared, rule,
                                         &self->aggregator, &(const char *){}, err);
}

static bool read_optimizer(fedmq_rules_t *self, json_t *rule, fedmq_error_t *err)
{
    static const fedmq_registry_t registry = {"optimizer", optimizers, FEDMQ_COUNT(optimizers)};
    self->optimizer = fedmq_registry_find(&registry, get_name(rule), err);
    if (!self->optimizer)
        return false;
    const fedmq_hyperparameter_t *options = self->optimizer->hyperparameters;
    fedmq_key_t keys[FEDMQ_MAX_HYPERPARAMETERS + 1];
    size_t i = 0;
    for (; i < FEDMQ_MAX_HYPERPARAMETERS && options[i].name; i++) {
        self->hyperparameters[i] = options[i].default_value;
        keys[i] = (fedmq_key_t){.name = options[i].name,
                                .offset = i * sizeof(double),
                                .kind = FEDMQ_KIND_NUMBER,
                                .min = options[i].min,
                                .max = options[i].max,
                                .is_required = isnan(options[i].default_value)};
    }
    keys[i] = name_key;
    return read_keys(rule, keys, i + 1, self->hyperparameters, err);
}

static bool read_privacy(fedmq_rules_t *self, json_t *rule, fedmq_error_t *err)
{
    static const fedmq_key_t keys[] = {
        {KEY(fedmq_privacy_t, clip_norm, NUMBER), POSITIVE, .is_required = true},
        {KEY(fedmq_privacy_t, noise_multiplier, NUMBER), POSITIVE, .is_required = true},
        {KEY(fedmq_privacy_t, delta, NUMBER), .min = 1e-30, .max = 0.5},
        {KEY(fedmq_privacy_t, max_epsilon, NUMBER), POSITIVE},
        {KEY(fedmq_privacy_t, sites, COUNT), .min = 1},
        {KEY(fedmq_privacy_t, frozen, TEXTS), .allows_empty = true},
        {KEY(fedmq_privacy_t, tied, TEXTS), .allows_empty = true},
    };
    fedmq_privacy_t *privacy = &self->privacy;
    privacy->delta = 1e-5;
    if (!read_keys(rule, keys, FEDMQ_COUNT(keys), privacy, err))
        return false;
    privacy->has_tied = json_object_get(rule, "tied") != nullptr;
    double epsilon =
        fedmq_compute_epsilon(fedmq_compute_rho(privacy->noise_multiplier), privacy->delta);
    return privacy->max_epsilon == 0 || epsilon <= privacy->max_epsilon ||
           fedmq_reject(err,
                        "a single round spends epsilon %.3g, which is more than max_epsilon; raise "
                        "max_epsilon or noise_multiplier",
                        epsilon);
}

static bool read_secure(fedmq_rules_t *self, json_t *rule, fedmq_error_t *err)
{
    static const fedmq_key_t keys[] = {
        {KEY(fedmq_secure_rule_t, threshold, COUNT), .min = 2, .max = FEDMQ_MAX_SITES,
         .is_required = true},
        {KEY(fedmq_secure_rule_t, range, NUMBER), POSITIVE},
        {KEY(fedmq_secure_rule_t, neighbours, COUNT), .min = 2, .max = FEDMQ_MAX_SHARES - 1},
    };
    if (!json_is_object(rule) || json_object_get(rule, "name"))
        return fedmq_reject(err, "threshold is missing, as in {threshold: 3}");
    return read_keys(rule, keys, FEDMQ_COUNT(keys), &self->secure, err);
}

static bool read_compression(fedmq_rules_t *self, json_t *rule, fedmq_error_t *err)
{
    return fedmq_find_codec(get_name(rule) ? get_name(rule) : "", &self->compression, err) &&
           read_keys(rule, &name_key, 1, self, err);
}

/* In the order of the first keys of fedmq_rules_read. */
static bool (*const readers[])(fedmq_rules_t *self, json_t *rule, fedmq_error_t *err) = {
    read_aggregator, read_optimizer, read_privacy, read_compression, read_secure};

bool fedmq_rules_read(fedmq_rules_t *self, json_t *json, const char **invalid_key,
                      fedmq_error_t *err)
{
    static const fedmq_key_t keys[] = {
        {.name = "aggregator", .kind = FEDMQ_KIND_ANY},
        {.name = "optimizer", .kind = FEDMQ_KIND_ANY},
        {.name = "privacy", .kind = FEDMQ_KIND_ANY},
        {.name = "compression", .kind = FEDMQ_KIND_ANY},
        {.name = "secure_aggregation", .kind = FEDMQ_KIND_ANY},
        {KEY(fedmq_rules_t, buffers, TEXTS), .allows_empty = true},
    };
    *self = (fedmq_rules_t){.json = json_incref(json)};
    if (!fedmq_schema_read(&(fedmq_schema_t){keys, FEDMQ_COUNT(keys), .version = 1}, json, self,
                           invalid_key, err))
        return false;
    for (size_t i = 0; i < FEDMQ_COUNT(readers); i++) {
        *invalid_key = keys[i].name;
        json_t *value = json_object_get(json, *invalid_key);
        /* "median" is short for {name: median}. */
        json_auto_t *rule =
            json_is_string(value) ? json_pack("{sO}", "name", value) : json_incref(value);
        if (rule && !readers[i](self, rule, err))
            return fedmq_wrap(err, "%s", *invalid_key);
    }
    return true;
}

bool fedmq_rules_parse(fedmq_rules_t *self, const char *text, fedmq_error_t *err)
{
    *self = (fedmq_rules_t){};
    if (!text)
        return true;
    json_auto_t *json = fedmq_json_parse(text, "the rules", err);
    bool ok = json && fedmq_rules_read(self, json, &(const char *){}, err);
    if (!ok)
        fedmq_sanitize_text(err->text);
    return ok;
}

void fedmq_rules_clear(fedmq_rules_t *self)
{
    free(self->buffers.items);
    free(self->privacy.frozen.items);
    free(self->privacy.tied.items);
    json_decref(self->masks);
    json_decref(self->json);
    *self = (fedmq_rules_t){};
}

bool fedmq_rules_validate(const fedmq_rules_t *self, size_t site_count, double max_weight,
                          const char **invalid_key, fedmq_error_t *err)
{
    const fedmq_aggregation_rule_t *aggregator = &self->aggregator;
    *invalid_key = "aggregator";
    if (aggregator->validate && !aggregator->validate(aggregator, site_count, err))
        return false;
    const fedmq_conflict_t conflicts[] = {
        {"aggregator", aggregator->compute_weights && site_count > FEDMQ_MAX_COMPARED_UPDATES,
         "compares each pair of sites, and takes at most 1000 in a round"},
        {"secure_aggregation", self->secure.threshold > site_count,
         "has a threshold above the number of sites in a round"},
        {"secure_aggregation", self->secure.range > 0 && max_weight == FEDMQ_MAX_WEIGHT,
         "with a range needs max_weight, near the largest weight of a site, or the sum could "
         "overflow; set max_weight, or omit range"},
    };
    return fedmq_conflicts_check(conflicts, FEDMQ_COUNT(conflicts), invalid_key, err);
}

bool fedmq_patterns_match(const fedmq_texts_t *patterns, const char *name)
{
    for (size_t i = 0; i < patterns->count; i++)
        if (fnmatch(patterns->items[i], name, 0) == 0)
            return true;
    return false;
}

bool fedmq_rules_is_frozen_tensor(const fedmq_rules_t *self, const char *name)
{
    return json_object_get(self->masks, name) || fedmq_patterns_match(&self->privacy.frozen, name);
}

bool fedmq_rules_is_buffer_tensor(const fedmq_rules_t *self, const char *name)
{
    static const char *const suffixes[] = {"running_mean",  "running_var",       /* PyTorch */
                                           "min_val",       "max_val",           /* its observers */
                                           "moving_mean",   "moving_variance",   /* Keras */
                                           "moving_mean:0", "moving_variance:0", /* TensorFlow */
                                           "._mean",        "._variance"};       /* PaddlePaddle */
    size_t length = strlen(name);
    for (size_t i = 0; i < FEDMQ_COUNT(suffixes); i++)
        if (length >= strlen(suffixes[i]) &&
            !strcmp(name + length - strlen(suffixes[i]), suffixes[i]))
            return true;
    return strstr(name, "batch_stats") /* Flax */ || strstr(name, "fake_quant") ||
           strstr(name, "activation_post_process") /* PyTorch QAT */ ||
           fedmq_patterns_match(&self->buffers, name) || fedmq_rules_is_frozen_tensor(self, name);
}
