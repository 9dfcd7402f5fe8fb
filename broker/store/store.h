/* The state directory: the broker's key, the roster, and each job's record, models and history.
 * Calls block on disk I/O. Several threads may call at once, but not for the same file. */
#pragma once

#include "common/kit.h"
#include "common/tensor/params.h"

typedef struct fedmq_store fedmq_store_t;

/* A client that may connect. */
typedef struct {
    fedmq_name_t name;
    fedmq_role_t role;
    uint8_t public_key[FEDMQ_KEY_BYTES]; /* zeros until an invitation has been used */
    uint8_t invitation_key[FEDMQ_KEY_BYTES];
    uint64_t invited_until_s; /* Unix time; 0 if there is no invitation */
} fedmq_identity_t;

enum { FEDMQ_MAX_VERSION_RANGES = 64 };

/* The versions that a roster has had. A version is the Unix time of a change in microseconds, and
 * each broker process that makes changes appends one range. A version that a restore has lost
 * therefore lies in no range, even after later changes. */
typedef struct {
    struct fedmq_version_range {
        uint64_t first, last;
    } ranges[FEDMQ_MAX_VERSION_RANGES];
    size_t range_count;
    bool is_stale; /* a client reported a lost version, and no admin has confirmed the roster */
} fedmq_roster_versions_t;

/* 0 for a roster that has never changed, which every roster contains. */
uint64_t fedmq_roster_versions_get_latest(const fedmq_roster_versions_t *self);
bool fedmq_roster_versions_contain(const fedmq_roster_versions_t *self, uint64_t version);

typedef enum {
    FEDMQ_STATE_RUNNING,
    FEDMQ_STATE_FINISHED,
    FEDMQ_STATE_FAILED,
    FEDMQ_STATE_ABORTED,
} fedmq_job_state_t;

typedef struct {
    fedmq_name_t name;
    uint64_t id; /* 53 random bits, which distinguish jobs that had the same name */
    fedmq_job_state_t state;
    char *settings; /* JSON for a built-in workflow; nullptr for an external controller */
    char *error;    /* the cause of failure, or nullptr */
    /* `error` without what only admins may read. Empty in a record of version 0.1.0. */
    char public_error[sizeof(fedmq_error_t){}.text];
    fedmq_name_t owner; /* the identity that created the job */
    struct {
        double rho; /* spent: see broker/rules/accountant.h */
        double delta;
    } privacy;
    bool is_corrupt; /* job.json is invalid, and must not be overwritten */
} fedmq_job_record_t;

typedef struct {
    fedmq_name_t name;
    fedmq_snapshot_t snapshot;
} fedmq_named_snapshot_t;

/* "running", "finished", "failed" or "aborted". */
const char *fedmq_get_job_state_name(fedmq_job_state_t state);

/* Creates the broker's key, the roster, admin.kit and sites/NAME.kit in `directory`, or fails with
 * FEDMQ_EXISTS if any exists. The last `leaf_count` of `sites` are leaves. */
bool fedmq_store_create(const char *directory, const fedmq_address_t *address,
                        const char *const *sites, size_t site_count, size_t leaf_count,
                        fedmq_error_t *err);

/* Creates or updates a state directory whose key and roster are links into `keys_directory`, which
 * may be read-only and shared by several brokers. */
bool fedmq_store_create_linked(const char *directory, const char *keys_directory,
                               fedmq_error_t *err);

/* Locks `directory`, and removes temporary files. Fails with FEDMQ_NOT_FOUND if `directory` has no
 * broker key, and with FEDMQ_EXISTS if another broker holds the lock. */
fedmq_store_t *fedmq_store_open(const char *directory, fedmq_error_t *err);
void fedmq_store_close(fedmq_store_t **self_p);

const fedmq_kit_t *fedmq_store_get_broker_kit(const fedmq_store_t *self);

/* ---- The roster: one thread at a time ---- */

/* The result is valid until the roster changes. */
const fedmq_identity_t *fedmq_store_get_identities(const fedmq_store_t *self, size_t *count);

/* For an unknown `name`, returns an identity with only `name` set. */
fedmq_identity_t fedmq_store_find_identity(const fedmq_store_t *self, const char *name);

/* Adds or replaces `identity`, or removes it if it has no key. Atomic and durable. */
bool fedmq_store_put_identity(fedmq_store_t *self, const fedmq_identity_t *identity,
                              fedmq_error_t *err);

const fedmq_roster_versions_t *fedmq_store_get_roster_versions(const fedmq_store_t *self);

/* Sets `is_stale` durably, unless the roster contains `unknown_version` by now. */
bool fedmq_store_mark_roster_stale(fedmq_store_t *self, uint64_t unknown_version,
                                   fedmq_error_t *err);

/* Clears `is_stale` durably. The roster then contains `unknown_version` and all up to now. */
bool fedmq_store_confirm_roster(fedmq_store_t *self, uint64_t unknown_version, fedmq_error_t *err);

/* ---- Jobs ---- */

/* Returns all records, sorted by name. A corrupt record is returned as failed, with the cause; a
 * read error fails the call. */
fedmq_job_record_t *fedmq_store_load_jobs(fedmq_store_t *self, size_t *count, fedmq_error_t *err);
void fedmq_store_free_records(fedmq_job_record_t *records, size_t count);

/* `job` must not be a known job. Fails with FEDMQ_EXISTS if jobs/JOB contains a user's files. */
bool fedmq_store_check_name_unused(const fedmq_store_t *self, const char *job, fedmq_error_t *err);

/* Creates a job together with its initial models, atomically and durably. */
bool fedmq_store_create_job(fedmq_store_t *self, const fedmq_job_record_t *record,
                            const fedmq_named_snapshot_t *models, size_t model_count,
                            fedmq_error_t *err);

/* Sets *is_same if `params` has the tensors that the job was created with under `name`.
 * FEDMQ_NOT_FOUND if those are unknown. */
bool fedmq_store_match_initial_model(fedmq_store_t *self, const char *job, const char *name,
                                     const fedmq_params_t *params, bool *is_same,
                                     fedmq_error_t *err);

/* Atomic and durable. A job exists from its first record on. */
bool fedmq_store_save_record(fedmq_store_t *self, const fedmq_job_record_t *record,
                             fedmq_error_t *err);

/* Atomic and durable. */
bool fedmq_store_delete_job(fedmq_store_t *self, const char *job, fedmq_error_t *err);

/* Writes jobs/JOB/NAME.safetensors, atomically and durably, and keeps the previous checkpoint. */
bool fedmq_store_save_model(fedmq_store_t *self, const char *job, const char *name,
                            const fedmq_snapshot_t *model, fedmq_error_t *err);

/* Reads and verifies a saved model; FEDMQ_NOT_FOUND if none was saved. On success err->code is
 * FEDMQ_OK, unless the load fell back to the previous checkpoint: then `err` holds the cause. */
bool fedmq_store_load_model(fedmq_store_t *self, const char *job, const char *name,
                            fedmq_snapshot_t *model, fedmq_error_t *err);

/* Reads only the header: if the values are corrupt, a load returns an earlier round. Returns false
 * if no header is readable. */
bool fedmq_store_read_saved_round(fedmq_store_t *self, const char *job, const char *name,
                                  uint64_t *round);
