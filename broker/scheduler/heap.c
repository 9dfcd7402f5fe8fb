#include "broker/scheduler/heap.h"

#include "common/alloc.h"

static bool is_before(const heap_node_t *node, const heap_node_t *other)
{
    return node->key != other->key ? node->key < other->key : node->tiebreaker < other->tiebreaker;
}

static void set_node(scheduler_heap_t *self, heap_node_t *node, size_t index)
{
    self->nodes[index] = node;
    node->index = index;
}

/* Moves the vacant `index` up or down until `node` satisfies the heap order there. */
static void sift_node(scheduler_heap_t *self, size_t index, heap_node_t *node)
{
    while (index > 0 && is_before(node, self->nodes[(index - 1) / 2])) {
        set_node(self, self->nodes[(index - 1) / 2], index);
        index = (index - 1) / 2;
    }
    for (size_t child = 2 * index + 1; child < self->count; child = 2 * index + 1) {
        if (child + 1 < self->count && is_before(self->nodes[child + 1], self->nodes[child]))
            child++;
        if (!is_before(self->nodes[child], node))
            break;
        set_node(self, self->nodes[child], index);
        index = child;
    }
    set_node(self, node, index);
}

void scheduler_heap_put(scheduler_heap_t *self, heap_node_t *node, uint64_t key)
{
    scheduler_heap_remove(node);
    node->key = key;
    node->heap = self;
    self->nodes = fedmq_grow(self->nodes, &self->capacity, self->count + 1, sizeof(heap_node_t *));
    sift_node(self, self->count++, node);
}

void scheduler_heap_remove(heap_node_t *node)
{
    scheduler_heap_t *self = node->heap;
    if (!self)
        return;
    node->heap = nullptr;
    heap_node_t *last = self->nodes[--self->count];
    if (last != node)
        sift_node(self, node->index, last);
}

heap_node_t *scheduler_heap_get_first(const scheduler_heap_t *self)
{
    return self->count > 0 ? self->nodes[0] : nullptr;
}

void scheduler_heap_release(scheduler_heap_t *self)
{
    free(self->nodes);
    *self = (scheduler_heap_t){};
}
