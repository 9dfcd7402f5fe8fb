/* A worker's internals, shared by its task API and its collective API. */
#pragma once

#include "worker/adapter.h"
#include "worker/compressor.h"
#include "worker/sent_log.h"

struct fedmq_worker {
    fedmq_task_t task;          /* first, for casts from fedmq_task_t */
    fedmq_task_header_t header; /* a copy for `task`, since `protocol` frees its own */
    fedmq_name_t job;
    bool is_task_open;
    bool was_unchanged; /* the latest accepted update with values changed no value */
    fedmq_sent_log_t sent_log;
    fedmq_adapter_t adapter;
    fedmq_compressor_t compressor;
    fedmq_site_protocol_t protocol;
};
