#include "broker/store/paths.h"
#include "common/resources.h"
#include "tests/unit/store_fixture.h"

#include <libgen.h>
#include <math.h>

#define GROUPS "sys/fs/cgroup/"

typedef struct {
    const char *name;
    const char *membership;
    const char *files[4][2];
    fedmq_cgroup_limits_t expected;
} case_t;

static const case_t cases[] = {
    {"no cgroups", nullptr, {{}}, {INFINITY, INFINITY}},
    {"no limits",
     "0::/\n",
     {{GROUPS "cpu.max", "max 100000\n"}, {GROUPS "memory.max", "max\n"}},
     {INFINITY, INFINITY}},
    {"a container",
     "0::/\n",
     {{GROUPS "cpu.max", "150000 100000\n"}, {GROUPS "memory.max", "8589934592\n"}},
     {1.5, 8589934592}},
    {"the lowest of a group and its parents",
     "0::/pod/broker:1\n",
     {{GROUPS "pod/cpu.max", "200000 100000\n"},
      {GROUPS "pod/memory.max", "9000\n"},
      {GROUPS "pod/broker:1/cpu.max", "200000 50000\n"},
      {GROUPS "pod/broker:1/memory.max", "5000\n"}},
     {2, 5000}},
    {"a sibling's limit",
     "0::/a\n",
     {{GROUPS "b/memory.max", "5000\n"}, {GROUPS "a/child/memory.max", "5000\n"}},
     {INFINITY, INFINITY}},
    {"cgroups 1, where a container sees its group as the root",
     "4:memory:/docker/1f\n2:cpu,cpuacct:/docker/1f\n1:name=systemd:/\n0::/\n",
     {{GROUPS "cpu,cpuacct/cpu.cfs_quota_us", "25000\n"},
      {GROUPS "cpu,cpuacct/cpu.cfs_period_us", "100000\n"},
      {GROUPS "memory/memory.limit_in_bytes", "7000\n"}},
     {0.25, 7000}},
    {"cgroups 1 without a quota",
     "1:cpu:/\n",
     {{GROUPS "cpu/cpu.cfs_quota_us", "-1\n"}, {GROUPS "cpu/cpu.cfs_period_us", "100000\n"}},
     {INFINITY, INFINITY}},
    {"corrupt files",
     "\nnonsense\n0:\n0::/\n",
     {{GROUPS "cpu.max", ""}, {GROUPS "memory.max", "lots\n"}},
     {INFINITY, INFINITY}},
};

static void write_cgroup_file(const char *root, const char *name, const char *text)
{
    store_path_t path = store_format_path("%s/%s", root, name), parent = path;
    assert_true(store_make_directory(dirname(parent.text), &err));
    write_text(path.text, text);
}

static void test_reads_cgroup_limits(void **)
{
    for (const case_t *test_case = cases; test_case < cases + FEDMQ_COUNT(cases); test_case++) {
        if (test_case->membership)
            write_cgroup_file(test_case->name, "proc/self/cgroup", test_case->membership);
        for (size_t i = 0; i < FEDMQ_COUNT(test_case->files) && test_case->files[i][0]; i++)
            write_cgroup_file(test_case->name, test_case->files[i][0], test_case->files[i][1]);
        fedmq_cgroup_limits_t actual = fedmq_read_cgroup_limits(test_case->name);
        if (actual.cpu_count != test_case->expected.cpu_count ||
            actual.memory_bytes != test_case->expected.memory_bytes)
            fail_msg("%s: %g CPUs and %g bytes", test_case->name, actual.cpu_count,
                     actual.memory_bytes);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {STORE_TEST(test_reads_cgroup_limits)};
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
