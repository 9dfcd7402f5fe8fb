/* A job's privacy budget. No model is released before the record on disk includes its cost. */
#pragma once

#include "broker/core/job.h"

#include <jansson.h>

/* True if the job's spend, with the cost of its open tasks, exceeds some task's max_epsilon. */
bool fedmq_privacy_is_overdrawn(const fedmq_job_t *job);

/* The spend as {"epsilon", "delta"}, or nullptr if it is 0. */
json_t *fedmq_privacy_describe_spend(const fedmq_job_t *job);
