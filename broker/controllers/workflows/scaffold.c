/* SCAFFOLD: federated averaging with control variates among the model's tensors. */
#include "broker/controllers/workflow.h"

const fedmq_workflow_t fedmq_workflow_scaffold = {
    .descriptor = {"scaffold", .features = FEDMQ_FEATURE_AGGREGATION | FEDMQ_FEATURE_SCAFFOLD},
    .shared_keys = FEDMQ_SHARED_KEYS(FEDMQ_AVERAGING_KEYS, "learning_rate"),
    .run = fedmq_fedavg_run,
};
