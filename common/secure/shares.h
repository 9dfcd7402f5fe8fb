/* Shamir's secret sharing of seeds, with libgfshare. Thread-safe. */
#pragma once

#include "common/secure/masks.h"

/* GF(256) has no more points. */
enum { FEDMQ_MAX_SHARES = 255 };

typedef struct {
    uint8_t bytes[FEDMQ_SEED_BYTES];
} fedmq_share_t;

/* shares[i] is the share at the point i + 1. Any `threshold` shares recover `secret`. */
void fedmq_secret_split(const uint8_t *secret, size_t threshold, fedmq_share_t *shares,
                        size_t count);

/* `points` are distinct and nonzero. Too few shares, or a wrong share, give a wrong secret. */
void fedmq_secret_combine(uint8_t *secret, const uint8_t *points, const fedmq_share_t *shares,
                          size_t count);
