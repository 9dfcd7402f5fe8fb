#undef _FORTIFY_SOURCE /* its longjmp aborts on a stack switch */

#include "tests/simulation/runtime.h"

#include <inttypes.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

enum { MAX_THREADS = 256, STACK_BYTES = 512 << 10, MAX_WAKEUP_LATENCY_US = 40 };

/* These weak symbols are null without AddressSanitizer. */
void __sanitizer_start_switch_fiber(void **fake_stack, const void *bottom, size_t bytes)
    __attribute__((weak, visibility("default")));
void __sanitizer_finish_switch_fiber(void *fake_stack, const void **bottom, size_t *bytes)
    __attribute__((weak, visibility("default")));

/* A stack that successive threads reuse. Only its first entry needs setcontext, which costs system
 * calls. */
typedef struct fiber {
    jmp_buf registers;
    const void *stack;
    size_t stack_bytes;
    ucontext_t entry;
    bool is_entered;
    struct fiber *next_free;
} fiber_t;

struct sim_thread {
    sim_process_t *process;
    const char *name;
    void *(*run)(void *);
    void *argument;
    fiber_t *fiber; /* nullptr once it has ended */
};

typedef struct {
    uint64_t due_us;
    const void *subject;
    sim_thread_t *thread;
} waiter_t;

static struct {
    uint64_t random, now_us;
    waiter_t waiters[MAX_THREADS];
    size_t waiter_count;
    sim_thread_t *running;
    fiber_t main_fiber, *current, *previous, *free_fibers;
    void **blocks;
    size_t block_count, block_capacity;
} runtime;

bool sim_is_tracing;

void sim_set_seed(uint64_t seed)
{
    runtime.random = seed;
    runtime.random = sim_random();
}

/* SplitMix64 */
uint64_t sim_random(void)
{
    uint64_t bits = runtime.random += 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
}

uint64_t sim_random_range(uint64_t min, uint64_t max)
{
    return min + sim_random() % (max - min + 1);
}

uint64_t sim_random_log_uniform(uint64_t max)
{
    return sim_random_range(0, max >> sim_random_range(0, 63 - __builtin_clzll(max)));
}

uint64_t sim_get_time_us(void)
{
    return runtime.now_us;
}

void *sim_alloc(size_t bytes)
{
    runtime.blocks = fedmq_grow(runtime.blocks, &runtime.block_capacity, runtime.block_count + 1,
                                sizeof *runtime.blocks);
    return runtime.blocks[runtime.block_count++] = fedmq_alloc(1, bytes);
}

static void finish_fiber_switch(void *fake_stack)
{
    if (__sanitizer_finish_switch_fiber)
        __sanitizer_finish_switch_fiber(fake_stack, &runtime.previous->stack,
                                        &runtime.previous->stack_bytes);
}

static void switch_fiber(fiber_t *next)
{
    if (next == runtime.current)
        return;
    void *fake_stack = nullptr;
    runtime.previous = runtime.current;
    runtime.current = next;
    if (_setjmp(runtime.previous->registers) == 0) {
        if (__sanitizer_start_switch_fiber)
            __sanitizer_start_switch_fiber(&fake_stack, next->stack, next->stack_bytes);
        if (next->is_entered)
            _longjmp(next->registers, 1);
        next->is_entered = true;
        setcontext(&next->entry);
    }
    finish_fiber_switch(fake_stack);
}

static waiter_t *find_next_waiter(void)
{
    waiter_t *first = runtime.waiters;
    for (size_t i = 1; i < runtime.waiter_count; i++)
        if (runtime.waiters[i].due_us < first->due_us)
            first = &runtime.waiters[i];
    return first;
}

static void run_next_thread(void)
{
    if (runtime.waiter_count == 0) {
        runtime.running = nullptr;
        switch_fiber(&runtime.main_fiber);
        return;
    }
    waiter_t *first = find_next_waiter();
    for (; first->due_us < first->thread->process->frozen_until_us; first = find_next_waiter())
        first->due_us = first->thread->process->frozen_until_us;
    runtime.running = first->thread;
    SIM_CHECK(first->due_us != SIM_FOREVER, "deadlock: all threads are blocked without a timeout");
    runtime.now_us = first->due_us;
    *first = runtime.waiters[--runtime.waiter_count];
    switch_fiber(runtime.running->fiber);
}

