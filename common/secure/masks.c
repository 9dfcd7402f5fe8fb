#include "common/secure/masks.h"

#include "common/alloc.h"
#include "common/reduce/vectorised.h"
#include "common/transfer/chunk.h"

#include <assert.h>
#include <endian.h>
#include <sodium.h>
#include <string.h>

/* The nonces of the totals begin here, far past any tile's. */
constexpr uint64_t FIRST_TOTAL_NONCE = UINT64_C(1) << 63;

struct fedmq_mask {
    uint8_t seed[FEDMQ_SEED_BYTES];
    bool is_subtracted;
};

bool fedmq_derive_shared_keys(fedmq_shared_keys_t *self, const fedmq_key_pair_t *own,
                              const uint8_t *peer_key)
{
    int order = memcmp(own->public_key, peer_key, sizeof own->public_key);
    self->is_first = order < 0;
    return order != 0 &&
           (self->is_first ? crypto_kx_client_session_keys : crypto_kx_server_session_keys)(
               self->from_peer, self->to_peer, own->public_key, own->secret_key, peer_key) == 0;
}

bool fedmq_masks_have_aegis(void)
{
    return fedmq_find_cipher("aegis128l") != nullptr; /* libsodium has both or neither */
}

void fedmq_masks_add(fedmq_masks_t *self, const uint8_t *seed, bool is_subtracted)
{
    if (self->count == self->capacity) { /* realloc would not wipe the old seeds */
        fedmq_masks_t old = *self;
        self->capacity = 2 * old.capacity + 16;
        self->items = fedmq_alloc(self->capacity, sizeof *self->items);
        for (size_t i = 0; i < old.count; i++)
            self->items[i] = old.items[i];
        fedmq_masks_clear(&old);
    }
    memcpy(self->items[self->count].seed, seed, FEDMQ_SEED_BYTES);
    self->items[self->count++].is_subtracted = is_subtracted;
}

bool fedmq_masks_add_pair(fedmq_masks_t *self, const fedmq_key_pair_t *own, const uint8_t *peer_key)
{
    fedmq_shared_keys_t keys;
    bool is_derived = fedmq_derive_shared_keys(&keys, own, peer_key);
    if (is_derived)
        fedmq_masks_add(self, keys.is_first ? keys.to_peer : keys.from_peer, !keys.is_first);
    sodium_memzero(&keys, sizeof keys);
    return is_derived;
}

void fedmq_masks_clear(fedmq_masks_t *self)
{
    if (self->items)
        sodium_memzero(self->items, self->count * sizeof *self->items);
    free(self->items);
    *self = (fedmq_masks_t){};
}

/* AEGIS's stream is its encryption of zeros, without the tag. */
static void expand_seed(const fedmq_masks_t *self, const uint8_t *seed, uint64_t counter,
                        void *stream, size_t bytes)
{
    const uint64_t nonce[4] = {htole64(counter)};
#ifdef crypto_aead_aegis256_KEYBYTES
    static const uint8_t zeros[FEDMQ_MASK_TILE_WORDS * sizeof(uint32_t)];
    uint8_t tag[crypto_aead_aegis256_ABYTES];
    if (self->is_aegis) {
        crypto_aead_aegis256_encrypt_detached(stream, tag, nullptr, zeros, bytes, nullptr, 0,
                                              nullptr, (const uint8_t *)nonce, seed);
        return;
    }
#endif
    assert(!self->is_aegis);
    crypto_stream_chacha20_ietf(stream, bytes, (const uint8_t *)nonce, seed);
}

FEDMQ_VECTORISED
static void add_stream(uint32_t *restrict words, const uint32_t *restrict stream, size_t count,
                       bool is_subtracted)
{
    uint32_t negation_mask = is_subtracted ? UINT32_MAX : 0;
    for (size_t i = 0; i < count; i++)
        words[i] += (stream[i] ^ negation_mask) - negation_mask;
}

void fedmq_masks_apply(const fedmq_masks_t *self, size_t first_word, uint32_t *words, size_t count)
{
    assert(first_word % FEDMQ_MASK_TILE_WORDS == 0);
    alignas(64) uint32_t stream[FEDMQ_MASK_TILE_WORDS];
    for (size_t index = 0; index < count; index += FEDMQ_MASK_TILE_WORDS) {
        size_t length = FEDMQ_MIN(count - index, (size_t)FEDMQ_MASK_TILE_WORDS);
        for (size_t i = 0; i < self->count; i++) {
            expand_seed(self, self->items[i].seed, (first_word + index) / FEDMQ_MASK_TILE_WORDS,
                        stream, length * sizeof *stream);
            add_stream(words + index, stream, length, self->items[i].is_subtracted);
        }
    }
}

void fedmq_masks_apply_fixed512(const fedmq_masks_t *self, fedmq_fixed512_t *totals, size_t count)
{
    fedmq_fixed512_t stream;
    for (size_t index = 0; index < count; index++) {
        for (size_t i = 0; i < self->count; i++) {
            expand_seed(self, self->items[i].seed, FIRST_TOTAL_NONCE + index, stream.bytes,
                        sizeof stream);
            (self->items[i].is_subtracted ? sodium_sub : sodium_add)(totals[index].bytes,
                                                                     stream.bytes, sizeof stream);
        }
    }
    sodium_memzero(&stream, sizeof stream);
}
