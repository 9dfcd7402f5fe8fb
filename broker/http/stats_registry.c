#include "broker/http/stats_registry.h"

#include "common/alloc.h"
#include "common/clock.h"

#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/queue.h>

const char *const fedmq_phase_names[] = {"away",   "download", "training", "queued",
                                         "upload", "idle",     "gone"};
const char *const fedmq_result_status_names[] = {"accepted", "failed", "late", "missing"};
const double fedmq_bucket_seconds[] = {0.01, 0.1, 1, 5, 20, 60, 300, 1200, 3600, INFINITY};

struct fedmq_stats_entry {
    fedmq_stats_registry_t *registry;
    TAILQ_ENTRY(fedmq_stats_entry) link;
    fedmq_job_stats_t stats;
    char *history_path;
    fedmq_site_stats_t *sites;
    size_t site_capacity;
    fedmq_timeline_t *timelines; /* a ring buffer, allocated at the first task */
    uint64_t last_task;
};

/* Only the writer modifies the data, so it reads without the mutex. */
struct fedmq_stats_registry {
    pthread_mutex_t mutex;
    fedmq_broker_stats_t stats;
    TAILQ_HEAD(, fedmq_stats_entry) jobs;
    uint64_t last_serial;
};

fedmq_stats_registry_t *fedmq_stats_registry_new(void)
{
    fedmq_stats_registry_t *self = fedmq_alloc(1, sizeof *self);
    pthread_mutex_init(&self->mutex, nullptr);
    TAILQ_INIT(&self->jobs);
    return self;
}

void fedmq_stats_registry_destroy(fedmq_stats_registry_t **self_p)
{
    if (*self_p)
        pthread_mutex_destroy(&(*self_p)->mutex);
    free(*self_p);
    *self_p = nullptr;
}

void fedmq_stats_update_broker(fedmq_stats_registry_t *self, fedmq_broker_stats_t stats)
{
    pthread_mutex_lock(&self->mutex);
    self->stats = stats;
    pthread_mutex_unlock(&self->mutex);
}

fedmq_stats_entry_t *fedmq_stats_add_job(fedmq_stats_registry_t *self, const char *name,
                                         char *history_path)
{
    fedmq_stats_entry_t *job = fedmq_alloc(1, sizeof *job);
    job->registry = self;
    job->history_path = history_path;
    job->stats.serial = ++self->last_serial;
    snprintf(job->stats.name, sizeof job->stats.name, "%s", name);
    pthread_mutex_lock(&self->mutex);
    TAILQ_INSERT_TAIL(&self->jobs, job, link);
    pthread_mutex_unlock(&self->mutex);
    return job;
}

void fedmq_stats_remove_job(fedmq_stats_entry_t **job_p)
{
    fedmq_stats_entry_t *job = *job_p;
    *job_p = nullptr;
    pthread_mutex_lock(&job->registry->mutex);
    TAILQ_REMOVE(&job->registry->jobs, job, link);
    pthread_mutex_unlock(&job->registry->mutex);
    free(job->timelines);
    free(job->sites);
    free(job->history_path);
    free(job);
}

void fedmq_stats_set_summary(fedmq_stats_entry_t *job, const fedmq_job_summary_t *summary)
{
    pthread_mutex_lock(&job->registry->mutex);
    job->stats.summary = *summary;
    pthread_mutex_unlock(&job->registry->mutex);
}

void fedmq_stats_add_site(fedmq_stats_entry_t *job, const char *name)
{
    fedmq_site_stats_t site = {.phase = FEDMQ_PHASE_REMOVED, .since_us = fedmq_get_time_us()};
    snprintf(site.span.site, sizeof site.span.site, "%s", name);
    pthread_mutex_lock(&job->registry->mutex);
    job->sites =
        fedmq_grow(job->sites, &job->site_capacity, job->stats.site_count + 1, sizeof site);
    job->sites[job->stats.site_count++] = site;
    job->stats.phase_counts[site.phase]++;
    pthread_mutex_unlock(&job->registry->mutex);
}

