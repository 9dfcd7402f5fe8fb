/* Times one aggregation rule on updates in memory, from the last accepted update to the result. */
#include "broker/aggregate/aggregate.h"
#include "common/clock.h"
#include "common/resources.h"

#include <err.h>
#include <poll.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>

enum { ROUND_COUNT = 6 };

typedef struct {
    fedmq_pool_t *pool;
    fedmq_memory_budget_t *budget;
    fedmq_rules_t rules;
    fedmq_params_t *model;
    size_t site_count;
    bool has_model;
    fedmq_error_t err;
} bench_t;

static void require_success(const bench_t *self, bool is_success)
{
    if (!is_success)
        errx(EXIT_FAILURE, "%s", self->err.text);
}

static void require_storage(void *, const fedmq_error_t *failure)
{
    if (failure)
        errx(EXIT_FAILURE, "%s", failure->text);
}

static void send_update(bench_t *self, fedmq_aggregation_t *aggregation, size_t site_index)
{
    char name[32];
    snprintf(name, sizeof name, "%zu", site_index);
    fedmq_update_header_t update_header = {name, self->model->layout, self->model, .weight = 1,
                                           .needs_memory = true};
    fedmq_update_t *update =
        fedmq_update_new(self->budget, aggregation, &update_header, &self->err);
    require_success(self, update != nullptr);
    auto stream = (fedmq_payload_stream_t *)update;
    stream->ops->reserve(stream, (fedmq_completion_t){.run = require_storage});
    size_t bytes = self->model->layout->bytes;
    float *values = (float *)stream->memory;
    for (uint32_t i = 0, random_state = randombytes_random(); i < bytes / sizeof *values; i++) {
        random_state = random_state * 1664525 + 1013904223;
        values[i] = (float)random_state * 0x1p-32F;
    }
    require_success(
        self, stream->ops->write(stream, (fedmq_range_t){0, bytes}, stream->memory, &self->err));
    fedmq_aggregation_accept(aggregation, update);
    fedmq_update_release(&update);
}

static void on_model(void *owner, fedmq_params_t *model, const fedmq_error_t *failure)
{
    bench_t *self = owner;
    if (failure)
        errx(EXIT_FAILURE, "%s", failure->text);
    fedmq_params_release(&self->model);
    self->model = fedmq_params_retain(model);
    self->has_model = true;
}

static double time_round(bench_t *self)
{
    fedmq_aggregation_t *aggregation = fedmq_aggregation_new(
        self->budget, self->model, self->site_count, &self->rules, true, &self->err);
    require_success(self, aggregation != nullptr);
    for (size_t site = 0; site < self->site_count; site++)
        send_update(self, aggregation, site);
    uint64_t start_us = fedmq_get_time_us();
    self->has_model = false;
    fedmq_aggregation_close(aggregation, on_model, self);
    for (fedmq_memory_budget_advance(self->budget); !self->has_model;
         fedmq_memory_budget_advance(self->budget)) {
        poll(&(struct pollfd){fedmq_pool_get_descriptor(self->pool), .events = POLLIN}, 1, -1);
        fedmq_pool_collect(self->pool);
    }
    double seconds = (double)(fedmq_get_time_us() - start_us) / 1e6;
    fedmq_aggregation_destroy(&aggregation);
    return seconds;
}

int main(int argc, char **argv)
{
    if (argc != 4 || sodium_init() < 0)
        errx(2, "usage: perf_rules SITE_COUNT MODEL_BYTES RULES_AS_JSON");
    bench_t self = {.site_count = strtoull(argv[1], nullptr, 10)};
    uint64_t value_count = strtoull(argv[2], nullptr, 10) / sizeof(float);
    fedmq_buffer_pool_t *buffer_pool = fedmq_buffer_pool_new();
    self.pool = fedmq_pool_new("fold", fedmq_get_cpu_count(), &self.err);
    self.budget = fedmq_memory_budget_new(UINT64_MAX / 2, ".", buffer_pool, buffer_pool, self.pool);
    self.model =
        fedmq_params_new(&(fedmq_tensor_t){"w", FEDMQ_F32, 1, &value_count, nullptr}, 1, &self.err);
    require_success(&self,
                    self.pool && self.model && fedmq_rules_parse(&self.rules, argv[3], &self.err));
    for (int round = 0; round < ROUND_COUNT; round++)
        printf("%.6f\n", time_round(&self));
    fedmq_params_release(&self.model);
    fedmq_rules_clear(&self.rules);
    fedmq_pool_destroy(&self.pool);
    fedmq_memory_budget_destroy(&self.budget);
    fedmq_buffer_pool_destroy(&buffer_pool);
    return EXIT_SUCCESS;
}
