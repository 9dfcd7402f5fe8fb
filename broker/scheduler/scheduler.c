/* The handlers of events, each of which ends with fedmq_scheduler_tick. */
#include "broker/scheduler/internal.h"
#include "common/limits.h"

#include <inttypes.h>

fedmq_scheduler_t *fedmq_scheduler_new(void)
{
    fedmq_scheduler_t *self = fedmq_alloc(1, sizeof *self);
    TAILQ_INIT(&self->dynamic_tasks);
    return self;
}

void fedmq_scheduler_destroy(fedmq_scheduler_t **self_p)
{
    fedmq_scheduler_t *self = *self_p;
    *self_p = nullptr;
    if (!self)
        return;
    scheduler_tasks_destroy(self);
    for (size_t id = 0; id < self->site_capacity; id++) {
        if (!self->sites[id])
            continue;
        scheduler_heap_release(&self->sites[id]->queue);
        scheduler_heap_release(&self->sites[id]->waiting_targets);
        free(self->sites[id]);
    }
    free(self->sites);
    scheduler_heap_release(&self->candidates);
    scheduler_heap_release(&self->timers);
    free(self->actions);
    free(self);
}

static void release_site(scheduler_site_t *site)
{
    site->assignment = 0;
    site->assigned_target = nullptr;
    if (scheduler_site_is_ready(site))
        scheduler_dynamic_join(site);
    scheduler_enqueue_site_candidate(site);
}

void fedmq_scheduler_connect_site(fedmq_scheduler_t *self, fedmq_site_t site, uint64_t now_ms)
{
    /* Timers that were due before the reconnection decide whether the assignment is still open. */
    fedmq_scheduler_tick(self, now_ms);
    scheduler_site_t *state = scheduler_site_find_or_add(self, site);
    state->is_connected = true;
    state->removed_ms = FEDMQ_NEVER;
    scheduler_update_loss_timer(state);
    if (state->assigned_target && state->assigned_target->state == TARGET_ASSIGNED)
        scheduler_emit_assignment(state->assigned_target);
    else
        release_site(state);
    fedmq_scheduler_tick(self, now_ms);
}

void fedmq_scheduler_disconnect_site(fedmq_scheduler_t *self, fedmq_site_t site, bool is_removed,
                                     uint64_t now_ms)
{
    self->now_ms = now_ms;
    scheduler_site_t *state = scheduler_site_find_or_add(self, site);
    if (state->is_connected)
        state->disconnected_ms = now_ms;
    if (is_removed)
        state->removed_ms = FEDMQ_MIN(state->removed_ms, now_ms);
    state->is_connected = false;
    scheduler_update_loss_timer(state);
    fedmq_scheduler_tick(self, now_ms);
}

void fedmq_scheduler_set_site_absent(fedmq_scheduler_t *self, fedmq_site_t site, uint64_t since_ms)
{
    if (!scheduler_site_find(self, site))
        scheduler_site_find_or_add(self, site)->disconnected_ms = since_ms;
}

bool fedmq_scheduler_open_task(fedmq_scheduler_t *self, const fedmq_task_options_t *options,
                               uint64_t now_ms, fedmq_error_t *err)
{
    if (options->target_count == 0 &&
        (options->pattern == FEDMQ_BROADCAST || !options->dynamic_targets))
        return fedmq_reject(err,
                            "the task has no targets: specify sites, or wait for sites to connect");
    if (scheduler_task_find(self, options->id))
        return fedmq_fail(err, FEDMQ_EXISTS, "task %" PRIu64 " is already open", options->id);
    if (self->task_count == FEDMQ_MAX_OPEN_TASKS)
        return fedmq_reject(err,
                            "the job has %d open tasks, which is the limit: wait for a task to end",
                            FEDMQ_MAX_OPEN_TASKS);
    self->now_ms = now_ms;
    scheduler_task_start(self, options);
    fedmq_scheduler_tick(self, now_ms);
    return true;
}

void fedmq_scheduler_cancel_task(fedmq_scheduler_t *self, uint64_t task_id, fedmq_status_t status,
                                 uint64_t now_ms)
{
    scheduler_task_t *task = scheduler_task_find(self, task_id);
    if (task)
        scheduler_task_end(task, status);
    fedmq_scheduler_tick(self, now_ms);
}

fedmq_assignment_state_t fedmq_scheduler_get_assignment_state(const fedmq_scheduler_t *self,
                                                              fedmq_site_t site,
                                                              uint64_t assignment, void **user)
{
    const scheduler_site_t *state = scheduler_site_find(self, site);
    const task_target_t *target = state ? scheduler_target_find(state, assignment) : nullptr;
    if (!target)
        return FEDMQ_ASSIGNMENT_CLOSED;
    *user = target->task->options.user;
    return target->state == TARGET_ASSIGNED ? FEDMQ_ASSIGNMENT_OPEN : FEDMQ_ASSIGNMENT_LATE;
}

static void count_response(task_target_t *target, bool is_accepted)
{
    bool is_late = target->state == TARGET_SUPERSEDED;
    scheduler_target_complete(target);
    if (is_late)
        return;
    if (!is_accepted && target->task->options.stop_on_error)
        scheduler_task_end(target->task, FEDMQ_STATUS_ERROR);
    else
        target->task->ops->handle_response(target, is_accepted);
}

void fedmq_scheduler_record_response(fedmq_scheduler_t *self, fedmq_site_t site,
                                     uint64_t assignment, bool is_accepted, uint64_t now_ms)
{
    self->now_ms = now_ms;
    scheduler_site_t *state = scheduler_site_find_or_add(self, site);
    task_target_t *target = scheduler_target_find(state, assignment);
    if (target)
        count_response(target, is_accepted);
    if (state->assignment == assignment)
        release_site(state);
    fedmq_scheduler_tick(self, now_ms);
}
