/* Validates a task, creates its reducers and schedules it. */
#include "broker/core/internal.h"
#include "broker/rules/model_check.h"
#include "broker/rules/structure.h"

/* A leaf's partial takes the memory of up to this many updates: 8 bytes for each F16 value. */
constexpr size_t UPDATES_PER_PARTIAL = 4;

static bool check_config(const char *config, fedmq_error_t *err)
{
    if (strlen(config) > FEDMQ_MAX_JSON_BYTES)
        return fedmq_reject(err, "config exceeds the limit of %d bytes", FEDMQ_MAX_JSON_BYTES);
    json_auto_t *object = json_loads(config, JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, nullptr);
    return json_is_object(object) || fedmq_reject(err, "config must be a JSON object");
}

static bool check_spec(const fedmq_task_spec_t *spec, fedmq_error_t *err)
{
    if (!(spec->max_weight > 0 && spec->max_weight <= FEDMQ_MAX_WEIGHT))
        return fedmq_reject(err, "max_weight must be above 0 and at most 2^53");
    return fedmq_name_check(spec->name, "task name", err) &&
           (!spec->config || check_config(spec->config, err));
}

static fedmq_features_t get_features(const fedmq_task_spec_t *spec)
{
    bool lacks_model = spec->is_aggregated && spec->input.model.params->layout->bytes == 0;
    return (spec->options.pattern != FEDMQ_BROADCAST ? FEDMQ_FEATURE_SEND_OR_RELAY : 0) |
           (spec->options.min_responses ? FEDMQ_FEATURE_MIN_RESPONSES : 0) |
           (spec->is_aggregated ? FEDMQ_FEATURE_AGGREGATION : 0) |
           (spec->is_metrics_only ? FEDMQ_FEATURE_METRICS_ONLY : 0) |
           (spec->is_reproducible ? FEDMQ_FEATURE_REPRODUCIBLE : 0) |
           (spec->is_reviewed ? FEDMQ_FEATURE_REVIEW : 0) |
           (lacks_model ? FEDMQ_FEATURE_EMPTY_MODEL : 0);
}

static bool load_rules(fedmq_task_info_t *info, const char *text, fedmq_error_t *err)
{
    fedmq_rules_t *rules = &info->rules;
    const fedmq_task_spec_t *spec = &info->spec;
    size_t target_count = spec->options.target_count;
    if (!fedmq_rules_parse(rules, text, err) ||
        !fedmq_features_check(info->features, rules, nullptr, err) ||
        !fedmq_rules_validate(rules, target_count, spec->max_weight, &(const char *){}, err))
        return false;
    if (!spec->is_aggregated)
        return true;
    if (fedmq_rules_are_private(rules) && rules->privacy.sites == 0)
        rules->privacy.sites = FEDMQ_MAX(target_count, 1);
    fedmq_rules_find_masks(rules, spec->input.model.params);
    bool is_checked = info->job->info.record.settings != nullptr; /* at the job's submission */
    return is_checked || fedmq_rules_check_model(rules, &spec->input.model, false, err);
}

static void count_targets(fedmq_task_info_t *info)
{
    for (size_t i = 0; i < info->spec.options.target_count; i++) {
        fedmq_job_site_t *site = info->job->info.sites[info->spec.options.targets[i]];
        if (!site->is_known_to_scheduler)
            fedmq_job_site_report_absence(site);
        fedmq_site_counts_t counts = fedmq_job_site_get_counts(site);
        bool is_leaf = site->info.connection.is_leaf;
        info->site_count += is_leaf ? counts.connected_count + counts.disconnected_count : 1;
        info->update_capacity += is_leaf ? UPDATES_PER_PARTIAL : 1;
    }
}

/* In reverse, so that a reducer can adjust the task before those whose results it refines. */
static bool create_reducers(fedmq_broker_task_t *self, fedmq_task_info_t *info, fedmq_error_t *err)
{
    const fedmq_reducer_t *by_order[FEDMQ_MAX_REDUCERS] = {};
    fedmq_features_t features = fedmq_rules_get_features(&info->rules);
    for (auto ops = info->host->reducers; *ops; ops++)
        if (!((*ops)->required_features & ~features) && !((*ops)->excluded_features & features))
            by_order[(*ops)->order] = *ops;
    for (size_t order = 0; order < FEDMQ_MAX_REDUCERS; order++)
        if (by_order[order])
            self->reducers[self->reducer_count++].ops = by_order[order];
    for (size_t i = self->reducer_count; i-- > 0;)
        if (!(self->reducers[i].state = self->reducers[i].ops->create_state(self, info, err)))
            return false;
    return true;
}

