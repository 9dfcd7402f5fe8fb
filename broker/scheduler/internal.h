/* Declarations that the scheduler's source files share.
 *
 * A target is one entry in a task's list of sites. An event first updates tasks and sites, then
 * fires the due timers, and only then dispatches targets. No event thus closes an assignment that
 * it created.
 *
 *     IDLE <--> QUEUED --> ASSIGNED --> SUPERSEDED        and from each state to DONE */
#pragma once

#include "broker/scheduler/heap.h"
#include "broker/scheduler/scheduler.h"
#include "common/alloc.h"

#include <sys/queue.h>

typedef struct scheduler_task scheduler_task_t;
typedef struct task_target task_target_t;

/* Armed while `node` is in the heap of timers, with the due time as its key. `fire` gets
 * node.owner. Among timers that are due together, the lowest node.tiebreaker fires first. */
typedef struct {
    heap_node_t node;
    void (*fire)(void *owner);
} scheduler_timer_t;

typedef struct {
    fedmq_scheduler_t *scheduler;
    fedmq_site_t id;
    bool is_connected;
    uint64_t disconnected_ms;
    uint64_t removed_ms;            /* when the site left the job, or FEDMQ_NEVER */
    uint64_t assignment;            /* 0 unless the site is busy */
    task_target_t *assigned_target; /* of `assignment`, until it is withdrawn */
    scheduler_heap_t queue; /* targets queued while the site was not ready, oldest task first */
    scheduler_heap_t waiting_targets; /* keyed by site_timeout_ms */
    scheduler_timer_t loss_timer;     /* expires with the first of waiting_targets */
    uint64_t broadcast_serial;        /* of the last broadcast that listed the site */
    uint64_t dynamic_serial;          /* every dynamic task up to this serial lists the site */
} scheduler_site_t;

struct task_target {
    uint64_t assignment; /* first, for compare_keys */
    scheduler_task_t *task;
    scheduler_site_t *site;
    size_t index;
    enum { TARGET_IDLE, TARGET_QUEUED, TARGET_ASSIGNED, TARGET_SUPERSEDED, TARGET_DONE } state;
    bool is_overdue;          /* result_timeout_ms has expired */
    heap_node_t queue_node;   /* in site->queue, task->queue or scheduler->candidates */
    heap_node_t waiting_node; /* in site->waiting_targets */
};

/* A pattern's callbacks. All but begin_assignment may end the task, which frees it. */
typedef struct {
    void (*start_task)(scheduler_task_t *task, const fedmq_site_t *targets, size_t count);
    uint64_t (*begin_assignment)(task_target_t *target); /* returns the assignment's number */
    void (*handle_response)(task_target_t *target, bool is_accepted);
    void (*handle_site_lost)(task_target_t *target);
    void (*handle_timer)(void *task);
} pattern_ops_t;

typedef struct {
    uint64_t assignment;
    size_t response_count, accepted_count, lost_count;
} broadcast_state_t;

typedef struct {
    task_target_t *step; /* the latest assignment, until its response or the site's loss */
    size_t window_start; /* in sequential order, earlier targets are never queued again */
    size_t window_end;   /* may exceed target_count */
    uint64_t step_due_ms;
    uint64_t widen_ms;
    fedmq_status_t status; /* the task's status if no further target is assigned */
} relay_state_t;

struct scheduler_task {
    fedmq_task_options_t options; /* first, for compare_keys; options.targets is nullptr */
    fedmq_scheduler_t *scheduler;
    const pattern_ops_t *ops;
    uint64_t serial; /* increases with each task */
    task_target_t **targets;
    size_t target_count;
    size_t target_capacity;
    size_t queued_count;
    bool is_blocked;        /* a relay step is in progress, so no target is assigned */
    scheduler_heap_t queue; /* targets whose sites were ready while the task was blocked */
    scheduler_timer_t timeout_timer;
    scheduler_timer_t pattern_timer;
    fedmq_site_t *initial_sites; /* options.targets, sorted, while other sites may be added */
    TAILQ_ENTRY(scheduler_task) dynamic_link;
    union {
        broadcast_state_t broadcast;
        relay_state_t relay;
    };
};

