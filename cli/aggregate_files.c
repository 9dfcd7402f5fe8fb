#include "cli/aggregate_files.h"

#include "cli/progress.h"
#include "common/alloc.h"
#include "common/reduce/trimmed.h"
#include "common/resources.h"
#include "common/tensor/safetensors.h"

#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

/* A thread computes a stripe of the output tile by tile, from one batch of inputs at a time. Tiles
 * are small so that they are still in cache when they are checked and folded. */
enum {
    MAX_STRIPE_BYTES = 2 << 20,
    MIN_STRIPES = 32,
    MAX_TILE_BYTES = 64 << 10,
    MIN_TILE_BYTES = 4 << 10,
    BATCH_INPUTS = 32
};

typedef struct aggregation aggregation_t;
typedef bool step_fn(aggregation_t *self, size_t index, fedmq_error_t *err);

struct aggregation {
    char *const *paths;
    const double *weights;
    size_t input_count;
    double fraction;
    size_t batch_count;
    size_t tile_bytes;
    size_t stripe_bytes;
    fedmq_safetensors_t **inputs;
    fedmq_layout_t *layout; /* the first input's */
    fedmq_atomic_file_t *output;
    uint64_t values_offset;
    fedmq_buffer_pool_t *buffer_pool;
    fedmq_progress_t progress;
    atomic_size_t done_bytes;
    /* The state of run_on_all_cpus */
    step_fn *step;
    atomic_size_t next_index;
    atomic_size_t end_index; /* lowered to the index of the first failed step */
    pthread_mutex_t lock;
    fedmq_error_t *err;
};

static void *run_steps(void *argument)
{
    aggregation_t *self = argument;
    fedmq_error_t err;
    for (size_t index; (index = self->next_index++) < self->end_index;) {
        if (self->step(self, index, &err))
            continue;
        pthread_mutex_lock(&self->lock);
        if (index < self->end_index) {
            self->end_index = index;
            *self->err = err;
        }
        pthread_mutex_unlock(&self->lock);
    }
    return nullptr;
}

/* self->err gets the error of the lowest failed index, regardless of thread scheduling. */
static bool run_on_all_cpus(aggregation_t *self, step_fn *step, size_t begin, size_t end)
{
    self->step = step;
    self->next_index = begin;
    self->end_index = end;
    size_t thread_count = FEDMQ_MIN(fedmq_get_cpu_count(), end - begin);
    FEDMQ_AUTO_FREE pthread_t *threads = fedmq_alloc(thread_count, sizeof *threads);
    size_t started_count = 0;
    while (started_count + 1 < thread_count &&
           pthread_create(&threads[started_count], nullptr, run_steps, self) == 0)
        started_count++;
    run_steps(self);
    while (started_count > 0)
        pthread_join(threads[--started_count], nullptr);
    return self->end_index == end;
}

static bool open_input(aggregation_t *self, size_t index, fedmq_error_t *err)
{
    fedmq_safetensors_t *input = self->inputs[index] =
        fedmq_safetensors_open_like(self->paths[index], self->inputs[0], err);
    if (!input)
        return false;
    if (!fedmq_layout_expect(self->layout, input->layout, err))
        return fedmq_wrap(err, "%s does not match %s", self->paths[index], self->paths[0]);
    /* Keep only one copy of the tensor names. */
    fedmq_layout_release(&input->layout);
    input->layout = fedmq_layout_retain(self->layout);
    return true;
}

/* NaN and Inf are valid only where `other` has them too. */
static bool check_tile(const aggregation_t *self, const fedmq_fold_t *fold, size_t input,
                       const uint8_t *tile, const uint8_t *other, fedmq_error_t *err)
{
    return fedmq_values_check(self->layout, fold->begin, fold->end, tile, other, false, err) ||
           fedmq_wrap(err, "%s", self->paths[input]);
}

