/* The masks of secure aggregation: seeds from key exchange, and their keystreams. Thread-safe. */
#pragma once

#include "common/secure/fixed512.h"

enum {
    FEDMQ_SEED_BYTES = 32,
    FEDMQ_MASK_TILE_WORDS = 2048, /* each has its own nonce, and stays in the first-level cache */
};

typedef struct {
    uint8_t public_key[FEDMQ_SEED_BYTES], secret_key[FEDMQ_SEED_BYTES];
} fedmq_key_pair_t;

/* The session keys of two sites. `is_first` is true at the site with the lower public key. */
typedef struct {
    uint8_t to_peer[FEDMQ_SEED_BYTES], from_peer[FEDMQ_SEED_BYTES];
    bool is_first;
} fedmq_shared_keys_t;

/* False if `peer_key` equals the own public key, or is a low-order point. */
bool fedmq_derive_shared_keys(fedmq_shared_keys_t *self, const fedmq_key_pair_t *own,
                              const uint8_t *peer_key);

/* Zero-initialize, except for `is_aegis`. */
typedef struct {
    bool is_aegis; /* AEGIS-256 instead of ChaCha20 */
    struct fedmq_mask *items;
    size_t count, capacity;
} fedmq_masks_t;

bool fedmq_masks_have_aegis(void);

void fedmq_masks_add(fedmq_masks_t *self, const uint8_t *seed, bool is_subtracted);

/* Adds the pairwise mask of `own` for `peer_key`, which the peer's mask cancels. */
bool fedmq_masks_add_pair(fedmq_masks_t *self, const fedmq_key_pair_t *own,
                          const uint8_t *peer_key);

/* Wipes the seeds. */
void fedmq_masks_clear(fedmq_masks_t *self);

/* Applies all masks, modulo 2^32, to the words from `first_word`, which is tile-aligned. */
void fedmq_masks_apply(const fedmq_masks_t *self, size_t first_word, uint32_t *words, size_t count);
void fedmq_masks_apply_fixed512(const fedmq_masks_t *self, fedmq_fixed512_t *totals, size_t count);
