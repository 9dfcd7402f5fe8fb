#include "cli/bench_sites.h"
#include "cli/child.h"
#include "cli/client.h"
#include "common/alloc.h"
#include "common/limits.h"
#include "common/log.h"
#include "common/text.h"

#include <inttypes.h>
#include <sodium.h>
#include <stdio.h>

enum {
    MAX_ROUNDS = 1000000,
    VALUE_PERIOD = 61, /* a prime, so that a value at a wrong offset is detected */
};

typedef struct {
    uint64_t size;
    uint64_t tensors;
    uint64_t rounds;
    bool checkpoints;
    char *job;
    size_t site_count;
    size_t model_bytes;
    double *round_end_s; /* indexed by round - 1 */
    fedmq_progress_t progress;
} bench_t;

#define KEY(field, type)                                                                           \
    .name = #field, .offset = offsetof(bench_t, field), .kind = FEDMQ_KIND_##type

static const fedmq_key_t option_keys[] = {
    {KEY(size, SIZE), .min = sizeof(float), .max = FEDMQ_MAX_MODEL_BYTES},
    {KEY(tensors, COUNT), .min = 1, .max = FEDMQ_MAX_TENSORS},
    {KEY(rounds, COUNT), .min = 2, .max = MAX_ROUNDS},
};

/* Small integers, so that the exact value after any round is known. */
static float get_expected_value(size_t index, uint64_t round)
{
    return (float)(index % VALUE_PERIOD + round);
}

static fedmq_params_t *create_model(size_t bytes, size_t max_tensors, fedmq_error_t *err)
{
    size_t tensor_count = FEDMQ_MIN(max_tensors, bytes / sizeof(float));
    uint64_t length = bytes / sizeof(float) / tensor_count;
    FEDMQ_AUTO_FREE fedmq_name_t *names = fedmq_alloc(tensor_count, sizeof *names);
    FEDMQ_AUTO_FREE fedmq_tensor_t *tensors = fedmq_alloc(tensor_count, sizeof *tensors);
    for (size_t i = 0; i < tensor_count; i++) {
        snprintf(names[i], sizeof names[i], "layer.%zu", i);
        tensors[i] = (fedmq_tensor_t){names[i], FEDMQ_F32, .rank = 1, .shape = &length};
    }
    fedmq_params_t *model = fedmq_params_new(tensors, tensor_count, err);
    float *values = model ? fedmq_params_data(model) : nullptr;
    for (size_t i = 0; values && i < tensor_count * length; i++)
        values[i] = get_expected_value(i, 0);
    return model;
}

static void record_round(uint64_t round, double now_s, void *user)
{
    bench_t *self = user;
    if (round <= self->rounds) /* a restarted broker repeats rounds */
        self->round_end_s[round - 1] = now_s;
    fedmq_progress_update(round, self->rounds, &self->progress);
}

static bool submit_job(bench_t *self, fedmq_admin_t *admin, fedmq_error_t *err)
{
    fedmq_named_params_t model = {"model", create_model(self->size, self->tensors, err)};
    if (!model.params)
        return false;
    self->model_bytes = fedmq_params_bytes(model.params);
    json_auto_t *job = json_pack(
        "{ss ss ss sI sI sI si}", "name", self->job, "workflow", "fedavg", "model", "generated",
        "rounds", (json_int_t)self->rounds, "min_sites", (json_int_t)self->site_count, "quorum",
        (json_int_t)self->site_count, "checkpoint_every", self->checkpoints);
    FEDMQ_AUTO_FREE char *settings = fedmq_json_format(job);
    bool ok = fedmq_admin_submit(admin, settings, &model, 1, err);
    fedmq_params_release(&model.params);
    return ok;
}

static bool check_average(const bench_t *self, fedmq_admin_t *admin, fedmq_error_t *err)
{
    FEDMQ_AUTO(fedmq_params_release) auto model = fedmq_admin_fetch(admin, self->job, nullptr, err);
    if (!model)
        return false;
    const float *values = fedmq_params_data(model);
    for (size_t i = 0, count = fedmq_params_bytes(model) / sizeof *values; i < count; i++)
        if (values[i] != get_expected_value(i, self->rounds))
            return fedmq_reject(
                err, "value %zu of the average is %.9g, not %.9g; did another site join?", i,
                values[i], get_expected_value(i, self->rounds));
    return true;
}

