#include "broker/http/internal.h"
#include "common/alloc.h"
#include "common/clock.h"

#include <string.h>

enum { MAX_LISTED_SITES = 50, BATCH_SITE_COUNT = 128 };

typedef int compare_sites_fn(const fedmq_site_stats_t *a, const fedmq_site_stats_t *b);

/* The first `count` sites in a sort order, selected in one pass. */
typedef struct {
    size_t count;
    fedmq_site_stats_t sites[MAX_LISTED_SITES];
} top_sites_t;

typedef struct {
    uint64_t now_us;
    size_t task_count, match_count;
    fedmq_timeline_t *tasks;
    top_sites_t listed;
    struct {
        top_sites_t first;
        uint64_t phase_counts[FEDMQ_PHASE_COUNT];
    } awaited[FEDMQ_MAX_TIMELINES]; /* indexed as `tasks` */
} site_summary_t;

static void insert_site(top_sites_t *list, size_t limit, compare_sites_fn *compare,
                        const fedmq_site_stats_t *site)
{
    size_t index = list->count;
    while (index > 0 && compare(site, &list->sites[index - 1]) < 0)
        index--;
    if (index == limit)
        return;
    list->count += list->count < limit;
    memmove(&list->sites[index + 1], &list->sites[index], (list->count - 1 - index) * sizeof *site);
    list->sites[index] = *site;
}

static int compare_by_phase(const fedmq_site_stats_t *a, const fedmq_site_stats_t *b)
{
    return a->phase != b->phase ? (int)a->phase - (int)b->phase
                                : strverscmp(a->span.site, b->span.site);
}

/* Disconnected sites first, then excluded sites, then by name. Sorting by phase would move rows too
 * often to read. */
static int compare_by_health(const fedmq_site_stats_t *a, const fedmq_site_stats_t *b)
{
    int order = (b->phase == FEDMQ_PHASE_DISCONNECTED) - (a->phase == FEDMQ_PHASE_DISCONNECTED);
    if (order == 0)
        order = (b->exclusion_count > 0) - (a->exclusion_count > 0);
    return order ? order : strverscmp(a->span.site, b->span.site);
}

static void add_site(site_summary_t *self, const fedmq_site_stats_t *site, const char *filter)
{
    if (!filter || strcasestr(site->span.site, filter)) {
        self->match_count++;
        insert_site(&self->listed, MAX_LISTED_SITES, compare_by_health, site);
    }
    uint64_t i = site->task - self->tasks[0].number;
    if (i < self->task_count && !self->tasks[i].status) {
        self->awaited[i].phase_counts[site->phase]++;
        insert_site(&self->awaited[i].first, FEDMQ_MAX_SPANS, compare_by_phase, site);
    }
}

static site_summary_t *summarize_sites(fedmq_stats_registry_t *registry, uint64_t serial,
                                       const char *filter)
{
    site_summary_t *self = fedmq_alloc(1, sizeof *self);
    self->tasks = fedmq_stats_copy_timelines(registry, serial, &self->task_count);
    fedmq_site_stats_t sites[BATCH_SITE_COUNT];
    for (size_t first = 0, count;
         (count = fedmq_stats_copy_sites(registry, serial, first, sites, BATCH_SITE_COUNT)) > 0;
         first += count)
        for (size_t i = 0; i < count; i++)
            add_site(self, &sites[i], filter);
    self->now_us = fedmq_get_time_us();
    return self;
}

/* `text` may have been truncated inside a UTF-8 sequence. */
static json_t *sanitize_string(const char *text)
{
    char *copy = fedmq_sanitize_text(fedmq_strdup(text));
    json_t *string = json_string(copy);
    free(copy);
    return string;
}

/* Returns the nonzero `values`, divided by `unit`, by phase name. */
static json_t *describe_phases(const uint64_t *values, double unit)
{
    json_t *object = json_object();
    for (size_t i = 0; i < FEDMQ_PHASE_COUNT; i++)
        if (values[i])
            json_object_set_new(object, fedmq_phase_names[i], json_real((double)values[i] / unit));
    return object;
}

static json_t *describe_span(const fedmq_timeline_t *task, const fedmq_site_span_t *span,
                             const char *key, const char *value)
{
    return json_pack("{ss sf so ss}", "site", span->site, "start",
                     fedmq_us_to_seconds(span->started_us - task->started_us), "seconds",
                     describe_phases(span->phase_us, 1e6), key, value);
}

