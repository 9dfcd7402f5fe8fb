/* A kit: one file with the identity, keys and address that a client needs to connect. */
#pragma once

#include "common/address.h"
#include "common/text.h"

enum { FEDMQ_KEY_BYTES = 32 };

typedef enum {
    FEDMQ_ROLE_SITE,
    FEDMQ_ROLE_ADMIN,
    FEDMQ_ROLE_BROKER,
    FEDMQ_ROLE_LEAF,
    FEDMQ_ROLE_RESEARCHER, /* manages only its own jobs */
    FEDMQ_ROLE_INVITED,    /* an invitation's key, which can only enrol another key */
} fedmq_role_t;

static inline bool fedmq_role_manages_jobs(fedmq_role_t role)
{
    return role == FEDMQ_ROLE_ADMIN || role == FEDMQ_ROLE_RESEARCHER;
}

static inline bool fedmq_role_can_be_enrolled(fedmq_role_t role)
{
    return role != FEDMQ_ROLE_BROKER && role != FEDMQ_ROLE_INVITED;
}

/* A leaf is a site that aggregates the updates of its own sites. */
static inline bool fedmq_role_is_site(fedmq_role_t role)
{
    return role == FEDMQ_ROLE_SITE || role == FEDMQ_ROLE_LEAF;
}

typedef struct {
    fedmq_name_t name;
    fedmq_role_t role;
    fedmq_address_t address;
    uint8_t broker_key[FEDMQ_KEY_BYTES];
    uint8_t public_key[FEDMQ_KEY_BYTES];
    uint8_t secret_key[FEDMQ_KEY_BYTES];
    char jobs[256]; /* patterns for the jobs that a site accepts; empty for all */
    uint8_t signing_key[FEDMQ_KEY_BYTES]; /* a seed, if the site requires secure aggregation */
} fedmq_kit_t;

/* False if `key` is all zeros, which means no key. */
bool fedmq_is_key(const uint8_t *key);

/* `patterns` are comma-separated job names, which may contain * and ?. */
bool fedmq_kit_set_jobs(fedmq_kit_t *kit, const char *patterns, fedmq_error_t *err);
bool fedmq_matches_job_patterns(const char *patterns,
                                const char *job); /* nullptr and "" accept all */

const char *fedmq_get_role_name(fedmq_role_t role);
bool fedmq_role_parse(const char *name, fedmq_role_t *role);

/* The caller wipes `kit` with sodium_memzero after use. */
bool fedmq_kit_load(const char *path, fedmq_kit_t *kit, fedmq_error_t *err);

/* Creates the file with mode 0600, or fails with FEDMQ_EXISTS. The caller syncs the file, since
 * thousands of kits may be created at once. */
bool fedmq_kit_save(const fedmq_kit_t *kit, const char *path, fedmq_error_t *err);
