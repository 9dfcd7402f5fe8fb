/* The queue of actions for the caller, and the queue of timers on the caller's clock. */
#include "broker/scheduler/internal.h"

void scheduler_emit_action(fedmq_scheduler_t *self, fedmq_action_t action)
{
    self->actions =
        fedmq_grow(self->actions, &self->action_capacity, self->action_count + 1, sizeof action);
    self->actions[self->action_count++] = action;
}

bool fedmq_scheduler_take_action(fedmq_scheduler_t *self, fedmq_action_t *action)
{
    if (self->action_count == 0)
        return false;
    *action = self->actions[self->taken_count++];
    if (self->taken_count == self->action_count)
        self->taken_count = self->action_count = 0;
    return true;
}

void scheduler_timer_set(fedmq_scheduler_t *self, scheduler_timer_t *timer, uint64_t due_ms)
{
    if (due_ms == FEDMQ_NEVER)
        scheduler_heap_remove(&timer->node);
    else
        scheduler_heap_put(&self->timers, &timer->node, due_ms);
}

uint64_t fedmq_scheduler_get_deadline_ms(const fedmq_scheduler_t *self)
{
    const heap_node_t *first = scheduler_heap_get_first(&self->timers);
    return first ? first->key : FEDMQ_NEVER;
}
