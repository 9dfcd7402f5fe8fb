/* A thread pool that runs one owner thread's work in FIFO order. Only the owner calls these. */
#pragma once

#include "common/error.h"

#include <sys/queue.h>

typedef struct fedmq_pool fedmq_pool_t;

/* The pool owns a work item from its submission until `done` is called. */
typedef struct fedmq_work {
    void (*run)(void *user);  /* on a thread of the pool */
    void (*done)(void *user); /* on the owner thread, from fedmq_pool_collect */
    void *user;
    STAILQ_ENTRY(fedmq_work) link;
} fedmq_work_t;

fedmq_pool_t *fedmq_pool_new(const char *name, size_t thread_count, fedmq_error_t *err);

/* Finishes and collects all work first. */
void fedmq_pool_destroy(fedmq_pool_t **self_p);

size_t fedmq_pool_get_thread_count(const fedmq_pool_t *self);
bool fedmq_pool_is_idle(const fedmq_pool_t *self);
void fedmq_pool_submit(fedmq_pool_t *self, fedmq_work_t *work);

/* Readable when there is work to collect. */
int fedmq_pool_get_descriptor(const fedmq_pool_t *self);
void fedmq_pool_collect(fedmq_pool_t *self);
