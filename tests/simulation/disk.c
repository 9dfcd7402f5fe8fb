/* The store's job functions, in memory, for one job. A write has latency, and is atomic across a
 * crash, as test_store_faults shows of the real store. Keys and the roster are real. A leaf saves
 * no model and its history is discarded, so it has only a record. */
#include "broker/store/history.h"
#include "tests/simulation/oracle.h"

#include <glob.h>
#include <inttypes.h>
#include <jansson.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { MAX_LINES = 4096 };

typedef struct {
    uint64_t round;
    fedmq_name_t task;
    bool has_accepted;
} history_line_t;

static struct {
    fedmq_store_t *stores[SIM_MAX_BROKERS];
    fedmq_job_record_t records[SIM_MAX_BROKERS]; /* without strings; `id` is 0 if there is none */
    bool has_finished; /* at any time, since a restarted controller reopens a finished job */
    fedmq_snapshot_t model;
    history_line_t lines[MAX_LINES];
    size_t line_count;
} disk;

void sim_disk_format(void)
{
    memset(disk.records, 0, sizeof disk.records);
    disk.has_finished = false;
    disk.line_count = 0;
    if (!sim_plan.builtin)
        return;
    disk.records[SIM_ROOT] = (fedmq_job_record_t){.name = SIM_JOB, .id = 1};
    if (!sim_plan.is_collective)
        disk.model = (fedmq_snapshot_t){.params = sim_oracle_create_initial_params(), .id = {1}};
}

/* The sites' receipts are real files, which would carry privacy spend into the next run. */
void sim_disk_destroy(void)
{
    fedmq_params_release(&disk.model.params);
    glob_t receipts;
    glob("{.,sites}/*.receipts", GLOB_BRACE, nullptr, &receipts);
    for (size_t i = 0; i < receipts.gl_pathc; i++)
        unlink(receipts.gl_pathv[i]);
    globfree(&receipts);
}

const fedmq_job_record_t *sim_disk_get_record(void)
{
    return &disk.records[SIM_ROOT];
}

void sim_disk_check_round(uint64_t round)
{
    SIM_CHECK(disk.model.params && disk.model.round >= round,
              "round %" PRIu64 " was reported as saved, and is not", round);
    uint64_t last_history_round = 0;
    for (size_t i = 0; i < disk.line_count; i++)
        last_history_round +=
            disk.lines[i].round == last_history_round + 1 && disk.lines[i].has_accepted;
    SIM_CHECK(last_history_round >= round, "the history lacks round %" PRIu64,
              last_history_round + 1);
}

void sim_disk_check_finished(void)
{
    SIM_CHECK(disk.has_finished, "the job was reported as finished, and its record has state=%s",
              fedmq_get_job_state_name(sim_disk_get_record()->state));
    if (!sim_plan.is_collective)
        sim_disk_check_round(
            sim_plan.is_private && sim_privacy_is_budget_spent() ? 0 : sim_plan.rounds);
}

/* False if the broker has crashed when the delay ends. */
static bool simulate_disk_latency(void)
{
    if (sim_is_fault_due(1))
        sim_inject_process_fault();
    sim_sleep(sim_random_log_uniform(30 * SIM_MS));
    return !sim_get_current_process()->has_crashed;
}

/* Opened once: a crashed broker holds the lock until its threads have exited. */
SIM_FAKE(fedmq_store_t *, fedmq_store_open, const char *directory, fedmq_error_t *err)
{
    size_t broker = 0;
    while (strcmp(sim_brokers[broker].state_directory, directory) != 0)
        broker++;
    if (!disk.stores[broker])
        disk.stores[broker] = __real_fedmq_store_open(directory, err);
    return disk.stores[broker];
}

static size_t get_broker_index(const fedmq_store_t *store)
{
    size_t broker = 0;
    while (disk.stores[broker] != store)
        broker++;
    return broker;
}

/* The job has no timeout that could hide a stall. */
static char *format_settings(void)
{
    json_t *settings = json_loads(sim_plan.rules, 0, nullptr);
    json_object_update_new(settings,
                           json_pack("{ss ss si}", "name", SIM_JOB, "workflow", sim_plan.builtin,
                                     "min_sites", (int)sim_plan.site_count));
    json_object_update_new(
        settings, sim_plan.is_collective
                      ? json_pack("{ss}", "start_timeout", "none")
                      : json_pack("{ss si}", "model", "initial", "rounds", (int)sim_plan.rounds));
    char *text = json_dumps(settings, 0);
    json_decref(settings);
    return text;
}

SIM_FAKE(void, fedmq_store_close, fedmq_store_t **self_p)
{
    *self_p = nullptr;
}

SIM_FAKE(fedmq_job_record_t *, fedmq_store_load_jobs, fedmq_store_t *self, size_t *count,
         fedmq_error_t *err)
{
    fedmq_job_record_t *record = fedmq_alloc(1, sizeof *record);
    size_t broker = get_broker_index(self);
    *record = disk.records[broker];
    *count = record->id != 0;
    if (broker == SIM_ROOT && sim_plan.builtin)
        record->settings = format_settings();
    return record;
}