static void run_threads(void)
{
    finish_fiber_switch(nullptr);
    for (;;) {
        sim_thread_t *thread = runtime.running;
        thread->run(thread->argument);
        thread->fiber->next_free = runtime.free_fibers;
        runtime.free_fibers = thread->fiber;
        thread->fiber = nullptr;
        sim_signal(thread, SIZE_MAX);
        run_next_thread();
    }
}

static fiber_t *create_fiber(void)
{
    void *stack = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
    SIM_CHECK(stack != MAP_FAILED && mprotect(stack, (size_t)getpagesize(), PROT_NONE) == 0,
              "cannot map a stack");
    fiber_t *volatile fiber = fedmq_alloc(1, sizeof *fiber);
    *fiber = (fiber_t){.stack = stack, .stack_bytes = STACK_BYTES};
    getcontext(&fiber->entry);
    fiber->entry.uc_stack = (stack_t){.ss_sp = stack, .ss_size = STACK_BYTES};
    makecontext(&fiber->entry, run_threads, 0);
    return fiber;
}

static fiber_t *acquire_fiber(void)
{
    fiber_t *fiber = runtime.free_fibers ? runtime.free_fibers : create_fiber();
    runtime.free_fibers = fiber->next_free;
    return fiber;
}

/* A random wakeup latency varies the order of threads, and advances the clock in busy loops. */
static uint64_t choose_wakeup_time(uint64_t due_us)
{
    return due_us == SIM_FOREVER
               ? due_us
               : FEDMQ_MAX(due_us, runtime.now_us) + sim_random_range(1, MAX_WAKEUP_LATENCY_US);
}

static void add_waiter(sim_thread_t *thread, const void *subject, uint64_t until_us)
{
    SIM_CHECK(runtime.waiter_count < MAX_THREADS, "too many threads");
    runtime.waiters[runtime.waiter_count++] =
        (waiter_t){choose_wakeup_time(until_us), subject, thread};
}

void sim_wait(const void *subject, uint64_t until_us)
{
    add_waiter(runtime.running, subject, until_us);
    run_next_thread();
}

void sim_signal(const void *subject, size_t max_thread_count)
{
    for (size_t i = 0; i < runtime.waiter_count && max_thread_count > 0; i++) {
        waiter_t *waiter = &runtime.waiters[i];
        if (waiter->subject != subject)
            continue;
        uint64_t due_us = choose_wakeup_time(0);
        *waiter = (waiter_t){FEDMQ_MIN(due_us, waiter->due_us), nullptr, waiter->thread};
        max_thread_count--;
    }
}

sim_thread_t *sim_thread_start(sim_process_t *process, const char *name, void *(*run)(void *),
                               void *argument)
{
    sim_thread_t *thread = sim_alloc(sizeof *thread);
    *thread = (sim_thread_t){process, name, run, argument, acquire_fiber()};
    add_waiter(thread, nullptr, 0);
    return thread;
}

void sim_thread_join(sim_thread_t *thread)
{
    while (thread->fiber)
        sim_wait(thread, SIM_FOREVER);
}

const char *sim_get_thread_name(void)
{
    return runtime.running->name;
}

sim_process_t *sim_get_current_process(void)
{
    return runtime.running ? runtime.running->process : nullptr;
}

uint64_t sim_runtime_run(uint64_t seed, void *(*first)(void *))
{
    static sim_process_t cluster = {.name = "cluster"};
    sim_set_seed(seed);
    runtime.now_us = 1000 * SIM_SECONDS;
    runtime.current = &runtime.main_fiber;
    runtime.main_fiber.is_entered = true;
    sim_check_descriptors_closed();
    sim_thread_start(&cluster, "first", first, nullptr);
    run_next_thread();
    while (runtime.block_count > 0)
        free(runtime.blocks[--runtime.block_count]);
    return runtime.random ^ runtime.now_us;
}

static void print_trace_line(const char *label, const char *format, va_list arguments)
{
    const sim_process_t *process = sim_get_current_process();
    fprintf(stderr, "%11.6f %-12s %s", (double)runtime.now_us / 1e6, process ? process->name : "",
            label);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
}

void sim_trace(const char *format, ...)
{
    if (!sim_is_tracing || sim_get_current_process()->has_crashed)
        return;
    va_list arguments;
    va_start(arguments, format);
    print_trace_line("", format, arguments);
    va_end(arguments);
}

void sim_fail(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    print_trace_line("FAILED: ", format, arguments);
    va_end(arguments);
    _exit(EXIT_FAILURE);
}