static fedmq_broker_task_t *create_task(fedmq_job_t *job, const fedmq_task_spec_t *spec)
{
    auto self = FEDMQ_NEW(fedmq_broker_task_t,
                          .info = {job, job->info.host, *spec, .quorum_name = "quorum"});
    fedmq_task_info_t *info = &self->info;
    info->features = get_features(spec);
    info->opened_ms = info->host->now_ms;
    info->result_round = spec->input.model.round + 1;
    snprintf(self->name, sizeof self->name, "%s", spec->name);
    info->spec.name = self->name;
    info->spec.config = fedmq_strdup(spec->config);
    info->spec.rules = nullptr;
    info->spec.round = spec->round ? spec->round : info->result_round;
    info->spec.options.user = self;
    /* A controller's rejection in a review is not a site's error, and must not end the task. */
    info->spec.options.stop_on_error = !spec->ignores_errors && !spec->is_reviewed;
    fedmq_params_retain(spec->input.model.params);
    for (size_t i = 0; i < FEDMQ_COUNT(self->message.frames); i++)
        zmq_msg_init(&self->message.frames[i]);
    fedmq_limiter_init(self);
    count_targets(info);
    TAILQ_INSERT_TAIL(&job->tasks, self, link);
    return self;
}

fedmq_broker_task_t *fedmq_task_open(fedmq_job_t *job, const fedmq_task_spec_t *spec,
                                     fedmq_error_t *err)
{
    if (!check_spec(spec, err))
        return nullptr;
    fedmq_broker_task_t *self = create_task(job, spec);
    fedmq_task_info_t *info = &self->info;
    fedmq_job_schedule(job);
    bool is_admitted = load_rules(info, spec->rules, err) && create_reducers(self, info, err) &&
                       info->host->admit_task(self, err);
    job->info.has_opened_task |= is_admitted;
    job->info.has_private_tasks |= info->is_private;
    if (!is_admitted ||
        !fedmq_scheduler_open_task(job->scheduler, &info->spec.options, info->opened_ms, err)) {
        fedmq_task_destroy(self);
        return nullptr;
    }
    fedmq_job_publish(job, (fedmq_job_event_t){FEDMQ_ON_TASK_OPENED, .task = self});
    info->spec.options.targets = nullptr;
    info->spec.encoding = nullptr;
    return self;
}

void fedmq_task_destroy(fedmq_broker_task_t *self)
{
    fedmq_task_info_t *info = &self->info;
    TAILQ_REMOVE(&info->job->tasks, self, link);
    if (self->is_reducing)
        LIST_REMOVE(self, reducing_link);
    if (self->bound_work)
        self->bound_work->task = nullptr;
    while (!TAILQ_EMPTY(&self->limiter.queue))
        fedmq_limiter_dequeue(TAILQ_FIRST(&self->limiter.queue));
    FEDMQ_FOR_EACH_REDUCER (reducer, self)
        if (reducer->state && reducer->ops->destroy_state)
            reducer->ops->destroy_state(reducer->state);
    for (size_t i = 0; i < info->response_count; i++)
        fedmq_response_clear(&info->responses[i]);
    fedmq_task_clear_message(self);
    fedmq_params_release(&info->spec.input.model.params);
    fedmq_params_release(&info->result.model.params);
    fedmq_rules_clear(&info->rules);
    free(info->result.cause);
    free(info->result.detail);
    free(info->result.metrics);
    free(info->result.metric_totals);
    free(info->responses);
    free((char *)info->spec.config);
    free(self);
}

const fedmq_task_info_t *fedmq_task_get_info(const fedmq_broker_task_t *self)
{
    return &self->info;
}

void fedmq_task_set_monitoring(fedmq_broker_task_t *self, uint64_t started_us, uint64_t id)
{
    self->info.started_us = started_us;
    self->info.monitoring_id = id;
}

fedmq_broker_task_t *fedmq_job_get_next_task(const fedmq_job_t *job,
                                             const fedmq_broker_task_t *previous)
{
    return previous ? TAILQ_NEXT(previous, link) : TAILQ_FIRST(&job->tasks);
}

void *fedmq_task_get_reducer_state(const fedmq_broker_task_t *self, const fedmq_reducer_t *ops)
{
    FEDMQ_FOR_EACH_REDUCER (reducer, self)
        if (reducer->ops == ops)
            return reducer->state;
    return nullptr;
}
