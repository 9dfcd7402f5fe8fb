/* A controller, on the public API, that runs rounds of every pattern with random settings and
 * checks each outcome against the oracle. */
#include "tests/simulation/oracle.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

typedef struct {
    fedmq_controller_t *controller;
    size_t run;
    fedmq_model_t *handle;
    const sim_model_t *model; /* the expected values of `handle` */
    uint64_t final_round;
} controller_state_t;

typedef struct {
    fedmq_name_t name;
    fedmq_pattern_t pattern;
    fedmq_request_t request;
    const char *targets[SIM_MAX_SITES];
    const sim_model_t *base;
    fedmq_pending_t *pending;
    sim_update_t *accepted[SIM_MAX_SITES];
    size_t accepted_count;
} task_t;

/* Most tasks have no timeout, since one could hide a stall. */
static uint64_t choose_timeout_ms(void)
{
    return !sim_is_fault_free_phase() && sim_random_one_in(6) ? 1 + sim_random_log_uniform(2000)
                                                              : 0;
}

static void choose_targets(task_t *task)
{
    const char *names[SIM_MAX_SITES];
    size_t name_count = sim_tiers_list_targets(names);
    /* The privacy divisor is the number of targets. */
    size_t count =
        !sim_plan.is_private && sim_random_one_in(3) ? sim_random_range(1, name_count) : name_count;
    size_t first = sim_random_range(0, name_count - 1);
    for (size_t i = 0; i < count; i++)
        task->targets[i] = names[(first + i) % name_count];
    task->request.targets = task->targets;
    task->request.target_count = count;
}

static bool start_task(controller_state_t *self, task_t *task, fedmq_aggregate_t aggregate,
                       fedmq_error_t *err)
{
    fedmq_request_t *request = &task->request;
    *request = fedmq_request(task->name, self->handle);
    choose_targets(task);
    request->rules = sim_plan.rules;
    request->timeout_ms = choose_timeout_ms();
    request->site_timeout_ms = choose_timeout_ms();
    request->quorum = sim_random_one_in(8) ? request->target_count : 1;
    if (task->pattern == FEDMQ_BROADCAST) {
        request->aggregate = aggregate;
        bool is_tiered = sim_plan.leaf_count > 0;
        request->metrics_only = is_tiered && aggregate == FEDMQ_AGGREGATE_NONE;
        bool can_reproduce = !is_tiered && !sim_plan.is_private && sim_plan.codec != SIM_INT8;
        request->reproducible = can_reproduce && sim_random_one_in(4);
        request->min_responses =
            !is_tiered && sim_random_one_in(4) ? sim_random_range(1, request->target_count) : 0;
        request->wait_after_min_ms = sim_random_log_uniform(50);
    } else {
        request->quorum = 1;
        request->order = sim_random_one_in(2) ? FEDMQ_ORDER_ANY : FEDMQ_ORDER_SEQUENTIAL;
        request->assignment_timeout_ms = choose_timeout_ms();
        request->result_timeout_ms = choose_timeout_ms();
    }
    task->base = self->model;
    sim_trace("starts %s: pattern %d, %zu targets from %s", task->name, task->pattern,
              request->target_count, task->targets[0]);
    task->pending = fedmq_start_task(self->controller, task->pattern, request, err);
    return task->pending != nullptr;
}

static void check_each_target_ends_once(const task_t *task, const fedmq_outcome_t *outcome)
{
    for (size_t t = 0; t < task->request.target_count; t++) {
        size_t count = 0;
        for (size_t i = 0; i < outcome->result_count; i++)
            count += strcmp(outcome->results[i].site, task->targets[t]) == 0;
        for (size_t i = 0; i < outcome->missing_count; i++)
            count += strcmp(outcome->missing[i], task->targets[t]) == 0;
        SIM_CHECK(count == 1 || (count == 0 && task->pattern == FEDMQ_SEND),
                  "the outcome of %s has %s %zu times", task->name, task->targets[t], count);
    }
}

static void count_update(controller_state_t *self, task_t *task, sim_update_t *update)
{
    const sim_model_t *base = task->pattern == FEDMQ_RELAY && task->accepted_count > 0
                                  ? sim_oracle_match_mean(&task->accepted[task->accepted_count - 1],
                                                          1, update->base->values)
                                  : task->base;
    SIM_CHECK(update->counted_in_run != self->run, "update %zu counted twice", update->number);
    SIM_CHECK(update->base == base,
              "update %zu counted against another model than it was trained from", update->number);
    SIM_CHECK(strcmp(update->task, task->name) == 0, "update %zu, for %s, counted in %s",
              update->number, update->task, task->name);
    SIM_CHECK((!update->has_nan || task->request.metrics_only) &&
                  update->rejected_in_run != self->run,
              "update %zu counted, though it has a NaN or the review rejected it", update->number);
    if (update->counted_in_run)
        sim_count_event(SIM_REUSE);
    update->counted_in_run = self->run;
    task->accepted[task->accepted_count++] = update;
}

