/* The CPUs and memory available to this process, given its affinity and its cgroups. */
#pragma once

#include <stddef.h>
#include <stdint.h>

size_t fedmq_get_cpu_count(void);
uint64_t fedmq_get_memory_bytes(void);

/* The resident set size, or 0 without /proc. Only the first call opens a descriptor. */
uint64_t fedmq_get_resident_bytes(void);

/* Raises the soft limit on open file descriptors to the hard limit. */
void fedmq_raise_descriptor_limit(void);

typedef struct {
    double cpu_count;
    double memory_bytes;
} fedmq_cgroup_limits_t;

/* The lowest limits of this process's cgroups and their ancestors, or INFINITY. /proc and /sys are
 * read under `root`, which is "" except in tests. */
fedmq_cgroup_limits_t fedmq_read_cgroup_limits(const char *root);
