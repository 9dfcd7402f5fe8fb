#include "common/wire/socket.h"

#include "common/alloc.h"
#include "common/thread.h"

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* One context serves the process and is never terminated, since that closes libsodium's random
 * source while other threads use it. A context does not survive fork, so a child creates its own.
 */
static struct {
    pthread_mutex_t lock;
    void *context;
    pid_t owner;
    atomic_int io_thread_count;
} shared = {.lock = PTHREAD_MUTEX_INITIALIZER, .io_thread_count = 1};

/* libzmq starts its threads with the first socket, and they inherit the caller's scheduling policy.
 * ZMQ_THREAD_SCHED_POLICY would abort where the kernel denies the change. */
static void *start_io_threads(void *context)
{
    fedmq_set_batch_scheduling();
    zmq_close(zmq_socket(context, ZMQ_PAIR));
    return nullptr;
}

static void *get_context(void)
{
    pthread_mutex_lock(&shared.lock);
    if (shared.owner != getpid() && (shared.context = zmq_ctx_new())) {
        shared.owner = getpid();
        zmq_ctx_set(shared.context, ZMQ_IO_THREADS, shared.io_thread_count);
        zmq_ctx_set(shared.context, ZMQ_MAX_SOCKETS, zmq_ctx_get(shared.context, ZMQ_SOCKET_LIMIT));
        pthread_t thread;
        if (fedmq_thread_start(&thread, "fedmq-start", start_io_threads, shared.context,
                               &(fedmq_error_t){}))
            pthread_join(thread, nullptr);
    }
    void *current = shared.context;
    pthread_mutex_unlock(&shared.lock);
    return current;
}

void fedmq_sockets_use_threads(size_t io_thread_count)
{
    shared.io_thread_count = (int)io_thread_count;
}

bool fedmq_socket_open(fedmq_socket_t *self, int type, fedmq_error_t *err)
{
    *self = (fedmq_socket_t){.zmq = zmq_socket(get_context(), type), .is_pending = true};
    if (!self->zmq)
        return fedmq_fail_errno(err, "cannot open a socket");
    zmq_getsockopt(self->zmq, ZMQ_FD, &self->descriptor, &(size_t){sizeof self->descriptor});
    fedmq_socket_set(self, ZMQ_LINGER, 0);
    fedmq_socket_set(self, ZMQ_SNDHWM, 0);
    fedmq_socket_set(self, ZMQ_RCVHWM, 0);
    return true;
}

void fedmq_socket_close(fedmq_socket_t *self)
{
    if (self->zmq)
        zmq_close(self->zmq);
    *self = (fedmq_socket_t){};
}

void fedmq_socket_set_bytes(fedmq_socket_t *self, int option, const void *value, size_t bytes)
{
    /* Continuing without an option could mean continuing without encryption. */
    if (zmq_setsockopt(self->zmq, option, value, bytes) != 0)
        abort();
}

void fedmq_socket_set(fedmq_socket_t *self, int option, int value)
{
    fedmq_socket_set_bytes(self, option, &value, sizeof value);
}

bool fedmq_socket_send(fedmq_socket_t *self, zmq_msg_t *frame, bool has_more)
{
    self->is_pending = true;
    while (zmq_msg_send(frame, self->zmq, ZMQ_DONTWAIT | (has_more ? ZMQ_SNDMORE : 0)) < 0) {
        if (errno != EINTR) {
            zmq_msg_close(frame);
            return false;
        }
    }
    return true;
}

bool fedmq_socket_receive(fedmq_socket_t *self, zmq_msg_t *frame)
{
    while (self->is_pending) {
        if (zmq_msg_recv(frame, self->zmq, ZMQ_DONTWAIT) >= 0)
            return true;
        self->is_pending = errno == EINTR;
    }
    return false;
}

bool fedmq_socket_open_monitor(fedmq_socket_t *self, int events, fedmq_socket_t *monitor,
                               fedmq_error_t *err)
{
    static atomic_ullong monitor_count;
    char endpoint[64];
    snprintf(endpoint, sizeof endpoint, "inproc://fedmq-monitor-%llu", monitor_count++);
    if (!fedmq_socket_open(monitor, ZMQ_PAIR, err))
        return false;
    return (zmq_socket_monitor(self->zmq, endpoint, events) == 0 &&
            zmq_connect(monitor->zmq, endpoint) == 0) ||
           fedmq_fail_errno(err, "cannot monitor a socket");
}

void fedmq_socket_close_monitor(fedmq_socket_t *self, fedmq_socket_t *monitor)
{
    /* In this order: an event without a receiver would block libzmq's I/O thread. */
    if (self->zmq)
        zmq_socket_monitor(self->zmq, nullptr, 0);
    fedmq_socket_close(monitor);
}

bool fedmq_socket_read_event(fedmq_socket_t *monitor, int *event, int *value)
{
    FEDMQ_AUTO(zmq_msg_close) zmq_msg_t frame;
    zmq_msg_init(&frame);
    if (!fedmq_socket_receive(monitor, &frame))
        return false;
    uint16_t event_code;
    memcpy(&event_code, zmq_msg_data(&frame), sizeof event_code);
    memcpy(value, (char *)zmq_msg_data(&frame) + sizeof event_code, sizeof *value);
    *event = event_code;
    fedmq_socket_receive(monitor, &frame); /* the endpoint */
    return true;
}

void fedmq_init_copied_frame(zmq_msg_t *frame, const void *bytes, size_t count)
{
    if (zmq_msg_init_size(frame, count) != 0)
        fedmq_abort_out_of_memory();
    memcpy(zmq_msg_data(frame), bytes, count);
}

void fedmq_init_borrowed_frame(zmq_msg_t *frame, void *bytes, size_t count, zmq_free_fn *release,
                               void *user)
{
    if (zmq_msg_init_data(frame, bytes, count, release, user) != 0)
        fedmq_abort_out_of_memory();
}

static void free_bytes(void *bytes, void *)
{
    free(bytes);
}

void fedmq_init_owned_frame(zmq_msg_t *frame, void *bytes, size_t count)
{
    fedmq_init_borrowed_frame(frame, bytes, count, free_bytes, nullptr);
}