/* Adds the time in the site's current phase to its open span. */
static void add_phase_time(fedmq_site_stats_t *site, uint64_t now_us)
{
    if (site->task)
        site->span.phase_us[site->phase] +=
            now_us - FEDMQ_MAX(site->since_us, site->span.started_us);
}

void fedmq_stats_set_phase(fedmq_stats_entry_t *job, size_t site_index, fedmq_phase_t phase)
{
    fedmq_site_stats_t *site = &job->sites[site_index];
    if (site->phase == phase)
        return;
    uint64_t now_us = fedmq_get_time_us();
    pthread_mutex_lock(&job->registry->mutex);
    add_phase_time(site, now_us);
    job->stats.phase_counts[site->phase]--;
    job->stats.phase_counts[phase]++;
    site->phase = phase;
    site->since_us = now_us;
    pthread_mutex_unlock(&job->registry->mutex);
}

/* Returns nullptr if a later task has overwritten the timeline. */
static fedmq_timeline_t *find_timeline(const fedmq_stats_entry_t *job, uint64_t task)
{
    fedmq_timeline_t *timeline = &job->timelines[task % FEDMQ_MAX_TIMELINES];
    return timeline->number == task ? timeline : nullptr;
}

uint64_t fedmq_stats_begin_task(fedmq_stats_entry_t *job, const char *name, uint64_t round,
                                size_t target_count)
{
    pthread_mutex_lock(&job->registry->mutex);
    if (!job->timelines)
        job->timelines = fedmq_alloc(FEDMQ_MAX_TIMELINES, sizeof *job->timelines);
    fedmq_timeline_t *timeline = &job->timelines[++job->last_task % FEDMQ_MAX_TIMELINES];
    *timeline = (fedmq_timeline_t){.number = job->last_task,
                                   .round = round,
                                   .target_count = target_count,
                                   .started_us = fedmq_get_time_us()};
    snprintf(timeline->name, sizeof timeline->name, "%s", name);
    pthread_mutex_unlock(&job->registry->mutex);
    return job->last_task;
}

void fedmq_stats_end_task(fedmq_stats_entry_t *job, uint64_t task, const char *status,
                          uint64_t started_us)
{
    uint64_t now_us = fedmq_get_time_us();
    size_t bucket = 0;
    while (fedmq_us_to_seconds(now_us - started_us) > fedmq_bucket_seconds[bucket])
        bucket++;
    fedmq_timeline_t *timeline = find_timeline(job, task);
    pthread_mutex_lock(&job->registry->mutex);
    job->stats.ended_task_count++;
    job->stats.tasks_us += now_us - started_us;
    job->stats.bucket_counts[bucket]++;
    if (timeline) {
        timeline->status = status;
        timeline->ended_us = now_us;
    }
    pthread_mutex_unlock(&job->registry->mutex);
}

void fedmq_stats_begin_span(fedmq_stats_entry_t *job, uint64_t task, size_t site_index)
{
    fedmq_site_stats_t *site = &job->sites[site_index];
    if (site->task == task)
        return;
    uint64_t now_us = fedmq_get_time_us();
    pthread_mutex_lock(&job->registry->mutex);
    site->task = task;
    site->span.started_us = now_us;
    memset(site->span.phase_us, 0, sizeof site->span.phase_us);
    pthread_mutex_unlock(&job->registry->mutex);
}

static void record_span(fedmq_stats_entry_t *job, fedmq_timeline_t *timeline,
                        const fedmq_site_span_t *span)
{
    job->stats.result_counts[span->result]++;
    for (size_t i = 0; i < FEDMQ_PHASE_COUNT; i++)
        job->stats.phase_us[i] += span->phase_us[i];
    if (!timeline)
        return;
    timeline->spans[timeline->span_count++ % FEDMQ_MAX_SPANS] = *span;
    timeline->accepted_count += span->result == FEDMQ_RESULT_ACCEPTED;
    for (size_t i = 0; i < FEDMQ_PHASE_COUNT; i++)
        timeline->phase_us[i] += span->phase_us[i];
}

