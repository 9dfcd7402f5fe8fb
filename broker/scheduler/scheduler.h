/* One job's task state machine, which decides when each site gets which task. It takes events and
 * the time, and returns actions. It does no I/O and reads no clock. One thread at a time.
 *
 * Sites are small integers that the caller chooses. Assignments are numbered from 1: all targets of
 * a broadcast share one, and each step of a relay has its own. A site is busy from its assignment
 * until its response, even if the task ends meanwhile, and ready when it is connected and not busy.
 *
 * Each target either responds or gets FEDMQ_ACTION_NO_RESPONSE, once per listing in a send or
 * relay, including the targets that a send did not use. A relay step that exceeds result_timeout_ms
 * stays open until the next assignment, is late afterwards, and is reported when the task ends. */
#pragma once

#include "common/error.h"

typedef struct fedmq_scheduler fedmq_scheduler_t;
typedef uint32_t fedmq_site_t;

#define FEDMQ_NEVER UINT64_MAX

/* A timeout of 0 means none. */
typedef struct {
    uint64_t id; /* unique among open tasks */
    void *user;  /* returned in the task's actions */
    fedmq_pattern_t pattern;
    const fedmq_site_t *targets;
    size_t target_count;
    uint64_t timeout_ms;
    uint64_t site_timeout_ms;
    bool stop_on_error;   /* a site's error, or a relay's lost site, ends the task */
    size_t min_responses; /* counts accepted responses; 0 means all targets */
    uint64_t wait_after_min_ms;
    fedmq_order_t order;
    uint64_t assignment_timeout_ms;
    uint64_t result_timeout_ms;
    bool dynamic_targets; /* not for a broadcast */
} fedmq_task_options_t;

typedef enum {
    FEDMQ_ACTION_ASSIGN,      /* send `assignment` to `site`; repeated on reconnection */
    FEDMQ_ACTION_WITHDRAW,    /* the task no longer waits for `assignment` */
    FEDMQ_ACTION_NO_RESPONSE, /* the target completed without a response; see `cause` */
    FEDMQ_ACTION_END,         /* the task's last action; see `status` */
} fedmq_action_kind_t;

typedef enum {
    FEDMQ_NO_RESPONSE_TIMEOUT, /* timeout_ms or result_timeout_ms expired */
    FEDMQ_NO_RESPONSE_LOST,    /* the site left, or site_timeout_ms expired */
    FEDMQ_NO_RESPONSE_SKIPPED, /* the site was not ready within assignment_timeout_ms */
    FEDMQ_NO_RESPONSE_ENDED,   /* the task ended first, for another reason */
} fedmq_no_response_reason_t;

typedef struct {
    fedmq_action_kind_t kind;
    void *user;
    fedmq_site_t site;
    uint64_t assignment;
    fedmq_no_response_reason_t cause;
    fedmq_status_t status;
} fedmq_action_t;

/* The effect that a response to an assignment would have now. */
typedef enum {
    FEDMQ_ASSIGNMENT_OPEN, /* the response counts */
    FEDMQ_ASSIGNMENT_LATE, /* superseded in an open task: report the response, but do not use it */
    FEDMQ_ASSIGNMENT_CLOSED, /* the target or its task is done, or the assignment is unknown */
} fedmq_assignment_state_t;

fedmq_scheduler_t *fedmq_scheduler_new(void);
void fedmq_scheduler_destroy(fedmq_scheduler_t **self_p);

/* On reconnection, repeats the site's assignment if it is still open, or else makes the site ready.
 */
void fedmq_scheduler_connect_site(fedmq_scheduler_t *self, fedmq_site_t site, uint64_t now_ms);

/* `is_removed` means that the site left or was revoked: no task waits for it until it reconnects.
 */
void fedmq_scheduler_disconnect_site(fedmq_scheduler_t *self, fedmq_site_t site, bool is_removed,
                                     uint64_t now_ms);

/* For a site that is new to this scheduler: site_timeout_ms counts from `since_ms`. */
void fedmq_scheduler_set_site_absent(fedmq_scheduler_t *self, fedmq_site_t site, uint64_t since_ms);

/* Copies `options`. A site that is new to this scheduler counts as disconnected since `now_ms`. */
bool fedmq_scheduler_open_task(fedmq_scheduler_t *self, const fedmq_task_options_t *options,
                               uint64_t now_ms, fedmq_error_t *err);

/* Ends the task, if it is open, with `status`. */
void fedmq_scheduler_cancel_task(fedmq_scheduler_t *self, uint64_t task_id, fedmq_status_t status,
                                 uint64_t now_ms);

/* Sets *user to the task's, unless the result is FEDMQ_ASSIGNMENT_CLOSED. */
fedmq_assignment_state_t fedmq_scheduler_get_assignment_state(const fedmq_scheduler_t *self,
                                                              fedmq_site_t site,
                                                              uint64_t assignment, void **user);

/* Records a complete response, which makes the site ready if `assignment` is its current one. The
 * response has the state that fedmq_scheduler_get_assignment_state last returned: timers fire
 * later. */
void fedmq_scheduler_record_response(fedmq_scheduler_t *self, fedmq_site_t site,
                                     uint64_t assignment, bool is_accepted, uint64_t now_ms);

/* Fires the timers that are due. */
void fedmq_scheduler_tick(fedmq_scheduler_t *self, uint64_t now_ms);

/* The time of the next tick, which may be earlier than necessary, or FEDMQ_NEVER. */
uint64_t fedmq_scheduler_get_deadline_ms(const fedmq_scheduler_t *self);

/* Dequeues the oldest action. Take all actions after each event: their assignments stay open until
 * the next event. */
bool fedmq_scheduler_take_action(fedmq_scheduler_t *self, fedmq_action_t *action);
