/* Runs the steps of a task's secure sums: the sizing sum, and then the sum of the updates. */
#include "broker/reducers/secure/internal.h"
#include "common/log.h"

#include <math.h>
#include <sodium.h>

constexpr size_t MAX_LOGGED_METRICS = 8;

void fedmq_secure_release(fedmq_secure_task_t **self_p)
{
    fedmq_secure_task_t *self = *self_p;
    *self_p = nullptr;
    if (--self->references > 0)
        return;
    fedmq_secure_server_destroy(&self->server);
    fedmq_masks_clear(&self->masks);
    fedmq_masked_sum_close(self);
    for (size_t i = 0; i < self->participant_count; i++) {
        json_decref(self->participants[i]->metrics);
        free(self->participants[i]);
    }
    free(self->participants);
    for (size_t i = 0; i < self->cohort_count; i++)
        json_decref(self->cohorts[i].names);
    free(self->cohorts);
    free(self->parameters.bounds);
    free(self->parameters.metrics);
    free(self->totals);
    free(self->options.frozen);
    free(self);
}

static void begin_step(fedmq_secure_task_t *self)
{
    self->step_started_ms = self->info->host->now_ms;
    for (size_t i = 0; i < self->participant_count; i++)
        fedmq_participant_send_request(self->participants[i]);
    fedmq_secure_check_timeouts(self);
    fedmq_job_schedule(self->info->job);
}