void fedmq_stats_end_span(fedmq_stats_entry_t *job, uint64_t task, size_t site_index,
                          fedmq_result_status_t result, const char *cause)
{
    fedmq_site_stats_t *site = &job->sites[site_index];
    uint64_t now_us = fedmq_get_time_us();
    fedmq_site_span_t span = {.started_us =
                                  now_us}; /* empty if the task never waited for the site */
    pthread_mutex_lock(&job->registry->mutex);
    if (site->task == task) {
        add_phase_time(site, now_us);
        site->task = 0;
        span = site->span;
    }
    memcpy(span.site, site->span.site, sizeof span.site);
    span.result = result;
    record_span(job, find_timeline(job, task), &span);
    if (cause) {
        site->exclusion_count++;
        snprintf(site->exclusion_cause, sizeof site->exclusion_cause, "%s", cause);
    }
    pthread_mutex_unlock(&job->registry->mutex);
}

fedmq_broker_stats_t fedmq_stats_get_broker(fedmq_stats_registry_t *self)
{
    pthread_mutex_lock(&self->mutex);
    fedmq_broker_stats_t stats = self->stats;
    pthread_mutex_unlock(&self->mutex);
    return stats;
}

fedmq_job_stats_t *fedmq_stats_copy_jobs(fedmq_stats_registry_t *self, size_t *count)
{
    fedmq_job_stats_t *jobs = nullptr;
    size_t capacity = *count = 0;
    const fedmq_stats_entry_t *job;
    pthread_mutex_lock(&self->mutex);
    TAILQ_FOREACH (job, &self->jobs, link) {
        jobs = fedmq_grow(jobs, &capacity, *count + 1, sizeof *jobs);
        if (job->stats.summary.state)
            jobs[(*count)++] = job->stats;
    }
    pthread_mutex_unlock(&self->mutex);
    return jobs;
}

/* Locks the mutex. Returns an empty entry for a removed job. */
static const fedmq_stats_entry_t *lock_job(fedmq_stats_registry_t *self, uint64_t serial)
{
    static const fedmq_stats_entry_t removed;
    const fedmq_stats_entry_t *job;
    pthread_mutex_lock(&self->mutex);
    TAILQ_FOREACH (job, &self->jobs, link)
        if (job->stats.serial == serial)
            return job;
    return &removed;
}

fedmq_timeline_t *fedmq_stats_copy_timelines(fedmq_stats_registry_t *self, uint64_t serial,
                                             size_t *count)
{
    fedmq_timeline_t *timelines = fedmq_alloc(FEDMQ_MAX_TIMELINES, sizeof *timelines);
    const fedmq_stats_entry_t *job = lock_job(self, serial);
    *count = FEDMQ_MIN(job->last_task, FEDMQ_MAX_TIMELINES);
    for (size_t i = 0; i < *count; i++)
        timelines[i] = job->timelines[(job->last_task - *count + 1 + i) % FEDMQ_MAX_TIMELINES];
    pthread_mutex_unlock(&self->mutex);
    return timelines;
}

size_t fedmq_stats_copy_sites(fedmq_stats_registry_t *self, uint64_t serial, size_t first,
                              fedmq_site_stats_t *sites, size_t capacity)
{
    const fedmq_stats_entry_t *job = lock_job(self, serial);
    size_t count = 0;
    for (; count < capacity && first + count < job->stats.site_count; count++)
        sites[count] = job->sites[first + count];
    pthread_mutex_unlock(&self->mutex);
    uint64_t now_us = fedmq_get_time_us();
    for (size_t i = 0; i < count; i++)
        add_phase_time(&sites[i], now_us);
    return count;
}

char *fedmq_stats_get_history_path(fedmq_stats_registry_t *self, uint64_t serial)
{
    char *path = fedmq_strdup(lock_job(self, serial)->history_path);
    pthread_mutex_unlock(&self->mutex);
    return path;
}
