/* FedBuff (Nguyen et al. 2022): each site trains the newest model asynchronously, and a round
 * ends after buffer_size updates. A site trains each model at most once. */
#include "broker/controllers/workflow.h"
#include "common/limits.h"

#include <inttypes.h>
#include <math.h>

/* Indexes of the options */
enum { BUFFER_SIZE, MAX_STALENESS, CONCURRENCY };

enum { DEFAULT_BUFFER_SIZE = 10, DEFAULT_MAX_STALENESS = 100 };

/* While no task ends, a newly connected site receives its first task within this interval. */
enum { POLL_INTERVAL_MS = 500 };

typedef struct {
    fedmq_job_run_t *run;
    fedmq_model_t *model;
    size_t buffer_size;
    json_t *last_tasks;   /* site name to the round of its last task; true while one is open */
    fedmq_sites_t *sites; /* connected at the last dispatch */
    size_t next_site_index;

    /* The open tasks */
    fedmq_pending_t **pendings;
    struct open_task {
        char *site;
        fedmq_model_t *model;
    } *tasks;
    size_t open_count, pending_capacity, task_capacity;

    fedmq_change_t *buffer;
    size_t buffered_count;
} fedbuff_t;

static uint64_t get_round(const fedbuff_t *self)
{
    return fedmq_model_round(self->model) + 1;
}

static bool has_capacity(const fedbuff_t *self)
{
    uint64_t max_count = self->run->settings->options[CONCURRENCY].count;
    return max_count == 0 || self->open_count < max_count;
}

/* A one-step relay, since the broker checks that a relay's result has the model's tensors. */
static bool start_task(fedbuff_t *self, const char *site, fedmq_error_t *err)
{
    const json_t *last = json_object_get(self->last_tasks, site);
    if (json_is_true(last) || (uint64_t)json_integer_value(last) == get_round(self))
        return true;
    auto request = fedmq_run_make_request(self->run, "train", self->model, get_round(self));
    request.targets = &site;
    request.target_count = 1;
    request.rules = self->run->site_rules;
    fedmq_pending_t *pending = fedmq_start_task(self->run->controller, FEDMQ_RELAY, &request, err);
    if (!pending)
        return false;
    size_t index = self->open_count++;
    self->pendings = fedmq_grow(self->pendings, &self->pending_capacity, index + 1, sizeof pending);
    self->tasks = fedmq_grow(self->tasks, &self->task_capacity, index + 1, sizeof *self->tasks);
    self->pendings[index] = pending;
    self->tasks[index] = (struct open_task){fedmq_strdup(site), fedmq_model_retain(self->model)};
    json_object_set(self->last_tasks, site, json_true());
    return true;
}

/* Round-robin from `next_site_index`, so that every site receives tasks. */
static bool dispatch_tasks(fedbuff_t *self, fedmq_error_t *err)
{
    fedmq_sites_destroy(&self->sites);
    self->sites = fedmq_wait_for_sites(self->run->controller, 0, 0, err);
    for (size_t i = 0; self->sites && i < self->sites->count && has_capacity(self); i++)
        if (!start_task(self, self->sites->names[self->next_site_index++ % self->sites->count],
                        err))
            return false;
    return self->sites != nullptr;
}

static void close_task(fedbuff_t *self, size_t index)
{
    fedmq_pending_destroy(&self->pendings[index]);
    fedmq_model_release(&self->tasks[index].model);
    free(self->tasks[index].site);
    self->pendings[index] = self->pendings[--self->open_count];
    self->tasks[index] = self->tasks[self->open_count];
}

static void buffer_update(fedbuff_t *self, const struct open_task *task,
                          const fedmq_outcome_t *outcome)
{
    const fedmq_settings_t *settings = self->run->settings;
    uint64_t staleness = fedmq_model_round(self->model) - fedmq_model_round(task->model);
    if (!outcome->model || outcome->results->weight == 0)
        return;
    if (staleness > settings->options[MAX_STALENESS].count) {
        fedmq_run_log(self->run, FEDMQ_LOG_WARNING,
                      "round %" PRIu64 ": left out %s: its update is %" PRIu64
                      " rounds old, which is more than max_staleness",
                      get_round(self), task->site, staleness);
        return;
    }
    self->buffer[self->buffered_count++] = (fedmq_change_t){
        .before = fedmq_model_retain(task->model),
        .after = fedmq_model_retain(outcome->model),
        .scale = settings->learning_rate / (double)self->buffer_size / sqrt(1 + (double)staleness)};
}

static bool collect_result(fedbuff_t *self, fedmq_error_t *err)
{
    size_t index;
    if (!fedmq_pending_wait_any(self->pendings, self->open_count, POLL_INTERVAL_MS, &index, err))
        return err->code == FEDMQ_TIMED_OUT;
    fedmq_outcome_t *outcome = fedmq_pending_wait(self->pendings[index], err);
    if (!outcome)
        return false;
    const struct open_task *task = &self->tasks[index];
    buffer_update(self, task, outcome);
    bool was_lost = outcome->missing_count > 0 && outcome->status != FEDMQ_STATUS_TIMEOUT;
    json_object_set_new(
        self->last_tasks, task->site,
        json_integer(was_lost ? 0 : (json_int_t)fedmq_model_round(task->model) + 1));
    fedmq_outcome_destroy(&outcome);
    close_task(self, index);
    return true;
}

