/* Describes libzmq's synchronization to ThreadSanitizer, which cannot see libzmq's atomics.
 *
 * Calls from libzmq are ignored, including its locks, so they hide no race in fedmq. Two
 * happens-before edges on each frame's data replace them: send precedes receive, and every use
 * precedes the free callback. No fedmq code is suppressed. */
#include <sanitizer/tsan_interface.h>
#include <stdlib.h>
#include <zmq.h>

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): required by TSan and ld */
typeof(zmq_msg_send) __real_zmq_msg_send, __wrap_zmq_msg_send;
typeof(zmq_msg_recv) __real_zmq_msg_recv, __wrap_zmq_msg_recv;
typeof(zmq_msg_close) __real_zmq_msg_close, __wrap_zmq_msg_close;
typeof(zmq_msg_init_data) __real_zmq_msg_init_data, __wrap_zmq_msg_init_data;

/* Only libzmq calls crypto_secretbox_open_detached, to decrypt a CURVE frame. */
const char *__tsan_default_suppressions(void)
{
    return "called_from_lib:libzmq.so\n"
           "race:crypto_secretbox_open_detached\n";
}

int __wrap_zmq_msg_send(zmq_msg_t *frame, void *socket, int flags)
{
    __tsan_release(zmq_msg_data(frame));
    return __real_zmq_msg_send(frame, socket, flags);
}

/* zmq_msg_recv closes the frame's previous content. */
int __wrap_zmq_msg_recv(zmq_msg_t *frame, void *socket, int flags)
{
    __tsan_release(zmq_msg_data(frame));
    int result = __real_zmq_msg_recv(frame, socket, flags);
    if (result >= 0)
        __tsan_acquire(zmq_msg_data(frame));
    return result;
}

int __wrap_zmq_msg_close(zmq_msg_t *frame)
{
    __tsan_release(zmq_msg_data(frame));
    return __real_zmq_msg_close(frame);
}

typedef struct {
    zmq_free_fn *free_data;
    void *user;
} free_callback_t;

static void run_free_callback(void *bytes, void *user)
{
    __tsan_acquire(bytes);
    free_callback_t *callback = user;
    callback->free_data(bytes, callback->user);
    free(callback);
}

int __wrap_zmq_msg_init_data(zmq_msg_t *frame, void *bytes, size_t size, zmq_free_fn *free_data,
                             void *user)
{
    free_callback_t *callback = malloc(sizeof *callback);
    if (!callback)
        abort();
    *callback = (free_callback_t){free_data, user};
    return __real_zmq_msg_init_data(frame, bytes, size, run_free_callback, callback);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
