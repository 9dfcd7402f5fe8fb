/* Runs seeds in child processes, so that the seed can be reported after a failed check or
 * assertion, a sanitizer error or an infinite loop. */
#include "common/resources.h"
#include "common/wire/socket.h"
#include "tests/simulation/cluster.h"

#include <ftw.h>
#include <inttypes.h>
#include <sodium.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    MAX_CHILDREN = 64,
    MAX_CPU_SECONDS = 30,
    REPLAY_INTERVAL = 50,
    MIN_COVERAGE_RUN_COUNT = 300
};

static const char *const event_names[SIM_EVENT_COUNT] = {
    [SIM_STALL] = "stalls",
    [SIM_DISCONNECT] = "disconnections",
    [SIM_DROP] = "dropped chunks",
    [SIM_DUPLICATE] = "duplicated chunks and updates",
    [SIM_CORRUPTION] = "corrupted chunks",
    [SIM_FREEZE] = "freezes",
    [SIM_SITE_CRASH] = "site crashes",
    [SIM_CONTROLLER_CRASH] = "controller crashes",
    [SIM_BROKER_CRASH] = "broker crashes",
    [SIM_BROKER_STOP] = "graceful broker stops",
    [SIM_MEAN] = "means",
    [SIM_SEND] = "sends",
    [SIM_RELAY] = "relays",
    [SIM_CHUNKED] = "runs with chunked models",
    [SIM_BUILT_IN] = "runs of built-in workflows",
    [SIM_REJECTION] = "rejected updates",
    [SIM_REUSE] = "updates used again in a replayed round",
    [SIM_SECURE_SUM] = "secure sums",
    [SIM_SECURE_DROPOUT] = "secure sums without some sites",
    [SIM_SECURE_REPEAT] = "secure rounds repeated after a restart",
    [SIM_BF16_MEAN] = "models with bf16 rounding error",
    [SIM_FP16_MEAN] = "models with fp16 rounding error",
    [SIM_INT8_MEAN] = "models with int8 rounding error",
    [SIM_LOSSLESS_MEAN] = "exact models from compressed updates",
    [SIM_PRIVATE_MODEL] = "private models",
    [SIM_PRIVATE_DROPOUT] = "private models without some sites",
    [SIM_PRIVATE_REPEAT] = "private rounds charged again after a restart",
    [SIM_BUDGET_SPENT] = "jobs ended early by the privacy budget",
    [SIM_ALL_REDUCE] = "all_reduce results",
    [SIM_ALL_GATHER] = "all_gather results",
    [SIM_ALL_GATHER_V] = "all_gather_v results",
    [SIM_COLLECTIVE_BROADCAST] = "collective broadcast results",
    [SIM_COLLECTIVE_FINISHED] = "finished collective jobs",
    [SIM_COLLECTIVE_FAILED] = "failed collective jobs",
    [SIM_RANK_RESTART] = "ranks rejected by a running job",
    [SIM_TIERED_MEAN] = "means across tiers",
    [SIM_TIERED_DROPOUT] = "sites excluded by a leaf",
    [SIM_LEAF_CRASH] = "leaf crashes",
};

/* Shared with the children. */
static struct {
    atomic_uint_least64_t next_seed, counts[SIM_EVENT_COUNT];
    uint64_t seeds[MAX_CHILDREN]; /* each child's current seed; 0 once it has finished */
} *shared;

void sim_count_event(sim_event_t event)
{
    shared->counts[event]++;
    sim_trace("counter incremented: %s", event_names[event]);
}

static uint32_t get_random_word(void)
{
    return (uint32_t)sim_random();
}

static void fill_random_bytes(void *bytes, size_t count)
{
    for (size_t i = 0; i < count; i++)
        ((uint8_t *)bytes)[i] = (uint8_t)sim_random();
}

/* Every site is enrolled at every broker, and the leaves at the root. */
static void create_state_directory(size_t broker)
{
    const char *names[SIM_MAX_SITES + SIM_MAX_LEAVES];
    size_t leaf_count = broker == SIM_ROOT ? SIM_MAX_LEAVES : 0;
    memcpy(names, sim_site_names, sizeof sim_site_names);
    for (size_t i = 0; i < leaf_count; i++)
        names[SIM_MAX_SITES + i] = sim_brokers[1 + i].name;
    fedmq_address_t address = {.host = "127.0.0.1", .port = sim_brokers[broker].port};
    fedmq_error_t err;
    SIM_CHECK(fedmq_store_create(sim_brokers[broker].state_directory, &address, names,
                                 SIM_MAX_SITES + leaf_count, leaf_count, &err),
              "%s", err.text);
}

