/* Updates that the broker can read: aggregated under the task's rules, or each kept as a model. */
#include "broker/aggregate/aggregate.h"
#include "broker/core/reducer.h"
#include "broker/rules/blocks.h"
#include "broker/rules/model_check.h"

constexpr size_t MAX_STATISTIC_LENGTH = 1 << 16;

typedef struct {
    fedmq_broker_task_t *task;
    fedmq_task_info_t *info;
    fedmq_aggregation_t *aggregation; /* nullptr unless the task is aggregated */
    fedmq_encoding_t *encoding;       /* that updates may have, or nullptr */
} plain_t;

static void *create_state(fedmq_broker_task_t *task, fedmq_task_info_t *info, fedmq_error_t *err)
{
    const fedmq_task_spec_t *spec = &info->spec;
    fedmq_params_t *model = spec->input.model.params;
    fedmq_memory_budget_t *budget = info->host->memory_budget;
    fedmq_aggregation_t *aggregation = nullptr;
    if (spec->is_aggregated) {
        info->hides_responses = true;
        fedmq_memory_budget_allow_for(budget, info->job, model->layout, &info->rules);
        aggregation = fedmq_aggregation_new(budget, model, info->update_capacity, &info->rules,
                                            spec->is_reproducible, err);
        if (!aggregation)
            return nullptr;
        if (spec->is_partial)
            fedmq_aggregation_end_in_partial(aggregation);
    }
    return FEDMQ_NEW(plain_t, task, info, aggregation, fedmq_encoding_copy(spec->encoding));
}

static void destroy_state(void *state)
{
    plain_t *self = state;
    fedmq_aggregation_destroy(&self->aggregation);
    fedmq_encoding_destroy(&self->encoding);
    free(self);
}

/* A rounded difference could make a variance negative, and would move SCAFFOLD's c away from the
 * sites' variates unless error feedback corrects it. */
static bool needs_exact_values(const fedmq_rules_t *rules, const fedmq_entry_t *entry,
                               bool lacks_buffer_names)
{
    fedmq_tensor_role_t role = fedmq_get_tensor_role(entry, rules);
    return role == FEDMQ_BUFFER ||
           (role == FEDMQ_CONTROL && !rules->compression->has_error_feedback) ||
           (lacks_buffer_names && entry->rank == 1 && entry->shape[0] <= MAX_STATISTIC_LENGTH);
}

static void put_task(void *state, fedmq_task_message_t *message)
{
    plain_t *self = state;
    const fedmq_rules_t *rules = &self->info->rules;
    fedmq_layout_t *layout = self->info->spec.input.model.params->layout;
    if (rules->compression && !self->info->spec.is_metrics_only &&
        (!self->encoding || self->encoding->layout != layout)) {
        fedmq_encoding_destroy(&self->encoding);
        self->encoding = fedmq_encoding_new(rules->compression, layout);
        bool lacks_buffer_names = fedmq_rules_lack_buffer_names(rules, layout);
        for (size_t i = 0; i < layout->count; i++)
            if (needs_exact_values(rules, &layout->entries[i], lacks_buffer_names))
                fedmq_encoding_skip_tensor(self->encoding, i);
    }
    fedmq_put_encoding(&message->builder, self->encoding);
}

static bool check_layout(const plain_t *self, const fedmq_layout_t *layout, fedmq_error_t *err)
{
    const fedmq_task_spec_t *spec = &self->info->spec;
    const fedmq_layout_t *sent = spec->input.model.params->layout;
    if (spec->options.pattern == FEDMQ_RELAY && sent->count > 0)
        return fedmq_layout_expect_update(sent, layout, err);
    if (spec->is_partial && !self->aggregation && layout->count > 0)
        return fedmq_reject(err, "tensors cross tiers only in a mean, and this task has none");
    return layout->bytes <= FEDMQ_MAX(sent->bytes, self->info->host->max_update_bytes) ||
           fedmq_reject(err, "its %zu bytes exceed a quarter of the broker's memory",
                        layout->bytes);
}

