#include "broker/controllers/settings.h"

#include "broker/controllers/workflow.h"
#include "common/text.h"

/* The build lists the files of workflows/. */
#define WORKFLOW(name) extern const fedmq_workflow_t fedmq_workflow_##name;
FEDMQ_WORKFLOWS
#undef WORKFLOW
#define WORKFLOW(name) &fedmq_workflow_##name,
static const void *const workflows[] = {FEDMQ_WORKFLOWS};
static const fedmq_registry_t registry = {"workflow", workflows, FEDMQ_COUNT(workflows)};

enum {
    DEFAULT_SITE_TIMEOUT_MS = 10 * 60 * 1000,
    DEFAULT_START_TIMEOUT_MS = 10 * 1000,
    DEFAULT_CALL_INTERVAL_MS = 10 * 60 * 1000,
    DEFAULT_PROGRESS_TIMEOUT_MS = 60 * 60 * 1000,
};

constexpr double MAX_TIMEOUT_MS = 365 * 24 * 3600e3;

#define FIELD(key, field, type)                                                                    \
    .name = (key), .offset = offsetof(fedmq_settings_t, field), .kind = FEDMQ_KIND_##type
#define KEY(field, type) FIELD(#field, field, type)
#define TIMEOUT(key) FIELD(#key, key##_ms, DURATION), .max = MAX_TIMEOUT_MS, .keyword = "none"
#define ANY_WORKFLOW .scope = 1
#define RULE(key) .name = #key, .kind = FEDMQ_KIND_ANY
#define SITES(field) KEY(field, COUNT), .min = 1, .max = FEDMQ_MAX_SITES

static const fedmq_key_t keys[] = {
    {KEY(name, TEXT), ANY_WORKFLOW, .is_required = true},
    {KEY(workflow, TEXT), ANY_WORKFLOW, .is_required = true},
    {KEY(model, TEXT)},
    {KEY(models, TEXT_MAP)},
    {KEY(allow_empty_model, FLAG)},
    {KEY(config, OBJECT), ANY_WORKFLOW},
    {KEY(rounds, COUNT), .min = 1},
    {KEY(checkpoint_every, COUNT)},
    {KEY(sites, TEXTS), ANY_WORKFLOW},
    {SITES(min_sites), ANY_WORKFLOW, .is_required = true},
    {SITES(sites_per_round), .keyword = "all"},
    {SITES(quorum), .keyword = "all", .keyword_value = FEDMQ_QUORUM_ALL},
    {KEY(seed, COUNT)},
    {TIMEOUT(round_timeout)},
    {TIMEOUT(site_timeout), ANY_WORKFLOW},
    {KEY(reproducible, FLAG)},
    {KEY(max_weight, NUMBER), .max = FEDMQ_MAX_WEIGHT},
    {KEY(trainable, TEXTS)},
    {KEY(evaluate_every, COUNT)},
    {KEY(maximize, TEXT)},
    {KEY(minimize, TEXT)},
    {KEY(patience, COUNT), .min = 1},
    {KEY(min_delta, NUMBER)},
    {KEY(learning_rate, NUMBER), .min = 1e-30, .max = 1e9},
    {KEY(order, TEXTS)},
    {TIMEOUT(turn_timeout)},
    {TIMEOUT(start_timeout)},
    {TIMEOUT(max_call_interval)},
    {TIMEOUT(progress_timeout)},
    {RULE(aggregator)},
    {RULE(optimizer)},
    {RULE(privacy)},
    {RULE(secure_aggregation)},
    {RULE(compression)},
    {RULE(buffers)},
};

const fedmq_schema_t fedmq_settings_schema = {keys, FEDMQ_COUNT(keys), .version = 1};

static bool is_given(const fedmq_settings_t *self, const char *key)
{
    return json_object_get(self->json, key) != nullptr;
}

static bool accepts_key(const fedmq_workflow_t *workflow, const char *key)
{
    for (const char *const *name = workflow->shared_keys; *name; name++)
        if (strcmp(*name, key) == 0)
            return true;
    return false;
}

static bool read_keys(fedmq_settings_t *self, const char **invalid_key, fedmq_error_t *err)
{
    const char *name = json_string_value(json_object_get(self->json, "workflow"));
    if (!name && !fedmq_schema_read(&fedmq_settings_schema, self->json, self, invalid_key, err))
        return false;
    *invalid_key = "workflow";
    self->builtin = fedmq_registry_find(&registry, name, err);
    if (!self->builtin)
        return fedmq_wrap(err, "workflow");
    memcpy(self->options, self->builtin->options, sizeof self->options);
    if (!fedmq_descriptor_read_options(&self->builtin->descriptor, &registry,
                                       &fedmq_settings_schema, self->json, self, invalid_key, err))
        return false;
    self->metric = self->maximize ? self->maximize : self->minimize;
    for (const fedmq_key_t *key = keys; key < keys + FEDMQ_COUNT(keys); key++) {
        *invalid_key = key->name;
        if (is_given(self, key->name) && !key->scope && !accepts_key(self->builtin, key->name))
            return fedmq_reject(err, "%s does not apply to the %s workflow", key->name, name);
    }
    return true;
}

static bool check_site_names(const fedmq_texts_t *names, fedmq_error_t *err)
{
    for (size_t i = 0; i < names->count; i++)
        if (!fedmq_name_check(names->items[i], "the site", err))
            return false;
    return true;
}

static bool check_names(const fedmq_settings_t *self, const char **invalid_key, fedmq_error_t *err)
{
    *invalid_key = "name";
    if (!fedmq_name_check(self->name, "the job's name", err))
        return false;
    *invalid_key = "order";
    if (!check_site_names(&self->order, err))
        return false;
    *invalid_key = "sites";
    if (!check_site_names(&self->sites, err))
        return false;
    *invalid_key = "models";
    const char *name;
    json_t *path;
    json_object_foreach (self->models, name, path)
        if (!fedmq_name_check(name, "the model's name", err))
            return false;
    return true;
}

