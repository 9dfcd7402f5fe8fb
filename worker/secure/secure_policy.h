/* A site's requirement of secure aggregation: the signing key in its kit, and the roster of its
 * peers' public keys, which is pinned in KIT.roster. */
#pragma once

#include "common/kit.h"

#include <jansson.h>

typedef struct {
    fedmq_name_t name;
    uint8_t signing_key[2 * FEDMQ_KEY_BYTES]; /* the seed, then the public key */
    json_t *roster;                           /* from names to public keys in hex */
    uint64_t min_threshold;
} fedmq_secure_policy_t;

/* `kit` must have a signing key. The roster starts empty. */
fedmq_secure_policy_t *fedmq_secure_policy_new(const fedmq_kit_t *kit);
void fedmq_secure_policy_destroy(fedmq_secure_policy_t **self_p);

static inline const uint8_t *fedmq_secure_policy_get_public_key(const fedmq_secure_policy_t *self)
{
    return self->signing_key + FEDMQ_KEY_BYTES;
}

/* False unless the roster has a key for `name`. */
bool fedmq_secure_policy_find(const fedmq_secure_policy_t *self, const char *name,
                              uint8_t *public_key);

/* For a kit without a signing key: fails if KIT.roster exists, since an earlier kit then required
 * secure aggregation. */
bool fedmq_secure_policy_check_no_roster(const char *kit_path, fedmq_error_t *err);

/* These read and write `roster` and `min_threshold` in KIT.roster. */
bool fedmq_secure_policy_load(fedmq_secure_policy_t *self, const char *kit_path,
                              fedmq_error_t *err);
bool fedmq_secure_policy_save(const fedmq_secure_policy_t *self, const char *kit_path,
                              fedmq_error_t *err);
