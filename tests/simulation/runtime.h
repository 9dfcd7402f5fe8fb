/* The simulation runtime: a seeded random generator, a clock, and processes whose threads are
 * coroutines on one real thread. A thread runs until it waits, and the clock advances only while
 * all threads wait. */
#pragma once

#include "common/alloc.h"

/* Replaces the function `name` in the product. CMakeLists.txt adds a --wrap option for each use. */
#define SIM_FAKE(type, name, ...)                                                                  \
    typeof(name) __wrap_##name, __real_##name;                                                     \
    type __wrap_##name(__VA_ARGS__)

#define SIM_FOREVER UINT64_MAX
#define SIM_MS UINT64_C(1000)
#define SIM_SECONDS (1000 * SIM_MS)

/* A crashed process loses network and disk access immediately. It then shuts down without side
 * effects, so that the real code frees its memory and leaks are detected. */
typedef struct {
    char name[16];
    bool has_crashed;
    uint64_t frozen_until_us; /* none of its threads runs before this time */
} sim_process_t;

typedef struct sim_thread sim_thread_t;

/* Runs `first` as a thread, until all threads have exited. Returns a fingerprint of the run. */
uint64_t sim_runtime_run(uint64_t seed, void *(*first)(void *));

void sim_set_seed(uint64_t seed);
uint64_t sim_random(void);

/* From `min` to `max`, inclusive. */
uint64_t sim_random_range(uint64_t min, uint64_t max);

/* Up to `max`, with every order of magnitude as likely as any other. */
uint64_t sim_random_log_uniform(uint64_t max);

static inline bool sim_random_one_in(uint64_t count)
{
    return sim_random_range(1, count) == 1;
}

uint64_t sim_get_time_us(void);

/* The handle is valid until the run ends. */
sim_thread_t *sim_thread_start(sim_process_t *process, const char *name, void *(*run)(void *),
                               void *argument);
void sim_thread_join(sim_thread_t *thread);
const char *sim_get_thread_name(void);
sim_process_t *sim_get_current_process(void);

/* Blocks until `subject`, which is any address, is signalled, or until `until_us`. */
void sim_wait(const void *subject, uint64_t until_us);
void sim_signal(const void *subject, size_t max_thread_count);

static inline void sim_sleep(uint64_t duration_us)
{
    sim_wait(nullptr, sim_get_time_us() + duration_us);
}

/* Zeroed memory that is freed when the run ends. */
void *sim_alloc(size_t bytes);

extern bool sim_is_tracing;
void sim_trace(const char *format, ...) FEDMQ_PRINTF(1);

[[noreturn]] void sim_fail(const char *format, ...) FEDMQ_PRINTF(1);
#define SIM_CHECK(condition, ...) ((condition) ? (void)0 : sim_fail(__VA_ARGS__))

/* system.c: simulated descriptors, which poll and close accept. */
int sim_descriptor_open(void);
void sim_descriptor_set_readable(int descriptor, bool is_readable);
void sim_check_descriptors_closed(void);
