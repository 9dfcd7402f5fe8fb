/* A site of the demo. Its kit is in $FEDMQ_KIT. */
#include "network.h"

#include <err.h>
#include <stdlib.h>
#include <string.h>

static bool train_model(fedmq_task_t *task, const dataset_t *data, fedmq_error_t *error)
{
    double learning_rate = fedmq_task_config_number(task, "lr", 0.01);
    fedmq_metric_t loss = {"loss", network_train(task->params, data, learning_rate)};
    fedmq_reply_t reply = {
        .params = task->params, .weight = (double)data->count, .metrics = &loss, .metric_count = 1};
    return fedmq_task_reply(task, &reply, error);
}

static bool evaluate_model(fedmq_task_t *task, const dataset_t *data, fedmq_error_t *error)
{
    fedmq_metric_t accuracy = {"accuracy", network_compute_accuracy(task->params, data)};
    fedmq_reply_t reply = {.weight = (double)data->count, .metrics = &accuracy, .metric_count = 1};
    return fedmq_task_reply(task, &reply, error);
}

int main(int argc, char **argv)
{
    size_t site_index = argc == 3 ? strtoul(argv[2], NULL, 10) : SITE_COUNT;
    if (site_index >= SITE_COUNT)
        errx(2, "usage: fashion_worker JOB SITE_INDEX, where SITE_INDEX is from 0 to %d",
             SITE_COUNT - 1);
    dataset_t training_set = dataset_load_shard(site_index);
    dataset_t test_set = dataset_load_test();

    fedmq_error_t error;
    fedmq_worker_t *worker = fedmq_worker_new(&(fedmq_options_t){.job = argv[1]}, &error);
    for (fedmq_task_t *task; worker && (task = fedmq_worker_next(worker, &error));) {
        bool is_training = strcmp(task->name, "train") == 0;
        if (!(is_training ? train_model(task, &training_set, &error)
                          : evaluate_model(task, &test_set, &error)))
            warnx("%s", error.text);
    }
    if (error.code != FEDMQ_OK)
        warnx("%s", error.text);

    fedmq_worker_destroy(&worker);
    free(training_set.examples);
    free(test_set.examples);
    return error.code == FEDMQ_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}
