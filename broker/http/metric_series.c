#include "broker/http/internal.h"
#include "common/alloc.h"

#include <string.h>

enum { MAX_JOBS = 8, MAX_SERIES = 24, MAX_POINTS = 256, MAX_READ_BYTES = 1 << 20 };

typedef struct {
    double round, value;
} point_t;

/* Holds every `stride`th point, and the latest. */
typedef struct {
    fedmq_name_t task;
    char metric[FEDMQ_MAX_METRIC_NAME_BYTES + 1];
    uint64_t seen_count, stride;
    size_t count;
    point_t points[MAX_POINTS], latest;
} metric_series_t;

typedef struct {
    uint64_t serial, generation;
    off_t offset;
    size_t count;
    metric_series_t series[MAX_SERIES];
} history_cursor_t;

struct fedmq_series_cache {
    fedmq_stats_registry_t *registry;
    history_cursor_t cursors[MAX_JOBS]; /* of the jobs that were requested last */
    size_t next_eviction;
};

fedmq_series_cache_t *fedmq_series_cache_new(fedmq_stats_registry_t *registry)
{
    fedmq_series_cache_t *self = fedmq_alloc(1, sizeof *self);
    self->registry = registry;
    return self;
}

static history_cursor_t *get_cursor(fedmq_series_cache_t *self, const fedmq_job_stats_t *job)
{
    size_t i = 0;
    while (i < MAX_JOBS && self->cursors[i].serial != job->serial)
        i++;
    history_cursor_t *cursor = &self->cursors[i < MAX_JOBS ? i : self->next_eviction++ % MAX_JOBS];
    if (cursor->serial != job->serial || cursor->generation != job->summary.history_generation) {
        cursor->serial = job->serial;
        cursor->generation = job->summary.history_generation;
        cursor->offset = 0;
        cursor->count = 0;
    }
    return cursor;
}

/* Returns nullptr if a new series would exceed MAX_SERIES. */
static metric_series_t *find_or_add_series(history_cursor_t *cursor, const char *task,
                                           const char *metric)
{
    metric_series_t *series = cursor->series;
    for (; series < cursor->series + cursor->count; series++)
        if (strcmp(series->task, task) == 0 && strcmp(series->metric, metric) == 0)
            return series;
    if (cursor->count == MAX_SERIES)
        return nullptr;
    cursor->count++;
    *series = (metric_series_t){.stride = 1};
    snprintf(series->task, sizeof series->task, "%s", task);
    snprintf(series->metric, sizeof series->metric, "%s", metric);
    return series;
}

static void add_point(metric_series_t *series, point_t point)
{
    series->latest = point;
    if (series->seen_count++ % series->stride != 0)
        return;
    if (series->count == MAX_POINTS) {
        for (size_t i = 0; i < MAX_POINTS / 2; i++)
            series->points[i] = series->points[2 * i];
        series->count = MAX_POINTS / 2;
        series->stride *= 2;
    }
    series->points[series->count++] = point;
}

static void parse_line(history_cursor_t *cursor, const char *text, size_t bytes)
{
    json_auto_t *line = json_loadb(text, bytes, 0, nullptr);
    json_t *metrics, *value;
    const char *task, *metric;
    double round;
    if (json_unpack(line, "{sF ss so}", "round", &round, "task", &task, "metrics", &metrics) == 0) {
        json_object_foreach (metrics, metric, value) {
            metric_series_t *series =
                json_is_number(value) ? find_or_add_series(cursor, task, metric) : nullptr;
            if (series)
                add_point(series, (point_t){round, json_number_value(value)});
        }
    }
}

/* Returns true if MAX_READ_BYTES were read. An incomplete line is left for the next call. */
static bool read_new_lines(history_cursor_t *cursor, const char *path)
{
    FILE *file = path ? fopen(path, "re") : nullptr;
    if (!file)
        return false;
    fseeko(file, cursor->offset, SEEK_SET);
    off_t end = cursor->offset + MAX_READ_BYTES;
    char *line = nullptr;
    size_t capacity = 0;
    for (ssize_t bytes; cursor->offset < end && (bytes = getline(&line, &capacity, file)) > 0 &&
                        line[bytes - 1] == '\n';
         cursor->offset += bytes)
        parse_line(cursor, line, (size_t)bytes);
    free(line);
    fclose(file);
    return cursor->offset >= end;
}

static json_t *describe_series(const metric_series_t *series)
{
    json_t *points = json_array();
    bool ends_in_latest = (series->seen_count - 1) % series->stride == 0;
    for (size_t i = 0; i < series->count + !ends_in_latest; i++) {
        point_t point = i < series->count ? series->points[i] : series->latest;
        json_array_append_new(points, json_pack("[If]", (json_int_t)point.round, point.value));
    }
    return json_pack("{ss ss so}", "task", series->task, "metric", series->metric, "points",
                     points);
}

json_t *fedmq_series_cache_describe(fedmq_series_cache_t *self, const fedmq_job_stats_t *job,
                                    bool *is_behind)
{
    history_cursor_t *cursor = get_cursor(self, job);
    char *path = fedmq_stats_get_history_path(self->registry, job->serial);
    *is_behind = read_new_lines(cursor, path);
    free(path);
    json_t *series = json_array();
    for (size_t i = 0; i < cursor->count; i++)
        json_array_append_new(series, describe_series(&cursor->series[i]));
    return series;
}
