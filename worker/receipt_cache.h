/* The newest receipts that a client has been sent: in memory, and in KIT.receipts or the file that
 * FEDMQ_RECEIPTS names. Several processes may share the file. */
#pragma once

#include "common/wire/message_builder.h"
#include "common/wire/receipt.h"

typedef struct {
    fedmq_receipt_t items[FEDMQ_MAX_RECEIPTS];
    size_t count;
    bool has_write_failed;
} fedmq_receipt_cache_t;

/* Merges the file into the cache, and writes "receipts". `kit_path` may be nullptr. */
void fedmq_receipt_cache_put_hello(fedmq_receipt_cache_t *self, const char *kit_path,
                                   fedmq_message_builder_t *hello);

/* Adds the receipt durably, unless a newer one is stored. Fails only the first time that the file
 * cannot be written; the receipt is in memory even then. */
bool fedmq_receipt_cache_add(fedmq_receipt_cache_t *self, const char *kit_path,
                             const uint8_t bytes[static sizeof(fedmq_receipt_t)],
                             fedmq_error_t *err);
