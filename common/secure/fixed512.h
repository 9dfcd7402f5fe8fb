/* Fixed-point numbers wide enough to sum weights and metrics without agreeing on a scale: 512 bits
 * of two's complement, little-endian, half of them after the point. sodium_add sums them. */
#pragma once

#include "common/error.h"

/* A term stays below this, which leaves 16 bits for the sum over the sites. */
#define FEDMQ_FIXED512_LIMIT 0x1p239

typedef struct {
    uint8_t bytes[64];
} fedmq_fixed512_t;

/* Truncates bits below 2^-256. */
fedmq_fixed512_t fedmq_fixed512_from_double(double value);
double fedmq_fixed512_to_double(fedmq_fixed512_t self);
