/* Matches queued targets with ready sites: the oldest task first, and its earliest target first.
 *
 * An assignment requires a ready site and an unblocked task. To avoid scans, a target waits in the
 * queue of whichever was last unavailable. When a site or a task becomes available, the first
 * target in its queue becomes a candidate, and then the next if that target cannot be assigned. */
#include "broker/scheduler/internal.h"

static void move_to_queue(task_target_t *target, scheduler_heap_t *heap)
{
    scheduler_heap_put(heap, &target->queue_node, target->task->serial);
}

static void enqueue_candidate(fedmq_scheduler_t *self, const scheduler_heap_t *queue)
{
    const heap_node_t *first = scheduler_heap_get_first(queue);
    if (first)
        move_to_queue(first->owner, &self->candidates);
}

void scheduler_enqueue_site_candidate(scheduler_site_t *site)
{
    if (scheduler_site_is_ready(site))
        enqueue_candidate(site->scheduler, &site->queue);
}

void scheduler_enqueue_task_candidate(scheduler_task_t *task)
{
    if (!task->is_blocked)
        enqueue_candidate(task->scheduler, &task->queue);
}

static void enqueue_next_candidates(const task_target_t *target)
{
    scheduler_enqueue_site_candidate(target->site);
    scheduler_enqueue_task_candidate(target->task);
}

void scheduler_enqueue_target(task_target_t *target)
{
    target->state = TARGET_QUEUED;
    target->task->queued_count++;
    move_to_queue(target, &target->task->scheduler->candidates);
    scheduler_start_waiting(target);
}

void scheduler_dequeue_target(task_target_t *target)
{
    if (target->state != TARGET_QUEUED)
        return;
    bool was_candidate = target->queue_node.heap == &target->task->scheduler->candidates;
    target->state = TARGET_IDLE;
    target->task->queued_count--;
    scheduler_heap_remove(&target->queue_node);
    scheduler_stop_waiting(target);
    if (was_candidate)
        enqueue_next_candidates(target);
}

static void assign_target(task_target_t *target)
{
    target->task->queued_count--;
    scheduler_heap_remove(&target->queue_node);
    target->state = TARGET_ASSIGNED;
    target->assignment = target->task->ops->begin_assignment(target);
    target->site->assignment = target->assignment;
    target->site->assigned_target = target;
    scheduler_emit_assignment(target);
}

void fedmq_scheduler_tick(fedmq_scheduler_t *self, uint64_t now_ms)
{
    self->now_ms = now_ms;
    heap_node_t *node;
    while ((node = scheduler_heap_get_first(&self->timers)) && node->key <= now_ms) {
        scheduler_heap_remove(node);
        ((scheduler_timer_t *)node)->fire(node->owner);
    }
    while ((node = scheduler_heap_get_first(&self->candidates))) {
        task_target_t *target = node->owner;
        if (!scheduler_site_is_ready(target->site))
            move_to_queue(target, &target->site->queue);
        else if (target->task->is_blocked)
            move_to_queue(target, &target->task->queue);
        else
            assign_target(target);
        enqueue_next_candidates(target);
    }
}
