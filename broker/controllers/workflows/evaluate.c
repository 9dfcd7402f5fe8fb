/* Evaluation of each model at each site, one model per round. The job's history is the result. */
#include "broker/controllers/workflow.h"

static bool evaluate_model(fedmq_job_run_t *run, const char *name, uint64_t round,
                           fedmq_error_t *err)
{
    FEDMQ_AUTO(fedmq_model_release)
    fedmq_model_t *model = fedmq_load_named_model(run->controller, name, err);
    if (!model)
        return false;
    fedmq_request_t request = fedmq_run_make_request(run, "evaluate", model, round);
    request.metrics_only = true;
    FEDMQ_AUTO(fedmq_outcome_destroy)
    fedmq_outcome_t *outcome = fedmq_run_execute_task(run, fedmq_broadcast_model, request, 0, err);
    return outcome != nullptr;
}

static bool run_evaluation(fedmq_job_run_t *run, fedmq_error_t *err)
{
    uint64_t round = 0;
    const char *name;
    json_t *path;
    json_object_foreach (run->settings->models, name, path)
        if (!evaluate_model(run, name, ++round, err))
            return fedmq_wrap(err, "evaluating %s", name);
    return true;
}

const fedmq_workflow_t fedmq_workflow_evaluate = {
    .descriptor = {"evaluate", .features = FEDMQ_FEATURE_METRICS_ONLY},
    .shared_keys = FEDMQ_SHARED_KEYS(FEDMQ_TASK_KEYS, "models", "quorum", "secure_aggregation"),
    .run = run_evaluation,
};
