#include "broker/rules/structure.h"

#include "broker/rules/blocks.h"
#include "common/reduce/convert.h"
#include "common/reduce/format.h"

#include <fnmatch.h>
#include <math.h>

/* The fill value of an additive attention mask is at most this: -1e4, rounded to bfloat16. */
constexpr double MAX_FILL_VALUE = -9984;

/* Two noise draws differ by more than this many deviations with a probability below 1e-16. */
constexpr double MAX_NOISE_DEVIATIONS = 12;

static size_t get_value_count(const fedmq_entry_t *entry)
{
    return entry->bytes / fedmq_dtype_bytes(entry->dtype);
}

static double get_value(const fedmq_params_t *model, const fedmq_entry_t *entry, size_t index)
{
    const uint8_t *values = model->values->data + entry->offset;
    if (entry->dtype == FEDMQ_F32)
        return ((const float *)values)[index];
    double value;
    fedmq_widen(entry->dtype, values + index * fedmq_dtype_bytes(entry->dtype), 1, &value);
    return value;
}

bool fedmq_tensor_is_within(const fedmq_params_t *model, const fedmq_entry_t *entry, double min,
                            double max)
{
    for (size_t i = 0, count = get_value_count(entry); i < count; i++) {
        double value = get_value(model, entry, i);
        if (!(value >= min && value <= max))
            return false;
    }
    return true;
}

/* ---- Masks ----------------------------------------------------------------------------------- */

static uint64_t get_max_dimension(const fedmq_entry_t *entry)
{
    uint64_t max = 0;
    for (size_t i = 0; i < entry->rank; i++)
        max = FEDMQ_MAX(max, entry->shape[i]);
    return max;
}

static bool is_mask(const fedmq_rules_t *rules, const fedmq_params_t *model,
                    const fedmq_entry_t *entry)
{
    bool is_listed = fedmq_patterns_match(&rules->buffers, entry->name);
    bool is_named_mask = fnmatch("*mask", entry->name, 0) == 0;
    if (is_listed && is_named_mask)
        return true;
    size_t zero_count = 0, one_count = 0, fill_count = 0;
    for (size_t i = 0, count = get_value_count(entry); i < count; i++) {
        double value = get_value(model, entry, i);
        zero_count += value == 0;
        one_count += value == 1;
        fill_count += value <= MAX_FILL_VALUE;
        if (zero_count + one_count + fill_count <= i)
            return false;
    }
    if (is_named_mask)
        return true;
    if (fill_count > 0)
        return zero_count > 0 && one_count == 0;
    /* A parameter that is initialised to the identity has at most a 1 in each row. */
    return zero_count > 0 && one_count > (is_listed ? 0 : get_max_dimension(entry));
}

void fedmq_rules_find_masks(fedmq_rules_t *rules, const fedmq_params_t *model)
{
    if (!fedmq_rules_are_private(rules))
        return;
    json_t *masks = json_object();
    for (size_t i = 0; i < model->layout->count; i++) {
        const fedmq_entry_t *entry = &model->layout->entries[i];
        if (fedmq_get_format(entry->dtype).exponent && is_mask(rules, model, entry))
            json_object_set_new(masks, entry->name, json_true());
    }
    json_decref(rules->masks);
    rules->masks = masks;
}

/* ---- Ties ------------------------------------------------------------------------------------ */

typedef struct {
    const fedmq_entry_t *entry;
    const uint8_t *values;
} candidate_t;

static int compare_contents(const candidate_t *a, const candidate_t *b)
{
    if (a->entry->declared_dtype != b->entry->declared_dtype)
        return a->entry->declared_dtype < b->entry->declared_dtype ? -1 : 1;
    if (a->entry->rank != b->entry->rank)
        return a->entry->rank < b->entry->rank ? -1 : 1;
    for (size_t i = 0; i < a->entry->rank; i++)
        if (a->entry->shape[i] != b->entry->shape[i])
            return a->entry->shape[i] < b->entry->shape[i] ? -1 : 1;
    return memcmp(a->values, b->values, a->entry->bytes);
}

static int compare_candidates(const void *left, const void *right)
{
    const candidate_t *a = left, *b = right;
    int order = compare_contents(a, b);
    return order ? order : strcmp(a->entry->name, b->entry->name);
}

static bool may_be_tied(const fedmq_rules_t *rules, const fedmq_params_t *model,
                        const fedmq_entry_t *entry)
{
    if (entry->bytes == 0 || fedmq_get_tensor_role(entry, rules) != FEDMQ_PARAMETER)
        return false;
    if (rules->privacy.has_tied)
        return fedmq_patterns_match(&rules->privacy.tied, entry->name);
    double first = get_value(model, entry, 0);
    return !fedmq_tensor_is_within(model, entry, first, first);
}

/* An optimizer rescales the noise, so it has no known bound. */
static double get_max_difference(const fedmq_rules_t *rules)
{
    const fedmq_privacy_t *privacy = &rules->privacy;
    if (privacy->has_tied || rules->optimizer)
        return INFINITY;
    return MAX_NOISE_DEVIATIONS * privacy->noise_multiplier * privacy->clip_norm /
           (double)FEDMQ_MAX(privacy->sites, 1);
}

fedmq_ties_t fedmq_ties_find(const fedmq_rules_t *rules, const fedmq_params_t *model)
{
    const fedmq_layout_t *layout = model->layout;
    FEDMQ_AUTO_FREE candidate_t *candidates = fedmq_alloc(layout->count, sizeof *candidates);
    size_t count = 0;
    for (size_t i = 0; i < layout->count; i++) {
        const fedmq_entry_t *entry = &layout->entries[i];
        if (may_be_tied(rules, model, entry))
            candidates[count++] = (candidate_t){entry, model->values->data + entry->offset};
    }
    qsort(candidates, count, sizeof *candidates, compare_candidates);

    fedmq_ties_t self = {.items = fedmq_alloc(count, sizeof *self.items),
                         .max_difference = get_max_difference(rules)};
    for (size_t source = 0, i = 1; i < count; i++) {
        if (compare_contents(&candidates[source], &candidates[i]) != 0) {
            source = i;
            continue;
        }
        self.group_count += i == source + 1;
        self.items[self.count++] = (fedmq_tie_t){candidates[source].entry, candidates[i].entry};
    }
    return self;
}

static bool exceeds_noise(const fedmq_params_t *model, fedmq_tie_t tie, double max_difference)
{
    fedmq_format_t format = fedmq_get_format(tie.source->dtype);
    int fraction_bits = (int)(8 * format.bytes) - 1 - __builtin_popcountll(format.exponent);
    for (size_t i = 0, count = get_value_count(tie.source); i < count; i++) {
        double a = get_value(model, tie.source, i), b = get_value(model, tie.alias, i);
        double rounding_error = ldexp(fabs(a) + fabs(b), -fraction_bits);
        if (fabs(a - b) > max_difference + rounding_error)
            return true;
    }
    return false;
}

void fedmq_ties_restore(const fedmq_ties_t *self, fedmq_params_t *noisy_model)
{
    uint8_t *values = noisy_model->values->data;
    for (const fedmq_tie_t *tie = self->items; tie < self->items + self->count; tie++)
        if (!exceeds_noise(noisy_model, *tie, self->max_difference))
            memcpy(values + tie->alias->offset, values + tie->source->offset, tie->alias->bytes);
}
