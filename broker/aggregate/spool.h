/* An unlinked file for updates that exceed the memory budget. Each tile is encrypted under a key
 * that exists only in this process, so no site's values reach the disk in plaintext. */
#pragma once

#include "common/transfer/chunk.h"

typedef struct {
    const char *directory;
    int file; /* -1 until the first write; its owner closes it */
    uint64_t reserved_bytes;
} fedmq_spool_t;

/* One update's range of a spool. Any thread may write or read it. */
typedef struct {
    fedmq_spool_t *spool;
    uint64_t start, bytes;
    uint8_t key[FEDMQ_SECRET_BYTES];
} fedmq_region_t;

enum { FEDMQ_SPOOL_RECORD_BYTES = FEDMQ_TILE_BYTES + FEDMQ_MAX_SEAL_BYTES };

/* Does no I/O, unlike the functions below. */
fedmq_region_t fedmq_spool_reserve(fedmq_spool_t *self, size_t value_bytes);

/* Whole tiles, or up to the update's end. Each tile is written once. */
bool fedmq_region_write(const fedmq_region_t *self, size_t offset, const uint8_t *values,
                        size_t bytes, fedmq_error_t *err);

/* One tile, decrypted in `record`, which has FEDMQ_SPOOL_RECORD_BYTES. nullptr on failure. */
const uint8_t *fedmq_region_read(const fedmq_region_t *self, size_t offset, size_t bytes,
                                 uint8_t *record, fedmq_error_t *err);

/* Frees the region's disk blocks. */
void fedmq_region_discard(const fedmq_region_t *self);
