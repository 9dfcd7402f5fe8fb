
#include "broker/aggregate/aggregate.h"

/* Reading this much takes about as long as waking a thread. */
enum { MIN_PARTITION_BYTES = 256 << 10 };

typedef struct loop_state loop_state_t;

typedef struct {
    fedmq_work_t work;
    loop_state_t *state;
    fedmq_partition_t partition;
    fedmq_error_t err;
    bool has_failed;
} partition_work_t;

struct loop_state {
    fedmq_parallel_for_t loop;
    size_t unfinished_count;
    const fedmq_error_t *failure;
    partition_work_t items[];
};

size_t fedmq_count_partitions(const fedmq_pool_t *pool, size_t bytes, size_t input_count)
{
    size_t max_count = FEDMQ_MIN(fedmq_pool_get_thread_count(pool), fedmq_count_tiles(bytes));
    return FEDMQ_MIN(max_count, bytes * input_count / MIN_PARTITION_BYTES);
}

static void run_partition(void *user)
{
    partition_work_t *item = user;
    const fedmq_parallel_for_t *loop = &item->state->loop;
    item->has_failed = !loop->run(loop->user, item->partition, &item->err);
}

static void on_partition_done(void *user)
{
    const partition_work_t *item = user;
    loop_state_t *state = item->state;
    if (item->has_failed)
        state->failure = &item->err;
    if (--state->unfinished_count > 0)
        return;
    state->loop.done(state->loop.user, state->failure);
    free(state);
}

static size_t get_partition_offset(const fedmq_parallel_for_t *loop, size_t index)
{
    size_t tile = fedmq_count_tiles(loop->bytes) * index / loop->partition_count;
    return FEDMQ_MIN(tile * FEDMQ_TILE_BYTES, loop->bytes);
}

void fedmq_parallel_for(fedmq_pool_t *pool, fedmq_parallel_for_t loop)
{
    size_t count = loop.partition_count;
    if (count == 0) {
        fedmq_error_t err = {};
        bool ok = loop.run(loop.user, (fedmq_partition_t){.end = loop.bytes}, &err);
        loop.done(loop.user, ok ? nullptr : &err);
        return;
    }
    loop_state_t *state = fedmq_alloc(1, sizeof *state + count * sizeof *state->items);
    state->loop = loop;
    state->unfinished_count = count;
    for (size_t i = 0; i < count; i++) {
        partition_work_t *item = &state->items[i];
        item->work = (fedmq_work_t){.run = run_partition, .done = on_partition_done, .user = item};
        item->state = state;
        item->partition = (fedmq_partition_t){i, get_partition_offset(&loop, i),
                                              get_partition_offset(&loop, i + 1)};
        fedmq_pool_submit(pool, &item->work);
    }
}