/* Lists the awaited sites, and then the finished sites, latest first. */
static json_t *describe_spans(const fedmq_timeline_t *task, const top_sites_t *awaited)
{
    json_t *spans = json_array();
    for (const fedmq_site_stats_t *site = awaited->sites; site < awaited->sites + awaited->count;
         site++)
        json_array_append_new(
            spans, describe_span(task, &site->span, "phase", fedmq_phase_names[site->phase]));
    for (size_t i = 1; i <= FEDMQ_MIN(task->span_count, FEDMQ_MAX_SPANS - awaited->count); i++) {
        const fedmq_site_span_t *span = &task->spans[(task->span_count - i) % FEDMQ_MAX_SPANS];
        json_array_append_new(
            spans, describe_span(task, span, "fate", fedmq_result_status_names[span->result]));
    }
    return spans;
}

static json_t *describe_tasks(const site_summary_t *self)
{
    json_t *tasks = json_array();
    for (size_t i = 0; i < self->task_count; i++) {
        const fedmq_timeline_t *task = &self->tasks[i];
        uint64_t until_us = task->status ? task->ended_us : self->now_us;
        json_array_append_new(
            tasks,
            json_pack("{sI ss sI ss sf sI sI sI so so so}", "number", (json_int_t)task->number,
                      "name", task->name, "round", (json_int_t)task->round, "status",
                      task->status ? task->status : "open", "seconds",
                      fedmq_us_to_seconds(until_us - task->started_us), "targets",
                      (json_int_t)task->target_count, "finished", (json_int_t)task->span_count,
                      "accepted", (json_int_t)task->accepted_count, "site_seconds",
                      describe_phases(task->phase_us, 1e6), "awaited",
                      describe_phases(self->awaited[i].phase_counts, 1), "spans",
                      describe_spans(task, &self->awaited[i].first)));
    }
    return tasks;
}

static json_t *describe_sites(const site_summary_t *self)
{
    json_t *sites = json_array();
    for (size_t i = 0; i < self->listed.count; i++) {
        const fedmq_site_stats_t *site = &self->listed.sites[i];
        json_array_append_new(sites, json_pack("{ss ss sf sI so}", "name", site->span.site, "phase",
                                               fedmq_phase_names[site->phase], "seconds",
                                               fedmq_us_to_seconds(self->now_us - site->since_us),
                                               "left_out", (json_int_t)site->exclusion_count,
                                               "cause", sanitize_string(site->exclusion_cause)));
    }
    return sites;
}

static json_t *describe_job(const fedmq_job_stats_t *job)
{
    return json_pack("{ss ss sI sI}", "name", job->name, "state", job->summary.state, "round",
                     (json_int_t)job->summary.round, "rounds",
                     (json_int_t)job->summary.planned_rounds);
}

static json_t *describe_job_details(fedmq_stats_registry_t *registry, fedmq_series_cache_t *series,
                                    const fedmq_job_stats_t *job, const char *filter)
{
    bool is_behind;
    json_t *curves = fedmq_series_cache_describe(series, job, &is_behind),
           *detail = describe_job(job);
    site_summary_t *sites = summarize_sites(registry, job->serial, filter);
    json_t *fields = json_pack(
        "{so so sI so so sb so so sI}", "workflow", sanitize_string(job->summary.workflow), "error",
        sanitize_string(job->summary.error), "saved_round", (json_int_t)job->summary.saved_round,
        "phases", describe_phases(job->phase_counts, 1), "curves", curves, "is_behind", is_behind,
        "tasks", describe_tasks(sites), "sites", describe_sites(sites), "matches",
        (json_int_t)sites->match_count);
    json_object_update_new(detail, fields);
    free(sites->tasks);
    free(sites);
    return detail;
}

static const fedmq_job_stats_t *select_job(const fedmq_job_stats_t *jobs, size_t count,
                                           const char *name)
{
    for (size_t i = 0; name && i < count; i++)
        if (strcmp(jobs[i].name, name) == 0)
            return &jobs[i];
    for (size_t i = 0; i < count; i++)
        if (jobs[i].site_count > jobs[i].phase_counts[FEDMQ_PHASE_REMOVED])
            return &jobs[i];
    return count > 0 ? &jobs[count - 1] : nullptr;
}

json_t *fedmq_build_view(fedmq_stats_registry_t *registry, fedmq_series_cache_t *series,
                         const char *job, const char *filter)
{
    size_t count;
    fedmq_job_stats_t *jobs = fedmq_stats_copy_jobs(registry, &count);
    json_t *summaries = json_array();
    for (size_t i = 0; i < count; i++)
        json_array_append_new(summaries, describe_job(&jobs[i]));
    const fedmq_job_stats_t *selected = select_job(jobs, count, job);
    json_t *view =
        json_pack("{ss so so?}", "version", FEDMQ_VERSION, "jobs", summaries, "job",
                  selected ? describe_job_details(registry, series, selected, filter) : nullptr);
    free(jobs);
    return view;
}
