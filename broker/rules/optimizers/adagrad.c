/* FedAdagrad (Reddi et al. 2021). */
#include "broker/rules/optimizer.h"

FEDMQ_VECTORISED static void compute_step(const double *hyperparameters, size_t count,
                                          double *restrict delta, double *restrict v,
                                          double *restrict)
{
    double rate = hyperparameters[0], tau = hyperparameters[1];
    for (size_t i = 0; i < count; i++) {
        v[i] += delta[i] * delta[i];
        delta[i] = rate * delta[i] / (sqrt(v[i]) + tau);
    }
}

const fedmq_optimizer_t fedmq_optimizer_adagrad = {
    .name = "adagrad",
    .hyperparameters = {{FEDMQ_LEARNING_RATE(NAN)}, {FEDMQ_TAU}},
    .moment_count = 1,
    .step = compute_step,
};