/* libsodium's random source is seeded too: it generates keys, tickets and model ids. */
static void create_working_directory(const char *directory)
{
    static randombytes_implementation seeded = {.random = get_random_word,
                                                .buf = fill_random_bytes};
    randombytes_set_implementation(&seeded);
    SIM_CHECK(mkdir(directory, 0700) == 0 && chdir(directory) == 0 && sodium_init() >= 0,
              "cannot initialize the directory %s", directory);
    for (size_t broker = 0; broker < SIM_MAX_BROKERS; broker++)
        create_state_directory(broker);
}

/* A process's first socket initializes libzmq, which would make its first run differ from a
 * replay. */
static void *open_first_socket(void *)
{
    fedmq_socket_t socket;
    fedmq_socket_open(&socket, ZMQ_PAIR, &(fedmq_error_t){});
    fedmq_socket_close(&socket);
    return nullptr;
}

static void run_seeds(size_t child, uint64_t end)
{
    create_working_directory((char[]){'0' + child / 10, '0' + child % 10, '\0'});
    sim_runtime_run(0, open_first_socket);
    for (uint64_t seed; (seed = shared->next_seed++) < end;) {
        bool is_first = shared->seeds[child] == 0;
        shared->seeds[child] = seed;
        setitimer(ITIMER_PROF, &(struct itimerval){.it_value.tv_sec = MAX_CPU_SECONDS}, nullptr);
        uint64_t fingerprint = sim_runtime_run(seed, sim_cluster_run);
        if ((is_first || seed % REPLAY_INTERVAL == 0) && !sim_is_tracing)
            SIM_CHECK(sim_runtime_run(seed, sim_cluster_run) == fingerprint,
                      "nondeterminism: a replay of the seed has another fingerprint");
    }
    shared->seeds[child] = 0;
    exit(EXIT_SUCCESS);
}

static bool run_children(size_t child_count, uint64_t end)
{
    pid_t children[MAX_CHILDREN];
    for (size_t i = 0; i < child_count; i++)
        if ((children[i] = fork()) == 0)
            run_seeds(i, end);
    bool has_passed = true;
    int status;
    for (pid_t ended; (ended = wait(&status)) > 0;) {
        if (status == 0)
            continue;
        has_passed = false;
        shared->next_seed = end;
        for (size_t i = 0; i < child_count; i++)
            if (children[i] == ended && shared->seeds[i])
                printf("seed %" PRIu64 " failed%s%s; replay it with ./dev simulate --seed %" PRIu64
                       "\n",
                       shared->seeds[i], WIFSIGNALED(status) ? ": " : "",
                       WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "", shared->seeds[i]);
    }
    return has_passed && shared->next_seed >= end;
}

static bool print_counters(uint64_t run_count)
{
    bool has_covered_all = true;
    for (size_t i = 0; i < SIM_EVENT_COUNT; i++) {
        printf("%9" PRIu64 " %s\n", (uint64_t)shared->counts[i], event_names[i]);
        has_covered_all &= shared->counts[i] > 0 || run_count < MIN_COVERAGE_RUN_COUNT;
    }
    printf("%9" PRIu64 " runs %s\n", run_count,
           has_covered_all ? "passed" : "have insufficient coverage: a counter is 0");
    return has_covered_all;
}

static int remove_entry(const char *path, const struct stat *, int, struct FTW *)
{
    return remove(path);
}

int main(int argc, char **argv)
{
    sim_is_tracing = argc == 3 && strcmp(argv[1], "--seed") == 0;
    uint64_t first = argc == 3 ? strtoull(argv[2], nullptr, 10) : 1;
    uint64_t count = sim_is_tracing ? 1 : argc > 1 ? strtoull(argv[1], nullptr, 10) : 0;
    if (argc > 3 || first == 0 || count == 0) {
        fputs("usage: simulation RUNS [FIRST_SEED]\n       simulation --seed SEED\n", stderr);
        return 2;
    }
    char directory[] = "/dev/shm/fedmq-simulation-XXXXXX";
    shared =
        mmap(nullptr, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    SIM_CHECK(shared != MAP_FAILED && mkdtemp(directory) && chdir(directory) == 0,
              "cannot create %s", directory);
    unsetenv("FEDMQ_ADDRESS");
    unsetenv("FEDMQ_RECEIPTS");
    shared->next_seed = first;
    size_t cpu_count = fedmq_get_cpu_count();
    bool has_passed =
        run_children(FEDMQ_MIN(FEDMQ_MIN(cpu_count, MAX_CHILDREN), count), first + count);
    nftw(directory, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    return has_passed && print_counters(count) ? EXIT_SUCCESS : EXIT_FAILURE;
}
