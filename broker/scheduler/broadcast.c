/* A broadcast assigns every target, with one shared assignment. */
#include "broker/scheduler/internal.h"

static void start_task(scheduler_task_t *task, const fedmq_site_t *targets, size_t count)
{
    task->broadcast.assignment = ++task->scheduler->last_assignment;
    for (size_t i = 0; i < count; i++) {
        scheduler_site_t *site = scheduler_site_find_or_add(task->scheduler, targets[i]);
        if (site->broadcast_serial != task->serial)
            scheduler_enqueue_target(scheduler_target_add(task, site));
        site->broadcast_serial = task->serial;
    }
}

static uint64_t begin_assignment(task_target_t *target)
{
    return target->task->broadcast.assignment;
}

static void end_if_complete(scheduler_task_t *task)
{
    const broadcast_state_t *counts = &task->broadcast;
    if (counts->response_count + counts->lost_count < task->target_count)
        return;
    size_t minimum = task->options.min_responses;
    bool is_ok = counts->lost_count == 0 || (minimum > 0 && counts->accepted_count >= minimum);
    scheduler_task_end(task, is_ok ? FEDMQ_STATUS_OK : FEDMQ_STATUS_SITE_LOST);
}

static void handle_response(task_target_t *target, bool is_accepted)
{
    scheduler_task_t *task = target->task;
    task->broadcast.response_count++;
    if (is_accepted && ++task->broadcast.accepted_count == task->options.min_responses)
        scheduler_timer_set(
            task->scheduler, &task->pattern_timer,
            add_saturating(task->scheduler->now_ms, task->options.wait_after_min_ms));
    end_if_complete(task);
}

static void handle_site_lost(task_target_t *target)
{
    target->task->broadcast.lost_count++;
    end_if_complete(target->task);
}

static void handle_timer(void *task)
{
    scheduler_task_end(task, FEDMQ_STATUS_OK);
}

const pattern_ops_t scheduler_broadcast_ops = {.start_task = start_task,
                                               .begin_assignment = begin_assignment,
                                               .handle_response = handle_response,
                                               .handle_site_lost = handle_site_lost,
                                               .handle_timer = handle_timer};
