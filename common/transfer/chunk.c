#include "common/transfer/chunk.h"

#include "common/alloc.h"

#include <endian.h>
#include <pthread.h>
#include <sodium.h>
#include <string.h>

enum { MAGIC = 0xC1, MAX_NONCE_BYTES = 24 };

typedef struct {
    uint32_t magic;
    uint32_t stream;
    uint64_t offset;
} header_t;

struct fedmq_cipher {
    const char *name;
    bool needs_aes;
    size_t tag_bytes;
    typeof(crypto_aead_xchacha20poly1305_ietf_encrypt) *seal;
    typeof(crypto_aead_xchacha20poly1305_ietf_decrypt) *open;
};

static const fedmq_cipher_t ciphers[] = {
#ifdef crypto_aead_aegis128l_KEYBYTES
    {"aegis128l", true, crypto_aead_aegis128l_ABYTES, crypto_aead_aegis128l_encrypt,
     crypto_aead_aegis128l_decrypt},
#endif
    {"aes256gcm", true, crypto_aead_aes256gcm_ABYTES, crypto_aead_aes256gcm_encrypt,
     crypto_aead_aes256gcm_decrypt},
    {"xchacha20poly1305", false, crypto_aead_xchacha20poly1305_ietf_ABYTES,
     crypto_aead_xchacha20poly1305_ietf_encrypt, crypto_aead_xchacha20poly1305_ietf_decrypt},
};

static size_t first_supported_index;

static void find_first_supported(void)
{
    if (sodium_init() < 0)
        abort();
    const char *requested = getenv("FEDMQ_CIPHER");
    for (size_t i = 0; requested && i < FEDMQ_COUNT(ciphers); i++)
        if (strcmp(ciphers[i].name, requested) == 0)
            first_supported_index = i;
    while (ciphers[first_supported_index].needs_aes && !crypto_aead_aes256gcm_is_available())
        first_supported_index++;
}

const fedmq_cipher_t *fedmq_get_cipher(size_t index)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_first_supported);
    return first_supported_index + index < FEDMQ_COUNT(ciphers)
               ? &ciphers[first_supported_index + index]
               : nullptr;
}

const fedmq_cipher_t *fedmq_find_cipher(const char *name)
{
    const fedmq_cipher_t *cipher;
    for (size_t index = 0; (cipher = fedmq_get_cipher(index)); index++)
        if (strcmp(cipher->name, name) == 0)
            break;
    return cipher;
}

const char *fedmq_cipher_get_name(const fedmq_cipher_t *self)
{
    return self->name;
}

size_t fedmq_chunk_get_frame_bytes(const fedmq_chunk_t *self)
{
    return sizeof(header_t) + self->bytes + self->cipher->tag_bytes;
}

static header_t make_header(const fedmq_chunk_t *self)
{
    return (header_t){htole32(MAGIC), htole32(self->stream), htole64(self->offset)};
}

void fedmq_chunk_seal(const fedmq_chunk_t *self, const uint8_t *plaintext, uint8_t *frame)
{
    header_t header = make_header(self);
    uint64_t nonce[MAX_NONCE_BYTES / sizeof(uint64_t)] = {htole64(self->serial)};
    memcpy(frame, &header, sizeof header);
    self->cipher->seal(frame + sizeof header, nullptr, plaintext, self->bytes, frame, sizeof header,
                       nullptr, (const uint8_t *)nonce, self->key);
}

bool fedmq_chunk_seal_from(const fedmq_chunk_t *self, fedmq_payload_stream_t *source,
                           uint8_t *frame, fedmq_error_t *err)
{
    const uint8_t *plaintext =
        source->memory ? source->memory + self->offset
                       : source->ops->read(source, (fedmq_range_t){self->offset, self->bytes},
                                           frame + sizeof(header_t), err);
    if (plaintext)
        fedmq_chunk_seal(self, plaintext, frame);
    return plaintext != nullptr;
}

bool fedmq_chunk_open(const fedmq_chunk_t *self, const uint8_t *frame, uint8_t *plaintext)
{
    header_t header = make_header(self);
    uint64_t nonce[MAX_NONCE_BYTES / sizeof(uint64_t)] = {htole64(self->serial)};
    return self->cipher->open(plaintext, nullptr, nullptr, frame + sizeof header,
                              self->bytes + self->cipher->tag_bytes, (const uint8_t *)&header,
                              sizeof header, (const uint8_t *)nonce, self->key) == 0;
}

const uint8_t *fedmq_chunk_open_into(const fedmq_chunk_t *self, uint8_t *frame,
                                     const fedmq_payload_stream_t *stream)
{
    uint8_t *plaintext = stream->memory ? stream->memory + self->offset : frame + sizeof(header_t);
    return fedmq_chunk_open(self, frame, plaintext) ? plaintext : nullptr;
}

bool fedmq_is_chunk(const uint8_t *frame, size_t frame_bytes)
{
    return frame_bytes > 0 && frame[0] == MAGIC;
}

bool fedmq_chunk_read_header(fedmq_chunk_t *self, const uint8_t *frame, size_t frame_bytes)
{
    header_t header;
    size_t seal_bytes = sizeof header + self->cipher->tag_bytes;
    if (frame_bytes <= seal_bytes || frame_bytes - seal_bytes > FEDMQ_MAX_CHUNK_BYTES)
        return false;
    memcpy(&header, frame, sizeof header);
    self->stream = le32toh(header.stream);
    self->offset = le64toh(header.offset);
    self->bytes = frame_bytes - seal_bytes;
    return le32toh(header.magic) == MAGIC;
}