struct fedmq_scheduler {
    uint64_t now_ms;
    uint64_t last_serial;
    uint64_t last_assignment;
    scheduler_site_t **sites; /* indexed by id, with gaps */
    size_t site_capacity;
    void *tasks; /* a search tree, by id */
    size_t task_count;
    void *superseded; /* a search tree of targets, by assignment */
    TAILQ_HEAD(scheduler_tasks, scheduler_task) dynamic_tasks;
    scheduler_heap_t candidates; /* targets to try at the end of this event */
    scheduler_heap_t timers;
    fedmq_action_t *actions;
    size_t action_count;
    size_t action_capacity;
    size_t taken_count;
};

/* Orders the search trees, whose items begin with a uint64_t key. */
static inline int compare_keys(const void *left, const void *right)
{
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}
static_assert(offsetof(scheduler_task_t, options.id) == 0);

static inline uint64_t add_saturating(uint64_t time_ms, uint64_t wait_ms)
{
    return wait_ms < FEDMQ_NEVER - time_ms ? time_ms + wait_ms : FEDMQ_NEVER;
}

/* A `timeout_ms` of 0 means no deadline. */
static inline uint64_t get_timeout_deadline(uint64_t time_ms, uint64_t timeout_ms)
{
    return timeout_ms > 0 ? add_saturating(time_ms, timeout_ms) : FEDMQ_NEVER;
}

/* ---- queues.c ---- */

void scheduler_emit_action(fedmq_scheduler_t *self, fedmq_action_t action);

/* FEDMQ_NEVER disarms the timer. */
void scheduler_timer_set(fedmq_scheduler_t *self, scheduler_timer_t *timer, uint64_t due_ms);

/* ---- site.c ---- */

scheduler_site_t *scheduler_site_find(const fedmq_scheduler_t *self, fedmq_site_t id);
scheduler_site_t *scheduler_site_find_or_add(fedmq_scheduler_t *self, fedmq_site_t id);
bool scheduler_site_is_ready(const scheduler_site_t *site);
void scheduler_update_loss_timer(scheduler_site_t *site);

/* A waiting target is abandoned if its site stays disconnected for site_timeout_ms. */
void scheduler_start_waiting(task_target_t *target);
void scheduler_stop_waiting(task_target_t *target);

/* ---- dispatch.c ---- */

void scheduler_enqueue_target(task_target_t *target);

/* Makes a queued target idle. Does nothing in any other state. */
void scheduler_dequeue_target(task_target_t *target);

/* Call these when `site` may have become ready, or `task` is no longer blocked. */
void scheduler_enqueue_site_candidate(scheduler_site_t *site);
void scheduler_enqueue_task_candidate(scheduler_task_t *task);

/* ---- target.c ---- */

task_target_t *scheduler_target_add(scheduler_task_t *task, scheduler_site_t *site);
void scheduler_emit_assignment(const task_target_t *target);
void scheduler_target_supersede(task_target_t *target);

/* Returns the target that a response to `assignment` would complete, or nullptr. */
task_target_t *scheduler_target_find(const scheduler_site_t *site, uint64_t assignment);
void scheduler_target_complete(task_target_t *target);

/* Completes `target` without a response, unless it is already done. */
void scheduler_target_abandon(task_target_t *target, fedmq_no_response_reason_t cause);

/* ---- task.c ---- */

void scheduler_task_start(fedmq_scheduler_t *self, const fedmq_task_options_t *options);
scheduler_task_t *scheduler_task_find(const fedmq_scheduler_t *self, uint64_t id);

/* Abandons the remaining targets, and frees `task`. */
void scheduler_task_end(scheduler_task_t *task, fedmq_status_t status);
void scheduler_tasks_destroy(fedmq_scheduler_t *self);

/* ---- dynamic.c ---- */

/* Allows sites other than `targets` to be added to `task`, and adds those that are ready. */
void scheduler_dynamic_open(scheduler_task_t *task, const fedmq_site_t *targets, size_t count);
void scheduler_dynamic_close(scheduler_task_t *task);

/* Adds a ready site to the dynamic tasks that do not list it. */
void scheduler_dynamic_join(scheduler_site_t *site);

/* ---- broadcast.c and relay.c ---- */

extern const pattern_ops_t scheduler_broadcast_ops;
extern const pattern_ops_t scheduler_relay_ops;

void scheduler_relay_append(scheduler_task_t *task, scheduler_site_t *site);
