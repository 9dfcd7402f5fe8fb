/* The state transitions of a target, and their actions. */
#include "broker/scheduler/internal.h"

#include <search.h>

static fedmq_action_t make_action(const task_target_t *target, fedmq_action_kind_t kind)
{
    return (fedmq_action_t){.kind = kind,
                            .user = target->task->options.user,
                            .site = target->site->id,
                            .assignment = target->assignment};
}

task_target_t *scheduler_target_add(scheduler_task_t *task, scheduler_site_t *site)
{
    task_target_t *target = fedmq_alloc(1, sizeof *target);
    heap_node_t node = {.owner = target, .tiebreaker = ++task->scheduler->last_serial};
    *target = (task_target_t){.task = task,
                              .site = site,
                              .index = task->target_count,
                              .queue_node = node,
                              .waiting_node = node};
    task->targets = fedmq_grow(task->targets, &task->target_capacity, task->target_count + 1,
                               sizeof(task_target_t *));
    task->targets[task->target_count++] = target;
    return target;
}

void scheduler_emit_assignment(const task_target_t *target)
{
    scheduler_emit_action(target->task->scheduler, make_action(target, FEDMQ_ACTION_ASSIGN));
}

/* The site may reconnect, get another assignment and still respond, so the target must be found
 * without assigned_target. */
void scheduler_target_supersede(task_target_t *target)
{
    target->state = TARGET_SUPERSEDED;
    if (!tsearch(target, &target->task->scheduler->superseded, compare_keys))
        fedmq_abort_out_of_memory();
}

task_target_t *scheduler_target_find(const scheduler_site_t *site, uint64_t assignment)
{
    if (site->assigned_target && site->assigned_target->assignment == assignment)
        return site->assigned_target;
    task_target_t **found = tfind(&assignment, &site->scheduler->superseded, compare_keys);
    return found && (*found)->site == site ? *found : nullptr;
}

void scheduler_target_complete(task_target_t *target)
{
    scheduler_dequeue_target(target);
    scheduler_stop_waiting(target);
    if (target->state == TARGET_SUPERSEDED)
        tdelete(target, &target->task->scheduler->superseded, compare_keys);
    if (target->site->assigned_target == target)
        target->site->assigned_target = nullptr;
    target->state = TARGET_DONE;
}

void scheduler_target_abandon(task_target_t *target, fedmq_no_response_reason_t cause)
{
    if (target->state == TARGET_DONE)
        return;
    if (target->site->assigned_target == target)
        scheduler_emit_action(target->task->scheduler, make_action(target, FEDMQ_ACTION_WITHDRAW));
    fedmq_action_t action = make_action(target, FEDMQ_ACTION_NO_RESPONSE);
    action.cause = target->is_overdue ? FEDMQ_NO_RESPONSE_TIMEOUT : cause;
    scheduler_emit_action(target->task->scheduler, action);
    scheduler_target_complete(target);
}