static void count_results(controller_state_t *self, task_t *task, const fedmq_outcome_t *outcome)
{
    if (sim_plan.leaf_count) {
        sim_update_t *updates[SIM_MAX_SITES];
        size_t count = sim_tiers_list_updates(outcome, updates);
        for (size_t i = 0; i < count; i++)
            count_update(self, task, updates[i]);
        return;
    }
    for (size_t i = 0; i < outcome->result_count; i++) {
        if (outcome->results[i].error || outcome->results[i].late)
            continue;
        if (sim_plan.is_private) /* no metric identifies the update; only the model does */
            task->accepted_count++;
        else
            count_update(self, task, sim_oracle_find_result_update(&outcome->results[i]));
    }
}

static fedmq_outcome_t *wait_for_outcome(controller_state_t *self, task_t *task, fedmq_error_t *err)
{
    fedmq_outcome_t *outcome = fedmq_pending_wait(task->pending, err);
    if (!outcome)
        return nullptr;
    sim_trace("%s ends: %s", task->name, fedmq_status_name(outcome->status));
    check_each_target_ends_once(task, outcome);
    count_results(self, task, outcome);
    SIM_CHECK(task->pattern != FEDMQ_SEND || task->accepted_count <= 1,
              "a send accepted more than one update");
    return outcome;
}

/* check_mean and identify_model return nullptr if the download fails. */
static sim_model_t *check_mean(fedmq_model_t *handle, sim_update_t *const *updates, size_t count,
                               fedmq_error_t *err)
{
    fedmq_params_t *params = fedmq_model_params(handle, err);
    if (!params)
        return nullptr;
    sim_model_t *model = sim_oracle_match_mean(updates, count, sim_get_values(params));
    SIM_CHECK(model, "a model is not the mean of the accepted updates");
    fedmq_params_release(&params);
    return model;
}

static sim_model_t *identify_model(fedmq_model_t *handle, fedmq_error_t *err)
{
    fedmq_params_t *params = fedmq_model_params(handle, err);
    sim_model_t *model = params ? sim_oracle_find_expected_model(params) : nullptr;
    fedmq_params_release(&params);
    return model;
}

static sim_model_t *check_model(controller_state_t *self, task_t *task, fedmq_model_t *handle,
                                fedmq_error_t *err)
{
    if (!sim_plan.is_private) {
        size_t first = task->pattern == FEDMQ_RELAY ? task->accepted_count - 1 : 0;
        return check_mean(handle, task->accepted + first, task->accepted_count - first, err);
    }
    sim_model_t *model = identify_model(handle, err);
    task->accepted_count = 0;
    for (size_t i = 0; model && i < model->update_count; i++)
        count_update(self, task, model->updates[i]);
    return model;
}

static bool apply_outcome(controller_state_t *self, task_t *task, fedmq_error_t *err)
{
    static const sim_event_t events[] = {
        [FEDMQ_BROADCAST] = SIM_MEAN, [FEDMQ_SEND] = SIM_SEND, [FEDMQ_RELAY] = SIM_RELAY};
    fedmq_outcome_t *outcome = wait_for_outcome(self, task, err);
    if (!outcome)
        return false;
    SIM_CHECK((outcome->model != nullptr) == (task->accepted_count >= task->request.quorum),
              "%s has %s model, from %zu updates", task->name, outcome->model ? "a" : "no",
              task->accepted_count);
    sim_model_t *model = outcome->model ? check_model(self, task, outcome->model, err) : nullptr;
    bool ok = model || !outcome->model;
    if (sim_plan.is_private)
        sim_privacy_check_outcome(outcome, model);
    if (model) {
        model->is_published = true;
        sim_count_event(events[task->pattern]);
        fedmq_model_release(&self->handle);
        self->handle = fedmq_model_retain(outcome->model);
        self->model = model;
    }
    fedmq_outcome_destroy(&outcome);
    return ok;
}

/* A side task competes with the round's task for the sites. Its results are not averaged. */
static bool finish_side_task(controller_state_t *self, task_t *task, fedmq_error_t *err)
{
    if (sim_random_one_in(3))
        fedmq_pending_cancel(task->pending);
    fedmq_outcome_t *outcome = wait_for_outcome(self, task, err);
    bool ok = outcome != nullptr;
    if (ok && outcome->result_count > 0 && outcome->results[0].model)
        ok = check_mean(outcome->results[0].model, task->accepted, 1, err) != nullptr;
    fedmq_outcome_destroy(&outcome);
    return ok;
}

