/* A server optimizer. Each file in optimizers/ defines one, as fedmq_optimizer_FILE. */
#pragma once

#include "common/reduce/vectorised.h"

#include <math.h>
#include <stddef.h>

enum { FEDMQ_MAX_HYPERPARAMETERS = 4, FEDMQ_MAX_MOMENTS = 2 };

/* A numeric option. */
typedef struct {
    const char *name;
    double default_value; /* NAN if the job must give it */
    double min, max;
} fedmq_hyperparameter_t;

typedef struct {
    const char *name;
    fedmq_hyperparameter_t hyperparameters[FEDMQ_MAX_HYPERPARAMETERS];
    size_t moment_count; /* state values per parameter, initially 0 */
    /* Replaces each Δ with its step, and updates the moments. */
    void (*step)(const double *hyperparameters, size_t count, double *restrict delta,
                 double *restrict first, double *restrict second);
} fedmq_optimizer_t;

#define FEDMQ_LEARNING_RATE(default_value) "learning_rate", default_value, 1e-30, 1e30
#define FEDMQ_DECAY(name, default_value) name, default_value, 0, 1
#define FEDMQ_TAU "tau", 1e-3, 1e-30, 1e30
