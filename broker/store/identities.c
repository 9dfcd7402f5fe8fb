/* roster.json: the identities that may connect. */
#include "broker/store/internal.h"

#include <string.h>
#include <zmq.h>

enum { KEY_TEXT_BYTES = FEDMQ_KEY_BYTES * 5 / 4 };

static bool add_if_new(json_t *set, const char *text)
{
    return !json_object_get(set, text) && json_object_set_new_nocheck(set, text, json_true()) == 0;
}

static bool check_name(const char *name, const char *subject, json_t *names, fedmq_error_t *err)
{
    return fedmq_name_check(name, subject, err) &&
           (add_if_new(names, name) || fedmq_reject(err, "duplicate %s \"%s\"", subject, name));
}

bool store_check_sites(const char *const *names, size_t count, fedmq_error_t *err)
{
    if (count > FEDMQ_MAX_SITES)
        return fedmq_reject(err, "too many sites: %zu; the limit is %d", count, FEDMQ_MAX_SITES);
    json_auto_t *seen = json_object();
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++) {
        ok = check_name(names[i], "site name", seen, err);
        if (strcmp(names[i], "admin") == 0 || strcmp(names[i], "broker") == 0)
            ok = fedmq_reject(err, "site name \"%s\" is reserved; choose another", names[i]);
    }
    return ok;
}

static json_t *encode_key(const uint8_t *key)
{
    char text[KEY_TEXT_BYTES + 1];
    return fedmq_is_key(key) ? json_string(zmq_z85_encode(text, key, FEDMQ_KEY_BYTES)) : nullptr;
}

bool store_roster_save(const store_roster_t *self, const char *path, fedmq_error_t *err)
{
    json_t *entries = json_array();
    for (size_t i = 0; i < self->count; i++) {
        const fedmq_identity_t *identity = &self->identities[i];
        json_int_t until_s = (json_int_t)identity->invited_until_s;
        json_array_append_new(entries,
                              json_pack("{ss ss so* so* so*}", "name", identity->name, "role",
                                        fedmq_get_role_name(identity->role), "public_key",
                                        encode_key(identity->public_key), "invitation_key",
                                        encode_key(identity->invitation_key), "invited_until",
                                        until_s ? json_integer(until_s) : nullptr));
    }
    json_t *document = json_pack("{so}", "identities", entries);
    store_versions_write(&self->versions, document);
    return store_json_file_save(path, document, err);
}

static bool read_key(const char *text, json_t *keys, uint8_t *key, const char *field,
                     const char *name, fedmq_error_t *err)
{
    if (strlen(text) != KEY_TEXT_BYTES || !zmq_z85_decode(key, text))
        return fedmq_reject(err, "the %s of %s is not a valid Z85 key", field, name);
    return add_if_new(keys, text) || fedmq_reject(err, "the %s of %s is a duplicate", field, name);
}

static bool read_identity(json_t *entry, json_t *names, json_t *keys, fedmq_identity_t *identity,
                          fedmq_error_t *err)
{
    const char *name, *role, *key = nullptr, *invitation = nullptr;
    json_int_t until_s = 0;
    json_error_t unpack_error;
    if (json_unpack_ex(entry, &unpack_error, 0, "{ss ss s?s s?s s?I}", "name", &name, "role", &role,
                       "public_key", &key, "invitation_key", &invitation, "invited_until",
                       &until_s) != 0)
        return fedmq_reject(err, "%s", unpack_error.text);
    if (!check_name(name, "name", names, err))
        return false;
    snprintf(identity->name, sizeof identity->name, "%s", name);
    identity->invited_until_s = (uint64_t)FEDMQ_MAX(until_s, 0);
    if (!fedmq_role_parse(role, &identity->role) || !fedmq_role_can_be_enrolled(identity->role))
        return fedmq_reject(err, "the role of %s must be site, leaf, researcher or admin", name);
    if (!key && !invitation)
        return fedmq_reject(err, "%s has no public_key", name);
    return (!key || read_key(key, keys, identity->public_key, "public_key", name, err)) &&
           (!invitation ||
            read_key(invitation, keys, identity->invitation_key, "invitation_key", name, err));
}

static bool read_identities(store_roster_t *self, const json_t *entries, fedmq_error_t *err)
{
    if (!json_is_array(entries))
        return fedmq_reject(err, "\"identities\" must be a list");
    json_auto_t *names = json_object();
    json_auto_t *keys = json_object();
    self->count = json_array_size(entries);
    self->identities = fedmq_alloc(self->count, sizeof *self->identities);
    for (size_t i = 0; i < self->count; i++)
        if (!read_identity(json_array_get(entries, i), names, keys, &self->identities[i], err))
            return fedmq_wrap(err, "identity %zu", i + 1);
    return true;
}

