/* Counts what libzmq reads from each accepted socket.
 *
 * libzmq reports nothing of an incomplete message, and TCP_INFO has no byte count under gVisor.
 * So a program that links the broker defines `accept4` and `recv`, and libzmq calls those. */
#pragma once

#include <stdint.h>

/* Higher descriptors are not counted. This is the default of fs.nr_open. */
enum { FEDMQ_MAX_COUNTED_DESCRIPTORS = 1 << 20 };

typedef struct {
    uint64_t byte_count, read_count;
} fedmq_read_counters_t;

/* The totals since `descriptor` was accepted. Any thread. */
fedmq_read_counters_t fedmq_read_counters_get(int descriptor);
