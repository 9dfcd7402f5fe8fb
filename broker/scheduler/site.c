/* The connection state of sites, and their timeouts.
 *
 * Each site has one timer, set to the earliest site_timeout_ms deadline in waiting_targets. The
 * cost of a disconnection or reconnection is thus independent of the number of tasks. */
#include "broker/scheduler/internal.h"

static void handle_site_timeout(void *owner)
{
    scheduler_site_t *site = owner;
    task_target_t *target = scheduler_heap_get_first(&site->waiting_targets)->owner;
    scheduler_target_abandon(target, FEDMQ_NO_RESPONSE_LOST);
    target->task->ops->handle_site_lost(target);
}

scheduler_site_t *scheduler_site_find(const fedmq_scheduler_t *self, fedmq_site_t id)
{
    return id < self->site_capacity ? self->sites[id] : nullptr;
}

scheduler_site_t *scheduler_site_find_or_add(fedmq_scheduler_t *self, fedmq_site_t id)
{
    scheduler_site_t *site = scheduler_site_find(self, id);
    if (site)
        return site;
    site = fedmq_alloc(1, sizeof *site);
    *site = (scheduler_site_t){
        .scheduler = self, .id = id, .disconnected_ms = self->now_ms, .removed_ms = FEDMQ_NEVER};
    site->loss_timer = (scheduler_timer_t){{.owner = site, .tiebreaker = id}, handle_site_timeout};
    self->sites =
        fedmq_grow(self->sites, &self->site_capacity, id + 1UL, sizeof(scheduler_site_t *));
    self->sites[id] = site;
    return site;
}

bool scheduler_site_is_ready(const scheduler_site_t *site)
{
    return site->is_connected && site->assignment == 0;
}

void scheduler_update_loss_timer(scheduler_site_t *site)
{
    const heap_node_t *first = scheduler_heap_get_first(&site->waiting_targets);
    uint64_t due_ms = FEDMQ_NEVER;
    if (first && !site->is_connected)
        due_ms = FEDMQ_MIN(add_saturating(site->disconnected_ms, first->key), site->removed_ms);
    scheduler_timer_set(site->scheduler, &site->loss_timer, due_ms);
}

void scheduler_start_waiting(task_target_t *target)
{
    scheduler_heap_put(&target->site->waiting_targets, &target->waiting_node,
                       get_timeout_deadline(0, target->task->options.site_timeout_ms));
    scheduler_update_loss_timer(target->site);
}

void scheduler_stop_waiting(task_target_t *target)
{
    scheduler_heap_remove(&target->waiting_node);
    scheduler_update_loss_timer(target->site);
}
