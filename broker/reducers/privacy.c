#include "broker/reducers/privacy.h"

#include "broker/core/reducer.h"
#include "broker/rules/privacy.h"
#include "broker/rules/structure.h"

extern const fedmq_reducer_t fedmq_reducer_privacy;

typedef struct {
    fedmq_broker_task_t *task;
    const fedmq_task_info_t *info;
    double pending_rho; /* the task's cost, until the job is charged */
} private_task_t;

static double get_pending_rho(const fedmq_broker_task_t *task)
{
    const private_task_t *self = fedmq_task_get_reducer_state(task, &fedmq_reducer_privacy);
    return self ? self->pending_rho : 0;
}

/* The job's spend, with the cost of its open tasks. */
static double get_committed_rho(const fedmq_job_t *job)
{
    double rho = fedmq_job_get_info(job)->record.privacy.rho;
    for (fedmq_broker_task_t *task = nullptr; (task = fedmq_job_get_next_task(job, task));)
        rho += get_pending_rho(task);
    return rho;
}

static bool check_budget(const fedmq_privacy_t *privacy, double rho, fedmq_error_t *err)
{
    double epsilon = fedmq_compute_epsilon(rho, privacy->delta);
    return privacy->max_epsilon == 0 || epsilon <= privacy->max_epsilon ||
           fedmq_fail(err, FEDMQ_BUDGET_SPENT,
                      "the privacy budget is spent: another round would bring epsilon to %.4g, "
                      "above max_epsilon %g",
                      epsilon, privacy->max_epsilon);
}

bool fedmq_privacy_is_overdrawn(const fedmq_job_t *job)
{
    double rho = get_committed_rho(job);
    for (fedmq_broker_task_t *task = nullptr; (task = fedmq_job_get_next_task(job, task));)
        if (get_pending_rho(task) > 0 &&
            !check_budget(&fedmq_task_get_info(task)->rules.privacy, rho, &(fedmq_error_t){}))
            return true;
    return false;
}

json_t *fedmq_privacy_describe_spend(const fedmq_job_t *job)
{
    auto spend = fedmq_job_get_info(job)->record.privacy;
    double epsilon = spend.rho > 0 ? fedmq_compute_epsilon(spend.rho, spend.delta) : 0;
    return spend.rho > 0 ? json_pack("{sf sf}", "epsilon", epsilon, "delta", spend.delta) : nullptr;
}

static void *create_state(fedmq_broker_task_t *task, fedmq_task_info_t *info, fedmq_error_t *err)
{
    double rho = fedmq_compute_rho(info->rules.privacy.noise_multiplier);
    if (!check_budget(&info->rules.privacy, get_committed_rho(info->job) + rho, err))
        return nullptr;
    info->is_private = true;
    return FEDMQ_NEW(private_task_t, task, info, rho);
}

static void on_spend_saved(fedmq_async_work_t *work, const fedmq_error_t *failure)
{
    if (work->task)
        fedmq_task_complete_step(work->task, nullptr, failure);
}

static void charge_budget(private_task_t *self)
{
    fedmq_job_t *job = self->info->job;
    double rho = fedmq_job_get_info(job)->record.privacy.rho + self->pending_rho;
    double delta = self->info->rules.privacy.delta;
    self->pending_rho = 0;
    fedmq_task_bind_work(self->task, fedmq_job_save_privacy_spend(job, rho, delta, on_spend_saved));
}

typedef struct {
    fedmq_async_work_t work;
    fedmq_ties_t ties;
} tie_restoration_t;

static bool restore_ties(fedmq_async_work_t *work, fedmq_error_t *)
{
    fedmq_ties_restore(&((tie_restoration_t *)work)->ties, work->model.params);
    return true;
}

static void on_ties_restored(fedmq_async_work_t *work, const fedmq_error_t *)
{
    free(((tie_restoration_t *)work)->ties.items);
    if (work->task)
        charge_budget(fedmq_task_get_reducer_state(work->task, &fedmq_reducer_privacy));
}

static void compute_result(void *state)
{
    private_task_t *self = state;
    fedmq_ties_t ties = fedmq_ties_find(&self->info->rules, self->info->spec.input.model.params);
    if (ties.count == 0) {
        free(ties.items);
        charge_budget(self);
        return;
    }
    tie_restoration_t *restoration =
        fedmq_async_work_new(sizeof *restoration, restore_ties, on_ties_restored);
    restoration->ties = ties;
    restoration->work.model = fedmq_snapshot_share(&self->info->result.model);
    fedmq_task_bind_work(self->task, &restoration->work);
    fedmq_async_work_submit(&restoration->work, self->info->host);
}

const fedmq_reducer_t fedmq_reducer_privacy = {
    .order = 4,
    .required_features = FEDMQ_FEATURE_PRIVACY,
    .create_state = create_state,
    .compute_result = compute_result,
    .destroy_state = free,
};
