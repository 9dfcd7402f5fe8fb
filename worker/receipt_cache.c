#include "worker/receipt_cache.h"

#include "common/alloc.h"
#include "common/file.h"
#include "common/text.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

/* nullptr without a kit file. The caller frees the result. */
static char *get_path(const char *kit_path)
{
    const char *path = fedmq_get_variable("FEDMQ_RECEIPTS");
    if (!kit_path)
        return nullptr;
    return path ? fedmq_strdup(path) : fedmq_format("%s.receipts", kit_path);
}

/* Budget receipts are evicted before roster receipts, and older ones first. */
static size_t find_eviction_index(const fedmq_receipt_cache_t *self)
{
    size_t index = 0;
    for (size_t i = 1; i < self->count; i++) {
        const fedmq_receipt_t *candidate = &self->items[i], *selected = &self->items[index];
        if (candidate->kind == selected->kind ? candidate->issued_s < selected->issued_s
                                              : selected->kind == FEDMQ_RECEIPT_ROSTER)
            index = i;
    }
    return index;
}

/* Returns the entry that now holds `receipt`, or nullptr if the stored receipt is at least as new.
 */
static const fedmq_receipt_t *insert_receipt(fedmq_receipt_cache_t *self,
                                             const fedmq_receipt_t *receipt)
{
    size_t index = 0;
    while (index < self->count &&
           memcmp(&self->items[index], receipt, offsetof(fedmq_receipt_t, sequence)) != 0)
        index++;
    if (index < self->count && self->items[index].sequence >= receipt->sequence)
        return nullptr;
    if (index == FEDMQ_MAX_RECEIPTS)
        index = find_eviction_index(self);
    self->count += index == self->count;
    self->items[index] = *receipt;
    return &self->items[index];
}

/* The lock lasts until the descriptor is closed. A file system without locks is used unlocked. */
static bool read_locked(int descriptor, int lock_type, fedmq_receipt_cache_t *stored)
{
    flock(descriptor, lock_type);
    ssize_t byte_count = read(descriptor, stored->items, sizeof stored->items);
    stored->count = byte_count > 0 ? (size_t)byte_count / sizeof *stored->items : 0;
    return byte_count >= 0;
}

/* A fork may have inherited the descriptor, so closing it alone might not release the lock. */
static void close_locked(int descriptor)
{
    flock(descriptor, LOCK_UN);
    close(descriptor);
}

void fedmq_receipt_cache_put_hello(fedmq_receipt_cache_t *self, const char *kit_path,
                                   fedmq_message_builder_t *hello)
{
    FEDMQ_AUTO_FREE char *path = get_path(kit_path);
    int descriptor = path && access(path, R_OK) == 0 ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    if (descriptor >= 0) {
        fedmq_receipt_cache_t stored = {};
        read_locked(descriptor, LOCK_SH, &stored);
        close_locked(descriptor);
        for (size_t i = 0; i < stored.count; i++)
            insert_receipt(self, &stored.items[i]);
    }
    fedmq_put_list(hello, "receipts");
    for (size_t i = 0; i < self->count; i++) {
        fedmq_put_map(hello, nullptr);
        fedmq_put_bytes(hello, "receipt", &self->items[i], sizeof *self->items);
        fedmq_put_end(hello);
    }
    fedmq_put_end(hello);
}

/* An entry lies within one disk sector, so a crash leaves either the old or the new one. */
static bool write_entry(int descriptor, const fedmq_receipt_t *receipt)
{
    fedmq_receipt_cache_t stored = {};
    if (!read_locked(descriptor, LOCK_EX, &stored))
        return false;
    const fedmq_receipt_t *entry = insert_receipt(&stored, receipt);
    if (!entry)
        return true;
    off_t offset = (entry - stored.items) * (off_t)sizeof *entry;
    errno = ENOSPC; /* the cause of a short write */
    return pwrite(descriptor, entry, sizeof *entry, offset) == sizeof *entry &&
           fdatasync(descriptor) == 0;
}

static bool save_receipt(const char *path, const fedmq_receipt_t *receipt, fedmq_error_t *err)
{
    bool is_new_file = access(path, F_OK) != 0;
    int descriptor = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    bool is_saved = (descriptor >= 0 && write_entry(descriptor, receipt)) ||
                    fedmq_fail_errno(err, "cannot write %s", path);
    if (descriptor >= 0)
        close_locked(descriptor);
    return is_saved && (!is_new_file || fedmq_file_sync_parent(path, err));
}

bool fedmq_receipt_cache_add(fedmq_receipt_cache_t *self, const char *kit_path,
                             const uint8_t bytes[static sizeof(fedmq_receipt_t)],
                             fedmq_error_t *err)
{
    fedmq_receipt_t receipt;
    memcpy(&receipt, bytes, sizeof receipt);
    FEDMQ_AUTO_FREE char *path = insert_receipt(self, &receipt) ? get_path(kit_path) : nullptr;
    bool is_first_failure = path && !save_receipt(path, &receipt, err) && !self->has_write_failed;
    self->has_write_failed |= is_first_failure;
    return !is_first_failure;
}
