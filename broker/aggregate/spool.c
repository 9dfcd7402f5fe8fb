#include "broker/aggregate/spool.h"

#include "common/alloc.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sodium.h>
#include <unistd.h>

/* Guards each spool's `file`, and the one file name under which all spools are created. */
static pthread_mutex_t file_lock = PTHREAD_MUTEX_INITIALIZER;

static bool open_file(fedmq_spool_t *self, fedmq_error_t *err)
{
    /* The name is fixed, so the next spool removes a file that a kill leaves before the unlink. */
    FEDMQ_AUTO_FREE char *path = fedmq_format("%s/.spool", self->directory);
    self->file = open(path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
    if (self->file < 0)
        return fedmq_fail_errno(err, "cannot make a spool file in %s", self->directory);
    unlink(path);
    return true;
}

static bool ensure_open(fedmq_spool_t *self, fedmq_error_t *err)
{
    pthread_mutex_lock(&file_lock);
    bool is_open = self->file >= 0 || open_file(self, err);
    pthread_mutex_unlock(&file_lock);
    return is_open;
}

fedmq_region_t fedmq_spool_reserve(fedmq_spool_t *self, size_t value_bytes)
{
    uint64_t tile_count = value_bytes / FEDMQ_TILE_BYTES + 1;
    fedmq_region_t region = {self, self->reserved_bytes,
                             .bytes = tile_count * FEDMQ_SPOOL_RECORD_BYTES};
    randombytes_buf(region.key, sizeof region.key);
    self->reserved_bytes += region.bytes;
    return region;
}

static fedmq_chunk_t get_tile(const fedmq_region_t *self, size_t offset, size_t bytes)
{
    fedmq_chunk_t tile = {.cipher = fedmq_get_cipher(0),
                          .serial = offset / FEDMQ_TILE_BYTES,
                          .offset = offset,
                          .bytes = FEDMQ_MIN(bytes, FEDMQ_TILE_BYTES)};
    memcpy(tile.key, self->key, sizeof tile.key);
    return tile;
}

static off_t get_position(const fedmq_region_t *self, size_t offset)
{
    return (off_t)(self->start + offset / FEDMQ_TILE_BYTES * FEDMQ_SPOOL_RECORD_BYTES);
}

bool fedmq_region_write(const fedmq_region_t *self, size_t offset, const uint8_t *values,
                        size_t bytes, fedmq_error_t *err)
{
    if (!ensure_open(self->spool, err))
        return false;
    uint8_t record[FEDMQ_SPOOL_RECORD_BYTES];
    for (size_t done = 0; done < bytes; done += FEDMQ_TILE_BYTES) {
        fedmq_chunk_t tile = get_tile(self, offset + done, bytes - done);
        fedmq_chunk_seal(&tile, values + done, record);
        size_t record_bytes = fedmq_chunk_get_frame_bytes(&tile);
        errno = ENOSPC; /* the cause of a short write */
        if (pwrite(self->spool->file, record, record_bytes, get_position(self, tile.offset)) !=
            (ssize_t)record_bytes)
            return fedmq_fail_errno(err, "cannot write to the spool");
    }
    return true;
}

const uint8_t *fedmq_region_read(const fedmq_region_t *self, size_t offset, size_t bytes,
                                 uint8_t *record, fedmq_error_t *err)
{
    fedmq_chunk_t tile = get_tile(self, offset, bytes);
    size_t record_bytes = fedmq_chunk_get_frame_bytes(&tile);
    uint8_t *values = record + FEDMQ_CHUNK_HEADER_BYTES;
    errno = EIO;
    if (pread(self->spool->file, record, record_bytes, get_position(self, offset)) ==
            (ssize_t)record_bytes &&
        fedmq_chunk_open(&tile, record, values))
        return values;
    fedmq_fail_errno(err, "cannot read the spool back as it was written");
    return nullptr;
}

void fedmq_region_discard(const fedmq_region_t *self)
{
    pthread_mutex_lock(&file_lock);
    int file = self->spool->file;
    pthread_mutex_unlock(&file_lock);
    if (file >= 0)
        fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)self->start,
                  (off_t)self->bytes);
}
