#include "cli/kuscia/mounts.h"

#include "broker/store/store.h"
#include "common/alloc.h"
#include "common/file.h"

#include <sodium.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define SHARED_STORAGE "/kuscia/var/storage/"
#define PERSISTENT_STORAGE SHARED_STORAGE "data/"

/* `directory` matches at any depth, since a node's root directory is configurable. */
static bool is_below(const char *path, const char *directory)
{
    FEDMQ_AUTO_FREE char *resolved = realpath(path, nullptr);
    FEDMQ_AUTO_FREE char *terminated = fedmq_format("%s/", resolved ?: path);
    return strstr(terminated, directory) != nullptr;
}

bool fedmq_kuscia_check_storage(const char *keys_path, const char *state_directory,
                                fedmq_error_t *err)
{
    if (is_below(keys_path, SHARED_STORAGE))
        return fedmq_reject(err,
                            "--kit %s is in Kuscia's var/storage, which every task on the node can "
                            "read; store the keys with Kuscia's config API, and mount them through "
                            "the AppImage's configTemplates",
                            keys_path);
    return !state_directory || !is_below(state_directory, SHARED_STORAGE) ||
           is_below(state_directory, PERSISTENT_STORAGE) ||
           fedmq_reject(err,
                        "--state %s would be deleted by an upgrade of the node; move it below "
                        "var/storage/data",
                        state_directory);
}

static bool is_directory(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

char *fedmq_kuscia_get_keys_directory(const char *keys_path)
{
    return is_directory(keys_path) || access(keys_path, F_OK) != 0
               ? fedmq_strdup(keys_path)
               : fedmq_get_sibling_path(keys_path, ".");
}

static bool is_kit_of(const char *path, const char *party, fedmq_error_t *err)
{
    fedmq_kit_t kit;
    if (!fedmq_kit_load(path, &kit, err))
        return false;
    bool ok = strcmp(kit.name, party) == 0 ||
              fedmq_reject(err,
                           "%s is the kit of %s, but this party is %s; name the sites after the "
                           "parties in `fedmq init`",
                           path, kit.name, party);
    sodium_memzero(&kit, sizeof kit);
    return ok;
}

static char *find_kit(const char *directory, const char *party)
{
    static const char *const subdirectories[] = {"", "sites/"};
    for (size_t i = 0; i < FEDMQ_COUNT(subdirectories); i++) {
        char *path = fedmq_format("%s/%s%s.kit", directory, subdirectories[i], party);
        if (access(path, F_OK) == 0)
            return path;
        free(path);
    }
    return nullptr;
}

char *fedmq_kuscia_find_site_kit(const char *keys_path, const char *party, fedmq_error_t *err)
{
    if (is_directory(keys_path))
        fedmq_fail(err, FEDMQ_NOT_FOUND, "%s has neither %s.kit nor sites/%s.kit", keys_path, party,
                   party);
    else if (is_kit_of(keys_path, party, err))
        return fedmq_strdup(keys_path);
    FEDMQ_AUTO_FREE char *directory = fedmq_kuscia_get_keys_directory(keys_path);
    FEDMQ_AUTO_FREE char *path = find_kit(directory, party);
    return path && is_kit_of(path, party, err) ? FEDMQ_TAKE(&path) : nullptr;
}

char *fedmq_kuscia_prepare_broker_directory(const char *keys_directory, const char *state_directory,
                                            const char *task_id, fedmq_error_t *err)
{
    if (state_directory) {
        FEDMQ_AUTO_FREE char *path = fedmq_format("%s/%s", state_directory, task_id);
        return fedmq_store_create_linked(path, keys_directory, err) ? FEDMQ_TAKE(&path) : nullptr;
    }
    if (access(keys_directory, W_OK) == 0)
        return fedmq_strdup(keys_directory);
    return fedmq_fail_errno_null(err, "without --state, models are written to %s", keys_directory);
}

/* A lexical check: a symbolic link in `directory` is the choice of its owner. */
static bool is_inside_directory(const char *path, const char *directory)
{
    FEDMQ_AUTO_FREE char *components = fedmq_format("/%s/", path);
    FEDMQ_AUTO_FREE char *absolute = realpath(directory, nullptr);
    size_t bytes = absolute ? strlen(absolute) : 0;
    return !strstr(components, "/../") &&
           (*path != '/' ||
            (absolute && strncmp(path, absolute, bytes) == 0 && path[bytes] == '/'));
}

bool fedmq_kuscia_confine_models(fedmq_job_file_t *job, const char *directory, fedmq_error_t *err)
{
    job->model_directory = directory;
    const char *name;
    json_t *path;
    json_object_foreach (job->settings.models, name, path)
        if (!is_inside_directory(json_string_value(path), directory))
            return fedmq_reject(
                err, "task_input_config: the model %.200s is outside %s, the --models directory",
                json_string_value(path), directory);
    return true;
}
