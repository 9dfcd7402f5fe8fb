/* The ranks of a collective job, on the public API. An input is a function of the operation and
 * the rank, so each rank computes the expected result by itself. */
#include "tests/simulation/cluster.h"

#include <string.h>

enum { MAX_OPERATIONS = 5 };

typedef struct {
    fedmq_operation_t kind;
    fedmq_dtype_t dtype; /* FEDMQ_U32 or FEDMQ_F32 */
    fedmq_reduction_t reduction;
    size_t root, value_counts[SIM_MAX_SITES];
    uint32_t seeds[SIM_MAX_SITES];
} operation_t;

typedef union {
    uint32_t integer;
    float real;
} value_t;

static struct {
    operation_t operations[MAX_OPERATIONS];
    size_t operation_count;
    const sim_process_t *processes[SIM_MAX_SITES]; /* the newest of each site */
    bool has_reported_success[SIM_MAX_SITES];
    bool has_site_failure, has_disagreement; /* the valid causes of a failed job */
} collective;

static operation_t choose_operation(void)
{
    static const fedmq_operation_t kinds[] = {FEDMQ_ALL_REDUCE, FEDMQ_ALL_REDUCE, FEDMQ_ALL_GATHER,
                                              FEDMQ_ALL_GATHER_V, FEDMQ_BROADCAST_VALUES};
    static const fedmq_reduction_t reductions[] = {FEDMQ_REDUCE_SUM, FEDMQ_REDUCE_MAX,
                                                   FEDMQ_REDUCE_XOR};
    operation_t self = {.kind = kinds[sim_random_range(0, FEDMQ_COUNT(kinds) - 1)]};
    self.dtype = sim_random_one_in(2) ? FEDMQ_F32 : FEDMQ_U32;
    self.reduction = self.dtype == FEDMQ_F32
                         ? FEDMQ_REDUCE_SUM
                         : reductions[sim_random_range(0, FEDMQ_COUNT(reductions) - 1)];
    self.root = sim_random_range(0, sim_plan.site_count - 1);
    size_t value_count = sim_random_one_in(4) ? sim_random_range(1, 64) : sim_plan.value_count;
    for (size_t rank = 0; rank < sim_plan.site_count; rank++) {
        self.seeds[rank] = (uint32_t)sim_random();
        self.value_counts[rank] = self.kind == FEDMQ_ALL_GATHER_V && sim_random_one_in(2)
                                      ? sim_random_log_uniform(value_count + 1)
                                      : value_count;
    }
    return self;
}

void sim_collective_choose_plan(void)
{
    memset(&collective, 0, sizeof collective);
    collective.operation_count = sim_random_range(2, MAX_OPERATIONS);
    for (size_t i = 0; i < collective.operation_count; i++)
        collective.operations[i] = choose_operation();
}

/* Floats use all mantissa bits, so that their sum depends on the order of the ranks. */
static value_t get_input(const operation_t *operation, size_t rank, size_t index)
{
    uint32_t hash = (operation->seeds[rank] + (uint32_t)index) * 0x9E3779B1U;
    return operation->dtype == FEDMQ_F32 ? (value_t){.real = (float)(int32_t)hash}
                                         : (value_t){.integer = hash};
}

static value_t reduce_inputs(const operation_t *operation, size_t index)
{
    value_t result = get_input(operation, 0, index);
    for (size_t rank = 1; rank < sim_plan.site_count; rank++) {
        value_t input = get_input(operation, rank, index);
        if (operation->dtype == FEDMQ_F32)
            result.real += input.real;
        else if (operation->reduction == FEDMQ_REDUCE_SUM)
            result.integer += input.integer;
        else if (operation->reduction == FEDMQ_REDUCE_XOR)
            result.integer ^= input.integer;
        else
            result.integer = FEDMQ_MAX(result.integer, input.integer);
    }
    return result;
}

/* A gather has one segment for each rank; the other results have one in all. */
static void check_result(const operation_t *operation, const fedmq_collective_t *call)
{
    bool is_gather = operation->kind == FEDMQ_ALL_GATHER || operation->kind == FEDMQ_ALL_GATHER_V;
    size_t first_rank = is_gather ? 0 : operation->root;
    size_t end_rank = is_gather ? sim_plan.site_count : first_rank + 1;
    const value_t *result = call->result;
    size_t offset = 0;
    for (size_t rank = first_rank; rank < end_rank; rank++) {
        for (size_t i = 0; i < operation->value_counts[rank]; i++, offset++) {
            value_t expected = operation->kind == FEDMQ_ALL_REDUCE ? reduce_inputs(operation, i)
                                                                   : get_input(operation, rank, i);
            SIM_CHECK(offset < call->result_count && result[offset].integer == expected.integer,
                      "the result of collective operation %zu is wrong at index %zu",
                      (size_t)call->sequence, offset);
        }
    }
    SIM_CHECK(call->result_count == offset, "a collective result has %zu values, expected %zu",
              call->result_count, offset);
    sim_count_event(operation->kind == FEDMQ_ALL_REDUCE     ? SIM_ALL_REDUCE
                    : operation->kind == FEDMQ_ALL_GATHER   ? SIM_ALL_GATHER
                    : operation->kind == FEDMQ_ALL_GATHER_V ? SIM_ALL_GATHER_V
                                                            : SIM_COLLECTIVE_BROADCAST);
}

