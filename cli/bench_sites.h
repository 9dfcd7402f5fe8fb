/* Load-generating sites for `fedmq bench` and the benchmarks: each adds a constant to the model and
 * replies. The weighted mean of the constants is exactly 1 only if no site or weight is lost, so a
 * model of small integers must increase by exactly 1 per round. */
#pragma once

#include "fedmq.h"

typedef struct fedmq_bench_sites fedmq_bench_sites_t;

/* The pointers must outlive the sites. */
typedef struct {
    fedmq_options_t options; /* shared by all sites, except for `kit` */
    char *const *kits;
    size_t kit_count;
    size_t first_index; /* of kits[0] among the job's sites, which may span processes */
    size_t job_sites;
    /* Called with `options.user` and the monotonic time once the broker has accepted a round's
     * updates from all of `kits`. Calls are serialized, but come from any thread. */
    void (*on_round)(uint64_t round, double now_s, void *user);
} fedmq_bench_plan_t;

/* Connects all the sites, or none. */
fedmq_bench_sites_t *fedmq_bench_sites_new(const fedmq_bench_plan_t *plan, fedmq_error_t *err);

/* Runs a thread per site until the job ends. The model must be all F32 or all BF16. */
bool fedmq_bench_sites_run(fedmq_bench_sites_t *self, fedmq_error_t *err);

void fedmq_bench_sites_destroy(fedmq_bench_sites_t **self_p);
