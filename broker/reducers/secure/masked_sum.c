/* The sum of the masked values, and its decoding into the next model on the pool. */
#include "broker/reducers/secure/internal.h"
#include "broker/secure/decode.h"
#include "common/tensor/change.h"

bool fedmq_masked_sum_open(fedmq_secure_task_t *self, fedmq_error_t *err)
{
    const fedmq_host_t *host = self->info->host;
    self->word_layout =
        fedmq_create_word_layout(self->info->spec.input.model.params->layout, &self->parameters);
    uint64_t word_count = fedmq_get_word_count(&self->word_layout);
    fedmq_tensor_t words = {.name = "masked", .dtype = FEDMQ_U32, .rank = 1, .shape = &word_count};
    self->masked_layout = fedmq_layout_new(&words, 1, err);
    if (self->masked_layout)
        self->aggregation =
            fedmq_aggregation_new(host->memory_budget, host->empty_params, self->participant_count,
                                  &(fedmq_rules_t){}, false, err);
    if (self->aggregation)
        fedmq_aggregation_expect_masked(self->aggregation);
    return self->aggregation != nullptr;
}

void fedmq_masked_sum_close(fedmq_secure_task_t *self)
{
    fedmq_aggregation_destroy(&self->aggregation);
    fedmq_layout_release(&self->masked_layout);
    fedmq_clear_word_layout(&self->word_layout);
}

typedef struct {
    fedmq_secure_task_t *secure;
    fedmq_sum_decoder_t decoder;
    fedmq_params_t *sum;
    fedmq_step_t *step;
    fedmq_buffer_t *values;
} decoding_t;

static bool decode_partition(void *user, fedmq_partition_t partition, fedmq_error_t *err)
{
    const decoding_t *self = user;
    return fedmq_decode_sum(&self->decoder, partition.begin, partition.end, self->values->data,
                            err);
}

static void on_decoded(void *user, const fedmq_error_t *failure)
{
    decoding_t *self = user;
    fedmq_params_t *model = failure ? nullptr : fedmq_step_create_model(self->step, self->values);
    if (self->secure->task)
        fedmq_task_complete_step(self->secure->task, model, failure);
    fedmq_params_release(&model);
    fedmq_params_release(&self->sum);
    fedmq_buffer_release(&self->values);
    fedmq_step_destroy(&self->step);
    fedmq_secure_release(&self->secure);
    free(self);
}

static void start_decoding(fedmq_secure_task_t *secure, fedmq_sum_decoder_t decoder,
                           fedmq_params_t *sum)
{
    const fedmq_host_t *host = secure->info->host;
    fedmq_params_t *base = secure->info->spec.input.model.params;
    decoding_t *self = FEDMQ_NEW(decoding_t, secure, decoder, .sum = fedmq_params_retain(sum));
    secure->references++;
    fedmq_error_t err;
    size_t bytes = base->layout->bytes;
    self->decoder.step = self->step =
        fedmq_step_new(&secure->info->rules, base, host->state_pool, &err);
    self->values = self->step ? fedmq_buffer_new(host->buffer_pool, bytes, &err) : nullptr;
    size_t partition_count = fedmq_count_partitions(host->pool, bytes, 1);
    if (self->values)
        fedmq_parallel_for(host->pool, (fedmq_parallel_for_t){bytes, FEDMQ_MAX(partition_count, 1),
                                                              decode_partition, on_decoded, self});
    else
        on_decoded(self, &err);
}

void fedmq_masked_sum_decode(void *secure, fedmq_params_t *sum, const fedmq_error_t *failure)
{
    fedmq_secure_task_t *self = secure;
    const fedmq_rules_t *rules = &self->info->rules;
    if (failure) {
        fedmq_task_complete_failure(self->task, failure->text);
        return;
    }
    fedmq_sum_decoder_t decoder = {.word_layout = &self->word_layout,
                                   .words = (const int32_t *)sum->values->data,
                                   .divisor = fedmq_rules_are_private(rules)
                                                  ? (double)rules->privacy.sites
                                                  : self->totals[FEDMQ_TOTAL_WEIGHT],
                                   .site_count = fedmq_secure_count_remaining(self)};
    /* The bounds include the sites that have dropped out since the sizing sum began. */
    if (fedmq_secure_options_needs_sizing(&self->options) &&
        decoder.site_count < self->parameters.site_count && fedmq_has_imprecise_tensor(&decoder)) {
        fedmq_secure_repeat_sums(self);
        return;
    }
    self->info->result.is_unchanged =
        !fedmq_values_have_change(sum->values->data, nullptr, sum->layout->bytes);
    start_decoding(self, decoder, sum);
}
