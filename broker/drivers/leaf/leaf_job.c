#include "broker/drivers/leaf/leaf_job.h"

#include "common/clock.h"

#include <inttypes.h>

/* Upload time over download time: an F32 partial has twice the model's size and is summed first. */
constexpr uint64_t UPLOAD_TIME_FACTOR = 3;
constexpr uint64_t TIMEOUT_MARGIN_DIVISOR = 10;

typedef struct {
    fedmq_job_t *job;
    const fedmq_job_info_t *info;
    uint64_t last_task_id;
    fedmq_upstream_connection_t *upstream;
    fedmq_site_counts_t site_counts; /* as last sent to the parent */
    fedmq_leaf_task_options_t options;
    fedmq_params_t *model;          /* of a task that waits for sites to connect */
    uint64_t begin_ms, deadline_ms; /* the task's latest start and end, or FEDMQ_NEVER */
    uint64_t task_id;               /* 0 unless a task is open */
} leaf_job_t;

static fedmq_site_counts_t count_sites(const leaf_job_t *self)
{
    fedmq_site_counts_t total = {};
    for (size_t i = 0; i < self->info->site_count; i++) {
        fedmq_site_counts_t counts = fedmq_job_site_get_counts(self->info->sites[i]);
        total.connected_count += counts.connected_count;
        total.disconnected_count += counts.disconnected_count;
        total.seen_count += counts.seen_count;
    }
    return total;
}

static bool has_active_sites(fedmq_site_counts_t counts)
{
    return counts.connected_count + counts.disconnected_count > 0;
}

static bool are_site_counts_stale(const leaf_job_t *self)
{
    fedmq_site_counts_t counts = count_sites(self);
    return memcmp(&counts, &self->site_counts, sizeof counts) != 0;
}

static void send_site_counts(leaf_job_t *self)
{
    if (!are_site_counts_stale(self))
        return;
    self->site_counts = count_sites(self);
    fedmq_upstream_connection_set_site_counts(self->upstream, self->site_counts);
}

/* Takes `text`. */
static void send_error(leaf_job_t *self, char *text)
{
    fedmq_upstream_connection_send_update(
        self->upstream, (fedmq_outgoing_update_t){.error = fedmq_sanitize_text(text)}, nullptr);
}

static void send_partial(leaf_job_t *self, const fedmq_task_info_t *task)
{
    const fedmq_task_result_t *result = &task->result;
    fedmq_partial_metadata_t *partial = fedmq_alloc(1, sizeof *partial);
    if (self->site_counts.seen_count < self->options.site_count) {
        FEDMQ_AUTO_FREE char *cause =
            fedmq_format("%" PRIu64 " of its sites did not reconnect after its restart",
                         self->options.site_count - self->site_counts.seen_count);
        fedmq_partial_metadata_exclude_site(partial, "*", cause);
    }
    partial->site_count = task->accepted_count;
    partial->is_unchanged = result->is_unchanged;
    fedmq_params_t *sums = result->model.params;
    fedmq_outgoing_update_t update = {
        .params = fedmq_params_retain(sums ? sums : self->info->host->empty_params),
        .metrics = fedmq_alloc(result->metric_count, sizeof *update.metrics)};
    partial->metric_totals = fedmq_alloc(result->metric_count, sizeof *partial->metric_totals);
    partial->metric_count = update.metric_count = result->metric_count;
    for (size_t i = 0; i < result->metric_count; i++) {
        update.metrics[i] =
            (fedmq_metric_t){fedmq_strdup(result->metrics[i].name), result->metrics[i].value};
        partial->metric_totals[i] = result->metric_totals[i];
    }
    for (size_t i = 0; i < task->response_count; i++) {
        const fedmq_response_t *response = &task->responses[i];
        const char *cause = fedmq_response_get_exclusion_cause(response);
        if (cause)
            fedmq_partial_metadata_exclude_site(
                partial, fedmq_job_site_get_info(response->site)->name, cause);
        else
            update.weight += response->weight;
    }
    if (sums) {
        partial->totals = *result->totals;
        update.weight = partial->totals.weight;
    }
    fedmq_upstream_connection_send_update(self->upstream, update, partial);
}

