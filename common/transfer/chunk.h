/* A sealed chunk of a payload: a header in clear, the encrypted bytes, and a tag over both.
 *
 *   0xC1, three zeros | stream: u32 | offset: u64 | ciphertext | tag          (little-endian)
 *
 * msgpack never uses 0xC1, so chunks can share the control channel with messages. Any thread. */
#pragma once

#include "common/payload/stream.h"

enum {
    FEDMQ_SECRET_BYTES = 32,
    FEDMQ_TILE_BYTES = 64 << 10, /* every chunk but a payload's last is a multiple of this */
    FEDMQ_MAX_CHUNK_BYTES = 1 << 20,
    FEDMQ_CHUNK_HEADER_BYTES = 16,
    FEDMQ_MAX_SEAL_BYTES = FEDMQ_CHUNK_HEADER_BYTES + 32,
    FEDMQ_MAX_FRAME_BYTES = FEDMQ_MAX_CHUNK_BYTES + FEDMQ_MAX_SEAL_BYTES,
};

typedef struct fedmq_cipher fedmq_cipher_t;

/* The supported ciphers, fastest first, then nullptr. $FEDMQ_CIPHER excludes the faster ones. */
const fedmq_cipher_t *fedmq_get_cipher(size_t index);

/* nullptr if the cipher is not supported. */
const fedmq_cipher_t *fedmq_find_cipher(const char *name);
const char *fedmq_cipher_get_name(const fedmq_cipher_t *self);

typedef struct {
    const fedmq_cipher_t *cipher;
    uint8_t key[FEDMQ_SECRET_BYTES];
    uint64_t serial; /* the nonce: how many chunks this key has sealed before */
    uint32_t stream;
    uint64_t offset;
    size_t bytes;
} fedmq_chunk_t;

size_t fedmq_chunk_get_frame_bytes(const fedmq_chunk_t *self);
void fedmq_chunk_seal(const fedmq_chunk_t *self, const uint8_t *plaintext, uint8_t *frame);

/* Reads the chunk's range of `source`, and seals that into `frame`. */
[[nodiscard]] bool fedmq_chunk_seal_from(const fedmq_chunk_t *self, fedmq_payload_stream_t *source,
                                         uint8_t *frame, fedmq_error_t *err);

/* `plaintext` may be the ciphertext in `frame`. After a failure its contents are undefined. */
[[nodiscard]] bool fedmq_chunk_open(const fedmq_chunk_t *self, const uint8_t *frame,
                                    uint8_t *plaintext);

/* Opens `frame` into `stream->memory`, or else in place. Returns the plaintext or nullptr. */
const uint8_t *fedmq_chunk_open_into(const fedmq_chunk_t *self, uint8_t *frame,
                                     const fedmq_payload_stream_t *stream);

bool fedmq_is_chunk(const uint8_t *frame, size_t frame_bytes);

/* Sets `stream`, `offset` and `bytes` from an unauthenticated frame. `cipher` must be set. */
bool fedmq_chunk_read_header(fedmq_chunk_t *self, const uint8_t *frame, size_t frame_bytes);
