/* Keeps SCAFFOLD's c consistent with the sites' control variates; see control_variates.h. */
#include "broker/core/reducer.h"
#include "broker/rules/control_variates.h"
#include "broker/rules/model_state.h"
#include "common/log.h"

#include <inttypes.h>
#include <math.h>

/* The variate of a site that no longer trains would bias every later round. */
constexpr json_int_t MAX_MISSED_ROUNDS = 10;
constexpr json_int_t LOST_ID = -1;

typedef struct {
    fedmq_broker_task_t *task;
    const fedmq_task_info_t *info;
    json_t *table;
    json_t *ids; /* of the sites' new variates, by site name */
} scaffold_task_t;

static uint64_t get_divisor(const json_t *table)
{
    return (uint64_t)json_integer_value(json_object_get(table, "divisor"));
}

static void set_divisor(json_t *table, uint64_t divisor)
{
    json_object_set_new(table, "divisor", json_integer((json_int_t)divisor));
}

/* The round uses c's current divisor, and compute_result rescales c if the divisor has grown. */
static void *create_state(fedmq_broker_task_t *task, fedmq_task_info_t *info, fedmq_error_t *)
{
    json_t *table = fedmq_variate_table_read(info->spec.input.model.params);
    uint64_t *sites = &info->rules.aggregator.sites;
    uint64_t requested = *sites ? *sites : FEDMQ_MAX(info->spec.options.target_count, 1);
    *sites = get_divisor(table) ? get_divisor(table) : requested;
    set_divisor(table, FEDMQ_MAX(*sites, requested));
    info->has_site_messages = true;
    return FEDMQ_NEW(scaffold_task_t, task, info, table, json_object());
}

static void destroy_state(void *state)
{
    scaffold_task_t *self = state;
    json_decref(self->table);
    json_decref(self->ids);
    free(self);
}

/* Appends the id of the site's counted variate to the config's text, since parsing and printing
 * the JSON could change the user's numbers. */
static void put_task(void *state, fedmq_task_message_t *message)
{
    const scaffold_task_t *self = state;
    const char *config = self->info->spec.config ? self->info->spec.config : "{}";
    json_int_t id;
    message->config =
        fedmq_variate_table_find_id(self->table, fedmq_job_site_get_info(message->site)->name, &id)
            ? fedmq_format("%.*s%s\"" FEDMQ_VARIATE_KEY "\":%lld}",
                           (int)(strrchr(config, '}') - config), config,
                           strchr(config, ':') ? "," : "", id)
            : fedmq_strdup(config);
}

static const char *get_site_name(const fedmq_response_t *response)
{
    return fedmq_job_site_get_info(response->site)->name;
}

/* Moves the variate's id from the response's metrics to `ids`. */
static void handle_event(void *state, const fedmq_job_event_t *event)
{
    const scaffold_task_t *self = state;
    fedmq_response_t *response = event->response;
    if (event->kind != FEDMQ_ON_RESPONSE_RECEIVED)
        return;
    size_t kept_count = 0;
    for (size_t i = 0; i < response->metric_count; i++) {
        fedmq_metric_t metric = response->metrics[i];
        if (strcmp(metric.name, FEDMQ_VARIATE_KEY) != 0)
            response->metrics[kept_count++] = metric;
        else if (metric.value >= LOST_ID && metric.value <= 0x1p53)
            json_object_set_new(self->ids, get_site_name(response),
                                json_integer((json_int_t)floor(metric.value)));
    }
    response->metric_count = kept_count;
}

static bool is_counted(const fedmq_response_t *response)
{
    return fedmq_response_is_accepted(response) && response->weight > 0;
}

/* The names of counted sites that have lost their variate, and that sent no id; or nullptr. */
typedef struct {
    const char *lost, *without_id;
} variate_errors_t;

static variate_errors_t count_variates(const scaffold_task_t *self)
{
    variate_errors_t errors = {};
    for (size_t i = 0; i < self->info->response_count; i++) {
        if (!is_counted(&self->info->responses[i]))
            continue;
        const char *site = get_site_name(&self->info->responses[i]);
        const json_t *id = json_object_get(self->ids, site);
        fedmq_variate_table_count_variate(self->table, site, id ? json_integer_value(id) : -1);
        if (json_integer_value(id) == LOST_ID)
            errors.lost = site;
        if (!id && !errors.without_id)
            errors.without_id = site;
    }
    return errors;
}

