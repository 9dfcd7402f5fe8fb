/* The documented limits. docs/limits.md lists each with the behaviour beyond it. */
#pragma once

#include <stdint.h>

enum {
    FEDMQ_MAX_NAME_BYTES = 63,
    FEDMQ_MAX_MESSAGE_BYTES = 16 << 20,
    FEDMQ_MAX_MESSAGE_VALUES = 3000000,
    FEDMQ_MAX_LAYOUT_BYTES = 12 << 20, /* names, types and shapes, as a message carries them */
    FEDMQ_MAX_JSON_BYTES = 1 << 20,    /* a config, a job's settings, a model's metadata */
    FEDMQ_MAX_NESTING = 16,
    FEDMQ_MAX_TENSORS = 250000,
    FEDMQ_MAX_TENSOR_NAME_BYTES = 4096,
    FEDMQ_MAX_RANK = 32,
    FEDMQ_MAX_METRICS = 1024,
    FEDMQ_MAX_METRIC_NAME_BYTES = 255,
    FEDMQ_MAX_SITES = 50000,
    FEDMQ_MAX_JOBS = 1000,
    FEDMQ_MAX_OPEN_TASKS = 100000,
    FEDMQ_MAX_LABEL_BYTES = 255, /* of a collective call */
};

constexpr uint64_t FEDMQ_MAX_MODEL_BYTES = UINT64_C(1) << 40;
constexpr uint64_t FEDMQ_MAX_COLLECTIVE_BYTES = UINT64_C(1) << 32; /* of one result */
constexpr double FEDMQ_MAX_WEIGHT = 0x1p53;
