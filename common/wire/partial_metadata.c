#include "common/wire/partial_metadata.h"

#include "common/alloc.h"
#include "common/text.h"

#include <float.h>
#include <inttypes.h>
#include <stdio.h>

enum { MAX_CAUSE_BYTES = 300 };

void fedmq_put_site_counts(fedmq_message_builder_t *builder, fedmq_site_counts_t counts)
{
    fedmq_put_uint(builder, "connected", counts.connected_count);
    fedmq_put_uint(builder, "away", counts.disconnected_count);
    fedmq_put_uint(builder, "seen", counts.seen_count);
}

bool fedmq_get_site_counts(fedmq_value_t fields, fedmq_site_counts_t *counts, fedmq_error_t *err)
{
    *counts = (fedmq_site_counts_t){fedmq_get_choice(fields, "connected", FEDMQ_MAX_SUBTREE_SITES),
                                    fedmq_get_choice(fields, "away", FEDMQ_MAX_SUBTREE_SITES),
                                    fedmq_get_choice(fields, "seen", FEDMQ_MAX_SUBTREE_SITES)};
    return fedmq_message_check(fields.message, err) &&
           (counts->connected_count + counts->disconnected_count <= counts->seen_count ||
            fedmq_reject(err, "\"connected\" plus \"away\" exceeds the leaf's \"seen\""));
}

void fedmq_partial_metadata_destroy(fedmq_partial_metadata_t **self_p)
{
    fedmq_partial_metadata_t *self = FEDMQ_TAKE(self_p);
    if (!self)
        return;
    for (size_t i = 0; i < self->excluded_count; i++) {
        free(self->excluded[i].site);
        free(self->excluded[i].cause);
    }
    free(self->excluded);
    free(self->metric_totals);
    free(self);
}

void fedmq_partial_metadata_exclude_site(fedmq_partial_metadata_t *self, const char *site,
                                         const char *cause)
{
    self->excluded = fedmq_grow(self->excluded, &self->excluded_capacity, self->excluded_count + 1,
                                sizeof *self->excluded);
    self->excluded[self->excluded_count++] = (fedmq_excluded_site_t){
        fedmq_sanitize_text(fedmq_format("%.*s", FEDMQ_MAX_NAME_BYTES, site)),
        fedmq_sanitize_text(fedmq_format("%.*s", MAX_CAUSE_BYTES, cause))};
}

static void put_excluded_sites(fedmq_message_builder_t *builder,
                               const fedmq_partial_metadata_t *self)
{
    size_t count = FEDMQ_MIN(self->excluded_count, FEDMQ_MAX_EXCLUDED_SITES);
    char summary[80];
    snprintf(summary, sizeof summary, "%zu more sites, which the leaf's history names",
             self->excluded_count - count + 1);
    fedmq_put_list(builder, "left_out");
    for (size_t i = 0; i < count; i++) {
        bool is_summary = i + 1 == count && count < self->excluded_count;
        fedmq_put_map(builder, nullptr);
        fedmq_put_text(builder, "site", is_summary ? "*" : self->excluded[i].site);
        fedmq_put_text(builder, "cause", is_summary ? summary : self->excluded[i].cause);
        fedmq_put_end(builder);
    }
    fedmq_put_end(builder);
}

void fedmq_put_partial_metadata(fedmq_message_builder_t *update,
                                const fedmq_partial_metadata_t *self)
{
    fedmq_put_map(update, "partial");
    fedmq_put_uint(update, "sites", self->site_count);
    fedmq_put_flag(update, "unchanged", self->is_unchanged);
    fedmq_put_uint(update, "terms", self->totals.count);
    fedmq_put_bytes(update, "exact_weight", self->totals.limbs, sizeof self->totals.limbs);
    fedmq_put_uint(update, "fraction_bits", self->totals.fraction_bits);
    fedmq_put_list(update, "senders");
    for (size_t i = 0; i < self->metric_count; i++) {
        fedmq_put_map(update, nullptr);
        fedmq_put_number(update, "weight", self->metric_totals[i].weight);
        fedmq_put_uint(update, "sites", self->metric_totals[i].site_count);
        fedmq_put_end(update);
    }
    fedmq_put_end(update);
    put_excluded_sites(update, self);
    fedmq_put_end(update);
}