static bool is_rank_fault_due(void)
{
    return !sim_is_fault_free_phase() && sim_random_one_in(100);
}

static bool run_operation(fedmq_worker_t *worker, size_t rank, const operation_t *operation,
                          fedmq_error_t *err)
{
    size_t value_count = operation->value_counts[rank];
    value_t *values = fedmq_alloc(value_count + 1, sizeof *values);
    for (size_t i = 0; i < value_count; i++)
        values[i] = get_input(operation, rank, i);
    bool is_in_place =
        (operation->kind == FEDMQ_ALL_REDUCE || operation->kind == FEDMQ_BROADCAST_VALUES) &&
        sim_random_one_in(2);
    bool disagrees = sim_plan.site_count > 1 && is_rank_fault_due();
    collective.has_disagreement |= disagrees;
    fedmq_collective_t call = {.operation = operation->kind,
                               .dtype = operation->dtype,
                               .values = values,
                               .count = value_count,
                               .result = is_in_place ? values : nullptr,
                               .reduction = operation->reduction,
                               .root = operation->root,
                               .label = disagrees ? sim_site_names[rank] : nullptr};
    sim_sleep(sim_random_log_uniform(20 * SIM_MS));
    bool ok = fedmq_worker_perform(worker, &call, err);
    SIM_CHECK(!ok || !disagrees, "a collective operation succeeded with different labels");
    if (ok)
        check_result(operation, &call);
    free(values);
    return ok;
}

/* False if the rank exits without waiting for the end of the job. */
static bool run_operations(fedmq_worker_t *worker, size_t site, fedmq_error_t *err)
{
    const fedmq_place_t *place = fedmq_worker_place(worker, err);
    if (!place)
        return true;
    SIM_CHECK(place->rank == site && place->world_size == sim_plan.site_count,
              "site %zu has rank=%zu and world_size=%zu", site, place->rank, place->world_size);
    for (size_t i = 0; i < collective.operation_count; i++) {
        if (is_rank_fault_due()) {
            collective.has_site_failure = true;
            if (sim_random_one_in(2))
                return false;
            fedmq_worker_done(worker, 1, err);
            return true;
        }
        if (!run_operation(worker, site, &collective.operations[i], err))
            return true;
    }
    collective.has_reported_success[site] = true;
    fedmq_worker_done(worker, 0, err);
    return true;
}

/* A running job rejects a rank from before a broker restart, and a second process of a rank that
 * is done. The site is then started again. */
static bool check_job_end(const fedmq_error_t *err)
{
    bool has_failed = sim_disk_get_record()->state == FEDMQ_STATE_FAILED;
    sim_trace("the rank ends with code %d: %s", err->code, err->code ? err->text : "finished");
    if (err->code == FEDMQ_OK) {
        sim_disk_check_finished();
        return true;
    }
    SIM_CHECK(err->code == FEDMQ_JOB_FAILED ||
                  (has_failed && err->code == FEDMQ_SITE_FAILED && collective.has_site_failure) ||
                  (has_failed && err->code == FEDMQ_RANKS_DISAGREE && collective.has_disagreement),
              "a rank got the unexpected error code %d: %s", err->code, err->text);
    if (!has_failed)
        sim_count_event(SIM_RANK_RESTART);
    return has_failed;
}

bool sim_collective_run_rank(size_t site)
{
    const sim_process_t *previous = collective.processes[site];
    collective.has_site_failure |= previous && previous->has_crashed;
    collective.processes[site] = sim_get_current_process();

    fedmq_error_t err;
    fedmq_worker_t *worker = sim_create_worker(site, &err);
    SIM_CHECK(worker || sim_get_current_process()->has_crashed, "a rank cannot connect: %s",
              err.text);
    bool has_seen_end = false;
    if (worker && run_operations(worker, site, &err) && !sim_get_current_process()->has_crashed) {
        SIM_CHECK(!fedmq_worker_next(worker, &err), "a rank got a task");
        has_seen_end = !sim_get_current_process()->has_crashed && check_job_end(&err);
    }
    fedmq_worker_destroy(&worker);
    return has_seen_end;
}

void sim_collective_check_end(const fedmq_job_record_t *record)
{
    if (record->state == FEDMQ_STATE_FINISHED) {
        for (size_t rank = 0; rank < sim_plan.site_count; rank++)
            SIM_CHECK(collective.has_reported_success[rank],
                      "the collective job finished before rank %zu was done", rank);
        sim_count_event(SIM_COLLECTIVE_FINISHED);
    } else if (record->state != FEDMQ_STATE_RUNNING) {
        SIM_CHECK(collective.has_site_failure || collective.has_disagreement,
                  "the collective job failed, though no rank did: %s", record->error);
        sim_count_event(SIM_COLLECTIVE_FAILED);
    }
}
