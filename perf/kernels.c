/* Times the fold, trimmed mean and NaN check on one core, against reading the same memory. */
#include "common/alloc.h"
#include "common/buffer.h"
#include "common/reduce/format.h"
#include "common/reduce/kernel.h"
#include "common/reduce/trimmed.h"

#include <getopt.h>
#include <jansson.h>
#include <math.h>
#include <stdio.h>
#include <time.h>

#if defined(__x86_64__)
#define WIDEST_VECTORS __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define WIDEST_VECTORS
#endif

enum { POOL_BYTES = 9 * (96 << 20), PERIOD_VALUES = 4096, MAX_TERMS = 500, RUN_COUNT = 5 };

typedef uint64_t line_t __attribute__((vector_size(64)));

typedef enum { FOLD, FOLD_IN_PLACE, MEDIAN, TRIMMED_MEAN, CHECK_VALUES } operation_t;

typedef struct {
    const char *name;
    operation_t operation;
    size_t term_count;
    size_t term_bytes;
    size_t range_bytes;     /* per kernel call */
    size_t iteration_count; /* per timed run */
} scenario_t;

static const scenario_t scenarios[] = {
    {"fold 8 x 100 MB", FOLD, 8, 100000000, 100000000, 1},
    {"fold 8 x 100 MB, 64 KiB tiles", FOLD, 8, 100000000, 64 << 10, 1},
    {"fold 500 x 40 KB", FOLD, MAX_TERMS, 40000, 40000, 10},
    {"check 512 KiB in cache", CHECK_VALUES, 1, 512 << 10, 512 << 10, 500},
    {"fold 4 x 100 MB in place", FOLD_IN_PLACE, 4, 100000000, 100000000, 1},
    {"median 8 x 100 MB", MEDIAN, 8, 100000000, 64 << 10, 1},
    {"trimmed mean 8 x 100 MB", TRIMMED_MEAN, 8, 100000000, 64 << 10, 1},
    {"median 100 x 1 MB", MEDIAN, 100, 1000000, 64 << 10, 1},
};

typedef struct {
    const scenario_t *scenario;
    const fedmq_kernel_set_t *kernel_set;
    fedmq_layout_t *layout;
    uint8_t *pool; /* the terms, then the result */
    fedmq_error_t err;
    volatile line_t read_sink; /* prevents the compiler from eliminating the reads */
} trial_t;

/* Aligns terms like the broker's buffers: to a cache line, or from 2 MiB up to a huge page. */
static uint8_t *get_term(const trial_t *trial, size_t index)
{
    size_t alignment = trial->layout->bytes < 2 << 20 ? 64 : 2 << 20;
    return trial->pool + index * ((trial->layout->bytes + alignment - 1) / alignment * alignment);
}

/* Floats have magnitudes from 0.125 to 2; integers are arbitrary. All terms are identical, so the
 * expected mean equals each term. No kernel has a fast path for identical terms. */
static void fill_terms(const trial_t *trial, fedmq_dtype_t dtype)
{
    fedmq_format_t format = fedmq_get_format(dtype);
    uint64_t binade = format.exponent & -format.exponent;
    uint8_t *first = get_term(trial, 0);
    for (size_t i = 0; i < trial->layout->bytes / format.bytes; i++) {
        uint64_t bits = (i % PERIOD_VALUES + 1) * 0x9E3779B97F4A7C15 >> (64 - 8 * format.bytes);
        if (format.exponent)
            bits =
                (bits & (format.sign | (4 * binade - 1))) | ((format.exponent / 2) & -(4 * binade));
        fedmq_format_store(format, first, i, bits);
    }
    for (size_t i = 1; i < trial->scenario->term_count; i++)
        memcpy(get_term(trial, i), first, trial->layout->bytes);
}