SIM_FAKE(bool, fedmq_store_save_record, fedmq_store_t *self, const fedmq_job_record_t *record,
         fedmq_error_t *err)
{
    if (simulate_disk_latency()) {
        if (sim_plan.is_collective)
            sim_collective_check_end(record);
        else
            SIM_CHECK(!record->error, "the job failed: %s", record->error);
        if (sim_plan.is_private)
            sim_privacy_check_record(record);
        sim_trace("saves the job as %s", fedmq_get_job_state_name(record->state));
        fedmq_job_record_t *saved = &disk.records[get_broker_index(self)];
        *saved = *record;
        saved->settings = saved->error = nullptr;
        disk.has_finished |= disk.records[SIM_ROOT].state == FEDMQ_STATE_FINISHED;
    }
    simulate_disk_latency();
    return true;
}

/* A built-in workflow has no timeouts here, so each of its rounds includes every site. */
static void check_saved_model(const fedmq_snapshot_t *saved)
{
    const sim_model_t *model = sim_oracle_find_expected_model(saved->params);
    SIM_CHECK(!disk.model.params || saved->round >= disk.model.round,
              "round %" PRIu64 " was saved over round %" PRIu64, saved->round, disk.model.round);
    if (sim_plan.builtin)
        SIM_CHECK(model->depth * model->update_count == saved->round * sim_plan.site_count,
                  "round %" PRIu64 " does not have one update of each site", saved->round);
    else
        SIM_CHECK(model->is_published, "the saved model was never published");
}

SIM_FAKE(bool, fedmq_store_save_model, fedmq_store_t *self, const char *job, const char *name,
         const fedmq_snapshot_t *model, fedmq_error_t *err)
{
    SIM_CHECK(get_broker_index(self) == SIM_ROOT, "a leaf saved a model");
    if (simulate_disk_latency()) {
        sim_trace("saves round %" PRIu64, model->round);
        check_saved_model(model);
        fedmq_params_release(&disk.model.params);
        disk.model = *model;
        fedmq_params_retain(model->params);
    }
    simulate_disk_latency();
    return true;
}

SIM_FAKE(bool, fedmq_store_load_model, fedmq_store_t *self, const char *job, const char *name,
         fedmq_snapshot_t *model, fedmq_error_t *err)
{
    if (!simulate_disk_latency() || !disk.model.params || strcmp(name, "model") != 0)
        return fedmq_fail(err, FEDMQ_NOT_FOUND, "there is no such model");
    *model = disk.model;
    fedmq_params_retain(model->params);
    err->code = FEDMQ_OK;
    return true;
}

SIM_FAKE(bool, fedmq_store_read_saved_round, fedmq_store_t *self, const char *job, const char *name,
         uint64_t *round)
{
    bool has_model = get_broker_index(self) == SIM_ROOT && disk.model.params;
    *round = has_model ? disk.model.round : 0;
    return has_model;
}

SIM_FAKE(fedmq_history_t *, fedmq_history_open, fedmq_store_t *store, const char *job,
         fedmq_error_t *err)
{
    return (fedmq_history_t *)store;
}

static bool is_recorded(const fedmq_history_t *history)
{
    return get_broker_index((const fedmq_store_t *)history) == SIM_ROOT &&
           !sim_get_current_process()->has_crashed;
}

SIM_FAKE(void, fedmq_history_close, fedmq_history_t **self_p)
{
    *self_p = nullptr;
}

/* Task names are unique within a round. */
SIM_FAKE(bool, fedmq_history_append, fedmq_history_t *self, const char *text, fedmq_error_t *err)
{
    if (!is_recorded(self))
        return true;
    json_t *object = json_loads(text, 0, nullptr);
    history_line_t line = {.round = json_integer_value(json_object_get(object, "round")),
                           .has_accepted =
                               json_integer_value(json_object_get(object, "accepted")) > 0};
    snprintf(line.task, sizeof line.task, "%s", json_string_value(json_object_get(object, "task")));
    SIM_CHECK(!sim_plan.is_private || json_object_size(json_object_get(object, "metrics")) == 0,
              "the history of a private task has metrics: %s", text);
    json_decref(object);
    for (size_t i = 0; i < disk.line_count; i++)
        SIM_CHECK(disk.lines[i].round != line.round || strcmp(disk.lines[i].task, line.task) != 0,
                  "%s ended twice in round %" PRIu64, line.task, line.round);
    SIM_CHECK(disk.line_count < MAX_LINES, "no progress: the history reached MAX_LINES");
    disk.lines[disk.line_count++] = line;
    return true;
}

SIM_FAKE(bool, fedmq_history_rewind_task, fedmq_history_t *self, uint64_t round, const char *task,
         const char *model, fedmq_error_t *err)
{
    for (size_t end = disk.line_count; end > 0 && disk.lines[end - 1].round == round; end--)
        if (is_recorded(self) && strcmp(disk.lines[end - 1].task, task) == 0)
            disk.line_count = end - 1;
    return true;
}

SIM_FAKE(bool, fedmq_history_rewind, fedmq_history_t *self, uint64_t round, fedmq_error_t *err)
{
    while (is_recorded(self) && disk.line_count > 0 &&
           disk.lines[disk.line_count - 1].round > round)
        disk.line_count--;
    return true;
}
