/* A site, on the public worker API. In the fault phase it may be slow, fail, send NaN or leave. */
#include "tests/simulation/oracle.h"

#include <inttypes.h>
#include <math.h>

/* A built-in workflow fails without a quorum, so its sites have no faults but crashes. */
static bool is_site_fault_due(void)
{
    return !sim_plan.builtin && !sim_is_fault_free_phase() && sim_random_one_in(30);
}

static void process_task(size_t site, fedmq_task_t *task)
{
    if (sim_plan.threshold) {
        sim_secure_send_update(site, task, is_site_fault_due());
        return;
    }
    sim_update_t *update =
        sim_oracle_create_update(site, task, sim_plan.is_lossless || sim_random_one_in(4));
    sim_trace("trains update %zu for %s in round %" PRIu64, update->number, task->name,
              task->round);
    sim_sleep(sim_random_log_uniform(is_site_fault_due() ? 2 * SIM_SECONDS : 20 * SIM_MS));
    fedmq_error_t err;
    if (is_site_fault_due()) {
        fedmq_task_fail(task, "injected site failure", &err);
        return;
    }
    if (is_site_fault_due()) {
        update->has_nan = true;
        ((float *)fedmq_params_data(task->params))[sim_random_range(0, sim_plan.value_count - 1)] =
            NAN;
    }
    fedmq_reply_t reply = {.params = task->params,
                           .is_diff = update->is_diff,
                           .weight = update->weight,
                           .metrics =
                               &(fedmq_metric_t){sim_site_names[site], (double)update->number},
                           .metric_count = 1};
    if (!fedmq_task_reply(task, &reply, &err) && err.code == FEDMQ_REFUSED) {
        sim_trace("update %zu is rejected: %s", update->number, err.text);
        sim_count_event(SIM_REJECTION);
        update->has_rejection_ack = true;
    }
}

bool sim_site_run(size_t site)
{
    fedmq_error_t err;
    fedmq_worker_t *worker = sim_create_worker(site, &err);
    bool is_leaving = false;
    for (fedmq_task_t *task; worker && !is_leaving && (task = fedmq_worker_next(worker, &err));) {
        is_leaving = is_site_fault_due();
        if (!is_leaving || sim_random_one_in(2))
            process_task(site, task);
    }
    bool has_seen_end = !is_leaving && !sim_get_current_process()->has_crashed;
    if (has_seen_end) {
        SIM_CHECK(worker && err.code == FEDMQ_OK, "the worker failed: %s", err.text);
        sim_disk_check_finished();
    }
    fedmq_worker_destroy(&worker);
    return has_seen_end;
}
