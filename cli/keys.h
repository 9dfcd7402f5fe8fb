/* Key generation. A secret key is durable on this disk before the broker gets its public key. */
#pragma once

#include "worker/admin.h"

/* The caller wipes the result. */
fedmq_kit_t fedmq_kit_copy_with_new_key(const fedmq_kit_t *prototype);

/* Sends the kit's name, role and public key. `lifetime_s` is 0 except for an invitation. */
bool fedmq_kit_register(fedmq_admin_t *admin, const char *request_type, const fedmq_kit_t *kit,
                        uint64_t lifetime_s, fedmq_error_t *err);

/* Saves a copy of `prototype` with a new key, and registers the key. Removes the file only if the
 * broker has certainly rejected the request. */
bool fedmq_kit_issue(fedmq_admin_t *admin, const char *request_type, const fedmq_kit_t *prototype,
                     const char *path, fedmq_error_t *err);

/* Replaces the file at `kit_path` with `kit`, and registers its key unless `admin` is nullptr. */
bool fedmq_kit_replace(fedmq_admin_t *admin, const fedmq_kit_t *kit, const char *kit_path,
                       fedmq_error_t *err);
