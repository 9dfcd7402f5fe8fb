/* The connection's lifetime and threads: polling, waiting and the heartbeat thread. */
#include "worker/connection/client_connection.h"

#include "common/alloc.h"
#include "common/clock.h"
#include "common/invitation.h"
#include "common/thread.h"

#include <limits.h>
#include <poll.h>
#include <sodium.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/eventfd.h>
#include <unistd.h>

enum { IDLE_POLL_MS = 200, INTERRUPT_POLL_MS = 100, CONNECT_TIMEOUT_MS = 60000 };

const char *fedmq_version(void)
{
    return FEDMQ_VERSION;
}

void fedmq_client_connection_log(fedmq_client_connection_t *self, fedmq_level_t level,
                                 const char *format, ...)
{
    if (!self->options.log)
        return;
    char text[2 * sizeof self->failure.text];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    self->options.log(level, fedmq_sanitize_text(text), self->options.user);
}

bool fedmq_client_connection_is_inherited(const fedmq_client_connection_t *self)
{
    return self->pid != getpid();
}

fedmq_client_connection_t *fedmq_client_connection_lock(fedmq_client_connection_t *self,
                                                        fedmq_error_t *err)
{
    if (fedmq_client_connection_is_inherited(self))
        return fedmq_reject_null(err, "a connection cannot be used after fork");
    pthread_mutex_lock(&self->lock);
    return self;
}

void fedmq_unlock_variable(fedmq_client_connection_t **self_p)
{
    if (*self_p)
        fedmq_client_connection_unlock(*self_p);
}

void fedmq_client_connection_unlock(fedmq_client_connection_t *self)
{
    pthread_mutex_unlock(&self->lock);
}

void fedmq_client_connection_wake(fedmq_client_connection_t *self)
{
    if (self->is_polling)
        eventfd_write(self->wakeup_fd, 1);
    else
        self->is_woken = true;
    pthread_cond_broadcast(&self->state_changed);
}

static void wait_on_condition(fedmq_client_connection_t *self, pthread_cond_t *condition,
                              uint64_t until_ms)
{
    struct timespec until = {(time_t)(until_ms / 1000), (long)(until_ms % 1000) * 1000000};
    if (until_ms == FEDMQ_FOREVER)
        pthread_cond_wait(condition, &self->lock);
    else
        pthread_cond_timedwait(condition, &self->lock, &until);
}

/* Sleeps, unlocked, until a socket or `wakeup_fd` is readable, or until `until_ms`. */
static void poll_sockets(fedmq_client_connection_t *self, uint64_t until_ms)
{
    fedmq_connect_attempt_t *bulk = &self->transfers.channel.attempt;
    fedmq_socket_t *sockets[] = {&self->control.socket, &self->control.monitor, &bulk->socket,
                                 &bulk->monitor};
    enum { SOCKET_COUNT = FEDMQ_COUNT(sockets) };
    struct pollfd descriptors[SOCKET_COUNT + 1] = {
        [SOCKET_COUNT] = {.fd = self->wakeup_fd, .events = POLLIN}};
    for (size_t i = 0; i < SOCKET_COUNT; i++) {
        descriptors[i] = (struct pollfd){sockets[i]->zmq ? sockets[i]->descriptor : -1, POLLIN, 0};
        if (sockets[i]->is_pending)
            until_ms = 0;
    }
    uint64_t now_ms = fedmq_get_time_ms();
    int timeout_ms = until_ms > now_ms ? (int)FEDMQ_MIN(until_ms - now_ms, INT_MAX) : 0;

    self->is_polling = true;
    pthread_mutex_unlock(&self->lock);
    poll(descriptors, FEDMQ_COUNT(descriptors), timeout_ms);
    pthread_mutex_lock(&self->lock);
    self->is_polling = false;

    for (size_t i = 0; i < SOCKET_COUNT; i++)
        sockets[i]->is_pending |= descriptors[i].revents != 0;
    if (descriptors[SOCKET_COUNT].revents)
        eventfd_read(self->wakeup_fd, &(eventfd_t){});
}

