/* Threads that block all signals, so that the host program's threads receive them. */
#pragma once

#include "common/error.h"

#include <pthread.h>

/* Sets SCHED_BATCH: waking this thread, or a thread that it starts, no longer preempts the waker,
 * which finishes its batch with a warm cache. That means fewer context switches. */
void fedmq_set_batch_scheduling(void);

/* `name` shows in profilers, and has at most 15 bytes. */
bool fedmq_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument,
                        fedmq_error_t *err);
