/* A run: feeds messages and time to the job's scheduler, and performs the scheduler's actions. */
#include "broker/core/internal.h"

#include <sodium.h>

void fedmq_job_begin_run(fedmq_job_t *self, fedmq_requester_t *controller)
{
    fedmq_job_info_t *info = &self->info;
    self->scheduler = fedmq_scheduler_new();
    memset(self->run_values, 0, sizeof self->run_values);
    info->controller = controller;
    info->has_opened_task = false;
    randombytes_buf(&info->run, sizeof info->run);
    info->run = info->run >> 1 | 1;
    for (size_t i = 0; i < info->site_count; i++)
        if (info->sites[i]->info.connection.session)
            fedmq_scheduler_connect_site(self->scheduler, i, info->host->now_ms);
        else
            fedmq_job_site_report_absence(info->sites[i]);
    fedmq_job_publish(self, (fedmq_job_event_t){.kind = FEDMQ_ON_RUN_STARTED});
}

void fedmq_job_end_run(fedmq_job_t *self)
{
    fedmq_job_info_t *info = &self->info;
    if (!self->scheduler)
        return;
    for (size_t i = 0; i < info->site_count; i++) {
        fedmq_job_site_t *site = info->sites[i];
        fedmq_job_site_abandon_upload(site);
        site->info.assignment = site->pending_response_count = site->last_ack.assignment = 0;
        fedmq_job_site_publish(site, FEDMQ_ON_SITE_PHASE_CHANGED);
    }
    for (fedmq_broker_task_t *task = TAILQ_FIRST(&self->tasks), *next; task; task = next) {
        next = TAILQ_NEXT(task, link);
        task->info.result.status =
            info->record.state == FEDMQ_STATE_ABORTED ? FEDMQ_STATUS_ABORTED : FEDMQ_STATUS_ERROR;
        task->info.result.metric_count = 0;
        fedmq_job_publish(self, (fedmq_job_event_t){FEDMQ_ON_TASK_INTERRUPTED, .task = task});
        fedmq_task_destroy(task);
    }
    fedmq_scheduler_destroy(&self->scheduler);
    info->run = 0;
    info->controller = nullptr;
    fedmq_job_publish(self, (fedmq_job_event_t){.kind = FEDMQ_ON_RUN_ENDED});
}

/* A message about an ack that is no longer deferred is stale, and is dropped. */
static bool forward_to_reducers(fedmq_job_site_t *site, fedmq_value_t fields, fedmq_error_t *err)
{
    uint64_t run = fedmq_get_uint(fields, "run"), assignment = fedmq_get_uint(fields, "assignment");
    if (run == site->info.job->info.run && fedmq_job_site_is_ack_deferred(site, assignment))
        FEDMQ_FOR_EACH_REDUCER (reducer, site->deferring_task)
            if (reducer->ops->handle_message)
                return reducer->ops->handle_message(reducer->state, site, fields, err);
    return fedmq_message_check(fields.message, err);
}

bool fedmq_job_handle_message(fedmq_job_t *self, fedmq_job_site_t *site, fedmq_value_t fields,
                              fedmq_error_t *err)
{
    static const struct {
        const char *type;
        bool (*handle)(fedmq_job_site_t *, fedmq_value_t, fedmq_error_t *);
    } handlers[] = {{"update", fedmq_job_site_handle_update},
                    {"idle", fedmq_job_site_handle_idle},
                    {"census", fedmq_job_site_handle_counts},
                    {"secure", forward_to_reducers}};
    const char *type = fields.message->type;
    for (size_t i = 0; site && i < FEDMQ_COUNT(handlers); i++)
        if (strcmp(type, handlers[i].type) == 0)
            return handlers[i].handle(site, fields, err);
    const fedmq_driver_t *driver = self->info.driver;
    if (driver->handle_message)
        return driver->handle_message(self->info.driver_state, site, fields, err);
    return fedmq_reject(err, "this job takes no \"%s\" message", type);
}

