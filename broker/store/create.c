/* Creates a state directory. Its entries are written in a temporary directory and then renamed, so
 * that a failed attempt does not block the next. */
#include "broker/store/internal.h"

#include <sodium.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define ADMIN_FILE "admin.kit"
#define SITES_DIRECTORY "sites"

/* The key is last, since its presence marks a complete state directory. */
static const char *const entry_names[] = {SITES_DIRECTORY, ADMIN_FILE, STORE_ROSTER_FILE,
                                          STORE_KEY_FILE};

static bool check_entries_absent(const char *directory, fedmq_error_t *err)
{
    if (access(store_join_path(directory, STORE_KEY_FILE).text, F_OK) == 0)
        return fedmq_fail(err, FEDMQ_EXISTS,
                          "%s is already a state directory; choose another directory", directory);
    for (size_t i = 0; i < FEDMQ_COUNT(entry_names); i++)
        if (access(store_join_path(directory, entry_names[i]).text, F_OK) == 0)
            return fedmq_fail(err, FEDMQ_EXISTS,
                              "%s/%s already exists; move it, or choose another directory",
                              directory, entry_names[i]);
    return true;
}

/* Generates a key pair for `identity`, and saves a copy of `template` with that pair. */
static bool issue_kit(const fedmq_kit_t *template, fedmq_identity_t *identity, const char *path,
                      fedmq_error_t *err)
{
    fedmq_kit_t kit = *template;
    memcpy(kit.name, identity->name, sizeof kit.name);
    kit.role = identity->role;
    crypto_box_keypair(kit.public_key, kit.secret_key);
    memcpy(identity->public_key, kit.public_key, sizeof kit.public_key);
    if (kit.role == FEDMQ_ROLE_BROKER)
        memcpy(kit.broker_key, kit.public_key, sizeof kit.public_key);
    bool ok = fedmq_kit_save(&kit, path, err);
    sodium_memzero(&kit, sizeof kit);
    return ok;
}

static bool fill_directory(const char *temporary, const fedmq_address_t *address,
                           const char *const *sites, size_t site_count, size_t leaf_count,
                           fedmq_error_t *err)
{
    fedmq_kit_t template = {.address = *address};
    fedmq_identity_t broker = {.name = "broker", .role = FEDMQ_ROLE_BROKER};
    if (!store_make_directory(store_join_path(temporary, SITES_DIRECTORY).text, err) ||
        !issue_kit(&template, &broker, store_join_path(temporary, STORE_KEY_FILE).text, err))
        return false;
    memcpy(template.broker_key, broker.public_key, sizeof template.broker_key);

    fedmq_identity_t *roster = fedmq_alloc(1 + site_count, sizeof *roster);
    roster[0] = (fedmq_identity_t){.name = "admin", .role = FEDMQ_ROLE_ADMIN};
    bool ok = issue_kit(&template, &roster[0], store_join_path(temporary, ADMIN_FILE).text, err);
    for (size_t i = 0; ok && i < site_count; i++) {
        fedmq_identity_t *site = &roster[1 + i];
        site->role = i < site_count - leaf_count ? FEDMQ_ROLE_SITE : FEDMQ_ROLE_LEAF;
        snprintf(site->name, sizeof site->name, "%s", sites[i]);
        ok = issue_kit(&template, site,
                       store_format_path("%s/" SITES_DIRECTORY "/%s.kit", temporary, sites[i]).text,
                       err);
    }
    ok = ok && store_roster_save(&(store_roster_t){.identities = roster, .count = 1 + site_count},
                                 store_join_path(temporary, STORE_ROSTER_FILE).text, err);
    free(roster);
    return ok;
}

static bool move_entries(const char *temporary, const char *directory, fedmq_error_t *err)
{
    for (size_t i = 0; i < FEDMQ_COUNT(entry_names); i++) {
        store_path_t path = store_join_path(directory, entry_names[i]);
        if (rename(store_join_path(temporary, entry_names[i]).text, path.text) == 0)
            continue;
        fedmq_fail_errno(err, "cannot create %s", path.text);
        while (i-- > 0)
            store_remove(store_join_path(directory, entry_names[i]).text, &(fedmq_error_t){});
        return false;
    }
    return fedmq_file_sync_parent(temporary, err);
}

/* Replaces only a link: a regular file may be the last copy of a key. */
static bool link_file(const char *directory, const char *keys_directory, const char *name,
                      fedmq_error_t *err)
{
    store_path_t target = store_join_path(keys_directory, name);
    store_path_t link = store_join_path(directory, name);
    if (access(target.text, R_OK) != 0)
        return fedmq_fail_errno(err, "cannot read %s, which `fedmq init` creates", target.text);
    struct stat status;
    if (lstat(link.text, &status) == 0 && S_ISLNK(status.st_mode))
        unlink(link.text);
    return symlink(target.text, link.text) == 0 ||
           fedmq_fail_errno(err, "cannot create the link %s", link.text);
}

bool fedmq_store_create_linked(const char *directory, const char *keys_directory,
                               fedmq_error_t *err)
{
    store_path_t keys, resolved;
    if (!store_check_path(directory, err) || !store_make_directory(directory, err))
        return false;
    if (!realpath(keys_directory, keys.text) || !realpath(directory, resolved.text))
        return fedmq_fail_errno(err, "cannot open %s", keys_directory);
    return strcmp(keys.text, resolved.text) == 0 ||
           (link_file(directory, keys.text, STORE_KEY_FILE, err) &&
            link_file(directory, keys.text, STORE_ROSTER_FILE, err));
}

bool fedmq_store_create(const char *directory, const fedmq_address_t *address,
                        const char *const *sites, size_t site_count, size_t leaf_count,
                        fedmq_error_t *err)
{
    if (sodium_init() < 0)
        return fedmq_fail(err, FEDMQ_SYSTEM, "cannot initialize libsodium");
    if (!store_check_path(directory, err) || !store_check_sites(sites, site_count, err) ||
        !check_entries_absent(directory, err) || !store_make_directory(directory, err))
        return false;
    int lock_fd = store_lock(directory, err);
    if (lock_fd < 0)
        return false;
    store_path_t temporary = store_format_path("%s/.fedmq-init.tmp", directory);
    /* Checks again under the lock. One syncfs replaces an fsync of each of thousands of files. */
    bool ok = check_entries_absent(directory, err) && store_remove(temporary.text, err) &&
              fill_directory(temporary.text, address, sites, site_count, leaf_count, err) &&
              (syncfs(lock_fd) == 0 || fedmq_fail_errno(err, "cannot write %s", directory)) &&
              move_entries(temporary.text, directory, err);
    store_remove(temporary.text, &(fedmq_error_t){});
    close(lock_fd);
    return ok;
}
