#include "broker/rules/model_check.h"

#include "broker/rules/blocks.h"
#include "broker/rules/structure.h"
#include "common/reduce/format.h"
#include "common/text.h"

#include <float.h>
#include <fnmatch.h>
#include <math.h>
#include <stdio.h>

enum { MAX_LISTED_NAMES = 4 };

/* As Flower, numpy.savez and Keras's weight files name arrays. */
static bool is_positional(const char *name)
{
    return fnmatch("?(arr_|*[./]vars[./])+([0-9])", name, FNM_EXTMATCH) == 0;
}

/* An item of a Keras layer's list of arrays, as fedmq and FLARE name it. */
static bool is_list_item(const char *name)
{
    return fnmatch("*@(#|_nvf_)+([0-9])", name, FNM_EXTMATCH) == 0;
}

bool fedmq_rules_lack_buffer_names(const fedmq_rules_t *rules, const fedmq_layout_t *layout)
{
    if (json_object_get(rules->json, "buffers"))
        return false;
    size_t float_count = 0, positional_count = 0;
    for (size_t i = 0; i < layout->count; i++) {
        const fedmq_entry_t *entry = &layout->entries[i];
        if (!fedmq_get_format(entry->dtype).exponent || fedmq_is_variate_name(entry->name))
            continue;
        if (is_list_item(entry->name))
            return true;
        float_count++;
        positional_count += is_positional(entry->name);
    }
    return float_count > 0 && positional_count == float_count;
}

static bool may_hold_variance(const fedmq_rules_t *rules, const fedmq_params_t *model)
{
    for (size_t i = 0; i < model->layout->count; i++) {
        const fedmq_entry_t *entry = &model->layout->entries[i];
        if (entry->rank == 1 && fedmq_get_tensor_role(entry, rules) == FEDMQ_PARAMETER &&
            fedmq_tensor_is_within(model, entry, DBL_MIN, INFINITY))
            return true;
    }
    return false;
}

const char *fedmq_rules_find_extrapolating(const fedmq_rules_t *rules, bool adds_deltas)
{
    if (rules->optimizer)
        return "optimizer";
    if (fedmq_rules_are_private(rules))
        return "privacy";
    if (adds_deltas)
        return "fedbuff";
    return rules->aggregator.learning_rate > 1 ? "a learning_rate above 1" : nullptr;
}

static bool check_buffer_names(const fedmq_rules_t *rules, const fedmq_snapshot_t *model,
                               bool adds_deltas, fedmq_error_t *err)
{
    const char *rule = fedmq_rules_find_extrapolating(rules, adds_deltas);
    if (!rule || !fedmq_rules_lack_buffer_names(rules, model->params->layout))
        return true;
    bool is_at_risk = rules->optimizer || fedmq_rules_are_private(rules) ||
                      (model->round == 0 && may_hold_variance(rules, model->params));
    return !is_at_risk ||
           fedmq_reject(
               err,
               "%s needs buffers, since the tensors are named by position and a running "
               "variance could become negative. With PyTorch, set buffers to [str(i) for i, "
               "name in enumerate(net.state_dict()) if \"running_\" in name]; with Keras, "
               "to the names of the moving_mean and moving_variance arrays; without batch "
               "normalization, to []",
               rule);
}

static bool is_frozen_by_mistake(const fedmq_rules_t *rules, const fedmq_params_t *model,
                                 const fedmq_entry_t *entry)
{
    fedmq_tensor_role_t role = fedmq_get_tensor_role(entry, rules);
    if (role == FEDMQ_NOT_FLOAT || entry->bytes == 0 ||
        fedmq_rules_is_frozen_tensor(rules, entry->name))
        return false;
    /* A quantization observer starts at Inf, from which no clipped step can move it. */
    return role == FEDMQ_BUFFER || fedmq_tensor_is_within(model, entry, INFINITY, INFINITY) ||
           fedmq_tensor_is_within(model, entry, -INFINITY, -INFINITY);
}

static bool check_private_buffers(const fedmq_rules_t *rules, const fedmq_params_t *model,
                                  fedmq_error_t *err)
{
    char names[MAX_LISTED_NAMES * 96] = "";
    size_t count = 0;
    for (size_t i = 0; i < model->layout->count; i++) {
        const fedmq_entry_t *entry = &model->layout->entries[i];
        if (!is_frozen_by_mistake(rules, model, entry) || count++ >= MAX_LISTED_NAMES)
            continue;
        size_t length = strlen(names);
        snprintf(names + length, sizeof names - length, "%s\"%.80s\"", length ? ", " : "",
                 entry->name);
    }
    return count == 0 ||
           fedmq_reject(err,
                        "privacy cannot update buffers, and the model has %zu: %s%s. Replace "
                        "BatchNorm with GroupNorm or LayerNorm, or list the buffers that are "
                        "constant under frozen in privacy",
                        count, fedmq_sanitize_text(names), count > MAX_LISTED_NAMES ? ", ..." : "");
}

/* Layers that were initialised as copies look the same as tied layers. */
static bool check_private_ties(const fedmq_rules_t *rules, const fedmq_params_t *model,
                               fedmq_error_t *err)
{
    if (rules->privacy.has_tied)
        return true;
    fedmq_ties_t ties = fedmq_ties_find(rules, model);
    FEDMQ_AUTO_FREE fedmq_tie_t *items = ties.items;
    return ties.group_count <= 1 ||
           fedmq_reject_text(
               err,
               "privacy must know which tensors are tied, and the model has %zu groups of "
               "identical tensors, such as \"%.80s\" and \"%.80s\". List the tied tensors "
               "under tied in privacy, or write tied: [] if they are only initialised alike",
               ties.group_count, items->source->name, items->alias->name);
}

bool fedmq_rules_check_model(const fedmq_rules_t *rules, const fedmq_snapshot_t *model,
                             bool adds_deltas, fedmq_error_t *err)
{
    return check_buffer_names(rules, model, adds_deltas, err) &&
           (!fedmq_rules_are_private(rules) || (check_private_buffers(rules, model->params, err) &&
                                                check_private_ties(rules, model->params, err)));
}
