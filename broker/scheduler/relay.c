/* A relay assigns its targets one at a time. A send is a relay that ends after its first step.
 *
 * Either a step blocks the task, and pattern_timer is set for result_timeout_ms, or a window of
 * targets is queued, and pattern_timer is set for assignment_timeout_ms. A sequential window starts
 * with one target and widens at each expiry. With FEDMQ_ORDER_ANY, the window contains every target
 * until the first expiry.
 *
 *     a   b  [c   d]  e   .   .
 *     passed   window         ^ the relay ends when the window would reach this index */
#include "broker/scheduler/internal.h"

static bool is_send(const scheduler_task_t *task)
{
    return task->options.pattern == FEDMQ_SEND;
}

static bool is_sequential(const scheduler_task_t *task)
{
    return task->options.order == FEDMQ_ORDER_SEQUENTIAL;
}

static void enqueue_if_idle(scheduler_task_t *task, size_t index)
{
    if (index < task->target_count && task->targets[index]->state == TARGET_IDLE)
        scheduler_enqueue_target(task->targets[index]);
}

/* The timer is never due immediately, so that each width is tried even after a late tick. */
static void schedule_widening(scheduler_task_t *task, uint64_t from_ms)
{
    task->relay.widen_ms = get_timeout_deadline(from_ms, task->options.assignment_timeout_ms);
    scheduler_timer_set(
        task->scheduler, &task->pattern_timer,
        FEDMQ_MAX(task->relay.widen_ms, add_saturating(task->scheduler->now_ms, 1)));
}

static void open_window(scheduler_task_t *task, uint64_t from_ms)
{
    relay_state_t *relay = &task->relay;
    task->is_blocked = false;
    if (is_sequential(task)) {
        while (relay->window_start < task->target_count &&
               task->targets[relay->window_start]->state == TARGET_DONE)
            relay->window_start++;
        relay->window_end = relay->window_start + 1;
        enqueue_if_idle(task, relay->window_start);
    }
    bool awaits_first_target = task->target_count == 0;
    if (task->queued_count == 0 && !awaits_first_target) {
        scheduler_task_end(task, relay->status);
        return;
    }
    scheduler_enqueue_task_candidate(task);
    schedule_widening(task, from_ms);
}

/* Abandons the queued targets before the index `end`. */
static void skip_targets(scheduler_task_t *task, size_t end)
{
    for (size_t i = task->relay.window_start; i < end; i++)
        if (task->targets[i]->state == TARGET_QUEUED)
            scheduler_target_abandon(task->targets[i], FEDMQ_NO_RESPONSE_SKIPPED);
}

static void widen_window(scheduler_task_t *task)
{
    relay_state_t *relay = &task->relay;
    if (is_sequential(task) && relay->window_end <= task->target_count) {
        enqueue_if_idle(task, relay->window_end++);
        schedule_widening(task, relay->widen_ms);
        return;
    }
    skip_targets(task, task->target_count);
    scheduler_task_end(task,
                       relay->status == FEDMQ_STATUS_OK ? FEDMQ_STATUS_OK : FEDMQ_STATUS_TIMEOUT);
}

static void close_window(scheduler_task_t *task, const task_target_t *chosen)
{
    relay_state_t *relay = &task->relay;
    if (is_sequential(task))
        skip_targets(task, chosen->index);
    for (size_t i = relay->window_start; i < FEDMQ_MIN(relay->window_end, task->target_count); i++)
        scheduler_dequeue_target(task->targets[i]);
    relay->window_start = relay->window_end = chosen->index + 1;
}

void scheduler_relay_append(scheduler_task_t *task, scheduler_site_t *site)
{
    task_target_t *target = scheduler_target_add(task, site);
    if (target->index < task->relay.window_end)
        scheduler_enqueue_target(target);
}

static void start_task(scheduler_task_t *task, const fedmq_site_t *targets, size_t count)
{
    task->relay.status = FEDMQ_STATUS_SITE_LOST;
    task->relay.window_end = is_sequential(task) ? 0 : SIZE_MAX;
    for (size_t i = 0; i < count; i++)
        scheduler_relay_append(task, scheduler_site_find_or_add(task->scheduler, targets[i]));
    if (task->options.dynamic_targets)
        scheduler_dynamic_open(task, targets, count);
    open_window(task, task->scheduler->now_ms);
}

static uint64_t begin_assignment(task_target_t *target)
{
    scheduler_task_t *task = target->task;
    relay_state_t *relay = &task->relay;
    task->is_blocked = true;
    if (is_sequential(task) || is_send(task))
        close_window(task, target);
    if (is_send(task))
        scheduler_dynamic_close(task);
    if (relay->step)
        scheduler_target_supersede(relay->step);
    relay->step = target;
    relay->status = FEDMQ_STATUS_TIMEOUT;
    /* A response at step_due_ms is in time, so the timer expires 1 ms later. */
    relay->step_due_ms =
        get_timeout_deadline(task->scheduler->now_ms, task->options.result_timeout_ms);
    scheduler_timer_set(task->scheduler, &task->pattern_timer,
                        add_saturating(relay->step_due_ms, 1));
    return ++task->scheduler->last_assignment;
}

static void advance_relay(scheduler_task_t *task, uint64_t from_ms)
{
    if (is_send(task))
        scheduler_task_end(task, task->relay.status);
    else
        open_window(task, from_ms);
}

static void finish_step(scheduler_task_t *task, fedmq_status_t status)
{
    /* An overdue step has an open window after it, which restarts. */
    if (is_sequential(task))
        close_window(task, task->relay.step);
    task->relay.step = nullptr;
    task->relay.status = status;
    advance_relay(task, task->scheduler->now_ms);
}

static void handle_response(task_target_t *target, bool is_accepted)
{
    scheduler_task_t *task = target->task;
    finish_step(task, !is_accepted && is_send(task) ? FEDMQ_STATUS_ERROR : FEDMQ_STATUS_OK);
}

static void handle_site_lost(task_target_t *target)
{
    scheduler_task_t *task = target->task;
    if (task->options.stop_on_error && !is_send(task))
        scheduler_task_end(task, FEDMQ_STATUS_SITE_LOST);
    else if (target == task->relay.step)
        finish_step(task, FEDMQ_STATUS_SITE_LOST);
    else if (!task->is_blocked && task->queued_count == 0)
        open_window(task, task->scheduler->now_ms);
}

static void handle_timer(void *owner)
{
    scheduler_task_t *task = owner;
    if (!task->is_blocked) {
        widen_window(task);
        return;
    }
    /* The task stops waiting for the step, but a response counts until the next assignment. */
    task->relay.step->is_overdue = true;
    scheduler_stop_waiting(task->relay.step);
    advance_relay(task, task->relay.step_due_ms);
}

const pattern_ops_t scheduler_relay_ops = {.start_task = start_task,
                                           .begin_assignment = begin_assignment,
                                           .handle_response = handle_response,
                                           .handle_site_lost = handle_site_lost,
                                           .handle_timer = handle_timer};
