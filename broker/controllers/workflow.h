/* A built-in workflow. Each file in workflows/ defines one, as fedmq_workflow_FILE. */
#pragma once

#include "broker/controllers/run.h"

struct fedmq_workflow {
    fedmq_descriptor_t descriptor;
    fedmq_option_value_t options[FEDMQ_MAX_OWN_KEYS]; /* the defaults of the settings' `options` */
    const char *const *shared_keys; /* the keys of fedmq_settings_schema that apply */
    /* Optional: sets the defaults that depend on other settings, and validates the result. */
    bool (*validate)(fedmq_settings_t *settings, const char **invalid_key, fedmq_error_t *err);
    /* On a thread of its own. nullptr if the job has no controller. */
    bool (*run)(fedmq_job_run_t *run, fedmq_error_t *err);
};

/* Initializes a key that sets options[index] of the settings. */
#define FEDMQ_WORKFLOW_KEY(key, index, type)                                                       \
    .name = (key), .offset = offsetof(fedmq_settings_t, options[index]), .kind = FEDMQ_KIND_##type

#define FEDMQ_SHARED_KEYS(...) ((const char *const[]){__VA_ARGS__, nullptr})
#define FEDMQ_TASK_KEYS "model", "round_timeout", "max_weight"
#define FEDMQ_TRAINING_KEYS FEDMQ_TASK_KEYS, "rounds", "checkpoint_every", "compression", "buffers"
#define FEDMQ_SYNCHRONOUS_KEYS                                                                     \
    FEDMQ_TRAINING_KEYS, "sites_per_round", "quorum", "seed", "reproducible"
#define FEDMQ_AVERAGING_KEYS                                                                       \
    FEDMQ_SYNCHRONOUS_KEYS, "trainable", "evaluate_every", "maximize", "minimize", "patience",     \
        "min_delta"

/* The rounds of federated averaging, for the workflows that are variants of it. */
bool fedmq_fedavg_run(fedmq_job_run_t *run, fedmq_error_t *err);