static bool check_values(const fedmq_settings_t *self, const char **invalid_key, fedmq_error_t *err)
{
    const fedmq_conflict_t conflicts[] = {
        {"sites", self->sites.count && self->sites.count < self->min_sites,
         "names fewer than min_sites, so the job could not start"},
        {"model",
         accepts_key(self->builtin, "model") && !self->model && !self->models &&
             !self->allow_empty_model,
         "is missing: name a safetensors file"},
        {"models", self->model && self->models, "cannot be combined with model"},
        {"rounds", accepts_key(self->builtin, "rounds") && !self->rounds, "is missing"},
        {"sites_per_round", self->sites_per_round > self->min_sites,
         "is above min_sites, so the first round could have too few sites; raise min_sites"},
        {"quorum",
         self->quorum != FEDMQ_QUORUM_ALL && self->quorum > fedmq_settings_get_round_size(self),
         "is more than the sites of a round, which min_sites, sites_per_round or order gives"},
        {"max_weight", self->max_weight == 0, "must be above 0"},
        {"trainable", self->trainable.count && !self->model, "needs a model"},
        {"minimize", self->maximize && self->minimize, "cannot be combined with maximize"},
        {"evaluate_every",
         self->metric && is_given(self, "evaluate_every") && !self->evaluate_every,
         "must be at least 1 to find the best model"},
        {"patience", self->patience && !self->metric, "needs a metric to maximize or minimize"},
        {"min_delta", self->min_delta > 0 && !self->metric,
         "needs a metric to maximize or minimize"},
    };
    return fedmq_conflicts_check(conflicts, FEDMQ_COUNT(conflicts), invalid_key, err);
}

static bool check_features(fedmq_settings_t *self, const char **invalid_key, fedmq_error_t *err)
{
    self->features = self->builtin->descriptor.features |
                     (self->allow_empty_model && !self->model ? FEDMQ_FEATURE_EMPTY_MODEL : 0) |
                     (self->reproducible ? FEDMQ_FEATURE_REPRODUCIBLE : 0) |
                     (self->evaluate_every || self->metric ? FEDMQ_FEATURE_EVALUATION : 0) |
                     (self->sites_per_round ? FEDMQ_FEATURE_SITES_PER_ROUND : 0) |
                     (self->order.count ? FEDMQ_FEATURE_ORDER : 0) |
                     (self->checkpoint_every != 1 ? FEDMQ_FEATURE_SPARSE_CHECKPOINTS : 0);
    return fedmq_features_check(self->features, &self->rules, invalid_key, err) &&
           fedmq_rules_validate(&self->rules, fedmq_settings_get_round_size(self), self->max_weight,
                                invalid_key, err);
}

static bool read_rules(fedmq_settings_t *self, const char **invalid_key, fedmq_error_t *err)
{
    json_auto_t *given = json_object();
    for (const fedmq_key_t *key = keys; key < keys + FEDMQ_COUNT(keys); key++)
        if (key->kind == FEDMQ_KIND_ANY && is_given(self, key->name))
            json_object_set(given, key->name, json_object_get(self->json, key->name));
    if (self->builtin->descriptor.features & FEDMQ_FEATURE_SCAFFOLD)
        json_object_set_new(
            given, "aggregator",
            json_pack("{ss sf}", "name", "scaffold", "learning_rate", self->learning_rate));
    return fedmq_rules_read(&self->rules, given, invalid_key, err);
}

bool fedmq_settings_read(fedmq_settings_t *self, json_t *json, const char **invalid_key,
                         fedmq_error_t *err)
{
    *self = (fedmq_settings_t){.json = json_incref(json),
                               .checkpoint_every = 1,
                               .learning_rate = 1,
                               .site_timeout_ms = DEFAULT_SITE_TIMEOUT_MS,
                               .start_timeout_ms = DEFAULT_START_TIMEOUT_MS,
                               .max_call_interval_ms = DEFAULT_CALL_INTERVAL_MS,
                               .progress_timeout_ms = DEFAULT_PROGRESS_TIMEOUT_MS,
                               .max_weight = FEDMQ_MAX_WEIGHT};
    bool ok = read_keys(self, invalid_key, err) && check_names(self, invalid_key, err) &&
              read_rules(self, invalid_key, err) && check_features(self, invalid_key, err) &&
              check_values(self, invalid_key, err) &&
              (!self->builtin->validate || self->builtin->validate(self, invalid_key, err));
    self->models = self->models ? json_incref(self->models)
                                : json_pack("{ss*}", FEDMQ_INITIAL_MODEL, self->model);
    if (!self->evaluate_every && self->metric)
        self->evaluate_every = 1;
    /* Privacy divides by a count that is fixed in advance, so no round may have more sites. */
    if (fedmq_rules_are_private(&self->rules))
        self->sites_per_round = fedmq_settings_get_round_size(self);
    if (!ok)
        fedmq_sanitize_text(err->text);
    return ok;
}

bool fedmq_settings_parse(fedmq_settings_t *self, const char *text, fedmq_error_t *err)
{
    *self = (fedmq_settings_t){};
    json_auto_t *json = fedmq_json_parse(text, "the settings", err);
    return json && fedmq_settings_read(self, json, &(const char *){}, err);
}

void fedmq_settings_clear(fedmq_settings_t *self)
{
    free(self->sites.items);
    free(self->trainable.items);
    free(self->order.items);
    fedmq_rules_clear(&self->rules);
    json_decref(self->models);
    json_decref(self->json);
    *self = (fedmq_settings_t){};
}
