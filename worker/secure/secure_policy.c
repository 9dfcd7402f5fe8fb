#include "worker/secure/secure_policy.h"

#include "common/alloc.h"
#include "common/file.h"
#include "common/json_file.h"

#include <sodium.h>
#include <string.h>
#include <sys/stat.h>

enum { ROSTER_VERSION = 1 };

fedmq_secure_policy_t *fedmq_secure_policy_new(const fedmq_kit_t *kit)
{
    fedmq_secure_policy_t *self = fedmq_alloc(1, sizeof *self);
    memcpy(self->name, kit->name, sizeof self->name);
    crypto_sign_seed_keypair((uint8_t[FEDMQ_KEY_BYTES]){}, self->signing_key, kit->signing_key);
    self->roster = json_object();
    return self;
}

void fedmq_secure_policy_destroy(fedmq_secure_policy_t **self_p)
{
    fedmq_secure_policy_t *self = FEDMQ_TAKE(self_p);
    if (!self)
        return;
    json_decref(self->roster);
    sodium_memzero(self, sizeof *self);
    free(self);
}

bool fedmq_secure_policy_find(const fedmq_secure_policy_t *self, const char *name,
                              uint8_t *public_key)
{
    const char *hex = json_string_value(json_object_get(self->roster, name));
    size_t bytes;
    return hex &&
           sodium_hex2bin(public_key, FEDMQ_KEY_BYTES, hex, strlen(hex), nullptr, &bytes,
                          nullptr) == 0 &&
           bytes == FEDMQ_KEY_BYTES;
}

static char *format_roster_path(const char *kit_path)
{
    return fedmq_format("%s.roster", kit_path);
}

bool fedmq_secure_policy_check_no_roster(const char *kit_path, fedmq_error_t *err)
{
    FEDMQ_AUTO_FREE char *path = format_roster_path(kit_path);
    bool is_absent =
        lstat(path, &(struct stat){}) != 0 ||
        fedmq_reject(err,
                     "%s requires secure aggregation, but the kit has no signing key: "
                     "run `fedmq secure key`, then `fedmq secure pin` at every site; or "
                     "delete the roster to allow unmasked updates",
                     path);
    return is_absent;
}

bool fedmq_secure_policy_load(fedmq_secure_policy_t *self, const char *kit_path, fedmq_error_t *err)
{
    FEDMQ_AUTO_FREE char *path = format_roster_path(kit_path);
    json_auto_t *document = fedmq_load_json_file(path, err);
    if (!document && err->code == FEDMQ_SYSTEM)
        return false;
    json_error_t error;
    json_t *sites;
    json_int_t version, min_threshold;
    if (!document || json_unpack_ex(document, &error, 0, "{sI sI so}", "version", &version,
                                    "min_threshold", &min_threshold, "sites", &sites) != 0)
        return fedmq_reject(err,
                            "the kit requires secure aggregation, and needs its roster at %s (%s); "
                            "`fedmq secure pin` writes it",
                            path, document ? fedmq_sanitize_text(error.text) : err->text);
    if (version != ROSTER_VERSION)
        return fedmq_reject(err, "%s is not of format version %d", path, ROSTER_VERSION);
    self->min_threshold = (uint64_t)min_threshold;
    json_object_update(self->roster, sites);
    return true;
}

bool fedmq_secure_policy_save(const fedmq_secure_policy_t *self, const char *kit_path,
                              fedmq_error_t *err)
{
    json_auto_t *document = json_pack("{si sI sO}", "version", ROSTER_VERSION, "min_threshold",
                                      (json_int_t)self->min_threshold, "sites", self->roster);
    FEDMQ_AUTO_FREE char *text = json_dumps(document, JSON_INDENT(2));
    FEDMQ_AUTO_FREE char *path = format_roster_path(kit_path);
    return fedmq_file_replace(path, 0644, text, strlen(text), err);
}