static void withdraw_assignment(fedmq_job_t *self, fedmq_job_site_t *site, uint64_t assignment)
{
    if (fedmq_limiter_dequeue(site)) {
        fedmq_scheduler_record_response(self->scheduler, site->info.index, assignment, false,
                                        self->info.host->now_ms);
        return;
    }
    auto message = fedmq_begin_message("withdraw");
    fedmq_put_uint(&message, "run", self->info.run);
    fedmq_put_uint(&message, "assignment", assignment);
    fedmq_job_site_send(site, &message);
    if (site->info.assignment == assignment)
        fedmq_job_site_withdraw_offer(site);
    fedmq_job_site_publish(site, FEDMQ_ON_SITE_PHASE_CHANGED);
}

static void perform_action(fedmq_job_t *self, const fedmq_action_t *action)
{
    fedmq_broker_task_t *task = action->user;
    fedmq_job_site_t **sites = self->info.sites;
    switch (action->kind) {
    case FEDMQ_ACTION_ASSIGN:
        fedmq_limiter_assign(task, sites[action->site], action->assignment);
        break;
    case FEDMQ_ACTION_WITHDRAW:
        withdraw_assignment(self, sites[action->site], action->assignment);
        break;
    case FEDMQ_ACTION_NO_RESPONSE:
        fedmq_task_add_missing_response(task, sites[action->site], action->cause);
        fedmq_job_site_reject_closed_upload(self->info.sites[action->site]);
        break;
    case FEDMQ_ACTION_END:
        fedmq_task_close(task, action->status);
    }
}

void fedmq_job_perform_actions(fedmq_job_t *self)
{
    fedmq_action_t action;
    while (self->scheduler && self->info.lifecycle == FEDMQ_JOB_RUNNING &&
           fedmq_scheduler_take_action(self->scheduler, &action))
        perform_action(self, &action);
    for (fedmq_broker_task_t *task = LIST_FIRST(&self->reducing_tasks), *next;
         task && self->info.lifecycle == FEDMQ_JOB_RUNNING; task = next) {
        next = LIST_NEXT(task, reducing_link);
        /* Only the reducer whose step is running gets the event, since it may destroy the task. */
        auto reducer = &task->reducers[task->completed_step_count];
        fedmq_job_event_t event = {FEDMQ_ON_ADVANCE, self, .task = task};
        if (reducer->ops->handle_event)
            reducer->ops->handle_event(reducer->state, &event);
    }
    fedmq_job_publish(self, (fedmq_job_event_t){.kind = FEDMQ_ON_ADVANCE});
}

void fedmq_job_cancel_task(fedmq_job_t *job, uint64_t id)
{
    fedmq_scheduler_cancel_task(job->scheduler, id, FEDMQ_STATUS_CANCELLED, job->info.host->now_ms);
    fedmq_broker_task_t *task;
    LIST_FOREACH (task, &job->reducing_tasks, reducing_link)
        if (task->info.spec.options.id == id)
            fedmq_job_publish(job, (fedmq_job_event_t){FEDMQ_ON_TASK_CANCELLED, .task = task});
    fedmq_job_schedule(job);
}

void fedmq_job_tick(fedmq_job_t *self)
{
    uint64_t now_ms = self->info.host->now_ms;
    if (self->info.lifecycle == FEDMQ_JOB_RUNNING && self->scheduler) {
        fedmq_broker_task_t *task;
        TAILQ_FOREACH (task, &self->tasks, link) {
            fedmq_limiter_tick(task);
            fedmq_job_publish(self, (fedmq_job_event_t){FEDMQ_ON_TICK, .task = task});
        }
        if (now_ms >= fedmq_scheduler_get_deadline_ms(self->scheduler)) {
            fedmq_scheduler_tick(self->scheduler, now_ms);
            fedmq_job_schedule(self);
        }
    }
    fedmq_job_publish(self, (fedmq_job_event_t){.kind = FEDMQ_ON_TICK});
}