static int compare_names(const void *left, const void *right)
{
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

/* The name of the first remaining participant without a finite value for `metric`, or nullptr. */
static const char *find_site_without_metric(const fedmq_secure_task_t *self, const char *metric)
{
    for (size_t i = 0; i < self->participant_count; i++) {
        const fedmq_participant_t *participant = self->participants[i];
        if (!participant->is_released &&
            !json_is_true(json_object_get(participant->metrics, metric)))
            return participant->site_info->name;
    }
    return nullptr;
}

/* The sum of a metric that few sites have would reveal their values and their weights. */
static void select_metrics(fedmq_secure_task_t *self)
{
    fedmq_sum_parameters_t *parameters = &self->parameters;
    free(parameters->metrics);
    parameters->metrics = fedmq_alloc(FEDMQ_MAX_METRICS, sizeof *parameters->metrics);
    parameters->metric_count = 0;
    size_t omitted_count = 0;
    json_auto_t *seen = json_object();
    for (size_t i = 0; i < self->participant_count; i++) {
        const char *name;
        json_t *value;
        json_object_foreach (self->participants[i]->metrics, name, value) {
            if (self->participants[i]->is_released || json_object_get(seen, name))
                continue;
            json_object_set_new(seen, name, json_true());
            const char *site = find_site_without_metric(self, name);
            if (!site)
                parameters->metrics[parameters->metric_count++] = name;
            else if (omitted_count++ < MAX_LOGGED_METRICS)
                fedmq_log(FEDMQ_LOG_WARNING,
                          "job %s: round %" PRIu64 ": the metric \"%s\" is omitted from the secure "
                          "sum: %s has no finite value for it",
                          self->job->record.name, self->info->spec.round, name, site);
        }
    }
    qsort(parameters->metrics, parameters->metric_count, sizeof(char *), compare_names);
}

static void begin_sum(fedmq_secure_task_t *self, bool is_sizing)
{
    fedmq_error_t err;
    self->parameters.is_sizing = is_sizing;
    if (is_sizing || !fedmq_secure_options_needs_sizing(&self->options))
        self->parameters.site_count = fedmq_secure_count_remaining(self);
    if (!is_sizing)
        select_metrics(self);
    if (!is_sizing && self->options.has_values && !fedmq_masked_sum_open(self, &err)) {
        fedmq_task_complete_failure(self->task, err.text);
        return;
    }
    fedmq_secure_server_begin(self->server, &self->parameters);
    for (size_t i = 0; i < self->participant_count; i++)
        if (self->participants[i]->is_released)
            fedmq_secure_server_drop(self->server, i);
    begin_step(self);
}

/* With privacy, truncation at single width can move a sum by site_count^2 * 2^-31 of clip_norm.
 * Unless that is negligible relative to the noise, all tensors get double width. */
static void set_private_bounds(fedmq_secure_task_t *self)
{
    const fedmq_privacy_t *privacy = &self->info->rules.privacy;
    double site_count = (double)fedmq_secure_count_remaining(self);
    self->parameters.is_double_width =
        site_count * site_count * 0x1p-31 > 0x1p-10 * privacy->noise_multiplier;
    for (size_t i = 0; i < self->parameters.tensor_count; i++)
        self->parameters.bounds[i] = site_count * privacy->clip_norm;
}

static void init_parameters(fedmq_secure_task_t *self)
{
    fedmq_sum_parameters_t *parameters = &self->parameters;
    parameters->is_aegis = !self->lacks_aegis && fedmq_masks_have_aegis();
    if (self->options.has_values)
        parameters->tensor_count = self->info->spec.input.model.params->layout->count;
    parameters->bounds = fedmq_alloc(parameters->tensor_count, sizeof *parameters->bounds);
    if (self->options.clip_norm > 0)
        set_private_bounds(self);
    while (parameters->cohort_id == 0)
        randombytes_buf(&parameters->cohort_id, sizeof parameters->cohort_id);
}

/* Sites of weight 0 count towards the quorum, as in the plain mean. */
static size_t get_participant_quorum(const fedmq_secure_task_t *self)
{
    size_t quorum = self->info->spec.quorum;
    return self->is_repetition ? fedmq_secure_count_remaining(self)
                               : quorum - FEDMQ_MIN(quorum, self->zero_weight_count);
}

void fedmq_secure_begin_sums(void *state)
{
    fedmq_secure_task_t *self = state;
    size_t remaining_count = fedmq_secure_count_remaining(self);
    self->info->result.metric_count = 0;
    if (!self->options.has_values && remaining_count == 0) {
        fedmq_task_complete_step(self->task, nullptr, nullptr); /* no data, and so no metrics */
        return;
    }
    if (remaining_count < self->options.threshold) {
        FEDMQ_AUTO_FREE char *cause = fedmq_format(
            "%zu of %zu accepted results have a weight above 0, fewer than the threshold "
            "of %" PRIu64,
            remaining_count, self->info->accepted_count, self->options.threshold);
        fedmq_task_complete_failure(self->task, cause);
        return;
    }
    FEDMQ_AUTO_FREE const char **names = fedmq_alloc(self->participant_count, sizeof *names);
    for (size_t i = 0; i < self->participant_count; i++)
        names[i] = self->participants[i]->site_info->name;
    fedmq_secure_server_options_t options = {self->options.threshold, get_participant_quorum(self),
                                             self->info->rules.secure.neighbours};
    self->server = fedmq_secure_server_new(names, self->participant_count, options);
    init_parameters(self);
    begin_sum(self, fedmq_secure_options_needs_sizing(&self->options));
}

void fedmq_secure_repeat_sums(fedmq_secure_task_t *self)
{
    fedmq_log(FEDMQ_LOG_INFO,
              "job %s: round %" PRIu64 " is summed again: a site that set a tensor's scale has "
              "dropped out",
              self->job->record.name, self->info->spec.round);
    self->is_repetition = true;
    self->info->result.metric_count = 0;
    fedmq_masked_sum_close(self);
    fedmq_secure_server_set_quorum(self->server, get_participant_quorum(self));
    begin_sum(self, true);
}

static void complete_sum(fedmq_secure_task_t *self)
{
    double weight = self->totals[FEDMQ_TOTAL_WEIGHT];
    double max_weight = self->totals[FEDMQ_TOTAL_SITES] * fmax(self->options.max_weight, 1);
    if (!(weight > 0 && weight <= max_weight * (1 + 0x1p-40))) {
        fedmq_task_complete_failure(self->task, "a site has sent a weight that is out of range");
        return;
    }
    fedmq_task_result_t *result = &self->info->result;
    free(result->metrics);
    result->metric_count = self->parameters.metric_count;
    result->metrics = fedmq_alloc(result->metric_count, sizeof *result->metrics);
    for (size_t i = 0; i < result->metric_count; i++)
        result->metrics[i] = (fedmq_metric_t){self->parameters.metrics[i],
                                              self->totals[FEDMQ_TOTAL_METRICS + i] / weight};
    if (!self->aggregation) {
        fedmq_task_complete_step(self->task, nullptr, nullptr);
        return;
    }
    *self->last_summed_round = FEDMQ_MAX(*self->last_summed_round, self->info->spec.round);
    fedmq_aggregation_unmask(self->aggregation, &self->masks, fedmq_masked_sum_decode, self);
}

typedef struct {
    fedmq_async_work_t work;
    fedmq_secure_task_t *secure;
} secret_recovery_t;

static bool recover_secrets(fedmq_async_work_t *work, fedmq_error_t *err)
{
    fedmq_secure_task_t *self = ((secret_recovery_t *)work)->secure;
    return fedmq_secure_server_recover_secrets(self->server, self->totals, &self->masks, err);
}

static void on_secrets_recovered(fedmq_async_work_t *work, const fedmq_error_t *failure)
{
    fedmq_secure_task_t *self = ((secret_recovery_t *)work)->secure;
    if (self->task && failure) {
        fedmq_task_complete_failure(self->task, failure->text);
    } else if (self->task && self->parameters.is_sizing) {
        memcpy(self->parameters.bounds, self->totals + FEDMQ_TOTAL_BOUNDS,
               self->parameters.tensor_count * sizeof *self->totals);
        fedmq_masks_clear(&self->masks);
        begin_sum(self, false);
    } else if (self->task) {
        complete_sum(self);
    }
    fedmq_secure_release(&self);
}

static void start_secret_recovery(fedmq_secure_task_t *self)
{
    free(self->totals);
    size_t total_count = fedmq_sum_parameters_count_totals(&self->parameters);
    self->totals = fedmq_alloc(total_count, sizeof *self->totals);
    secret_recovery_t *recovery =
        fedmq_async_work_new(sizeof *recovery, recover_secrets, on_secrets_recovered);
    recovery->secure = self;
    self->references++;
    fedmq_async_work_submit(&recovery->work, self->info->host);
}

void fedmq_secure_advance(fedmq_secure_task_t *self)
{
    fedmq_error_t err;
    if (self->is_cancelled)
        fedmq_task_complete_cancellation(self->task);
    else if (fedmq_secure_server_is_waiting(self->server))
        return;
    else if (!fedmq_secure_server_advance(self->server, &err))
        fedmq_task_complete_failure(self->task, err.text);
    else if (fedmq_secure_is_in_step(self))
        begin_step(self);
    else
        start_secret_recovery(self);
}
