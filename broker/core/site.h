/* A site in one job. It lives as long as the job. A leaf is one site that represents many. */
#pragma once

#include "broker/core/job.h"
#include "broker/scheduler/scheduler.h"
#include "common/wire/partial_metadata.h"

typedef enum {
    FEDMQ_SITE_REMOVED,
    FEDMQ_SITE_DISCONNECTED, /* and still awaited */
    FEDMQ_SITE_CONNECTED,
} fedmq_site_state_t;

/* What a site's "hello" says. */
typedef struct {
    fedmq_session_t *session;
    void *owner; /* the host's */
    bool is_leaf;
    uint64_t collective_id; /* of the collective run in which it has had a rank, or 0 */
} fedmq_site_connection_t;

typedef struct {
    fedmq_job_t *job;
    fedmq_site_t index;
    fedmq_name_t name;
    fedmq_site_state_t state;
    fedmq_site_connection_t connection; /* `session` and `owner` are nullptr while disconnected */
    bool has_left, is_revoked;
    uint64_t assignment;   /* that it is working on, or 0 */
    void *deferred_state;  /* a reducer's, while that defers the site's ack */
    char *exclusion_cause; /* the latest, or nullptr */
    uint64_t exclusion_count;
} fedmq_site_info_t;

typedef struct {
    uint64_t received_bytes, total_bytes;
    bool is_queued; /* it waits for storage */
} fedmq_upload_progress_t;

/* nullptr if the job has no such site. */
fedmq_job_site_t *fedmq_job_find_site(const fedmq_job_t *job, const char *name);
fedmq_job_site_t *fedmq_job_find_or_add_site(fedmq_job_t *job, const char *name);

/* All `site_count` sites, by name. The caller frees the array. */
fedmq_job_site_t **fedmq_job_sort_sites(const fedmq_job_t *job);

const fedmq_site_info_t *fedmq_job_site_get_info(const fedmq_job_site_t *self);

void fedmq_job_site_connect(fedmq_job_site_t *self, fedmq_site_connection_t connection);
void fedmq_job_site_disconnect(fedmq_job_site_t *self, bool has_left);

/* For a site that is not connected and cannot connect. No task waits for it. */
void fedmq_job_site_revoke(fedmq_job_site_t *self);

/* Has the host end the site's session for good. */
void fedmq_job_site_reject(fedmq_job_site_t *self, const fedmq_error_t *error);

/* A disconnected site has exceeded site_timeout. */
void fedmq_job_site_remove(fedmq_job_site_t *self);

/* Why a task no longer waits for a site that is not connected. */
const char *fedmq_job_site_get_absence_cause(const fedmq_job_site_t *self);

/* Takes the message, which is dropped unless the site is connected. */
void fedmq_job_site_send(const fedmq_job_site_t *self, fedmq_message_builder_t *message);

/* The sites that it represents: itself, or those of a leaf. */
fedmq_site_counts_t fedmq_job_site_get_counts(const fedmq_job_site_t *self);

/* The entry LEAF/NAME for a site of this leaf, which never connects and has no counts. */
fedmq_job_site_t *fedmq_job_site_find_or_add_child(fedmq_job_site_t *self, const char *name);

/* A restarted leaf has responded, so the sites that have not returned to it no longer count. */
void fedmq_job_site_drop_unseen_children(fedmq_job_site_t *self);

/* False if it has no update in progress. */
bool fedmq_job_site_get_upload_progress(const fedmq_job_site_t *self,
                                        fedmq_upload_progress_t *progress);

/* Accepts or rejects the update that has this `review_id`, if it is still under review. */
void fedmq_job_site_complete_review(fedmq_job_site_t *self, uint64_t review_id,
                                    const char *rejection_reason);

/* Sends the ack that a reducer has deferred. A `rejection_reason` of nullptr accepts. */
void fedmq_job_site_send_deferred_ack(fedmq_job_site_t *self, const char *rejection_reason,
                                      bool is_late);
