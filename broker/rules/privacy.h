/* Rényi differential privacy of the Gaussian mechanism (Mironov 2017). At order α a release costs
 * α·ρ, and costs add up, so ρ alone describes a job's total spend. No amplification is
 * claimed: a round's sample of sites is public. */
#pragma once

#include <stddef.h>

double fedmq_compute_rho(double noise_multiplier);
double fedmq_compute_epsilon(double rho, double delta);

/* Adds independent Gaussian noise to each value. On any thread. */
void fedmq_noise_add(double *values, size_t count, double deviation);
