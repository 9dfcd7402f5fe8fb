#include "cli/bench_sites.h"

#include "common/alloc.h"
#include "common/clock.h"
#include "common/resources.h"

#include <errno.h>
#include <pthread.h>
#include <sys/prctl.h>

enum { STACK_BYTES = 256 << 10 };

typedef struct {
    fedmq_bench_sites_t *owner;
    const char *kit;
    float constant;
    double weight;
    pthread_t thread;
    fedmq_worker_t *worker;
} site_t;

struct fedmq_bench_sites {
    fedmq_bench_plan_t plan;
    site_t *sites;
    pthread_mutex_t lock; /* guards the following fields */
    uint64_t reply_count;
    fedmq_error_t first_error;
};

/* The weighted mean of each pair of constants is 1, as is the constant of an unpaired site. */
static void assign_update(site_t *site, size_t index, size_t count)
{
    bool is_second = index % 2 == 1;
    bool is_unpaired = !is_second && index == count - 1;
    site->constant = is_second ? -1 : is_unpaired ? 1 : 7;
    site->weight = is_second ? 3 : is_unpaired ? 2 : 1;
}

/* A bfloat16 is the upper half of a float. These sums are exact, so they need no rounding. */
static void add_to_bf16(uint16_t *values, size_t count, float constant)
{
    for (size_t i = 0; i < count; i++) {
        union {
            uint32_t bits;
            float value;
        } sum = {(uint32_t)values[i] << 16};
        sum.value += constant;
        values[i] = (uint16_t)(sum.bits >> 16);
    }
}

static void add_constant(fedmq_params_t *params, float constant)
{
    size_t bytes = fedmq_params_bytes(params);
    if (fedmq_params_at(params, 0).dtype == FEDMQ_BF16) {
        add_to_bf16(fedmq_params_data(params), bytes / sizeof(uint16_t), constant);
        return;
    }
    float *values = fedmq_params_data(params);
    for (size_t i = 0; i < bytes / sizeof *values; i++)
        values[i] += constant;
}

static void record_reply(fedmq_bench_sites_t *self)
{
    const fedmq_bench_plan_t *plan = &self->plan;
    pthread_mutex_lock(&self->lock);
    if (++self->reply_count % plan->kit_count == 0)
        plan->on_round(self->reply_count / plan->kit_count, (double)fedmq_get_time_us() / 1e6,
                       plan->options.user);
    pthread_mutex_unlock(&self->lock);
}

static void record_error(fedmq_bench_sites_t *self, const fedmq_error_t *err)
{
    pthread_mutex_lock(&self->lock);
    if (self->first_error.code == FEDMQ_OK)
        self->first_error = *err;
    pthread_mutex_unlock(&self->lock);
}

static void *connect_site(void *argument)
{
    site_t *site = argument;
    fedmq_options_t options = site->owner->plan.options;
    options.kit = site->kit;
    fedmq_error_t err;
    site->worker = fedmq_worker_new(&options, &err);
    if (!site->worker)
        record_error(site->owner, &err);
    return nullptr;
}

/* The library calls `interrupted` only during a long wait, and short rounds have none. */
static fedmq_task_t *get_next_task(site_t *site, fedmq_error_t *err)
{
    const fedmq_options_t *options = &site->owner->plan.options;
    if (!options->interrupted || !options->interrupted(options->user))
        return fedmq_worker_next(site->worker, err);
    return fedmq_fail_null(err, FEDMQ_INTERRUPTED, "interrupted");
}

static void *run_site(void *argument)
{
    site_t *site = argument;
    fedmq_error_t err;
    for (fedmq_task_t *task; (task = get_next_task(site, &err));) {
        add_constant(task->params, site->constant);
        fedmq_reply_t reply = {.params = task->params, .weight = site->weight};
        if (!fedmq_task_reply(task, &reply, &err))
            break;
        record_reply(site->owner);
    }
    record_error(site->owner, &err);
    fedmq_worker_destroy(&site->worker);
    return nullptr;
}

static bool run_site_threads(fedmq_bench_sites_t *self, void *(*start_routine)(void *),
                             fedmq_error_t *err)
{
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    site_t *end = self->sites + self->plan.kit_count;
    site_t *unstarted = self->sites;
    for (; unstarted < end; unstarted++) {
        errno = pthread_create(&unstarted->thread, &attributes, start_routine, unstarted);
        if (errno != 0) {
            fedmq_fail_errno(err, "cannot start a thread for %s", unstarted->kit);
            record_error(self, err);
            break;
        }
    }
    pthread_attr_destroy(&attributes);
    /* The running sites would wait forever for a connected site without a thread. */
    for (site_t *site = unstarted; site < end; site++)
        fedmq_worker_destroy(&site->worker);
    for (site_t *site = self->sites; site < unstarted; site++)
        pthread_join(site->thread, nullptr);
    *err = self->first_error;
    return err->code == FEDMQ_OK;
}

fedmq_bench_sites_t *fedmq_bench_sites_new(const fedmq_bench_plan_t *plan, fedmq_error_t *err)
{
    /* Each site needs several descriptors and has sleeping threads, but a recent kernel sizes the
     * futex hash table by the CPU count. */
    enum { FUTEX_HASH = 78, SET_SLOTS = 1, SLOTS = 8192 }; /* PR_FUTEX_HASH, since Linux 6.17 */
    prctl(FUTEX_HASH, SET_SLOTS, SLOTS, 0, 0);
    fedmq_raise_descriptor_limit();
    fedmq_bench_sites_t *self = fedmq_alloc(1, sizeof *self);
    self->plan = *plan;
    self->sites = fedmq_alloc(plan->kit_count, sizeof *self->sites);
    pthread_mutex_init(&self->lock, nullptr);
    for (size_t i = 0; i < plan->kit_count; i++) {
        self->sites[i] = (site_t){.owner = self, .kit = plan->kits[i]};
        assign_update(&self->sites[i], plan->first_index + i, plan->job_sites);
    }
    if (!run_site_threads(self, connect_site, err))
        fedmq_bench_sites_destroy(&self);
    return self;
}

bool fedmq_bench_sites_run(fedmq_bench_sites_t *self, fedmq_error_t *err)
{
    return run_site_threads(self, run_site, err);
}

void fedmq_bench_sites_destroy(fedmq_bench_sites_t **self_p)
{
    fedmq_bench_sites_t *self = FEDMQ_TAKE(self_p);
    if (!self)
        return;
    for (size_t i = 0; i < self->plan.kit_count; i++)
        fedmq_worker_destroy(&self->sites[i].worker);
    pthread_mutex_destroy(&self->lock);
    free(self->sites);
    free(self);
}
