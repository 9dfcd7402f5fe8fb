/* A controller's requests to derive a model from others, which run on the thread pool. */
#include "broker/rules/control_variates.h"
#include "broker/rules/model_check.h"
#include "broker/rules/model_state.h"
#include "broker/rules/step.h"
#include "broker/server/internal.h"

#include <sodium.h>

typedef struct derivation derivation_t;
typedef fedmq_params_t *derive_fn(const derivation_t *self, fedmq_error_t *err);

struct derivation {
    fedmq_async_work_t work;
    derive_fn *derive;
    fedmq_params_t *source, *part;
    char **patterns;
    size_t pattern_count;
    fedmq_step_t *step;
    fedmq_model_delta_t *deltas;
    size_t delta_count;
};

static bool run_derivation(fedmq_async_work_t *work, fedmq_error_t *err)
{
    auto self = (const derivation_t *)work;
    work->model.params = self->derive(self, err);
    return work->model.params != nullptr;
}

static void on_derived(fedmq_async_work_t *work, const fedmq_error_t *failure)
{
    auto self = (derivation_t *)work;
    fedmq_snapshot_t *model = &work->model;
    /* The same part of a saved model has the same id after a restart, so no site retrains. */
    if (!failure)
        crypto_generichash(model->id, FEDMQ_ID_BYTES, model->params->layout->id, FEDMQ_ID_BYTES,
                           model->id, FEDMQ_ID_BYTES);
    fedmq_message_builder_t reply = fedmq_begin_reply(work->request);
    fedmq_put_error(&reply, failure);
    fedmq_requester_put_handle(work->requester, &reply, model, nullptr);
    fedmq_requester_send(work->requester, &reply);
    fedmq_params_release(&self->source);
    fedmq_params_release(&self->part);
    fedmq_step_destroy(&self->step);
    for (size_t i = 0; i < self->pattern_count; i++)
        free(self->patterns[i]);
    for (size_t i = 0; i < self->delta_count; i++) {
        fedmq_params_release(&self->deltas[i].from);
        fedmq_params_release(&self->deltas[i].to);
    }
    free(self->patterns);
    free(self->deltas);
}

/* The new model has the source's round, and an id that is derived from the source's. */
static derivation_t *create_derivation(const fedmq_client_t *client, fedmq_value_t fields,
                                       const fedmq_handle_t *source, derive_fn *derive)
{
    derivation_t *self =
        fedmq_client_create_work(client, fields, sizeof *self, run_derivation, on_derived);
    self->work.model = source->model;
    self->derive = derive;
    self->source = fedmq_params_retain(source->model.params);
    return self;
}

static fedmq_params_t *select_part(const derivation_t *self, fedmq_error_t *err)
{
    fedmq_params_t *part = fedmq_params_select(self->source, (const char *const *)self->patterns,
                                               self->pattern_count, err);
    if (part)
        fedmq_params_set_state(part, self->source->state);
    return part;
}

bool fedmq_on_select(fedmq_client_t *client, fedmq_value_t fields, fedmq_error_t *err)
{
    size_t count;
    const char **patterns = fedmq_get_texts(fields, "patterns", &count);
    auto source = fedmq_requester_find_handle(client->requester, fields, "model", err);
    if (!source || !fedmq_message_check(fields.message, err))
        return false;
    /* The complete model is the largest from which a part has been selected. */
    const fedmq_layout_t *layout = source->model.params->layout;
    if (layout->count >= client->job->info->model_names.count)
        fedmq_job_set_model_names(client->job->core, fedmq_name_set_new(layout));
    derivation_t *self = create_derivation(client, fields, source, select_part);
    self->patterns = fedmq_alloc(count, sizeof(char *));
    while (self->pattern_count < count)
        self->patterns[self->pattern_count++] = fedmq_strdup(*patterns++);
    fedmq_async_work_submit(&self->work, &client->broker->host);
    return true;
}

static fedmq_params_t *merge_part(const derivation_t *self, fedmq_error_t *err)
{
    fedmq_buffer_pool_t *buffer_pool = self->work.host->buffer_pool;
    fedmq_params_t *merged = fedmq_params_merge(self->source, self->part, buffer_pool, err);
    if (merged && !fedmq_merge_model_states(merged, self->source, self->part, buffer_pool, err))
        fedmq_params_release(&merged);
    return merged;
}

