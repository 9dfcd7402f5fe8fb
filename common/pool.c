#include "common/pool.h"

#include "common/alloc.h"
#include "common/thread.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

STAILQ_HEAD(work_queue, fedmq_work);

struct fedmq_pool {
    pthread_mutex_t lock;
    pthread_cond_t has_work;
    struct work_queue waiting, finished;
    bool is_stopping;
    int wakeup_fd;
    size_t uncollected_count;
    size_t thread_count;
    pthread_t *threads;
};

static void *run_pool_thread(void *argument)
{
    fedmq_pool_t *self = argument;
    pthread_mutex_lock(&self->lock);
    while (!self->is_stopping) {
        fedmq_work_t *work = STAILQ_FIRST(&self->waiting);
        if (!work) {
            pthread_cond_wait(&self->has_work, &self->lock);
            continue;
        }
        STAILQ_REMOVE_HEAD(&self->waiting, link);
        pthread_mutex_unlock(&self->lock);
        work->run(work->user);

        pthread_mutex_lock(&self->lock);
        bool is_first = STAILQ_EMPTY(&self->finished);
        STAILQ_INSERT_TAIL(&self->finished, work, link);
        if (is_first) {
            pthread_mutex_unlock(&self->lock);
            eventfd_write(self->wakeup_fd, 1);
            pthread_mutex_lock(&self->lock);
        }
    }
    pthread_mutex_unlock(&self->lock);
    return nullptr;
}

fedmq_pool_t *fedmq_pool_new(const char *name, size_t thread_count, fedmq_error_t *err)
{
    int wakeup_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (wakeup_fd < 0)
        return fedmq_fail_errno_null(err, "cannot create an eventfd");
    fedmq_pool_t *self = fedmq_alloc(1, sizeof *self);
    pthread_mutex_init(&self->lock, nullptr);
    pthread_cond_init(&self->has_work, nullptr);
    STAILQ_INIT(&self->waiting);
    STAILQ_INIT(&self->finished);
    self->wakeup_fd = wakeup_fd;
    self->threads = fedmq_alloc(thread_count, sizeof *self->threads);
    for (; self->thread_count < thread_count; self->thread_count++) {
        if (!fedmq_thread_start(&self->threads[self->thread_count], name, run_pool_thread, self,
                                err)) {
            fedmq_pool_destroy(&self);
            break;
        }
    }
    return self;
}

void fedmq_pool_destroy(fedmq_pool_t **self_p)
{
    fedmq_pool_t *self = *self_p;
    if (!self)
        return;
    while (!fedmq_pool_is_idle(self)) {
        poll(&(struct pollfd){.fd = self->wakeup_fd, .events = POLLIN}, 1, -1);
        fedmq_pool_collect(self);
    }
    pthread_mutex_lock(&self->lock);
    self->is_stopping = true;
    pthread_cond_broadcast(&self->has_work);
    pthread_mutex_unlock(&self->lock);
    for (size_t i = 0; i < self->thread_count; i++)
        pthread_join(self->threads[i], nullptr);
    pthread_cond_destroy(&self->has_work);
    pthread_mutex_destroy(&self->lock);
    close(self->wakeup_fd);
    free(self->threads);
    free(self);
    *self_p = nullptr;
}

size_t fedmq_pool_get_thread_count(const fedmq_pool_t *self)
{
    return self->thread_count;
}

bool fedmq_pool_is_idle(const fedmq_pool_t *self)
{
    return self->uncollected_count == 0;
}

void fedmq_pool_submit(fedmq_pool_t *self, fedmq_work_t *work)
{
    self->uncollected_count++;
    pthread_mutex_lock(&self->lock);
    STAILQ_INSERT_TAIL(&self->waiting, work, link);
    pthread_mutex_unlock(&self->lock);
    pthread_cond_signal(&self->has_work);
}

int fedmq_pool_get_descriptor(const fedmq_pool_t *self)
{
    return self->wakeup_fd;
}

void fedmq_pool_collect(fedmq_pool_t *self)
{
    eventfd_read(self->wakeup_fd, &(eventfd_t){});
    pthread_mutex_lock(&self->lock);
    fedmq_work_t *work = STAILQ_FIRST(&self->finished);
    STAILQ_INIT(&self->finished);
    pthread_mutex_unlock(&self->lock);
    while (work) {
        fedmq_work_t *next = STAILQ_NEXT(work, link);
        self->uncollected_count--;
        work->done(work->user);
        work = next;
    }
}
