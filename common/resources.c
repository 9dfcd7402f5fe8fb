#include "common/resources.h"

#include "common/alloc.h"

#include <fcntl.h>
#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

static FILE *open_file(const char *directory, const char *name)
{
    FEDMQ_AUTO_FREE char *path = fedmq_format("%s/%s", directory, name);
    return fopen(path, "re");
}

/* A limit file holds "max", -1, a number, or a quota and its period. */
static double read_limit(const char *group, const char *name)
{
    FILE *file = open_file(group, name);
    if (!file)
        return INFINITY;
    char line[64], *rest = line;
    double quota = fgets(line, sizeof line, file) ? strtod(line, &rest) : 0;
    fclose(file);
    return quota > 0 ? quota / fmax(strtod(rest, nullptr), 1) : INFINITY;
}

/* A group has the files of cgroups 2 or of cgroups 1. fmin ignores the NaN that results when both
 * quota and period are missing. */
static void apply_group_limits(fedmq_cgroup_limits_t *limits, const char *group)
{
    limits->cpu_count = fmin(limits->cpu_count, read_limit(group, "cpu.max"));
    limits->cpu_count = fmin(limits->cpu_count, read_limit(group, "cpu.cfs_quota_us") /
                                                    read_limit(group, "cpu.cfs_period_us"));
    limits->memory_bytes = fmin(limits->memory_bytes, read_limit(group, "memory.max"));
    limits->memory_bytes = fmin(limits->memory_bytes, read_limit(group, "memory.limit_in_bytes"));
}

fedmq_cgroup_limits_t fedmq_read_cgroup_limits(const char *root)
{
    fedmq_cgroup_limits_t limits = {INFINITY, INFINITY};
    FILE *file = open_file(root, "proc/self/cgroup");
    if (!file)
        return limits;
    /* Each line is ID:CONTROLLERS:PATH, and a hierarchy is mounted under its controllers' name. */
    for (char line[4096]; fgets(line, sizeof line, file);) {
        char *path = line;
        strsep(&path, ":");
        const char *controllers = strsep(&path, ":");
        for (char *end = path ? strchr(path, '\n') : nullptr; end; end = strrchr(path, '/')) {
            *end = '\0';
            FEDMQ_AUTO_FREE char *group =
                fedmq_format("%s/sys/fs/cgroup/%s%s", root, controllers, path);
            apply_group_limits(&limits, group);
        }
    }
    fclose(file);
    return limits;
}

size_t fedmq_get_cpu_count(void)
{
    cpu_set_t allowed;
    int count = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
    return (size_t)fmin(count, ceil(fedmq_read_cgroup_limits("").cpu_count));
}

uint64_t fedmq_get_memory_bytes(void)
{
    double physical = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
    return (uint64_t)fmin(physical, fedmq_read_cgroup_limits("").memory_bytes);
}

static int statm_fd;

static void open_statm(void)
{
    statm_fd = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
}

uint64_t fedmq_get_resident_bytes(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_statm);
    char statm[128] = "", *resident;
    if (pread(statm_fd, statm, sizeof statm - 1, 0) <= 0 || !(resident = strchr(statm, ' ')))
        return 0;
    return strtoull(resident, nullptr, 10) * (uint64_t)getpagesize();
}

void fedmq_raise_descriptor_limit(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max});
}
