/* Cyclic training: in each round the model visits the sites in turn, and nothing is averaged. */
#include "broker/controllers/workflow.h"

static bool run_cyclic(fedmq_job_run_t *run, fedmq_error_t *err)
{
    const fedmq_settings_t *settings = run->settings;
    FEDMQ_AUTO(fedmq_model_release)
    fedmq_model_t *model = fedmq_load_model(run->controller, nullptr, err);
    bool ok = model != nullptr;
    while (ok && fedmq_model_round(model) < settings->rounds) {
        auto request = fedmq_run_make_request(run, "train", model, fedmq_model_round(model) + 1);
        request.assignment_timeout_ms = settings->turn_timeout_ms;
        request.result_timeout_ms = settings->turn_timeout_ms;
        ok = fedmq_run_train_round(run, fedmq_relay_model, request, &model, err) &&
             fedmq_run_save_checkpoint(run, model, err);
    }
    return ok;
}

const fedmq_workflow_t fedmq_workflow_cyclic = {
    .descriptor = {"cyclic", .features = FEDMQ_FEATURE_CYCLIC},
    .shared_keys =
        FEDMQ_SHARED_KEYS(FEDMQ_SYNCHRONOUS_KEYS, "allow_empty_model", "order", "turn_timeout"),
    .run = run_cyclic,
};