/* The sites' deadline precedes the parent's, so that one straggler cannot make the leaf late. */
static void set_deadlines(leaf_job_t *self, uint64_t now_ms)
{
    const fedmq_leaf_task_options_t *options = &self->options;
    self->begin_ms = self->deadline_ms = FEDMQ_NEVER;
    if (options->site_timeout_ms > 0 && options->site_timeout_ms < FEDMQ_NEVER - now_ms)
        self->begin_ms = now_ms + options->site_timeout_ms;
    if (options->timeout_ms == 0 || options->timeout_ms >= FEDMQ_NEVER - now_ms)
        return;
    uint64_t download_ms = fedmq_get_time_ms() - options->received_ms;
    uint64_t remaining_ms = options->timeout_ms - FEDMQ_MIN(download_ms, options->timeout_ms);
    uint64_t reserve_ms = remaining_ms / TIMEOUT_MARGIN_DIVISOR + UPLOAD_TIME_FACTOR * download_ms;
    remaining_ms -= FEDMQ_MIN(reserve_ms, remaining_ms / 2);
    self->deadline_ms = now_ms + remaining_ms;
    self->begin_ms = FEDMQ_MIN(self->begin_ms, now_ms + remaining_ms / 2);
}

static bool open_task(leaf_job_t *self, fedmq_error_t *err)
{
    const fedmq_task_header_t *header = self->upstream->protocol.task_header;
    FEDMQ_AUTO_FREE fedmq_site_t *targets = fedmq_alloc(self->info->site_count, sizeof *targets);
    fedmq_task_spec_t spec = {.options = {.id = ++self->last_task_id,
                                          .pattern = FEDMQ_BROADCAST,
                                          .targets = targets,
                                          .site_timeout_ms = self->options.site_timeout_ms},
                              .name = header->name,
                              .config = header->config,
                              .input.model = {.params = self->model, .round = header->round - 1},
                              .round = header->round,
                              .max_weight = self->options.max_weight,
                              .is_aggregated = self->options.is_aggregated,
                              .is_metrics_only = self->options.is_metrics_only,
                              .ignores_errors = true,
                              .is_partial = true,
                              .is_root_strict = !self->options.ignores_errors,
                              .encoding = header->encoding};
    /* The model keeps its id, so that the sites need not train again after a restart. */
    memcpy(spec.input.model.id, header->model_id, sizeof header->model_id);
    uint64_t now_ms = self->info->host->now_ms;
    if (self->deadline_ms != FEDMQ_NEVER)
        spec.options.timeout_ms = FEDMQ_MAX(self->deadline_ms, now_ms + 1) - now_ms;
    for (fedmq_site_t i = 0; i < self->info->site_count; i++)
        if (has_active_sites(fedmq_job_site_get_counts(self->info->sites[i])))
            targets[spec.options.target_count++] = i;
    fedmq_job_set_round(self->job, spec.input.model.round);
    fedmq_job_set_model_names(self->job, fedmq_name_set_copy(&header->model_names));
    self->task_id = fedmq_task_open(self->job, &spec, err) ? spec.options.id : 0;
    return self->task_id != 0;
}

static void begin_task(leaf_job_t *self)
{
    fedmq_error_t err = self->options.unsupported_feature;
    if (err.code == FEDMQ_OK && !has_active_sites(self->site_counts))
        send_partial(self, &(fedmq_task_info_t){});
    else if (err.code != FEDMQ_OK || !open_task(self, &err))
        send_error(self, fedmq_strdup(err.text));
    fedmq_params_release(&self->model);
}

/* A restarted leaf does not know its sites, so it waits for as many as the parent expects. */
static bool can_begin_task(const leaf_job_t *self)
{
    return self->model && (self->site_counts.seen_count >= self->options.site_count ||
                           self->info->host->now_ms >= self->begin_ms);
}

