#include "broker/core/internal.h"

static void run_work(void *user)
{
    fedmq_async_work_t *self = user;
    self->has_failed = self->run && !self->run(self, &self->error);
}

/* The work stays at the head of its queue until `done`, which may enqueue more, has returned. */
static void complete_work(void *user)
{
    fedmq_async_work_t *self = user;
    if (self->task)
        self->task->bound_work = nullptr;
    self->done(self, self->has_failed ? &self->error : nullptr);
    if (self->queue) {
        STAILQ_REMOVE_HEAD(self->queue, link);
        if (!STAILQ_EMPTY(self->queue))
            self->host->submit_work(self->host->disk_pool, &STAILQ_FIRST(self->queue)->work);
    }
    if (self->job)
        fedmq_job_schedule(self->job);
    fedmq_params_release(&self->model.params);
    fedmq_requester_release(&self->requester);
    free(self);
}

void *fedmq_async_work_new(size_t bytes, fedmq_work_run_fn *run, fedmq_work_done_fn *done)
{
    fedmq_async_work_t *self = fedmq_alloc(1, bytes);
    self->run = run;
    self->done = done;
    self->work = (fedmq_work_t){.run = run_work, .done = complete_work, .user = self};
    return self;
}

void fedmq_async_work_set_request(fedmq_async_work_t *self, fedmq_requester_t *requester,
                                  uint64_t request)
{
    self->requester = fedmq_requester_retain(requester);
    self->request = request;
}

void fedmq_async_work_submit(fedmq_async_work_t *self, fedmq_host_t *host)
{
    self->host = host;
    host->submit_work(host->pool, &self->work);
}

void fedmq_async_work_enqueue(fedmq_async_work_t *self, fedmq_host_t *host,
                              fedmq_work_queue_t *queue)
{
    self->host = host;
    self->queue = queue;
    if (STAILQ_EMPTY(queue))
        host->submit_work(host->disk_pool, &self->work);
    STAILQ_INSERT_TAIL(queue, self, link);
}

void fedmq_job_enqueue_work(fedmq_job_t *self, fedmq_async_work_t *work)
{
    work->job = self;
    fedmq_async_work_enqueue(work, self->info.host, &self->work_queue);
}

bool fedmq_job_has_queued_work(const fedmq_job_t *self)
{
    return !STAILQ_EMPTY(&self->work_queue);
}

void fedmq_task_bind_work(fedmq_broker_task_t *self, fedmq_async_work_t *work)
{
    assert(!self->bound_work);
    self->bound_work = work;
    work->task = self;
}
