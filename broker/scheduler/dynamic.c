/* Dynamic targets: a ready site is appended to each dynamic task that does not list it. */
#include "broker/scheduler/internal.h"

#include <string.h>

static int compare_site_ids(const void *left, const void *right)
{
    fedmq_site_t a = *(const fedmq_site_t *)left;
    fedmq_site_t b = *(const fedmq_site_t *)right;
    return (a > b) - (a < b);
}

void scheduler_dynamic_open(scheduler_task_t *task, const fedmq_site_t *targets, size_t count)
{
    fedmq_scheduler_t *self = task->scheduler;
    task->initial_sites = fedmq_alloc(count, sizeof *targets);
    if (count > 0)
        memcpy(task->initial_sites, targets, count * sizeof *targets);
    qsort(task->initial_sites, count, sizeof *targets, compare_site_ids);
    TAILQ_INSERT_HEAD(&self->dynamic_tasks, task, dynamic_link);
    for (size_t id = 0; id < self->site_capacity; id++)
        if (self->sites[id] && scheduler_site_is_ready(self->sites[id]))
            scheduler_dynamic_join(self->sites[id]);
}

void scheduler_dynamic_close(scheduler_task_t *task)
{
    if (!task->initial_sites)
        return;
    TAILQ_REMOVE(&task->scheduler->dynamic_tasks, task, dynamic_link);
    free(task->initial_sites);
    task->initial_sites = nullptr;
}

void scheduler_dynamic_join(scheduler_site_t *site)
{
    scheduler_task_t *task;
    TAILQ_FOREACH (task, &site->scheduler->dynamic_tasks, dynamic_link) { /* newest first */
        if (task->serial <= site->dynamic_serial)
            break;
        if (!bsearch(&site->id, task->initial_sites, task->options.target_count, sizeof site->id,
                     compare_site_ids))
            scheduler_relay_append(task, site);
    }
    site->dynamic_serial = site->scheduler->last_serial;
}
