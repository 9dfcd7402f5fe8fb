#include "broker/rules/privacy.h"

#include <math.h>
#include <sodium.h>

double fedmq_compute_rho(double noise_multiplier)
{
    return 1 / (2 * noise_multiplier * noise_multiplier);
}

/* Balle et al. 2020, theorem 21. */
static double compute_epsilon_at_order(double order, double rho, double delta)
{
    return order * rho + log1p(-1 / order) - log(delta * order) / (order - 1);
}

/* Every order gives a bound. With the customary orders, ε equals that of other accountants. */
double fedmq_compute_epsilon(double rho, double delta)
{
    double epsilon = INFINITY;
    for (int tenths = 11; tenths < 110; tenths++)
        epsilon = fmin(epsilon, compute_epsilon_at_order(tenths / 10.0, rho, delta));
    for (int order = 11; order < 64; order++)
        epsilon = fmin(epsilon, compute_epsilon_at_order(order, rho, delta));
    for (int order = 128; order <= 1024; order *= 2)
        epsilon = fmin(epsilon, compute_epsilon_at_order(order, rho, delta));
    return fmax(epsilon, 0);
}

/* Enough, nearly always, for a block of values. */
enum { POINT_COUNT = 352 };

/* From −1 to 1, symmetrically, and never 0. */
static double convert_to_uniform(int64_t bits)
{
    return (double)(bits >> 10 | 1) * 0x1p-53;
}

/* Marsaglia's polar method, on bits from libsodium. */
void fedmq_noise_add(double *values, size_t count, double deviation)
{
    uint8_t seed[randombytes_SEEDBYTES];
    int64_t points[POINT_COUNT][2];
    for (size_t index = 0; index < count;) {
        /* Expanding a seed is several times faster than reading every bit from the kernel. */
        randombytes_buf(seed, sizeof seed);
        randombytes_buf_deterministic(points, sizeof points, seed);
        for (size_t i = 0; i < POINT_COUNT && index < count; i++) {
            double x = convert_to_uniform(points[i][0]), y = convert_to_uniform(points[i][1]),
                   squared_radius = x * x + y * y;
            if (squared_radius >= 1)
                continue;
            double scale = deviation * sqrt(-2 * log(squared_radius) / squared_radius);
            values[index++] += x * scale;
            if (index < count)
                values[index++] += y * scale;
        }
    }
    sodium_memzero(seed, sizeof seed);
    sodium_memzero(points, sizeof points);
}