bool store_roster_load(store_roster_t *self, const char *path, fedmq_error_t *err)
{
    json_auto_t *document = store_json_file_load(path, err);
    if (!document)
        return false;
    return (read_identities(self, json_object_get(document, "identities"), err) &&
            store_versions_read(&self->versions, document, err)) ||
           store_report_corruption(path, err->text, err);
}

const fedmq_identity_t *fedmq_store_get_identities(const fedmq_store_t *self, size_t *count)
{
    *count = self->roster.count;
    return self->roster.identities;
}

static size_t find_index(const fedmq_store_t *self, const char *name)
{
    size_t index = 0;
    while (index < self->roster.count && strcmp(self->roster.identities[index].name, name) != 0)
        index++;
    return index;
}

fedmq_identity_t fedmq_store_find_identity(const fedmq_store_t *self, const char *name)
{
    size_t index = find_index(self, name);
    fedmq_identity_t identity =
        index < self->roster.count ? self->roster.identities[index] : (fedmq_identity_t){};
    snprintf(identity.name, sizeof identity.name, "%s", name);
    return identity;
}

static bool has_key(const fedmq_identity_t *identity, const uint8_t *key)
{
    return (memcmp(identity->public_key, key, FEDMQ_KEY_BYTES) == 0 ||
            memcmp(identity->invitation_key, key, FEDMQ_KEY_BYTES) == 0) &&
           fedmq_is_key(key);
}

/* A roster with a duplicate key would fail to load. `index` is the entry that `identity` replaces.
 */
static bool validate_identity(const fedmq_store_t *self, const fedmq_identity_t *identity,
                              size_t index, fedmq_error_t *err)
{
    if (strcmp(identity->name, "broker") == 0)
        return fedmq_reject(err, "the name \"broker\" is reserved; choose another");
    if (index == self->roster.count && index > FEDMQ_MAX_SITES)
        return fedmq_reject(err, "the roster is at its limit of %d sites", FEDMQ_MAX_SITES);
    bool is_key_used = fedmq_is_key(identity->public_key) &&
                       memcmp(identity->public_key, identity->invitation_key, FEDMQ_KEY_BYTES) == 0;
    for (size_t i = 0; i < self->roster.count; i++)
        is_key_used |=
            i != index && (has_key(&self->roster.identities[i], identity->public_key) ||
                           has_key(&self->roster.identities[i], identity->invitation_key));
    return !is_key_used || fedmq_fail(err, FEDMQ_EXISTS, "the key is already in use");
}

/* Makes `roster` the current roster, if it can be saved. */
static bool commit_roster(fedmq_store_t *self, const store_roster_t *roster, fedmq_error_t *err)
{
    if (!store_check_location(self, err) || !store_roster_save(roster, self->roster_path.text, err))
        return false;
    self->roster = *roster;
    self->has_roster_changed = true;
    return true;
}

bool fedmq_store_put_identity(fedmq_store_t *self, const fedmq_identity_t *identity,
                              fedmq_error_t *err)
{
    size_t index = find_index(self, identity->name);
    if (!validate_identity(self, identity, index, err))
        return false;
    store_roster_t current = self->roster;
    store_roster_t updated = {fedmq_alloc(current.count + 1, sizeof *identity), 0,
                              current.versions};
    bool is_kept = fedmq_is_key(identity->public_key) || fedmq_is_key(identity->invitation_key);
    for (size_t i = 0; i <= current.count; i++)
        if (i == index ? is_kept : i < current.count)
            updated.identities[updated.count++] = i == index ? *identity : current.identities[i];
    store_versions_append(&updated.versions, self->has_roster_changed);
    bool ok = commit_roster(self, &updated, err);
    free(ok ? current.identities : updated.identities);
    return ok;
}

const fedmq_roster_versions_t *fedmq_store_get_roster_versions(const fedmq_store_t *self)
{
    return &self->roster.versions;
}

bool fedmq_store_mark_roster_stale(fedmq_store_t *self, uint64_t unknown_version,
                                   fedmq_error_t *err)
{
    if (fedmq_roster_versions_contain(&self->roster.versions, unknown_version))
        return true;
    self->roster.versions.is_stale = true;
    return store_check_location(self, err) &&
           store_roster_save(&self->roster, self->roster_path.text, err);
}

bool fedmq_store_confirm_roster(fedmq_store_t *self, uint64_t unknown_version, fedmq_error_t *err)
{
    store_roster_t roster = self->roster;
    uint64_t last = FEDMQ_MAX(fedmq_roster_versions_get_latest(&roster.versions), unknown_version);
    roster.versions = (fedmq_roster_versions_t){.ranges = {{0, last}}, .range_count = 1};
    store_versions_append(&roster.versions, true);
    return commit_roster(self, &roster, err);
}
