/* faults_sites KIT...: runs a site thread for each kit, for a model of float64 values.
 *
 * The training, which trainers.py repeats in NumPy, preserves any error from an earlier round and
 * makes the mean's bits depend on the summation order. If $ROUND_LIMIT_FILE names a file, a site
 * replies in round N only once that file has N bytes. */
#include <fedmq.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

enum { POLL_INTERVAL_US = 2000, PATTERN_VALUES = 61 };

static void wait_for_round_limit(uint64_t round)
{
    const char *path = getenv("ROUND_LIMIT_FILE");
    for (struct stat file_status;
         path && stat(path, &file_status) == 0 && (uint64_t)file_status.st_size < round;)
        usleep(POLL_INTERVAL_US);
}

static bool train_task(const char *site, fedmq_task_t *task, fedmq_error_t *err)
{
    wait_for_round_limit(task->round);
    double weight = site[0] - 'a' + 1, *values = fedmq_params_data(task->params);
    for (size_t i = 0; i < fedmq_params_bytes(task->params) / sizeof *values; i++)
        values[i] += (double)((i + task->round) % PATTERN_VALUES) / (weight + 2);
    return fedmq_task_reply(task, &(fedmq_reply_t){.params = task->params, .weight = weight}, err);
}

static void log_line(fedmq_level_t, const char *text, void *kit)
{
    fprintf(stderr, "%s: %s\n", (const char *)kit, text);
}

/* Returns nullptr if the job finished. */
static void *run_site(void *kit)
{
    fedmq_error_t err;
    fedmq_worker_t *worker = fedmq_worker_new(
        &(fedmq_options_t){.kit = kit, .job = "job", .log = log_line, .user = kit}, &err);
    for (fedmq_task_t *task; worker && (task = fedmq_worker_next(worker, &err));)
        if (!train_task(fedmq_worker_site(worker), task, &err))
            log_line(FEDMQ_LOG_WARNING, err.text, kit);
    fedmq_worker_destroy(&worker);
    if (err.code == FEDMQ_OK)
        return nullptr;
    log_line(FEDMQ_LOG_ERROR, err.text, kit);
    return kit;
}

int main(int argc, char **argv)
{
    pthread_t *threads = calloc((size_t)argc, sizeof *threads);
    for (int i = 1; i < argc; i++)
        if (!threads || pthread_create(&threads[i], nullptr, run_site, argv[i]) != 0)
            abort();
    bool has_failed = false;
    for (int i = 1; i < argc; i++) {
        void *failure;
        pthread_join(threads[i], &failure);
        has_failed |= failure != nullptr;
    }
    free(threads);
    return has_failed;
}
