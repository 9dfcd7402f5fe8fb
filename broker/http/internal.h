/* The content that the server returns. Only the server's thread calls these functions. */
#pragma once

#include "broker/http/stats_registry.h"

#include <jansson.h>
#include <stdio.h>

/* An embedded file of dashboard/. Assets contain no job data, so they require no token. */
typedef struct {
    const char *path, *type, *text;
} fedmq_asset_t;

/* Returns nullptr if no asset has this URL path. */
const fedmq_asset_t *fedmq_asset_find(const char *path);

/* Writes Prometheus's text format. The output names jobs, but never sites or their metrics. */
void fedmq_metrics_write(FILE *out, fedmq_stats_registry_t *registry);

/* The sites' metrics by round, read on demand from the jobs' histories, which outlast a restart. */
typedef struct fedmq_series_cache fedmq_series_cache_t;

/* The caller frees the result. */
fedmq_series_cache_t *fedmq_series_cache_new(fedmq_stats_registry_t *registry);

/* Returns [{"task", "metric", "points": [[round, value], ...]}, ...], of bounded size. Each call
 * reads a bounded number of new bytes, and sets *is_behind if more may remain. */
json_t *fedmq_series_cache_describe(fedmq_series_cache_t *self, const fedmq_job_stats_t *job,
                                    bool *is_behind);

/* Returns the dashboard's data, whose size is independent of the number of sites and rounds: a
 * summary of each job, and the details of `job`, or else of the first job with sites, or else of
 * the last. Lists only sites whose names contain `filter`. `job` and `filter` may be nullptr. */
json_t *fedmq_build_view(fedmq_stats_registry_t *registry, fedmq_series_cache_t *series,
                         const char *job, const char *filter);