static bool check_opaque(const aggregation_t *self, const fedmq_fold_t *fold, size_t input,
                         const uint8_t *tile, fedmq_error_t *err)
{
    return fedmq_values_check_opaque(self->layout, fold->begin, fold->end, tile, fold->base, false,
                                     err) ||
           fedmq_wrap(err, "%s differs from %s", self->paths[input], self->paths[0]);
}

/* The first input is the base of the fold, and stays in the first tile of `tiles`. */
static bool fold_tile(const aggregation_t *self, fedmq_fold_t fold, fedmq_term_t *terms,
                      uint8_t *tiles, uint8_t *result, fedmq_error_t *err)
{
    if (!fedmq_safetensors_read(self->inputs[0], fold.begin, fold.end, tiles, err))
        return false;
    bool has_mask = !check_tile(self, &fold, 0, tiles, nullptr, err);
    terms[0] = (fedmq_term_t){.values = tiles, .weight = self->weights[0]};
    fold.base = tiles;
    fold.terms = terms;
    fold.term_count = 1;
    for (size_t input = 1; input < self->input_count; input++) {
        if (fold.term_count == self->batch_count) {
            if (!fedmq_fold(&fold, err))
                return false;
            for (size_t i = 0; i < fold.term_count; i++)
                fedmq_totals_add(&fold.previous_totals, &terms[i]);
            terms[0].weight = 0;
            fold.term_count = 1;
        }
        uint8_t *tile = tiles + fold.term_count * self->tile_bytes;
        if (!fedmq_safetensors_read(self->inputs[input], fold.begin, fold.end, tile, err) ||
            !check_tile(self, &fold, input, tile, tiles, err) ||
            !check_opaque(self, &fold, input, tile, err) ||
            (has_mask && !check_tile(self, &fold, 0, tiles, tile, err)))
            return false;
        terms[fold.term_count++] = (fedmq_term_t){.values = tile, .weight = self->weights[input]};
    }
    fold.result = result;
    return self->fraction != 0 ? fedmq_fold_trimmed(&fold, self->fraction, err)
                               : fedmq_fold(&fold, err);
}

/* The maximum over the tiles in [begin, end), or 0 if one batch holds all inputs. */
static size_t get_sums_bytes(const aggregation_t *self, size_t begin, size_t end)
{
    size_t max_bytes = 0;
    for (size_t offset = begin; self->input_count > self->batch_count && offset < end;
         offset += self->tile_bytes) {
        size_t bytes =
            fedmq_get_sums_offset(self->layout, FEDMQ_MIN(offset + self->tile_bytes, end)) -
            fedmq_get_sums_offset(self->layout, offset);
        max_bytes = FEDMQ_MAX(max_bytes, bytes);
    }
    return max_bytes;
}

static bool write_stripe(aggregation_t *self, size_t index, fedmq_error_t *err)
{
    size_t begin = index * self->stripe_bytes;
    size_t end = FEDMQ_MIN(begin + self->stripe_bytes, self->layout->bytes);
    size_t tiles_bytes = self->batch_count * self->tile_bytes;
    size_t bytes = self->stripe_bytes + tiles_bytes + get_sums_bytes(self, begin, end);
    FEDMQ_AUTO(fedmq_buffer_release) auto memory = fedmq_buffer_new(self->buffer_pool, bytes, err);
    if (!memory)
        return false;
    uint8_t *stripe = memory->data;
    uint8_t *tiles = stripe + self->stripe_bytes;
    fedmq_fold_t fold = {.layout = self->layout, .sums = tiles + tiles_bytes};
    FEDMQ_AUTO_FREE fedmq_term_t *terms = fedmq_alloc(self->batch_count, sizeof *terms);
    for (fold.begin = begin; fold.begin < end; fold.begin = fold.end) {
        fold.end = FEDMQ_MIN(fold.begin + self->tile_bytes, end);
        if (!fold_tile(self, fold, terms, tiles, stripe + (fold.begin - begin), err))
            return false;
    }
    uint64_t offset = self->values_offset + begin;
    if (!fedmq_atomic_file_write(self->output, offset, stripe, end - begin, err))
        return false;
    fedmq_atomic_file_start_sync(self->output, offset, end - begin);
    self->done_bytes += end - begin;
    fedmq_progress_update(atomic_load(&self->done_bytes), self->layout->bytes, &self->progress);
    return true;
}