static bool run_wait_loop(fedmq_client_connection_t *self, fedmq_wait_t wait, fedmq_error_t *err)
{
    uint64_t now_ms = fedmq_get_time_ms();
    uint64_t deadline_ms = wait.timeout_ms && wait.timeout_ms < FEDMQ_FOREVER / 2
                               ? now_ms + wait.timeout_ms
                               : FEDMQ_FOREVER;
    bool is_interruptible = self->options.interrupted && !wait.is_uninterruptible;
    uint64_t check_ms = is_interruptible ? now_ms + INTERRUPT_POLL_MS : FEDMQ_FOREVER;
    for (;;) {
        uint64_t step_ms = FEDMQ_FOREVER;
        if (!self->is_polling) {
            step_ms = fedmq_client_connection_step(self);
            self->is_woken = false;
            pthread_cond_broadcast(&self->state_changed);
        }
        if (wait.is_satisfied(wait.subject))
            return true;
        if (self->state == FEDMQ_CONNECTION_CLOSED)
            return fedmq_fail(err, self->failure.code, "%s", self->failure.text);
        now_ms = fedmq_get_time_ms();
        if (now_ms >= deadline_ms)
            return fedmq_fail(err, FEDMQ_TIMED_OUT, "timed out");
        if (now_ms >= check_ms) {
            pthread_mutex_unlock(&self->lock);
            bool is_interrupted = self->options.interrupted(self->options.user);
            pthread_mutex_lock(&self->lock);
            if (is_interrupted)
                return fedmq_fail(err, FEDMQ_INTERRUPTED, "interrupted");
            check_ms = now_ms + INTERRUPT_POLL_MS;
        } else if (self->is_polling) {
            wait_on_condition(self, &self->state_changed, FEDMQ_MIN(deadline_ms, check_ms));
        } else if (!self->is_woken) {
            poll_sockets(self, FEDMQ_MIN(step_ms, FEDMQ_MIN(deadline_ms, check_ms)));
        }
    }
}

static bool is_set(void *flag)
{
    return *(bool *)flag;
}

fedmq_wait_t fedmq_until_set(bool *flag)
{
    return (fedmq_wait_t){is_set, .subject = flag};
}

bool fedmq_client_connection_wait(fedmq_client_connection_t *self, fedmq_wait_t wait,
                                  fedmq_error_t *err)
{
    self->waiter_count++;
    bool is_satisfied = run_wait_loop(self, wait, err);
    if (--self->waiter_count == 0 && (self->is_heartbeat_parked || !self->has_heartbeat_thread))
        pthread_cond_signal(&self->heartbeat_wakeup);
    return is_satisfied;
}

/* Parks while another thread waits. It checks only periodically, so few waits have to wake it. */
static void *run_heartbeat_thread(void *argument)
{
    fedmq_client_connection_t *self = argument;
    pthread_mutex_lock(&self->lock);
    while (self->has_heartbeat_thread || self->waiter_count > 0) {
        wait_on_condition(self, &self->heartbeat_wakeup,
                          fedmq_get_time_ms() + FEDMQ_MIN(IDLE_POLL_MS, self->heartbeat_ms));
        if (self->callbacks->on_idle)
            self->callbacks->on_idle(self->owner);
        if (self->waiter_count == 0) {
            poll_sockets(self, 0);
            fedmq_client_connection_step(self);
            pthread_cond_broadcast(&self->state_changed);
        } else {
            self->is_heartbeat_parked = true;
            wait_on_condition(self, &self->heartbeat_wakeup, FEDMQ_FOREVER);
            self->is_heartbeat_parked = false;
        }
    }
    pthread_mutex_unlock(&self->lock);
    return nullptr;
}

static bool read_options(fedmq_client_connection_t *self, const fedmq_options_t *options,
                         fedmq_error_t *err)
{
    if (options->job && !fedmq_name_check(options->job, "job name", err))
        return false;
    snprintf(self->job, sizeof self->job, "%s", options->job ? options->job : "");
    const char *kit = options->kit ? options->kit : getenv("FEDMQ_KIT");
    if (!kit || !*kit)
        return fedmq_reject(err, "no kit: pass its path, or set FEDMQ_KIT");
    self->is_in_process = strcmp(kit, FEDMQ_KIT_IN_PROCESS) == 0;
    if (self->is_in_process)
        return true;
    self->kit_path = fedmq_is_invitation(kit) ? nullptr : fedmq_strdup(kit);
    if (!(self->kit_path ? fedmq_kit_load : fedmq_invitation_parse)(kit, &self->kit, err))
        return false;
    self->target.address = self->kit.address;
    const char *address = options->address ? options->address : getenv("FEDMQ_ADDRESS");
    if (address && *address && !fedmq_address_parse_remote(address, &self->target.address, err))
        return fedmq_wrap(err, options->address ? "address" : "FEDMQ_ADDRESS");
    return fedmq_target_prepare(&self->target, err);
}

