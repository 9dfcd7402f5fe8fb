#include "common/thread.h"

#include <errno.h>
#include <sched.h>
#include <signal.h>

void fedmq_set_batch_scheduling(void)
{
    if (sched_getscheduler(0) == SCHED_OTHER)
        sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){});
}

bool fedmq_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument,
                        fedmq_error_t *err)
{
    sigset_t all_signals, previous_mask;
    sigfillset(&all_signals);
    pthread_sigmask(SIG_SETMASK, &all_signals, &previous_mask);
    errno = pthread_create(thread, nullptr, run, argument);
    bool is_started = errno == 0 || fedmq_fail_errno(err, "cannot start a thread");
    pthread_sigmask(SIG_SETMASK, &previous_mask, nullptr);
    if (is_started)
        pthread_setname_np(*thread, name);
    return is_started;
}