static char temporary_path[PATH_MAX];

static void remove_temporary_file(int signal_number)
{
    unlink(temporary_path);
    raise(signal_number);
}

/* The temporary file can be as large as a model, and has a hidden name. */
static void remove_on_signal(const fedmq_atomic_file_t *file)
{
    snprintf(temporary_path, sizeof temporary_path, "%s", file->temporary_path);
    static const int signal_numbers[] = {SIGHUP, SIGINT, SIGTERM};
    struct sigaction action = {.sa_handler = remove_temporary_file, .sa_flags = SA_RESETHAND};
    for (size_t i = 0; i < FEDMQ_COUNT(signal_numbers); i++) {
        struct sigaction old_action;
        if (sigaction(signal_numbers[i], nullptr, &old_action) == 0 &&
            old_action.sa_handler != SIG_IGN)
            sigaction(signal_numbers[i], &action, nullptr);
    }
}

/* Trimming needs all inputs in one batch, so many inputs get smaller tiles. A small model gets
 * small stripes, so that every thread has work. */
static void partition_work(aggregation_t *self)
{
    self->batch_count =
        self->fraction != 0 ? self->input_count : FEDMQ_MIN(self->input_count, BATCH_INPUTS);
    self->tile_bytes = MAX_TILE_BYTES;
    while (self->tile_bytes > MIN_TILE_BYTES &&
           self->batch_count * self->tile_bytes > BATCH_INPUTS * (size_t)MAX_TILE_BYTES)
        self->tile_bytes /= 2;
    self->stripe_bytes = MAX_STRIPE_BYTES;
    while (self->stripe_bytes > self->tile_bytes &&
           self->stripe_bytes * MIN_STRIPES > self->layout->bytes)
        self->stripe_bytes /= 2;
}

static bool write_result(aggregation_t *self, const char *output, fedmq_error_t *err)
{
    self->output = fedmq_atomic_file_open(output, 0666, err);
    if (!self->output)
        return false;
    remove_on_signal(self->output);
    partition_work(self);
    size_t stripe_count = (self->layout->bytes + self->stripe_bytes - 1) / self->stripe_bytes;
    return fedmq_safetensors_write_header(self->output, self->layout, self->inputs[0]->metadata,
                                          &self->values_offset, err) &&
           run_on_all_cpus(self, write_stripe, 0, stripe_count) &&
           fedmq_atomic_file_sync(self->output, err) && fedmq_atomic_file_commit(self->output, err);
}

bool fedmq_aggregate_files(char *const *paths, const double *weights, size_t input_count,
                           double fraction, const char *output, fedmq_error_t *err)
{
    aggregation_t self = {
        .paths = paths,
        .weights = weights,
        .input_count = input_count,
        .fraction = fraction,
        .inputs = fedmq_alloc(input_count, sizeof(fedmq_safetensors_t *)),
        .buffer_pool = fedmq_buffer_pool_new(),
        .progress = {.label = "aggregating", .counts_bytes = true},
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .err = err,
    };
    fedmq_raise_descriptor_limit(); /* every file of every input stays open */
    self.inputs[0] = fedmq_safetensors_open(paths[0], err);
    self.layout = self.inputs[0] ? self.inputs[0]->layout : nullptr;
    bool ok = self.layout && run_on_all_cpus(&self, open_input, 1, input_count) &&
              write_result(&self, output, err);
    fedmq_progress_clear(&self.progress);
    fedmq_atomic_file_close(&self.output);
    fedmq_buffer_pool_destroy(&self.buffer_pool);
    for (size_t i = 0; i < input_count; i++)
        fedmq_safetensors_close(&self.inputs[i]);
    free((void *)self.inputs);
    return ok;
}
