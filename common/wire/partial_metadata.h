/* What a leaf reports to its parent: site counts, and the totals of the sites' updates. Neither
 * grows with the number of accepted sites. */
#pragma once

#include "common/reduce/partial.h"
#include "common/wire/message.h"
#include "common/wire/message_builder.h"

enum {
    FEDMQ_MAX_SUBTREE_SITES = 10000000, /* below one leaf, in all tiers */
    FEDMQ_MAX_EXCLUDED_SITES = 1000,    /* listed in one partial */
};

typedef struct {
    uint64_t connected_count, disconnected_count;
    uint64_t seen_count; /* sites attached since the leaf started */
} fedmq_site_counts_t;

void fedmq_put_site_counts(fedmq_message_builder_t *builder, fedmq_site_counts_t counts);
bool fedmq_get_site_counts(fedmq_value_t fields, fedmq_site_counts_t *counts, fedmq_error_t *err);

/* Totals over the sites that sent one metric. */
typedef struct {
    double weight;
    uint64_t site_count;
} fedmq_metric_totals_t;

typedef struct {
    char *site, *cause;
} fedmq_excluded_site_t;

/* Accompanies an update's weight, metrics and payload. */
typedef struct {
    uint64_t site_count;                  /* accepted sites */
    bool is_unchanged;                    /* no accepted site changed a value */
    fedmq_totals_t totals;                /* of the payload's sums */
    fedmq_metric_totals_t *metric_totals; /* for each metric */
    size_t metric_count;
    fedmq_excluded_site_t *excluded;
    size_t excluded_count, excluded_capacity;
} fedmq_partial_metadata_t;

void fedmq_partial_metadata_destroy(fedmq_partial_metadata_t **self_p);

/* Copies `site` and `cause`, truncated and sanitized. */
void fedmq_partial_metadata_exclude_site(fedmq_partial_metadata_t *self, const char *site,
                                         const char *cause);

void fedmq_put_partial_metadata(fedmq_message_builder_t *update,
                                const fedmq_partial_metadata_t *self);

/* Rejects totals that `max_sites` sites, each of at most `max_weight`, cannot produce. */
fedmq_partial_metadata_t *fedmq_get_partial_metadata(fedmq_value_t update, uint64_t max_sites,
                                                     double max_weight, fedmq_error_t *err);
