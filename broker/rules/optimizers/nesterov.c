/* SGD with Nesterov momentum: the outer optimizer of DiLoCo (Douillard et al. 2023). */
#include "broker/rules/optimizer.h"

FEDMQ_VECTORISED static void compute_step(const double *hyperparameters, size_t count,
                                          double *restrict delta, double *restrict u,
                                          double *restrict)
{
    double rate = hyperparameters[0], beta = hyperparameters[1];
    for (size_t i = 0; i < count; i++) {
        u[i] = beta * u[i] + delta[i];
        delta[i] = rate * (delta[i] + beta * u[i]);
    }
}

const fedmq_optimizer_t fedmq_optimizer_nesterov = {
    .name = "nesterov",
    .hyperparameters = {{FEDMQ_LEARNING_RATE(0.7)}, {FEDMQ_DECAY("beta", 0.9)}},
    .moment_count = 1,
    .step = compute_step,
};
