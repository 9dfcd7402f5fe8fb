/* A party's local files. The task config comes from the task's initiator, so it contains no key and
 * must not name a file outside these directories. The caller frees each returned path. */
#pragma once

#include "cli/job_file.h"

/* Rejects a `keys_path` in the storage that Kuscia mounts in every task, and a `state_directory`,
 * which may be nullptr, in the part of that storage that a node upgrade deletes. */
bool fedmq_kuscia_check_storage(const char *keys_path, const char *state_directory,
                                fedmq_error_t *err);

/* `keys_path` is a directory with the layout of `fedmq init`, or a kit in such a directory. */
char *fedmq_kuscia_get_keys_directory(const char *keys_path);

/* Returns `keys_path` itself, or PARTY.kit or sites/PARTY.kit in its directory. */
char *fedmq_kuscia_find_site_kit(const char *keys_path, const char *party, fedmq_error_t *err);

/* Creates STATE_DIRECTORY/TASK_ID with links to the key and the roster, which may be read-only.
 * Returns that path, or `keys_directory` if `state_directory` is nullptr. */
char *fedmq_kuscia_prepare_broker_directory(const char *keys_directory, const char *state_directory,
                                            const char *task_id, fedmq_error_t *err);

/* Resolves the job's model paths in `directory`, which is borrowed, and rejects any outside it. */
bool fedmq_kuscia_confine_models(fedmq_job_file_t *job, const char *directory, fedmq_error_t *err);
