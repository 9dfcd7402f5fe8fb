#pragma once

#include <stdint.h>

/* The factor is odd and near 2^64 / golden ratio, so adjacent seeds share no round seed. */
static inline uint64_t fedmq_derive_round_seed(uint64_t seed, uint64_t round)
{
    return seed * UINT64_C(0x9E3779B97F4A7C15) + round;
}