/* A site misses a round if it has left the job, or was a target and was not counted. Returns the
 * name of a site that has reached MAX_MISSED_ROUNDS, or nullptr. */
static const char *count_misses(const scaffold_task_t *self)
{
    json_auto_t *was_counted = json_object();
    for (size_t i = 0; i < self->info->response_count; i++)
        json_object_set_new(was_counted, get_site_name(&self->info->responses[i]),
                            json_boolean(is_counted(&self->info->responses[i])));
    const char *name, *stale_site = nullptr;
    json_t *entry;
    json_object_foreach (json_object_get(self->table, "sites"), name, entry) {
        const fedmq_job_site_t *site = fedmq_job_find_site(self->info->job, name);
        const json_t *counted = json_object_get(was_counted, name);
        bool has_missed = counted
                              ? json_is_false(counted)
                              : !site || fedmq_job_site_get_info(site)->state == FEDMQ_SITE_REMOVED;
        if (has_missed && fedmq_variate_table_count_miss(self->table, name) >= MAX_MISSED_ROUNDS)
            stale_site = name;
    }
    return stale_site;
}

/* Returns the factor for c. */
static double update_table(scaffold_task_t *self, const char *lost_site)
{
    const char *stale_site = count_misses(self);
    if (lost_site || (stale_site && fedmq_variate_table_has_all_ids(self->table))) {
        fedmq_log(
            FEDMQ_LOG_WARNING,
            "job %s: round %" PRIu64 ": all control variates restart from 0, since site %s %s",
            fedmq_job_get_info(self->info->job)->record.name, self->info->spec.round,
            lost_site ?: stale_site, lost_site ? "lacks its counted variate" : "no longer trains");
        json_decref(self->table);
        self->table = fedmq_variate_table_create_empty();
        json_object_set_new(self->table, "restarted", json_true());
        return 0;
    }
    size_t site_count = json_object_size(json_object_get(self->table, "sites"));
    uint64_t divisor = FEDMQ_MAX(get_divisor(self->table), site_count);
    set_divisor(self->table, divisor);
    return (double)self->info->rules.aggregator.sites / (double)divisor;
}

typedef struct {
    fedmq_async_work_t work;
    double factor;
} rescaling_t;

static bool rescale_variates(fedmq_async_work_t *work, fedmq_error_t *)
{
    fedmq_control_scale(work->model.params, ((rescaling_t *)work)->factor);
    return true;
}

static void on_rescaled(fedmq_async_work_t *work, const fedmq_error_t *)
{
    if (work->task)
        fedmq_task_complete_step(work->task, nullptr, nullptr);
}

static void compute_result(void *state)
{
    scaffold_task_t *self = state;
    fedmq_params_t *model = self->info->result.model.params;
    variate_errors_t errors = count_variates(self);
    double factor = update_table(self, errors.lost);
    fedmq_error_t err;
    /* A site that sends no id does not read the id in its task, and would keep its variate. */
    bool is_valid = (!errors.without_id || !json_object_get(self->table, "restarted") ||
                     fedmq_fail(&err, FEDMQ_JOB_FAILED,
                                "the control variates restart, and site %s cannot follow, since it "
                                "sends no metric \"" FEDMQ_VARIATE_KEY "\"; upgrade its program",
                                errors.without_id)) &&
                    fedmq_variate_table_attach(self->table, model, fedmq_get_residual(model), &err);
    if (!is_valid || factor == 1) {
        fedmq_task_complete_step(self->task, nullptr, is_valid ? nullptr : &err);
        return;
    }
    rescaling_t *rescaling = fedmq_async_work_new(sizeof *rescaling, rescale_variates, on_rescaled);
    rescaling->factor = factor;
    rescaling->work.model = fedmq_snapshot_share(&self->info->result.model);
    fedmq_task_bind_work(self->task, &rescaling->work);
    fedmq_async_work_submit(&rescaling->work, self->info->host);
}

const fedmq_reducer_t fedmq_reducer_scaffold = {
    .order = 3,
    .required_features = FEDMQ_FEATURE_SCAFFOLD,
    .create_state = create_state,
    .put_task = put_task,
    .handle_event = handle_event,
    .compute_result = compute_result,
    .destroy_state = destroy_state,
};