static void remove_job(const bench_t *self, fedmq_admin_t *admin, bool may_be_running)
{
    fedmq_error_t err;
    if (may_be_running)
        fedmq_admin_abort(admin, self->job, &err); /* if the job keeps running, delete fails too */
    if (!fedmq_admin_delete(admin, self->job, &err))
        fedmq_log(FEDMQ_LOG_WARNING, "cannot delete the job %s: %s", self->job, err.text);
}

static int compare_seconds(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* A duration is the interval between two round ends, so the first round is a warm-up. */
static void print_times(bench_t *self)
{
    size_t count = self->rounds - 1;
    double *seconds = self->round_end_s;
    for (size_t i = 0; i < count; i++)
        seconds[i] = self->round_end_s[i + 1] - self->round_end_s[i];
    qsort(seconds, count, sizeof *seconds, compare_seconds);
    double median = (seconds[(count - 1) / 2] + seconds[count / 2]) / 2;
    double transferred_bytes = 2.0 * (double)self->model_bytes * (double)self->site_count;
    printf("sites: %zu\nmodel: %s\nrounds: %" PRIu64 ", and every average was right\n",
           self->site_count, fedmq_format_byte_count(self->model_bytes).text, self->rounds);
    printf("a round: %.4g s at the median, from %.4g s to %.4g s\n", median, seconds[0],
           seconds[count - 1]);
    printf("down and up: %s/s\n",
           fedmq_format_byte_count((uint64_t)(transferred_bytes / median)).text);
}

static bool run_benchmark(fedmq_admin_t *admin, const fedmq_arguments_t *arguments, void *user,
                          fedmq_error_t *err)
{
    bench_t *self = user;
    fedmq_bench_plan_t plan = {
        .options = {.job = self->job, .interrupted = fedmq_child_is_stop_requested, .user = self},
        .kits = arguments->operands,
        .kit_count = self->site_count,
        .job_sites = self->site_count,
        .on_round = record_round,
    };
    FEDMQ_AUTO(fedmq_bench_sites_destroy) auto sites = fedmq_bench_sites_new(&plan, err);
    if (!sites || !submit_job(self, admin, err))
        return false;
    fedmq_child_catch_signals();
    bool ok = fedmq_bench_sites_run(sites, err) && check_average(self, admin, err);
    fedmq_progress_clear(&self->progress);
    remove_job(self, admin, !ok);
    if (ok)
        print_times(self);
    return ok;
}

static bool run_command(const fedmq_arguments_t *arguments, fedmq_error_t *err)
{
    bench_t self = {
        .size = 100000000,
        .tensors = 160,
        .rounds = 10,
        .checkpoints = fedmq_get_option(arguments, "checkpoints"),
        .site_count = arguments->operand_count,
        .progress.label = "rounds",
    };
    if (!fedmq_read_typed_options(arguments, option_keys, FEDMQ_COUNT(option_keys), &self, err))
        return false;
    FEDMQ_AUTO_FREE char *job = self.job = fedmq_format("bench-%08" PRIx32, randombytes_random());
    FEDMQ_AUTO_FREE double *times = self.round_end_s = fedmq_alloc(self.rounds, sizeof *times);
    return fedmq_run_as_admin(arguments, run_benchmark, &self, err);
}

const fedmq_command_t fedmq_bench_command = {
    .name = "bench",
    .usage = "SITE_KIT... --kit KIT [--size SIZE] [--tensors N] [--rounds N] [--checkpoints]",
    .summary = "Time rounds on a running broker",
    .details =
        "Runs a site for each SITE_KIT in this process, in a job that it submits and then\n"
        "deletes. The sites add a constant and reply, and the final average is checked. Use kits\n"
        "that no real site is using, and a broker whose real sites all name their jobs.\n",
    .example = "fedmq bench federation/sites/*.kit --kit federation/admin.kit --size 25MB",
    .options = {FEDMQ_KIT_OPTION,
                {"size", "SIZE", .help = "the model size (default: 100MB)"},
                {"tensors", "N", .help = "the number of tensors (default: 160)"},
                {"rounds", "N", .help = "the number of rounds (default: 10)"},
                {"checkpoints", .help = "save the model after every round"}},
    .operand_count = {.min = 1, .max = FEDMQ_MAX_SITES},
    .run = run_command,
};
