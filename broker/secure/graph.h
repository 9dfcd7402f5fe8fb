/* Which sites share masks and secrets. Sites form a ring in random order. In a small sum the graph
 * is complete. In a large sum a site's group is itself and its nearest neighbours on both sides:
 * the Harary graph of Bell et al., "Secure Single-Server Aggregation with (Poly)Logarithmic
 * Overhead". */
#pragma once

#include "common/error.h"

/* Up to this size the sparse graph would save less than half of the work. */
enum { FEDMQ_MAX_COMPLETE_SITES = 128 };

typedef struct {
    size_t site_count;
    size_t group_size;
    size_t share_threshold; /* the shares needed to recover a secret */
} fedmq_graph_t;

/* Each site gets at least `min_neighbours`, which is at most 254. */
fedmq_graph_t fedmq_graph_plan(size_t site_count, size_t threshold, size_t min_neighbours);

static inline bool fedmq_graph_is_complete(const fedmq_graph_t *self)
{
    return self->group_size == self->site_count;
}

/* The ring index of member `group_index` of the group of the site at `ring_index`. */
static inline size_t fedmq_graph_get_neighbour(const fedmq_graph_t *self, size_t ring_index,
                                               size_t group_index)
{
    return fedmq_graph_is_complete(self)
               ? group_index
               : (ring_index + self->site_count - self->group_size / 2 + group_index) %
                     self->site_count;
}

/* The index of the site at `ring_index` within that member's group. */
static inline size_t fedmq_graph_get_reverse_index(const fedmq_graph_t *self, size_t ring_index,
                                                   size_t group_index)
{
    return fedmq_graph_is_complete(self) ? ring_index : self->group_size - 1 - group_index;
}