bool fedmq_on_merge(fedmq_client_t *client, fedmq_value_t fields, fedmq_error_t *err)
{
    const fedmq_handle_t *source, *part;
    if (!(source = fedmq_requester_find_handle(client->requester, fields, "model", err)) ||
        !(part = fedmq_requester_find_handle(client->requester, fields, "part", err)))
        return false;
    derivation_t *self = create_derivation(client, fields, source, merge_part);
    self->work.model = fedmq_snapshot_new(nullptr, part->model.round);
    self->part = fedmq_params_retain(part->model.params);
    fedmq_async_work_submit(&self->work, &client->broker->host);
    return true;
}

static fedmq_params_t *attach_variates(const derivation_t *self, fedmq_error_t *err)
{
    return fedmq_attach_variates(self->source, self->work.host->buffer_pool, err);
}

static fedmq_params_t *detach_variates(const derivation_t *self, fedmq_error_t *err)
{
    return fedmq_detach_variates(self->source, self->work.host->buffer_pool, err);
}

bool fedmq_on_control(fedmq_client_t *client, fedmq_value_t fields, fedmq_error_t *err)
{
    derive_fn *derive = fedmq_get_flag(fields, "show") ? attach_variates : detach_variates;
    auto source = fedmq_requester_find_handle(client->requester, fields, "model", err);
    if (!source || !fedmq_message_check(fields.message, err))
        return false;
    fedmq_async_work_submit(&create_derivation(client, fields, source, derive)->work,
                            &client->broker->host);
    return true;
}

static fedmq_params_t *apply_deltas(const derivation_t *self, fedmq_error_t *err)
{
    return fedmq_apply_model_deltas(self->step, self->deltas, self->delta_count,
                                    self->work.host->buffer_pool, err);
}

/* `delta` borrows its params from the handles. */
static bool read_delta(const fedmq_client_t *client, fedmq_value_t change,
                       const fedmq_layout_t *layout, fedmq_model_delta_t *delta, fedmq_error_t *err)
{
    const fedmq_handle_t *from, *to;
    if (!(from = fedmq_requester_find_handle(client->requester, change, "before", err)) ||
        !(to = fedmq_requester_find_handle(client->requester, change, "after", err)))
        return false;
    *delta = (fedmq_model_delta_t){from->model.params, to->model.params,
                                   fedmq_get_number(change, "scale")};
    if (!(delta->scale > 0 && delta->scale <= FEDMQ_MAX_WEIGHT))
        return fedmq_reject(err, "scale must be above 0 and at most 2^53");
    return fedmq_layout_expect(layout, delta->from->layout, err) &&
           fedmq_layout_expect(layout, delta->to->layout, err);
}

static fedmq_step_t *read_step(const fedmq_client_t *client, fedmq_value_t fields,
                               const fedmq_snapshot_t *model, fedmq_error_t *err)
{
    FEDMQ_AUTO(fedmq_rules_clear) fedmq_rules_t rules;
    if (!fedmq_rules_parse(&rules, fedmq_get_text(fields, "rules"), err) ||
        !fedmq_message_check(fields.message, err) ||
        !fedmq_features_check(FEDMQ_FEATURE_APPLY, &rules, nullptr, err) ||
        (!client->job->info->record.settings && !fedmq_rules_check_model(&rules, model, true, err)))
        return nullptr;
    return fedmq_step_new(&rules, model->params, client->broker->host.state_pool, err);
}

bool fedmq_on_apply(fedmq_client_t *client, fedmq_value_t fields, fedmq_error_t *err)
{
    auto source = fedmq_requester_find_handle(client->requester, fields, "model", err);
    fedmq_value_t changes = fedmq_get_field(fields, "changes");
    size_t count = fedmq_as_count(changes);
    fedmq_model_delta_t *deltas = fedmq_alloc(count, sizeof *deltas);
    bool is_valid = source && (count > 0 || fedmq_reject(err, "changes must not be empty"));
    for (size_t i = 0; is_valid && i < count; i++)
        is_valid = read_delta(client, fedmq_get_item(changes, i), source->model.params->layout,
                              &deltas[i], err) ||
                   fedmq_wrap(err, "change %zu", i);
    fedmq_step_t *step = is_valid ? read_step(client, fields, &source->model, err) : nullptr;
    if (!step) {
        free(deltas);
        return false;
    }
    derivation_t *self = create_derivation(client, fields, source, apply_deltas);
    self->work.model = fedmq_snapshot_new(nullptr, source->model.round + 1);
    self->step = step;
    self->deltas = deltas;
    for (; self->delta_count < count; self->delta_count++) {
        fedmq_params_retain(deltas[self->delta_count].from);
        fedmq_params_retain(deltas[self->delta_count].to);
    }
    fedmq_async_work_submit(&self->work, &client->broker->host);
    return true;
}
