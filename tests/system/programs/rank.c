/* A rank of job "job" on the C API. Exits with 1 unless each result equals the expected value. */
#include <fedmq.h>

#include <stdio.h>
#include <stdlib.h>

constexpr int64_t VALUE_COUNT = 700001;
constexpr int MAX_RANKS = 8;

static fedmq_error_t err = {.text = "a result differs from the expected value"};

static bool check_in_place_reduce(fedmq_worker_t *worker, int64_t rank, int64_t world_size)
{
    static int64_t values[VALUE_COUNT];
    for (int64_t i = 0; i < VALUE_COUNT; i++)
        values[i] = i + rank;
    bool ok =
        fedmq_all_reduce(worker, values, values, VALUE_COUNT, FEDMQ_I64, FEDMQ_REDUCE_SUM, &err);
    for (int64_t i = 0; ok && i < VALUE_COUNT; i++)
        ok = values[i] == i * world_size + world_size * (world_size - 1) / 2;
    return ok;
}

static bool check_gather_and_broadcast(fedmq_worker_t *worker, int64_t rank, int64_t world_size)
{
    int64_t gathered[MAX_RANKS], last = rank;
    size_t count = 0;
    bool ok = fedmq_all_gather(worker, &rank, gathered, 1, FEDMQ_I64, &err) &&
              fedmq_broadcast(worker, &last, 1, FEDMQ_I64, (size_t)world_size - 1, &err);
    const int64_t *concatenated =
        ok ? fedmq_all_gather_v(worker, gathered, (size_t)rank, FEDMQ_I64, &count, &err) : nullptr;
    ok = concatenated && last == world_size - 1 &&
         (int64_t)count == world_size * (world_size - 1) / 2;
    for (int64_t source = 0; ok && source < world_size; source++)
        for (int64_t i = 0; ok && i < source; i++)
            ok = *concatenated++ == i;
    return ok;
}

static bool send_ten(fedmq_collective_t *call, void *, fedmq_error_t *)
{
    static const int64_t ten = 10;
    call->values = &ten;
    return true;
}

static bool add_sequence(fedmq_collective_t *call, void *, fedmq_error_t *)
{
    *(int64_t *)call->result += (int64_t)call->sequence;
    return true;
}

static bool check_hooks(fedmq_worker_t *worker, int64_t world_size)
{
    fedmq_worker_hook(worker, &(fedmq_collective_hooks_t){send_ten, .after = add_sequence});
    int64_t value = 0;
    return fedmq_all_reduce(worker, &value, &value, 1, FEDMQ_I64, FEDMQ_REDUCE_SUM, &err) &&
           value == 10 * world_size + 4;
}

int main(void)
{
    fedmq_worker_t *worker = fedmq_worker_new(&(fedmq_options_t){.job = "job"}, &err);
    const fedmq_place_t *place = worker ? fedmq_worker_place(worker, &err) : nullptr;
    int64_t rank = place ? (int64_t)place->rank : 0;
    int64_t world_size = place ? (int64_t)place->world_size : 0;
    bool ok = place && check_in_place_reduce(worker, rank, world_size) &&
              check_gather_and_broadcast(worker, rank, world_size) &&
              check_hooks(worker, world_size) && fedmq_worker_done(worker, 0, &err);
    if (!ok)
        fprintf(stderr, "%s\n", err.text);
    fedmq_worker_destroy(&worker);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
