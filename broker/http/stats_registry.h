/* Monitoring data. The broker's thread writes it, at a constant cost per event. The server's thread
 * reads copies in small batches, so it never blocks the writer for long. */
#pragma once

#include "common/text.h"

typedef struct fedmq_stats_registry fedmq_stats_registry_t;
typedef struct fedmq_stats_entry fedmq_stats_entry_t;

enum {
    FEDMQ_MAX_TIMELINES = 32, /* per job, for its latest tasks */
    FEDMQ_MAX_SPANS = 12,     /* per timeline, for the sites that finished last */
    FEDMQ_BUCKET_COUNT = 10,  /* in the histogram of task durations */
};

/* In the order in which the dashboard lists sites. */
typedef enum {
    FEDMQ_PHASE_DISCONNECTED,
    FEDMQ_PHASE_DOWNLOAD,
    FEDMQ_PHASE_TRAINING,
    FEDMQ_PHASE_QUEUED, /* the update is ready, and waits for the broker's memory budget */
    FEDMQ_PHASE_UPLOAD,
    FEDMQ_PHASE_IDLE,
    FEDMQ_PHASE_REMOVED,
    FEDMQ_PHASE_COUNT,
} fedmq_phase_t;

typedef enum {
    FEDMQ_RESULT_ACCEPTED,
    FEDMQ_RESULT_FAILED, /* the site reported an error, or its update was rejected */
    FEDMQ_RESULT_LATE,
    FEDMQ_RESULT_MISSING,
    FEDMQ_RESULT_STATUS_COUNT,
} fedmq_result_status_t;

extern const char *const fedmq_phase_names[FEDMQ_PHASE_COUNT];
extern const char *const fedmq_result_status_names[FEDMQ_RESULT_STATUS_COUNT];
extern const double fedmq_bucket_seconds[FEDMQ_BUCKET_COUNT]; /* upper bounds */

typedef struct {
    uint64_t now_us;
    bool is_stopping;
    uint64_t moved_bytes, staged_bytes, stage_budget_bytes;
} fedmq_broker_stats_t;

typedef struct {
    const char *state; /* a static string; nullptr hides the job */
    fedmq_name_t workflow;
    char error[400];
    uint64_t round, planned_rounds, saved_round;
    uint64_t oldest_task_us;     /* when the oldest open task began, or 0 */
    uint64_t history_generation; /* changes when the history is truncated */
} fedmq_job_summary_t;

typedef struct {
    fedmq_name_t name;
    uint64_t serial; /* distinguishes the job from a deleted job with the same name */
    fedmq_job_summary_t summary;
    uint64_t site_count, phase_counts[FEDMQ_PHASE_COUNT];
    uint64_t result_counts[FEDMQ_RESULT_STATUS_COUNT],
        phase_us[FEDMQ_PHASE_COUNT]; /* over all spans */
    uint64_t ended_task_count, tasks_us, bucket_counts[FEDMQ_BUCKET_COUNT];
} fedmq_job_stats_t;

/* The time that one task waited for one site. */
typedef struct {
    fedmq_name_t site;
    uint64_t started_us, phase_us[FEDMQ_PHASE_COUNT];
    fedmq_result_status_t result;
} fedmq_site_span_t;

typedef struct {
    fedmq_site_span_t span; /* the latest */
    uint64_t task;          /* the task number of `span`; 0 after its end */
    fedmq_phase_t phase;
    uint64_t since_us, exclusion_count;
    char exclusion_cause[200]; /* the latest */
} fedmq_site_stats_t;

typedef struct {
    uint64_t number; /* from 1 */
    fedmq_name_t name;
    uint64_t round, target_count, started_us, ended_us;
    const char *status; /* a static string; nullptr while the task is open */
    uint64_t span_count, accepted_count, phase_us[FEDMQ_PHASE_COUNT];
    fedmq_site_span_t spans[FEDMQ_MAX_SPANS]; /* a ring buffer */
} fedmq_timeline_t;

static inline double fedmq_us_to_seconds(uint64_t us)
{
    return (double)us / 1e6;
}

fedmq_stats_registry_t *fedmq_stats_registry_new(void);

/* All jobs must have been removed. */
void fedmq_stats_registry_destroy(fedmq_stats_registry_t **self_p);

/* ---- The writer ----------------------------------------------------------------------------- */

void fedmq_stats_update_broker(fedmq_stats_registry_t *self, fedmq_broker_stats_t stats);

/* Takes ownership of `history_path`, a JSON Lines file with "round", "task" and "metrics". */
fedmq_stats_entry_t *fedmq_stats_add_job(fedmq_stats_registry_t *self, const char *name,
                                         char *history_path);
void fedmq_stats_remove_job(fedmq_stats_entry_t **job_p);
void fedmq_stats_set_summary(fedmq_stats_entry_t *job, const fedmq_job_summary_t *summary);

/* Sites are indexed from 0, in the order of addition. The initial phase is FEDMQ_PHASE_REMOVED. */
void fedmq_stats_add_site(fedmq_stats_entry_t *job, const char *name);
void fedmq_stats_set_phase(fedmq_stats_entry_t *job, size_t site_index, fedmq_phase_t phase);

/* Returns the task's number. */
uint64_t fedmq_stats_begin_task(fedmq_stats_entry_t *job, const char *name, uint64_t round,
                                size_t target_count);
void fedmq_stats_end_task(fedmq_stats_entry_t *job, uint64_t task, const char *status,
                          uint64_t started_us);

/* Records that `task` now waits for the site. Idempotent. */
void fedmq_stats_begin_span(fedmq_stats_entry_t *job, uint64_t task, size_t site_index);

/* `cause` is nullptr if the response was accepted. */
void fedmq_stats_end_span(fedmq_stats_entry_t *job, uint64_t task, size_t site_index,
                          fedmq_result_status_t result, const char *cause);

/* ---- The reader: it frees the results, and identifies a job by its serial ----------------- */

fedmq_broker_stats_t fedmq_stats_get_broker(fedmq_stats_registry_t *self);
fedmq_job_stats_t *fedmq_stats_copy_jobs(fedmq_stats_registry_t *self, size_t *count);

/* Oldest first. */
fedmq_timeline_t *fedmq_stats_copy_timelines(fedmq_stats_registry_t *self, uint64_t serial,
                                             size_t *count);

/* Copies up to `capacity` sites, from the index `first`, and returns their count. */
size_t fedmq_stats_copy_sites(fedmq_stats_registry_t *self, uint64_t serial, size_t first,
                              fedmq_site_stats_t *sites, size_t capacity);

/* Returns nullptr if the job has been removed. */
char *fedmq_stats_get_history_path(fedmq_stats_registry_t *self, uint64_t serial);
