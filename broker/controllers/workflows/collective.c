/* The sites call collective operations, which the broker serves without a controller. */
#include "broker/controllers/workflow.h"

const fedmq_workflow_t fedmq_workflow_collective = {
    .descriptor = {"collective", .features = FEDMQ_FEATURE_COLLECTIVE},
    .shared_keys = FEDMQ_SHARED_KEYS("start_timeout", "max_call_interval", "progress_timeout"),
};