/* Once every site has trained the model, more than half of buffer_size suffices. With fewer
 * updates, waits up to site_timeout for another site. */
static bool fill_buffer(fedbuff_t *self, fedmq_error_t *err)
{
    const fedmq_settings_t *settings = self->run->settings;
    while (self->buffered_count < self->buffer_size) {
        if (!dispatch_tasks(self, err))
            return false;
        if (self->open_count > 0) {
            if (!collect_result(self, err))
                return false;
            continue;
        }
        if (self->buffered_count > self->buffer_size / 2)
            break;
        size_t count = self->sites->count;
        FEDMQ_AUTO(fedmq_sites_destroy)
        fedmq_sites_t *new_sites = count < settings->min_sites
                                       ? fedmq_wait_for_sites(self->run->controller, count + 1,
                                                              settings->site_timeout_ms, err)
                                       : nullptr;
        if (!new_sites && (count >= settings->min_sites || err->code == FEDMQ_TIMED_OUT))
            fedmq_fail(err, FEDMQ_JOB_FAILED,
                       "%zu updates were accepted, too few for a buffer_size of %zu; the "
                       "history has each site's cause",
                       self->buffered_count, self->buffer_size);
        if (!new_sites)
            return false;
    }
    return true;
}

static bool run_round(fedbuff_t *self, fedmq_error_t *err)
{
    fedmq_model_t *next = nullptr;
    if (fill_buffer(self, err))
        next = fedmq_model_apply(self->model, self->buffer, self->buffered_count, self->run->rules,
                                 err);
    for (; self->buffered_count > 0; self->buffered_count--) {
        fedmq_model_release(&self->buffer[self->buffered_count - 1].before);
        fedmq_model_release(&self->buffer[self->buffered_count - 1].after);
    }
    if (!next)
        return fedmq_wrap(err, "round %" PRIu64, get_round(self));
    fedmq_replace_model(&self->model, next);
    return fedmq_run_save_checkpoint(self->run, next, err);
}

static bool run_fedbuff(fedmq_job_run_t *run, fedmq_error_t *err)
{
    size_t buffer_size = run->settings->options[BUFFER_SIZE].count;
    fedbuff_t self = {.run = run,
                      .model = fedmq_load_model(run->controller, nullptr, err),
                      .buffer_size = buffer_size,
                      .last_tasks = json_object(),
                      .buffer = fedmq_alloc(buffer_size, sizeof *self.buffer)};
    bool ok = self.model != nullptr;
    while (ok && get_round(&self) <= run->settings->rounds)
        ok = fedmq_run_wait_for_sites(run, self.model, err) && run_round(&self, err);
    while (self.open_count > 0) {
        fedmq_pending_cancel(self.pendings[0]);
        close_task(&self, 0);
    }
    fedmq_sites_destroy(&self.sites);
    fedmq_model_release(&self.model);
    json_decref(self.last_tasks);
    free(self.pendings);
    free(self.tasks);
    free(self.buffer);
    return ok;
}

static bool validate_buffer_size(fedmq_settings_t *settings, const char **invalid_key,
                                 fedmq_error_t *err)
{
    uint64_t *size = &settings->options[BUFFER_SIZE].count;
    if (*size == 0)
        *size = FEDMQ_MIN(DEFAULT_BUFFER_SIZE, (settings->min_sites + 1) / 2);
    *invalid_key = "buffer_size";
    return *size <= settings->min_sites ||
           fedmq_reject(err,
                        "buffer_size is above min_sites, and a site trains each model only once");
}

const fedmq_workflow_t fedmq_workflow_fedbuff = {
    .descriptor.name = "fedbuff",
    .descriptor.features = FEDMQ_FEATURE_FEDBUFF | FEDMQ_FEATURE_APPLY,
    .descriptor.keys = {{FEDMQ_WORKFLOW_KEY("buffer_size", BUFFER_SIZE, COUNT), .min = 1,
                         .max = FEDMQ_MAX_SITES},
                        {FEDMQ_WORKFLOW_KEY("max_staleness", MAX_STALENESS, COUNT)},
                        {FEDMQ_WORKFLOW_KEY("concurrency", CONCURRENCY, COUNT), .min = 1,
                         .max = FEDMQ_MAX_SITES, .keyword = "all"}},
    .options[MAX_STALENESS].count = DEFAULT_MAX_STALENESS,
    .shared_keys = FEDMQ_SHARED_KEYS(FEDMQ_TRAINING_KEYS, "learning_rate", "optimizer"),
    .validate = validate_buffer_size,
    .run = run_fedbuff,
};
