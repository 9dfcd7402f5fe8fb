/* FedYogi (Reddi et al. 2021): v moves toward Δ² by an amount that does not depend on v. */
#include "broker/rules/optimizer.h"

FEDMQ_VECTORISED static void compute_step(const double *hyperparameters, size_t count,
                                          double *restrict delta, double *restrict m,
                                          double *restrict v)
{
    double rate = hyperparameters[0], beta1 = hyperparameters[1], beta2 = hyperparameters[2],
           tau = hyperparameters[3];
    for (size_t i = 0; i < count; i++) {
        double square = delta[i] * delta[i];
        double sign = v[i] == square ? 0 : copysign(1, v[i] - square);
        m[i] = beta1 * m[i] + (1 - beta1) * delta[i];
        v[i] -= (1 - beta2) * square * sign;
        delta[i] = rate * m[i] / (sqrt(v[i]) + tau);
    }
}

const fedmq_optimizer_t fedmq_optimizer_yogi = {
    .name = "yogi",
    .hyperparameters = {{FEDMQ_LEARNING_RATE(NAN)},
                        {FEDMQ_DECAY("beta1", 0.9)},
                        {FEDMQ_DECAY("beta2", 0.99)},
                        {FEDMQ_TAU}},
    .moment_count = 2,
    .step = compute_step,
};
