/* An intrusive priority queue, so that any node can be removed in O(log n). */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* A zeroed heap is empty. A heap with nodes must not be moved. */
typedef struct {
    struct heap_node **nodes;
    size_t count, capacity;
} scheduler_heap_t;

typedef struct heap_node {
    void *owner;
    uint64_t tiebreaker; /* orders equal keys */
    uint64_t key;
    scheduler_heap_t *heap; /* nullptr if the node is in no heap */
    size_t index;
} heap_node_t;

/* First removes `node` from its current heap, if any. */
void scheduler_heap_put(scheduler_heap_t *self, heap_node_t *node, uint64_t key);

/* Does nothing if the node is in no heap. */
void scheduler_heap_remove(heap_node_t *node);

/* Returns the node with the lowest key, or nullptr. */
heap_node_t *scheduler_heap_get_first(const scheduler_heap_t *self);

/* Frees the array, but not the nodes. */
void scheduler_heap_release(scheduler_heap_t *self);