bool fedmq_leaf_job_is_due(const fedmq_job_t *job)
{
    const leaf_job_t *self = fedmq_job_get_info(job)->driver_state;
    return can_begin_task(self) || are_site_counts_stale(self);
}

void fedmq_leaf_job_advance(fedmq_job_t *job)
{
    leaf_job_t *self = fedmq_job_get_info(job)->driver_state;
    fedmq_site_protocol_t *protocol = &self->upstream->protocol;
    send_site_counts(self);
    bool has_next_task = fedmq_site_protocol_advance(protocol) && !protocol->has_job_ended;
    if (protocol->state == FEDMQ_SITE_PROTOCOL_WORKING && protocol->is_withdrawn)
        send_error(self, fedmq_strdup("the task was withdrawn"));
    if (protocol->state != FEDMQ_SITE_PROTOCOL_WORKING) {
        fedmq_params_release(&self->model);
        if (self->task_id)
            fedmq_job_cancel_task(job, self->task_id);
        self->task_id = 0;
    }
    if (has_next_task) {
        self->model = fedmq_site_protocol_take_task(protocol);
        self->options = self->upstream->task_options;
        set_deadlines(self, self->info->host->now_ms);
    }
    if (can_begin_task(self))
        begin_task(self);
}

void fedmq_leaf_job_set_upstream(fedmq_job_t *job, fedmq_upstream_connection_t *upstream)
{
    leaf_job_t *self = fedmq_job_get_info(job)->driver_state;
    if (!upstream && self->info->lifecycle == FEDMQ_JOB_RUNNING)
        fedmq_job_end_run(job);
    fedmq_params_release(&self->model);
    *self = (leaf_job_t){job, self->info, .upstream = upstream};
}

/* nullptr if the task yields a partial, even if empty: only the root enforces the quorum. */
static char *format_task_error(const fedmq_task_info_t *task)
{
    const fedmq_task_result_t *result = &task->result;
    if (result->cause && task->accepted_count > 0)
        return result->detail ? fedmq_format("%s; %s", result->cause, result->detail)
                              : fedmq_strdup(result->cause);
    for (size_t i = 0; task->spec.is_root_strict && i < task->response_count; i++) {
        const fedmq_response_t *response = &task->responses[i];
        if (response->error && !response->is_missing && !response->is_late)
            return fedmq_format("site %s: %s", fedmq_job_site_get_info(response->site)->name,
                                response->error);
    }
    return nullptr;
}

static void send_result(leaf_job_t *self, const fedmq_task_info_t *task)
{
    self->task_id = 0;
    fedmq_job_set_round(self->job, task->spec.round);
    fedmq_upstream_connection_lock(self->upstream);
    if (self->upstream->protocol.state == FEDMQ_SITE_PROTOCOL_WORKING) {
        send_site_counts(self);
        char *error = format_task_error(task);
        if (error)
            send_error(self, error);
        else
            send_partial(self, task);
    }
    fedmq_upstream_connection_unlock(self->upstream);
}

static void handle_event(void *state, const fedmq_job_event_t *event)
{
    leaf_job_t *self = state;
    if (event->kind == FEDMQ_ON_JOB_STARTED)
        fedmq_job_begin_run(self->job, nullptr);
    else if (event->kind == FEDMQ_ON_TASK_ENDED &&
             fedmq_task_get_info(event->task)->spec.options.id == self->task_id)
        send_result(self, fedmq_task_get_info(event->task));
}

static void *create_state(fedmq_job_t *job)
{
    return FEDMQ_NEW(leaf_job_t, job, .info = fedmq_job_get_info(job));
}

/* The job is detached before it is destroyed, which releases `model`. */
const fedmq_driver_t fedmq_driver_leaf = {"leaf", create_state, handle_event,
                                          .destroy_state = free};
