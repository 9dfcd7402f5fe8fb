/* The parts of a task that all patterns share: its id, its timeout and its end. */
#include "broker/scheduler/internal.h"

#include <search.h>

static void handle_timeout(void *task)
{
    scheduler_task_end(task, FEDMQ_STATUS_TIMEOUT);
}

void scheduler_task_start(fedmq_scheduler_t *self, const fedmq_task_options_t *options)
{
    scheduler_task_t *task = fedmq_alloc(1, sizeof *task);
    task->scheduler = self;
    task->options = *options;
    task->options.targets = nullptr;
    task->ops =
        options->pattern == FEDMQ_BROADCAST ? &scheduler_broadcast_ops : &scheduler_relay_ops;
    task->serial = ++self->last_serial;
    if (!tsearch(task, &self->tasks, compare_keys))
        fedmq_abort_out_of_memory();
    self->task_count++;

    /* At equal due times, site timers fire first, then pattern_timer, then timeout_timer. */
    heap_node_t node = {.owner = task, .tiebreaker = UINT32_MAX + 2 * task->serial};
    task->pattern_timer = (scheduler_timer_t){node, task->ops->handle_timer};
    node.tiebreaker++;
    task->timeout_timer = (scheduler_timer_t){node, handle_timeout};
    scheduler_timer_set(self, &task->timeout_timer,
                        get_timeout_deadline(self->now_ms, options->timeout_ms));
    task->ops->start_task(task, options->targets, options->target_count);
}

scheduler_task_t *scheduler_task_find(const fedmq_scheduler_t *self, uint64_t id)
{
    scheduler_task_t **found = tfind(&id, &self->tasks, compare_keys);
    return found ? *found : nullptr;
}

static void free_task(void *item)
{
    scheduler_task_t *task = item;
    for (size_t i = 0; i < task->target_count; i++)
        free(task->targets[i]);
    scheduler_heap_release(&task->queue);
    free(task->targets);
    free(task->initial_sites);
    free(task);
}

void scheduler_task_end(scheduler_task_t *task, fedmq_status_t status)
{
    fedmq_scheduler_t *self = task->scheduler;
    fedmq_no_response_reason_t cause =
        status == FEDMQ_STATUS_TIMEOUT ? FEDMQ_NO_RESPONSE_TIMEOUT : FEDMQ_NO_RESPONSE_ENDED;
    for (size_t i = 0; i < task->target_count; i++)
        scheduler_target_abandon(task->targets[i], cause);
    scheduler_emit_action(
        self,
        (fedmq_action_t){.kind = FEDMQ_ACTION_END, .user = task->options.user, .status = status});

    scheduler_dynamic_close(task);
    scheduler_timer_set(self, &task->pattern_timer, FEDMQ_NEVER);
    scheduler_timer_set(self, &task->timeout_timer, FEDMQ_NEVER);
    tdelete(task, &self->tasks, compare_keys);
    self->task_count--;
    free_task(task);
}

void scheduler_tasks_destroy(fedmq_scheduler_t *self)
{
    while (self->superseded) /* the tasks own the targets */
        tdelete(*(void **)self->superseded, &self->superseded, compare_keys);
    tdestroy(self->tasks, free_task);
}