/* A site may always send its values uncompressed. */
static bool read_encoding(const plain_t *self, fedmq_value_t fields, fedmq_layout_t *layout,
                          fedmq_encoding_t **encoding, fedmq_error_t *err)
{
    if (!fedmq_get_encoding(fields, layout, encoding, err))
        return false;
    if (*encoding && (*encoding)->codec != fedmq_get_codec(self->encoding))
        return fedmq_reject(err, "its task did not request this compression");
    return !*encoding ||
           fedmq_layout_expect_update(self->info->spec.input.model.params->layout, layout, err);
}

static bool open_update(void *state, fedmq_incoming_update_t *update, fedmq_error_t *err)
{
    const plain_t *self = state;
    const fedmq_task_spec_t *spec = &self->info->spec;
    const fedmq_response_t *response = update->response;
    if (spec->is_metrics_only)
        return true;
    fedmq_params_t *base = spec->input.model.params;
    FEDMQ_AUTO(fedmq_layout_release)
    fedmq_layout_t *layout = fedmq_get_layout(update->fields, base->layout, err);
    FEDMQ_AUTO(fedmq_encoding_destroy) fedmq_encoding_t *encoding = nullptr;
    bool is_partial = response->partial && self->aggregation;
    if (!layout ||
        (!is_partial && (!check_layout(self, layout, err) ||
                         !read_encoding(self, update->fields, layout, &encoding, err))) ||
        !fedmq_get_values(update->fields, encoding ? encoding->bytes : layout->bytes,
                          &update->offer, err))
        return false;
    if (!self->aggregation && layout->count == 0)
        return true;
    fedmq_update_header_t header = {.site = fedmq_job_site_get_info(response->site)->name,
                                    .layout = layout,
                                    .base = base,
                                    .weight = response->weight,
                                    .is_diff = response->is_diff,
                                    .needs_memory = spec->is_reviewed,
                                    .was_unchanged = update->was_unchanged,
                                    .partial = is_partial ? &response->partial->totals : nullptr,
                                    .encoding = encoding};
    update->stream = (fedmq_payload_stream_t *)fedmq_update_new(self->info->host->memory_budget,
                                                                self->aggregation, &header, err);
    return update->stream != nullptr;
}

static void handle_event(void *state, const fedmq_job_event_t *event)
{
    const plain_t *self = state;
    fedmq_update_t *update = (fedmq_update_t *)event->stream;
    fedmq_response_t *response = event->response;
    if (event->kind == FEDMQ_ON_UPDATE_RECEIVED) {
        /* Without an aggregation, a diff has been added to its base. */
        response->is_diff &= self->aggregation != nullptr;
        if (update && !response->partial)
            response->is_unchanged = fedmq_update_is_unchanged(update);
        if (update && (!self->aggregation || self->info->spec.is_reviewed))
            response->model =
                fedmq_snapshot_new(fedmq_update_get_params(update), self->info->result_round);
    } else if (event->kind == FEDMQ_ON_UPDATE_ACCEPTED && self->aggregation) {
        fedmq_params_release(&response->model.params);
        fedmq_aggregation_accept(self->aggregation, update);
    }
}

static void compute_result(void *state)
{
    const plain_t *self = state;
    if (!self->aggregation) {
        fedmq_task_complete_step(self->task, nullptr, nullptr);
        return;
    }
    self->info->result.totals = fedmq_aggregation_get_totals(self->aggregation);
    fedmq_aggregation_close(self->aggregation, fedmq_task_complete_step, self->task);
}

const fedmq_reducer_t fedmq_reducer_plain = {.order = 1,
                                             .excluded_features = FEDMQ_FEATURE_SECURE_AGGREGATION,
                                             .create_state = create_state,
                                             .put_task = put_task,
                                             .open_update = open_update,
                                             .handle_event = handle_event,
                                             .compute_result = compute_result,
                                             .destroy_state = destroy_state};
