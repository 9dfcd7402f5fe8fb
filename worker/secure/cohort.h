/* A cohort is the set of sites whose updates are in a round's sum. Sums of one round over two
 * cohorts that differ by one site would reveal that site's update. */
#pragma once

#include "common/secure/shares.h"
#include "common/text.h"

#include <string.h>

typedef struct {
    uint64_t id;       /* 0 if there is no cohort */
    size_t site_count; /* 0 if its sites are unknown */
    size_t name_count; /* all sites, or in a sparse graph this site's neighbours */
    fedmq_name_t names[FEDMQ_MAX_SHARES]; /* sorted, and padded with zeros */
} fedmq_cohort_t;

/* Each sum has a new sparse graph, so the names cannot be compared there. A site with a policy
 * rejects sparse graphs. */
static inline bool fedmq_cohorts_match(const fedmq_cohort_t *recorded,
                                       const fedmq_cohort_t *current)
{
    if (recorded->id != current->id || recorded->site_count != current->site_count)
        return false;
    return recorded->name_count < recorded->site_count ||
           current->name_count < current->site_count ||
           memcmp(recorded->names, current->names, sizeof current->names) == 0;
}