/* With proxies and TLS, connecting takes about three times the round trips. */
static uint64_t get_connect_timeout_ms(const fedmq_client_connection_t *self)
{
    if (self->options.connect_timeout_ms)
        return self->options.connect_timeout_ms;
    uint64_t timeout_ms = self->callbacks->connect_timeout_ms * (self->target.forward ? 3 : 1);
    return timeout_ms ? timeout_ms : CONNECT_TIMEOUT_MS;
}

bool fedmq_client_connection_open(fedmq_client_connection_t *self, const fedmq_options_t *options,
                                  const fedmq_connection_callbacks_t *callbacks, void *owner,
                                  fedmq_reconnect_state_t reconnect, fedmq_error_t *err)
{
    *self = (fedmq_client_connection_t){.options = *options,
                                        .callbacks = callbacks,
                                        .owner = owner,
                                        .reconnect = reconnect,
                                        .pid = getpid()};
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&self->state_changed, &monotonic);
    pthread_cond_init(&self->heartbeat_wakeup, &monotonic);
    pthread_condattr_destroy(&monotonic);
    pthread_mutex_init(&self->lock, nullptr);
    fedmq_transfer_manager_init(&self->transfers, self);
    self->wakeup_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (self->wakeup_fd < 0)
        return fedmq_fail_errno(err, "cannot create an eventfd");
    if (sodium_init() < 0)
        return fedmq_fail(err, FEDMQ_SYSTEM, "cannot initialize libsodium");
    if (!read_options(self, options, err) || (callbacks->on_kit && !callbacks->on_kit(owner, err)))
        return false;
    if (self->reconnect.instance == 0)
        randombytes_buf(&self->reconnect.instance, sizeof self->reconnect.instance);
    self->deadline_ms =
        fedmq_get_time_ms() + FEDMQ_MIN(get_connect_timeout_ms(self), FEDMQ_FOREVER / 2);

    pthread_mutex_lock(&self->lock);
    bool is_open = fedmq_client_connection_wait(self, fedmq_until_set(&self->has_welcome), err) &&
                   fedmq_thread_start(&self->heartbeat_thread, "fedmq-heartbeat",
                                      run_heartbeat_thread, self, err);
    self->has_heartbeat_thread = is_open;
    pthread_mutex_unlock(&self->lock);
    return is_open;
}

void fedmq_client_connection_shutdown(fedmq_client_connection_t *self)
{
    pthread_mutex_lock(&self->lock);
    fedmq_client_connection_close(
        self, &(fedmq_error_t){FEDMQ_INVALID, "the connection has been closed"});
    bool must_join = self->has_heartbeat_thread;
    self->has_heartbeat_thread = false;
    pthread_cond_signal(&self->heartbeat_wakeup);
    pthread_mutex_unlock(&self->lock);
    if (must_join)
        pthread_join(self->heartbeat_thread, nullptr); /* which exits after the last waiter */
    pthread_mutex_lock(&self->lock);
    fedmq_client_connection_step(self);
    pthread_mutex_unlock(&self->lock);
}

void fedmq_client_connection_destroy(fedmq_client_connection_t *self)
{
    fedmq_client_connection_shutdown(self);
    fedmq_transfer_manager_destroy(&self->transfers);
    fedmq_target_reset(&self->target);
    if (self->wakeup_fd >= 0)
        close(self->wakeup_fd);
    pthread_cond_destroy(&self->state_changed);
    pthread_cond_destroy(&self->heartbeat_wakeup);
    pthread_mutex_destroy(&self->lock);
    free(self->kit_path);
    sodium_memzero(&self->kit, sizeof self->kit);
}