/* Rounding can make a sum of weights slightly exceed site_count * max_weight. */
static bool check_weight(double weight, uint64_t site_count, double max_weight, fedmq_error_t *err)
{
    double count = (double)site_count;
    return fedmq_weight_check(weight, count * max_weight * (1 + count * DBL_EPSILON), err);
}

static bool read_metric_totals(fedmq_partial_metadata_t *self, fedmq_value_t list,
                               double max_weight, fedmq_error_t *err)
{
    if (fedmq_as_count(list) != self->metric_count)
        return fedmq_reject(err, "\"senders\" must have an item for each metric");
    self->metric_totals = fedmq_alloc(self->metric_count, sizeof *self->metric_totals);
    for (size_t i = 0; i < self->metric_count; i++) {
        fedmq_value_t item = fedmq_get_item(list, i);
        auto totals = self->metric_totals[i] = (fedmq_metric_totals_t){
            fedmq_get_number(item, "weight"), fedmq_get_uint(item, "sites")};
        if (totals.site_count == 0 || totals.site_count > self->site_count)
            return fedmq_reject(err, "a metric is from %" PRIu64 " of %" PRIu64 " sites",
                                totals.site_count, self->site_count);
        if (!check_weight(totals.weight, totals.site_count, max_weight, err))
            return fedmq_wrap(err, "a metric");
    }
    return true;
}

static bool read_excluded_sites(fedmq_partial_metadata_t *self, fedmq_value_t list,
                                fedmq_error_t *err)
{
    size_t count = fedmq_as_count(list);
    if (count > FEDMQ_MAX_EXCLUDED_SITES)
        return fedmq_reject(err, "\"left_out\" has more than %d sites", FEDMQ_MAX_EXCLUDED_SITES);
    for (size_t i = 0; i < count; i++)
        fedmq_partial_metadata_exclude_site(
            self, fedmq_get_required_text(fedmq_get_item(list, i), "site"),
            fedmq_get_required_text(fedmq_get_item(list, i), "cause"));
    return true;
}

fedmq_partial_metadata_t *fedmq_get_partial_metadata(fedmq_value_t update, uint64_t max_sites,
                                                     double max_weight, fedmq_error_t *err)
{
    FEDMQ_AUTO(fedmq_partial_metadata_destroy)
    fedmq_partial_metadata_t *self = fedmq_alloc(1, sizeof *self);
    fedmq_value_t partial = fedmq_get_field(update, "partial");
    fedmq_totals_t *totals = &self->totals;
    fedmq_get_metrics(update, "metrics", &self->metric_count);
    self->site_count = fedmq_get_uint(partial, "sites");
    self->is_unchanged = fedmq_get_flag(partial, "unchanged");
    totals->count = fedmq_get_uint(partial, "terms");
    totals->weight = fedmq_get_number(update, "weight");
    totals->fraction_bits = fedmq_get_uint(partial, "fraction_bits");
    const uint8_t *limbs = fedmq_get_required_bytes(partial, "exact_weight", sizeof totals->limbs);
    if (!fedmq_message_check(update.message, err))
        return nullptr;
    memcpy(totals->limbs, limbs, sizeof totals->limbs);
    if (self->site_count > max_sites)
        return fedmq_reject_null(err,
                                 "the partial counts %" PRIu64 " sites, and the leaf has %" PRIu64,
                                 self->site_count, max_sites);
    if (totals->count > self->site_count)
        return fedmq_reject_null(err, "the partial has more terms than sites");
    bool is_valid =
        check_weight(totals->weight, self->site_count, max_weight, err) &&
        read_metric_totals(self, fedmq_get_field(partial, "senders"), max_weight, err) &&
        read_excluded_sites(self, fedmq_get_field(partial, "left_out"), err) &&
        fedmq_message_check(update.message, err);
    return is_valid ? FEDMQ_TAKE(&self) : nullptr;
}