/* Task names repeat after a restart, so that sites can resend their cached updates. */
static bool attempt_round(controller_state_t *self, unsigned attempt, fedmq_error_t *err)
{
    bool is_broadcast = sim_plan.is_private || sim_plan.leaf_count || sim_random_one_in(2);
    task_t training = {.pattern = is_broadcast ? FEDMQ_BROADCAST
                                               : sim_random_range(FEDMQ_SEND, FEDMQ_RELAY)};
    task_t side = {.pattern = FEDMQ_BROADCAST};
    snprintf(training.name, sizeof training.name, "train-%u", attempt);
    snprintf(side.name, sizeof side.name, "side-%u", attempt);
    bool has_side = !sim_plan.is_private && sim_random_one_in(6);
    bool ok = (!has_side || start_task(self, &side, FEDMQ_AGGREGATE_NONE, err)) &&
              start_task(self, &training, FEDMQ_AGGREGATE_MEAN, err) &&
              apply_outcome(self, &training, err) &&
              (!has_side || finish_side_task(self, &side, err));
    fedmq_pending_destroy(&training.pending);
    fedmq_pending_destroy(&side.pending);
    return ok;
}

static bool attempt_secure_round(controller_state_t *self, unsigned attempt, fedmq_error_t *err)
{
    fedmq_name_t name;
    snprintf(name, sizeof name, "train-%u", attempt);
    fedmq_request_t request = fedmq_request(name, self->handle);
    request.targets = sim_site_names;
    request.target_count = sim_plan.site_count;
    request.timeout_ms = choose_timeout_ms();
    request.site_timeout_ms = choose_timeout_ms();
    return sim_secure_attempt_round(self->controller, request, &self->handle, err);
}

static bool run_round(controller_state_t *self, fedmq_error_t *err)
{
    uint64_t round = fedmq_model_round(self->handle) + 1;
    for (unsigned attempt = 1; fedmq_model_round(self->handle) != round; attempt++) {
        sim_sleep((attempt - 1) * SIM_MS); /* a departed site fails each task immediately */
        if (!(sim_plan.threshold ? attempt_secure_round : attempt_round)(self, attempt, err))
            return false;
    }
    /* A crash here repeats the round, which secure aggregation and privacy must account for. */
    if (sim_is_fault_due(sim_plan.threshold || sim_plan.is_private ? 8 : 1))
        sim_inject_controller_fault();
    fedmq_save_t save_options = {.mode = sim_random_range(FEDMQ_SAVE_NOW, FEDMQ_SAVE_AT_END)};
    if (!fedmq_save_model(self->controller, self->handle, &save_options, err))
        return false;
    if (save_options.mode == FEDMQ_SAVE_NOW && !sim_get_current_process()->has_crashed)
        sim_disk_check_round(round);
    return true;
}

static bool load_model(controller_state_t *self, fedmq_error_t *err)
{
    fedmq_params_t *params = sim_oracle_create_initial_params();
    self->handle = fedmq_load_model_or(self->controller, params, err);
    fedmq_params_release(&params);
    self->model = self->handle ? identify_model(self->handle, err) : nullptr;
    if (!self->model)
        return false;
    SIM_CHECK(self->model->is_published, "the loaded model was never published");
    return true;
}

static bool run_rounds(fedmq_controller_t *controller, void *user, fedmq_error_t *err)
{
    controller_state_t *self = user;
    *self = (controller_state_t){.controller = controller, .run = sim_oracle_begin_run()};
    bool ok = load_model(self, err);
    while (ok && fedmq_model_round(self->handle) < sim_plan.rounds)
        ok = run_round(self, err);
    ok = ok || err->code == FEDMQ_BUDGET_SPENT;
    if (ok)
        self->final_round = fedmq_model_round(self->handle);
    fedmq_model_release(&self->handle);
    return ok;
}

static void review_update(fedmq_event_t *event, void *user)
{
    const controller_state_t *self = user;
    sim_sleep(sim_random_log_uniform(10 * SIM_MS));
    if (sim_is_fault_free_phase() || !sim_random_one_in(8))
        return;
    sim_oracle_find_result_update(event->result)->rejected_in_run = self->run;
    snprintf(event->refusal, sizeof event->refusal, "injected rejection");
}

bool sim_controller_run(void)
{
    fedmq_options_t options = sim_get_client_options("admin.kit");
    controller_state_t self = {};
    bool can_review = !sim_plan.threshold && !sim_plan.is_private && !sim_plan.leaf_count;
    fedmq_flow_t flow = {
        .run = run_rounds,
        .on_event = review_update,
        .user = &self,
        .events = can_review && sim_random_one_in(4) ? 1U << FEDMQ_EVENT_BEFORE_ACCEPT : 0,
        .ignore_result_error = true};
    fedmq_error_t err;
    bool has_finished = fedmq_controller_run(&options, &flow, &err);
    if (sim_get_current_process()->has_crashed)
        return false;
    SIM_CHECK(has_finished, "fedmq_controller_run failed: %s", err.text);
    sim_disk_check_round(self.final_round);
    sim_disk_check_finished();
    return true;
}
