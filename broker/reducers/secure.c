/* The reducer for secure aggregation: validates the task, admits participants and routes events. */
#include "broker/reducers/secure/internal.h"
#include "broker/rules/blocks.h"

extern const fedmq_reducer_t fedmq_reducer_secure;

static void *create_state(fedmq_broker_task_t *task, fedmq_task_info_t *info, fedmq_error_t *err)
{
    const fedmq_rules_t *rules = &info->rules;
    const fedmq_layout_t *layout = info->spec.input.model.params->layout;
    uint64_t *last_summed_round = fedmq_job_get_run_value(info->job, &fedmq_reducer_secure);
    if (info->spec.is_aggregated && info->spec.round <= *last_summed_round)
        return fedmq_reject_null(
            err,
            "secure_aggregation: sums the updates of a round only once, and in order; give "
            "the task a round after %" PRIu64,
            *last_summed_round);
    if (info->spec.is_aggregated)
        fedmq_memory_budget_allow_for(info->host->memory_budget, info->job, layout, rules);
    info->hides_responses = true;
    if (info->spec.quorum <= rules->secure.threshold) {
        info->spec.quorum = rules->secure.threshold;
        info->quorum_name = "threshold";
    }
    fedmq_secure_options_t options = {.threshold = rules->secure.threshold,
                                      .has_values = info->spec.is_aggregated,
                                      .max_weight = info->spec.max_weight,
                                      .range = rules->secure.range,
                                      .clip_norm = rules->privacy.clip_norm};
    options.frozen = fedmq_rules_are_private(rules) ? fedmq_alloc(layout->count, 1) : nullptr;
    for (size_t i = 0; options.frozen && i < layout->count; i++)
        options.frozen[i] = fedmq_get_tensor_role(&layout->entries[i], rules) != FEDMQ_PARAMETER;
    return FEDMQ_NEW(fedmq_secure_task_t, .references = 1, .task = task, .info = info,
                     .job = fedmq_job_get_info(info->job), .last_summed_round = last_summed_round,
                     .options = options);
}

static void destroy_state(void *state)
{
    fedmq_secure_task_t *self = state;
    for (size_t i = 0; i < self->participant_count; i++)
        fedmq_participant_release(self->participants[i], nullptr);
    fedmq_aggregation_destroy(&self->aggregation);
    self->task = nullptr;
    fedmq_secure_release(&self);
}

static void put_task(void *state, fedmq_task_message_t *message)
{
    const fedmq_secure_task_t *self = state;
    fedmq_put_secure_options(&message->builder, &self->options,
                             self->info->spec.input.model.params->layout->count);
}

static bool read_metric_names(json_t *metrics, fedmq_value_t readiness, const char *key,
                              bool has_value)
{
    size_t count;
    const char **names = fedmq_get_texts(readiness, key, &count);
    for (size_t i = 0; i < count; i++) {
        if (i == FEDMQ_MAX_METRICS || strlen(names[i]) > FEDMQ_MAX_METRIC_NAME_BYTES)
            return false;
        json_object_set_new(metrics, names[i], json_boolean(has_value));
    }
    return true;
}

static bool read_readiness(fedmq_participant_t *participant, fedmq_value_t readiness,
                           fedmq_error_t *err)
{
    if (!readiness.object)
        return fedmq_reject(err, "its update is not masked");
    if (fedmq_get_uint(readiness, "version") != FEDMQ_SECURE_VERSION)
        return fedmq_reject(err,
                            "it lacks version %d of secure aggregation; upgrade fedmq at the site",
                            FEDMQ_SECURE_VERSION);
    bool is_within_limits =
        read_metric_names(participant->metrics, readiness, "omitted_metrics", false) &&
        read_metric_names(participant->metrics, readiness, "metrics", true);
    participant->secure->lacks_aegis |= !fedmq_get_flag(readiness, "aegis");
    if (participant->secure->options.has_values && fedmq_has_field(readiness, "cohort"))
        fedmq_cohort_add_report(participant, fedmq_get_field(readiness, "cohort"));
    return fedmq_message_check(readiness.message, err) &&
           (is_within_limits ||
            fedmq_reject(err, "its metrics exceed the limits of %d names of %d bytes",
                         FEDMQ_MAX_METRICS, FEDMQ_MAX_METRIC_NAME_BYTES));
}

/* A site of weight 0 would hide no other site, so it is accepted without becoming a participant. */
static bool open_update(void *state, fedmq_incoming_update_t *update, fedmq_error_t *err)
{
    fedmq_secure_task_t *self = state;
    fedmq_value_t readiness = fedmq_get_field(update->fields, "secure");
    fedmq_job_site_t *site = update->response->site;
    auto participant =
        FEDMQ_NEW(fedmq_participant_t, self, site, fedmq_job_site_get_info(site),
                  self->participant_count, update->assignment, .metrics = json_object());
    bool has_zero_weight = readiness.object && fedmq_get_flag(readiness, "zero_weight");
    bool is_valid = read_readiness(participant, readiness, err);
    if (!is_valid || has_zero_weight) {
        self->zero_weight_count += is_valid;
        json_decref(participant->metrics);
        free(participant);
        return is_valid;
    }
    if (participant->site_info->deferred_state)
        fedmq_participant_drop(participant->site_info->deferred_state,
                               "it responded to another task");
    self->participants = fedmq_grow(self->participants, &self->participant_capacity,
                                    self->participant_count + 1, sizeof(void *));
    self->participants[self->participant_count++] = update->deferred_state = participant;
    return true;
}

static bool handle_message(void *, fedmq_job_site_t *site, fedmq_value_t fields, fedmq_error_t *err)
{
    return fedmq_participant_handle_response(fedmq_job_site_get_info(site)->deferred_state, fields,
                                             err);
}

static void handle_event(void *state, const fedmq_job_event_t *event)
{
    fedmq_secure_task_t *self = state;
    fedmq_participant_t *participant =
        event->site ? fedmq_job_site_get_info(event->site)->deferred_state : nullptr;
    if (participant && event->kind == FEDMQ_ON_SITE_CONNECTED)
        fedmq_participant_send_request(participant);
    else if (participant && event->kind == FEDMQ_ON_SITE_DISCONNECTED)
        participant->disconnected_ms = self->info->host->now_ms;
    else if (event->kind == FEDMQ_ON_TICK)
        fedmq_secure_check_timeouts(self);
    else if (event->kind == FEDMQ_ON_TASK_CLOSING && self->cohort_count > 0)
        fedmq_cohort_select_participants(self);
    else if (event->kind == FEDMQ_ON_TASK_CANCELLED)
        self->is_cancelled = true;
    else if (event->kind == FEDMQ_ON_ADVANCE && fedmq_secure_is_in_step(self))
        fedmq_secure_advance(self);
}

const fedmq_reducer_t fedmq_reducer_secure = {
    .order = 2,
    .required_features = FEDMQ_FEATURE_SECURE_AGGREGATION,
    .create_state = create_state,
    .put_task = put_task,
    .open_update = open_update,
    .handle_message = handle_message,
    .handle_event = handle_event,
    .compute_result = fedmq_secure_begin_sums,
    .destroy_state = destroy_state,
};
