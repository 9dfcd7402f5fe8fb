/* Declarations that the store's source files share. */
#pragma once

#include "broker/store/paths.h"
#include "broker/store/store.h"
#include "common/alloc.h"
#include "common/file.h"

#include <jansson.h>
#include <pthread.h>

#define STORE_KEY_FILE "broker.key"
#define STORE_ROSTER_FILE "roster.json"
#define STORE_RECORD_FILE "job.json"
#define STORE_HISTORY_FILE "history.jsonl"

enum { STORE_FORMAT_VERSION = 1 }; /* of JSON files and checkpoints */

typedef struct {
    fedmq_identity_t *identities; /* names and keys are unique */
    size_t count;
    fedmq_roster_versions_t versions;
} store_roster_t;

struct fedmq_store {
    store_path_t state_directory, jobs_directory, roster_path;
    int lock_fd;
    int state_directory_fd; /* to detect that state_directory has moved */
    fedmq_kit_t broker_kit;
    store_roster_t roster;
    bool has_roster_changed; /* if set, the last version range belongs to this process */
    pthread_mutex_t mutex;   /* guards the two objects below */
    json_t *valid_checksums; /* job -> model -> checksum of the latest checkpoint, if known valid */
    json_t *known_jobs;      /* the keys are the jobs whose directories must exist */
};

/* ---- json_file.c: files that hold one JSON object with a "version" ---- */

/* As fedmq_load_json_file, and checks the version. */
json_t *store_json_file_load(const char *path, fedmq_error_t *err);

/* Takes the reference to `fields`, and adds the version. Atomic and durable. */
bool store_json_file_save(const char *path, json_t *fields, fedmq_error_t *err);

/* These return false. `cause` may be err->text. */
bool store_report_corruption(const char *path, const char *cause, fedmq_error_t *err);
bool store_report_unknown_format(const char *path, uint64_t version, fedmq_error_t *err);

/* ---- identities.c and roster_versions.c ---- */

/* Rejects an invalid, reserved or duplicate name, and a `count` above FEDMQ_MAX_SITES. */
bool store_check_sites(const char *const *names, size_t count, fedmq_error_t *err);
bool store_roster_save(const store_roster_t *self, const char *path, fedmq_error_t *err);

/* The caller frees self->identities, even on failure. */
bool store_roster_load(store_roster_t *self, const char *path, fedmq_error_t *err);

/* Adds the current time as a version, to the last range or as a new range. */
void store_versions_append(fedmq_roster_versions_t *self, bool extends_last_range);
void store_versions_write(const fedmq_roster_versions_t *self, json_t *document);
bool store_versions_read(fedmq_roster_versions_t *self, json_t *document, fedmq_error_t *err);

/* ---- location.c ---- */

store_path_t store_get_job_directory(const fedmq_store_t *self, const char *job);
store_path_t store_get_job_path(const fedmq_store_t *self, const char *job, const char *file);

/* The path of a job's directory during its creation or deletion. */
store_path_t store_get_temporary_job_path(const fedmq_store_t *self, const char *job);

/* True for a directory with a valid job name, and on a stat error, which its reader reports. */
bool store_is_job_directory(const char *path, const char *name);

/* False for a directory with neither a record nor a history, which the broker did not create. */
bool store_has_job_files(const char *path);

/* These fail if the state directory, or the directory of a known job, was moved or removed. */
bool store_check_location(const fedmq_store_t *self, fedmq_error_t *err);
bool store_check_job_location(fedmq_store_t *self, const char *job, fedmq_error_t *err);
bool store_make_job_directory(fedmq_store_t *self, const char *job, fedmq_error_t *err);
void store_set_job_known(fedmq_store_t *self, const char *job, bool is_known);

/* ---- jobs.c and models.c: `directory` is the job's, or its temporary path ---- */

bool store_write_record(const char *directory, const fedmq_job_record_t *record,
                        fedmq_error_t *err);
bool store_write_model(fedmq_store_t *self, const char *job, const char *directory,
                       const char *name, const fedmq_snapshot_t *model, fedmq_error_t *err);

/* ---- checkpoint.c ---- */

typedef struct {
    char hex[33];
} store_checksum_t;

typedef struct {
    uint64_t round;
    store_checksum_t checksum;
    store_checksum_t state; /* of the checkpoint that holds the optimizer state, or "" */
} checkpoint_header_t;

typedef enum {
    CHECKPOINT_VALID, /* every other status comes with an error */
    CHECKPOINT_MISSING,
    CHECKPOINT_CORRUPT,
    CHECKPOINT_UNREADABLE, /* a newer format or a failed system call: the content may be valid */
} checkpoint_status_t;

/* Reads header->state and sets the other fields. The caller syncs and commits `file`. */
bool store_checkpoint_write(const fedmq_atomic_file_t *file, const fedmq_snapshot_t *model,
                            checkpoint_header_t *header, fedmq_error_t *err);

/* Verifies the checksum, and returns the tensors unless `params` is nullptr. */
checkpoint_status_t store_checkpoint_read(const char *path, fedmq_params_t **params,
                                          checkpoint_header_t *header, fedmq_error_t *err);

/* Does not verify the checksum. */
checkpoint_status_t store_checkpoint_read_header(const char *path, checkpoint_header_t *header,
                                                 fedmq_error_t *err);

/* Covers the layout and the values, but not the metadata. */
store_checksum_t store_compute_tensor_checksum(const fedmq_params_t *params);

/* ---- optimizer_state.c: `latest` is the path of the model's latest checkpoint ---- */

/* Does nothing if `model` has no state. */
bool store_state_write(const char *latest, const fedmq_snapshot_t *model,
                       store_checksum_t *checksum, fedmq_error_t *err);

/* As store_checkpoint_read, and reads the state too. A missing state is CHECKPOINT_CORRUPT. */
checkpoint_status_t store_read_with_state(const char *latest, const char *path,
                                          fedmq_params_t **params, checkpoint_header_t *header,
                                          fedmq_error_t *err);
void store_remove_unreferenced_states(const char *latest, const char *previous);

/* ---- model_ids.c: these fail only on an I/O error ---- */

/* Returns the id saved for `checksum`, or else a random id, which only makes sites repeat a round.
 */
bool store_id_find(const char *path, const char *checksum, uint8_t *id, fedmq_error_t *err);

/* Saves the id of a new checkpoint, and keeps only that of `previous_checksum`, which may be "". */
bool store_id_save(const char *path, const char *checksum, const uint8_t *id,
                   const char *previous_checksum, fedmq_error_t *err);

/* Sets *has_previous if the file proves that a save has completed. */
bool store_id_check_previous(const char *path, bool *has_previous, fedmq_error_t *err);