/* Interleaves the reads of up to stream_count terms. */
static WIDEST_VECTORS void read_terms(trial_t *trial, size_t stream_count)
{
    size_t count = trial->scenario->term_count;
    size_t line_count = trial->layout->bytes / sizeof(line_t);
    size_t stride = (size_t)(get_term(trial, 1) - get_term(trial, 0)) / sizeof(line_t);
    line_t read_sink = {};
    for (size_t first = 0; first < count; first += stream_count) {
        const line_t *terms = (const line_t *)get_term(trial, first);
        const line_t *end = terms + FEDMQ_MIN(stream_count, count - first) * stride;
        for (size_t line = 0; line + 4 <= line_count; line += 4) {
            for (const line_t *cursor = terms + line; cursor < end; cursor += stride)
                read_sink |= (cursor[0] | cursor[1]) | (cursor[2] | cursor[3]);
        }
    }
    trial->read_sink = read_sink;
}

static bool read_sequentially(trial_t *trial)
{
    read_terms(trial, 1);
    return true;
}

static bool read_interleaved(trial_t *trial)
{
    read_terms(trial, FEDMQ_PASS_TERMS);
    return true;
}

static uint8_t *get_result(const trial_t *trial)
{
    operation_t operation = trial->scenario->operation;
    return get_term(trial, operation == FOLD_IN_PLACE || operation == CHECK_VALUES
                               ? 0
                               : trial->scenario->term_count);
}

static bool fold_range(trial_t *trial, const fedmq_fold_t *fold)
{
    operation_t operation = trial->scenario->operation;
    if (operation != MEDIAN && operation != TRIMMED_MEAN)
        return fedmq_fold_with_kernels(trial->kernel_set, fold, &trial->err);
    return fedmq_fold_trimmed_with_kernels(
        trial->kernel_set, fold, operation == MEDIAN ? FEDMQ_MEDIAN_FRACTION : 0.2, &trial->err);
}

static bool run_kernel(trial_t *trial)
{
    const scenario_t *scenario = trial->scenario;
    size_t bytes = trial->layout->bytes;
    if (scenario->operation == CHECK_VALUES)
        return fedmq_values_check_with_kernels(trial->kernel_set, trial->layout, 0, bytes,
                                               trial->pool, nullptr, false, &trial->err);
    fedmq_term_t terms[MAX_TERMS];
    fedmq_fold_t fold = {
        .layout = trial->layout, .terms = terms, .term_count = scenario->term_count};
    for (; fold.begin < bytes; fold.begin = fold.end) {
        fold.end = FEDMQ_MIN(fold.begin + scenario->range_bytes, bytes);
        fold.result = get_result(trial) + fold.begin;
        for (size_t i = 0; i < scenario->term_count; i++)
            terms[i] = (fedmq_term_t){get_term(trial, i) + fold.begin, 1000 + 7 * (double)i, false};
        if (!fold_range(trial, &fold))
            return false;
    }
    return true;
}

