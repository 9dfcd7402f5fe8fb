/* The operating system calls of the product, implemented on the simulation runtime. */
#include "common/clock.h"
#include "common/log.h"
#include "common/resources.h"
#include "common/thread.h"
#include "tests/simulation/runtime.h"
#include "worker/controller/controller.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* ---- Descriptors ---------------------------------------------------------------------------- */

enum { FIRST_DESCRIPTOR = 1 << 24, MAX_DESCRIPTORS = 1024 };

static struct descriptor {
    bool is_open, is_readable;
    const void *poller;
} descriptors[MAX_DESCRIPTORS];

static struct descriptor *get_descriptor(int number)
{
    size_t index = (size_t)number - FIRST_DESCRIPTOR;
    SIM_CHECK(index < MAX_DESCRIPTORS && descriptors[index].is_open, "descriptor %d is not open",
              number);
    return &descriptors[index];
}

void sim_check_descriptors_closed(void)
{
    for (size_t i = 0; i < MAX_DESCRIPTORS; i++)
        SIM_CHECK(!descriptors[i].is_open, "the previous run left a socket or an eventfd open");
}

int sim_descriptor_open(void)
{
    int index = 0;
    while (descriptors[index].is_open)
        SIM_CHECK(++index < MAX_DESCRIPTORS, "too many descriptors");
    descriptors[index] = (struct descriptor){.is_open = true};
    return FIRST_DESCRIPTOR + index;
}

void sim_descriptor_set_readable(int descriptor, bool is_readable)
{
    struct descriptor *self = get_descriptor(descriptor);
    if (is_readable && !self->is_readable && self->poller)
        sim_signal(self->poller, 1);
    self->is_readable = is_readable;
}

static int poll_descriptors(struct pollfd *entries, nfds_t count, const void *poller)
{
    int ready_count = 0;
    for (nfds_t i = 0; i < count; i++) {
        entries[i].revents = 0;
        if (entries[i].fd < 0)
            continue;
        struct descriptor *descriptor = get_descriptor(entries[i].fd);
        descriptor->poller = poller;
        entries[i].revents = descriptor->is_readable ? POLLIN : 0;
        ready_count += descriptor->is_readable;
    }
    return ready_count;
}

SIM_FAKE(int, poll, struct pollfd *entries, nfds_t count, int timeout_ms)
{
    uint64_t until_us = timeout_ms < 0 ? SIM_FOREVER : sim_get_time_us() + timeout_ms * SIM_MS;
    sim_wait(entries, poll_descriptors(entries, count, entries) > 0 ? 0 : until_us);
    return poll_descriptors(entries, count, nullptr);
}

SIM_FAKE(int, eventfd, unsigned count, int flags)
{
    return sim_descriptor_open();
}

SIM_FAKE(int, eventfd_write, int descriptor, eventfd_t count)
{
    sim_descriptor_set_readable(descriptor, true);
    return 0;
}

SIM_FAKE(int, eventfd_read, int descriptor, eventfd_t *count)
{
    sim_descriptor_set_readable(descriptor, false);
    return 0;
}

SIM_FAKE(int, close, int descriptor)
{
    if (descriptor < FIRST_DESCRIPTOR)
        return __real_close(descriptor);
    get_descriptor(descriptor)->is_open = false;
    return 0;
}

/* ---- Threads -------------------------------------------------------------------------------- */

SIM_FAKE(bool, fedmq_thread_start, pthread_t *thread, const char *name, void *(*run)(void *),
         void *argument, fedmq_error_t *err)
{
    *thread = (pthread_t)sim_thread_start(sim_get_current_process(), name, run, argument);
    return true;
}

SIM_FAKE(int, pthread_join, pthread_t thread, void **result)
{
    sim_thread_join((sim_thread_t *)thread);
    return 0;
}

/* The real function reads a thread-local variable, which all simulated threads share. */
SIM_FAKE(bool, fedmq_is_callback_thread, const fedmq_controller_t *self)
{
    return strcmp(sim_get_thread_name(), "fedmq-callback") == 0;
}

/* Stored in the first bytes of a pthread_mutex_t, which are initially zero. */
typedef struct {
    bool is_held, has_waiters;
} lock_t;

SIM_FAKE(int, pthread_mutex_lock, pthread_mutex_t *mutex)
{
    lock_t *lock = (lock_t *)mutex;
    while (lock->is_held) {
        lock->has_waiters = true;
        sim_wait(lock, SIM_FOREVER);
    }
    lock->is_held = true;
    return 0;
}

SIM_FAKE(int, pthread_mutex_unlock, pthread_mutex_t *mutex)
{
    lock_t *lock = (lock_t *)mutex;
    SIM_CHECK(lock->is_held, "a mutex that is not held was unlocked");
    if (lock->has_waiters)
        sim_signal(lock, SIZE_MAX);
    *lock = (lock_t){};
    return 0;
}

static int wait_for_condition(pthread_cond_t *condition, pthread_mutex_t *mutex, uint64_t until_us)
{
    pthread_mutex_unlock(mutex);
    sim_wait(condition, until_us);
    pthread_mutex_lock(mutex);
    return sim_get_time_us() >= until_us ? ETIMEDOUT : 0;
}

SIM_FAKE(int, pthread_cond_wait, pthread_cond_t *condition, pthread_mutex_t *mutex)
{
    return wait_for_condition(condition, mutex, SIM_FOREVER);
}

SIM_FAKE(int, pthread_cond_timedwait, pthread_cond_t *condition, pthread_mutex_t *mutex,
         const struct timespec *until)
{
    return wait_for_condition(condition, mutex,
                              until->tv_sec * SIM_SECONDS + until->tv_nsec / 1000);
}

SIM_FAKE(int, pthread_cond_signal, pthread_cond_t *condition)
{
    sim_signal(condition, 1);
    return 0;
}

SIM_FAKE(int, pthread_cond_broadcast, pthread_cond_t *condition)
{
    sim_signal(condition, SIZE_MAX);
    return 0;
}

/* ---- Sources of nondeterminism --------------------------------------------------------------- */

SIM_FAKE(uint64_t, fedmq_get_time_us, void)
{
    return sim_get_time_us();
}

SIM_FAKE(uint64_t, fedmq_get_memory_bytes, void)
{
    return UINT64_C(8) << 30;
}

SIM_FAKE(pid_t, getpid, void)
{
    return 1;
}

SIM_FAKE(int, open, const char *path, int flags, ...)
{
    va_list arguments;
    va_start(arguments, flags);
    mode_t mode = flags & O_CREAT ? va_arg(arguments, mode_t) : 0;
    va_end(arguments);
    return strncmp(path, "/proc/", strlen("/proc/")) == 0 ? -1 : __real_open(path, flags, mode);
}

SIM_FAKE(ssize_t, pread, int descriptor, void *data, size_t bytes, off_t offset)
{
    return descriptor < 0 ? -1 : __real_pread(descriptor, data, bytes, offset);
}

SIM_FAKE(void, fedmq_log, fedmq_level_t level, const char *format, ...)
{
    if (!sim_is_tracing)
        return;
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    sim_trace("%s", text);
}

SIM_FAKE(void, fedmq_log_rate_limited, fedmq_level_t level, const char *format, ...)
__attribute__((alias("__wrap_fedmq_log")));
