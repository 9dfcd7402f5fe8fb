/* A site of the demo, which an experiment can make Byzantine or slow. */
#include "common/alloc.h"
#include "common/clock.h"
#include "examples/fashion/network.h"

#include <err.h>
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

typedef struct {
    size_t index;
    dataset_t data;
    float delta_scale; /* multiplies the trained model's difference from the received model */
    uint64_t min_task_us;
} site_t;

static dataset_t load_iid_shard(size_t index, size_t shard_count)
{
    dataset_t training_set = dataset_load_training();
    dataset_t shard = {training_set.examples, 0};
    for (size_t i = index; i < training_set.count; i += shard_count)
        shard.examples[shard.count++] = training_set.examples[i];
    return shard;
}

/* experiments.py evaluates the snapshots afterwards, so that evaluation does not delay the job. */
static bool save_snapshot(const fedmq_task_t *task, uint64_t now_us, fedmq_error_t *error)
{
    char *path = fedmq_format("snapshot-%" PRIu64 ".safetensors", now_us);
    bool is_saved = fedmq_params_save(task->params, path, error);
    free(path);
    return is_saved;
}

static void train_model(const site_t *self, fedmq_task_t *task)
{
    float *values = fedmq_params_data(task->params);
    size_t bytes = fedmq_params_bytes(task->params);
    float *received = memcpy(fedmq_alloc(1, bytes), values, bytes);
    network_train(task->params, &self->data, fedmq_task_config_number(task, "lr", 0));
    for (size_t i = 0; self->delta_scale != 1 && i < bytes / sizeof *values; i++)
        values[i] = received[i] + self->delta_scale * (values[i] - received[i]);
    free(received);
}

static bool handle_task(const site_t *self, fedmq_task_t *task, fedmq_error_t *error)
{
    uint64_t start_us = fedmq_get_time_us();
    if (self->index == 0 && !save_snapshot(task, start_us, error))
        return false;
    train_model(self, task);
    uint64_t elapsed_us = fedmq_get_time_us() - start_us;
    usleep((useconds_t)(self->min_task_us - FEDMQ_MIN(elapsed_us, self->min_task_us)));
    fedmq_reply_t reply = {.params = task->params, .weight = (double)self->data.count};
    return fedmq_task_reply(task, &reply, error) || error->code == FEDMQ_REFUSED;
}

int main(int argc, char **argv)
{
    if (argc != 6)
        errx(2, "usage: perf_fashion_site KIT INDEX IID_SHARD_COUNT DELTA_SCALE MIN_TASK_MS\n"
                "An IID_SHARD_COUNT of 0 selects the demo's non-IID split.");
    site_t self = {.index = strtoul(argv[2], nullptr, 10),
                   .delta_scale = strtof(argv[4], nullptr),
                   .min_task_us = 1000 * strtoull(argv[5], nullptr, 10)};
    size_t iid_shard_count = strtoul(argv[3], nullptr, 10);
    self.data = iid_shard_count ? load_iid_shard(self.index, iid_shard_count)
                                : dataset_load_shard(self.index);

    fedmq_error_t error;
    fedmq_worker_t *worker = fedmq_worker_new(&(fedmq_options_t){.kit = argv[1]}, &error);
    for (fedmq_task_t *task; worker && (task = fedmq_worker_next(worker, &error));)
        if (!handle_task(&self, task, &error))
            break;
    fedmq_worker_destroy(&worker);
    free(self.data.examples);
    if (error.code != FEDMQ_OK)
        errx(EXIT_FAILURE, "%s", error.text);
    return EXIT_SUCCESS;
}
