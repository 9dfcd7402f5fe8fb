/* A non-blocking ZeroMQ socket for a loop that polls descriptors itself. zmq_poll would query every
 * socket, at one system call each, on every iteration. One thread at a time. */
#pragma once

#include "common/error.h"

#include <zmq.h>

typedef struct {
    void *zmq; /* nullptr when closed */
    int descriptor;
    /* `descriptor` is edge-triggered, and a send can consume the edge. So the loop sets this flag
     * when `descriptor` is readable, and sleeps only while the flag is false. */
    bool is_pending;
} fedmq_socket_t;

/* Takes effect if no socket has been opened in this process yet. */
void fedmq_sockets_use_threads(size_t io_thread_count);

/* The queues have no high-water mark: libzmq can abort when a queue is full, and credits bound them
 * in bytes. Closing discards unsent frames. */
bool fedmq_socket_open(fedmq_socket_t *self, int type, fedmq_error_t *err);
void fedmq_socket_close(fedmq_socket_t *self);

/* Aborts if `option` or `value` is invalid. */
void fedmq_socket_set(fedmq_socket_t *self, int option, int value);
void fedmq_socket_set_bytes(fedmq_socket_t *self, int option, const void *value, size_t bytes);

/* Takes ownership of `frame`, also on failure. */
bool fedmq_socket_send(fedmq_socket_t *self, zmq_msg_t *frame, bool has_more);

/* Replaces the contents of the initialised `frame`. False if no frame is queued. */
bool fedmq_socket_receive(fedmq_socket_t *self, zmq_msg_t *frame);

/* Opens `monitor` to receive the `events` of `self`. Close with fedmq_socket_close_monitor. */
bool fedmq_socket_open_monitor(fedmq_socket_t *self, int events, fedmq_socket_t *monitor,
                               fedmq_error_t *err);
void fedmq_socket_close_monitor(fedmq_socket_t *self, fedmq_socket_t *monitor);
bool fedmq_socket_read_event(fedmq_socket_t *monitor, int *event, int *value);

void fedmq_init_copied_frame(zmq_msg_t *frame, const void *bytes, size_t count);

/* Borrows `bytes` until libzmq calls `release`, on any thread. */
void fedmq_init_borrowed_frame(zmq_msg_t *frame, void *bytes, size_t count, zmq_free_fn *release,
                               void *user);

/* Takes ownership of `bytes`, which came from malloc. */
void fedmq_init_owned_frame(zmq_msg_t *frame, void *bytes, size_t count);
