/* Replaces XGBoost's tracker: assigns ranks to workers, which then connect to each other. */
#pragma once

#include "common/error.h"

constexpr size_t FEDMQ_MAX_TRACKED_WORKERS = 4096;

typedef struct {
    size_t worker_count;
    bool sorts_by_task;
    /* For all workers to start, to restart after an error, and to shut down after the first. */
    uint64_t timeout_ms;
    bool (*is_interrupted)(void *unused);
} fedmq_tracker_settings_t;

/* Serves until all workers of a ring have shut down. Their print requests go to stdout. */
bool fedmq_tracker_run(int listener, const fedmq_tracker_settings_t *settings, fedmq_error_t *err);
