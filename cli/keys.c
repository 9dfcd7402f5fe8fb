#include "cli/keys.h"

#include "common/alloc.h"
#include "common/file.h"

#include <fcntl.h>
#include <sodium.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

fedmq_kit_t fedmq_kit_copy_with_new_key(const fedmq_kit_t *prototype)
{
    fedmq_kit_t kit = *prototype;
    crypto_box_keypair(kit.public_key, kit.secret_key);
    return kit;
}

bool fedmq_kit_register(fedmq_admin_t *admin, const char *request_type, const fedmq_kit_t *kit,
                        uint64_t lifetime_s, fedmq_error_t *err)
{
    fedmq_message_builder_t request = fedmq_begin_message(request_type);
    fedmq_put_uint(&request, "lifetime_s", lifetime_s);
    fedmq_put_text(&request, "name", kit->name);
    fedmq_put_text(&request, "role", fedmq_get_role_name(kit->role));
    fedmq_put_bytes(&request, "key", kit->public_key, sizeof kit->public_key);
    return fedmq_admin_request(admin, &request, err);
}

static bool save_durably(const fedmq_kit_t *kit, const char *path, fedmq_error_t *err)
{
    if (!fedmq_kit_save(kit, path, err))
        return false;
    int file = open(path, O_RDONLY | O_CLOEXEC);
    bool is_durable =
        (file >= 0 && fsync(file) == 0) || fedmq_fail_errno(err, "cannot write %s", path);
    fedmq_close_descriptor(&file);
    if (is_durable && fedmq_file_sync_parent(path, err))
        return true;
    unlink(path);
    return false;
}

bool fedmq_kit_issue(fedmq_admin_t *admin, const char *request_type, const fedmq_kit_t *prototype,
                     const char *path, fedmq_error_t *err)
{
    fedmq_kit_t kit = fedmq_kit_copy_with_new_key(prototype);
    bool is_issued = save_durably(&kit, path, err);
    if (is_issued) {
        is_issued = fedmq_kit_register(admin, request_type, &kit, 0, err);
        if (!is_issued && err->code == FEDMQ_RESTARTED) /* the result is unknown */
            fedmq_wrap(err,
                       "%s may or may not be enrolled. If `fedmq status` rejects this kit, remove "
                       "it and try again",
                       path);
        else if (!is_issued)
            unlink(path);
    }
    sodium_memzero(&kit, sizeof kit);
    return is_issued;
}

/* The file gets `owner`'s user and group. A volume with a fixed owner needs no chown, and may
 * reject it. */
static bool save_with_owner(const fedmq_kit_t *kit, const char *path, const struct stat *owner,
                            fedmq_error_t *err)
{
    struct stat status;
    if (!save_durably(kit, path, err))
        return false;
    if (stat(path, &status) == 0 &&
        ((status.st_uid == owner->st_uid && status.st_gid == owner->st_gid) ||
         chown(path, owner->st_uid, owner->st_gid) == 0))
        return true;
    fedmq_fail_errno(err, "cannot give %s the owner of the old kit", path);
    unlink(path);
    return false;
}

/* Copies the old kit to `backup_path`, then replaces `path`. FUSE may have neither RENAME_EXCHANGE
 * nor hard links. On failure nothing has changed. */
static bool replace_with_backup(const fedmq_kit_t *kit, const char *path, const char *backup_path,
                                fedmq_error_t *err)
{
    struct stat owner;
    fedmq_kit_t old_kit;
    bool has_backup = (stat(path, &owner) == 0 || fedmq_fail_errno(err, "cannot read %s", path)) &&
                      fedmq_kit_load(path, &old_kit, err) &&
                      save_with_owner(&old_kit, backup_path, &owner, err);
    sodium_memzero(&old_kit, sizeof old_kit);
    if (!has_backup)
        return false;
    FEDMQ_AUTO_FREE char *new_path = fedmq_format("%s.%08x.tmp", path, randombytes_random());
    bool is_replaced =
        save_with_owner(kit, new_path, &owner, err) &&
        (rename(new_path, path) == 0 || fedmq_fail_errno(err, "cannot replace %s", path));
    if (!is_replaced) {
        unlink(new_path);
        unlink(backup_path);
    }
    return is_replaced;
}

/* The file is replaced first, since a worker rereads it when the broker rejects its key. */
bool fedmq_kit_replace(fedmq_admin_t *admin, const fedmq_kit_t *kit, const char *kit_path,
                       fedmq_error_t *err)
{
    FEDMQ_AUTO_FREE char *path = realpath(kit_path, nullptr);
    if (!path)
        return fedmq_fail_errno(err, "cannot find %s", kit_path);
    FEDMQ_AUTO_FREE char *backup_path = fedmq_format("%s.old", path);
    if (!replace_with_backup(kit, path, backup_path, err))
        return false;
    if (fedmq_file_sync_parent(path, err) &&
        (!admin || fedmq_kit_register(admin, "rekey", kit, 0, err))) {
        unlink(backup_path);
        return true;
    }
    if (err->code != FEDMQ_RESTARTED && rename(backup_path, path) == 0) {
        fedmq_file_sync_parent(path, &(fedmq_error_t){});
        return false;
    }
    return fedmq_wrap(
        err,
        "the broker knows either %s or the old kit, %s. Keep the kit that `fedmq status` accepts",
        path, backup_path);
}