static double get_time_s(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

/* Updates *min_seconds with the mean time of one call of run. */
static bool time_run(trial_t *trial, bool (*run)(trial_t *), double *min_seconds)
{
    double start_s = get_time_s();
    for (size_t i = 0; i < trial->scenario->iteration_count; i++) {
        if (!run(trial))
            return false;
    }
    *min_seconds =
        fmin(*min_seconds, (get_time_s() - start_s) / (double)trial->scenario->iteration_count);
    return true;
}

static bool measure_scenario(trial_t *trial, fedmq_dtype_t dtype, json_t *rows)
{
    const scenario_t *scenario = trial->scenario;
    double seconds = INFINITY;
    double read_seconds = INFINITY;
    fill_terms(trial, dtype);
    for (size_t i = 0; i < RUN_COUNT; i++) {
        if (!time_run(trial, read_sequentially, &read_seconds) ||
            !time_run(trial, read_interleaved, &read_seconds) ||
            !time_run(trial, run_kernel, &seconds))
            return false;
    }
    if (memcmp(get_result(trial), get_term(trial, scenario->term_count - 1),
               trial->layout->bytes) != 0)
        return fedmq_fail(&trial->err, FEDMQ_INVALID,
                          "%s: the result differs from the expected mean", scenario->name);
    json_array_append_new(
        rows,
        json_pack("{ss ss ss sI sf sf sf}", "case", scenario->name, "dtype",
                  fedmq_dtype_name(dtype), "kernels", trial->kernel_set->name, "bytes",
                  (json_int_t)scenario->term_count * (json_int_t)scenario->term_bytes, "seconds",
                  seconds, "read_seconds", read_seconds, "ratio", seconds / read_seconds));
    return true;
}

static bool measure_scenarios(trial_t *trial, json_t *rows)
{
    static const fedmq_dtype_t dtypes[] = {FEDMQ_F32, FEDMQ_BF16, FEDMQ_F16, FEDMQ_F64};
    bool ok = true;
    for (size_t s = 0; ok && s < FEDMQ_COUNT(scenarios); s++) {
        for (size_t d = 0; ok && d < FEDMQ_COUNT(dtypes); d++) {
            uint64_t count = scenarios[s].term_bytes / fedmq_dtype_bytes(dtypes[d]);
            trial->scenario = &scenarios[s];
            trial->layout = fedmq_layout_new(&(fedmq_tensor_t){"w", dtypes[d], 1, &count, nullptr},
                                             1, &trial->err);
            ok = trial->layout && measure_scenario(trial, dtypes[d], rows);
            fedmq_layout_release(&trial->layout);
        }
    }
    return ok;
}

static void print_table(const json_t *rows)
{
    printf("%-30s %-5s %-9s %9s %7s %10s %6s\n", "case", "type", "kernels", "ms", "GB/s",
           "read GB/s", "ratio");
    for (size_t i = 0; i < json_array_size(rows); i++) {
        const json_t *row = json_array_get(rows, i);
        double gigabytes = json_number_value(json_object_get(row, "bytes")) / 1e9;
        double seconds = json_number_value(json_object_get(row, "seconds"));
        double ratio = json_number_value(json_object_get(row, "ratio"));
        printf("%-30s %-5s %-9s %9.3f %7.1f %10.1f %6.2f\n",
               json_string_value(json_object_get(row, "case")),
               json_string_value(json_object_get(row, "dtype")),
               json_string_value(json_object_get(row, "kernels")), seconds * 1e3,
               gigabytes / seconds, gigabytes / seconds * ratio, ratio);
    }
}

int main(int argc, char **argv)
{
    int is_json_output = false;
    int runs_all_kernels = false;
    const struct option options[] = {{"json", no_argument, &is_json_output, true},
                                     {"all-kernels", no_argument, &runs_all_kernels, true},
                                     {}};
    int option;
    while ((option = getopt_long(argc, argv, "", options, nullptr)) == 0)
        continue;
    if (option != -1 || optind < argc) {
        fprintf(stderr, "Usage: %s [--json] [--all-kernels]\n", argv[0]);
        return 2;
    }
    trial_t trial = {};
    json_t *rows = json_array();
    fedmq_buffer_t *pool = fedmq_buffer_new(nullptr, POOL_BYTES, &trial.err);
    bool ok = pool != nullptr;
    for (size_t i = 0;
         ok && (i == 0 || runs_all_kernels) && (trial.kernel_set = fedmq_get_kernel_set(i)); i++) {
        trial.pool = pool->data;
        ok = measure_scenarios(&trial, rows);
    }
    if (!ok)
        fprintf(stderr, "%s\n", trial.err.text);
    else if (is_json_output)
        json_dumpf(rows, stdout, JSON_INDENT(1) | JSON_REAL_PRECISION(4));
    else
        print_table(rows);
    fedmq_buffer_release(&pool);
    json_decref(rows);
    return !ok;
}
