/* The weighted means of the metrics in a task's accepted responses. */
#include "broker/core/internal.h"

#include <math.h>

typedef struct {
    fedmq_metric_t metric;
    fedmq_metric_totals_t totals;
    size_t index; /* of its response */
} sample_t;

fedmq_metric_t *fedmq_metrics_copy(const fedmq_metric_t *metrics, size_t count)
{
    if (count == 0)
        return nullptr;
    size_t bytes = count * sizeof *metrics;
    for (size_t i = 0; i < count; i++)
        bytes += strlen(metrics[i].name) + 1;
    fedmq_metric_t *copy = fedmq_alloc(1, bytes);
    char *names = (char *)(copy + count);
    for (size_t i = 0; i < count; i++) {
        copy[i] = (fedmq_metric_t){names, metrics[i].value};
        names = stpcpy(names, metrics[i].name) + 1;
    }
    return copy;
}

static int compare_samples(const void *left, const void *right)
{
    const sample_t *a = left, *b = right;
    int order = strcmp(a->metric.name, b->metric.name);
    return order ? order : (a->index > b->index) - (a->index < b->index);
}

/* One site's NaN must not hide the others' values. Its own response still has it. */
static sample_t *sort_finite_samples(const fedmq_task_info_t *info, size_t *count)
{
    sample_t *samples = nullptr;
    size_t capacity = 0;
    for (size_t i = 0; i < info->response_count; i++) {
        const fedmq_response_t *response = &info->responses[i];
        size_t metric_count = fedmq_response_is_accepted(response) ? response->metric_count : 0;
        for (size_t m = 0; m < metric_count; m++) {
            if (!isfinite(response->metrics[m].value))
                continue;
            auto totals = response->partial ? response->partial->metric_totals[m]
                                            : (fedmq_metric_totals_t){response->weight, 1};
            samples = fedmq_grow(samples, &capacity, *count + 1, sizeof *samples);
            samples[(*count)++] = (sample_t){response->metrics[m], totals, i};
        }
    }
    if (samples)
        qsort(samples, *count, sizeof *samples, compare_samples);
    return samples;
}

void fedmq_task_average_metrics(fedmq_task_info_t *info)
{
    fedmq_task_result_t *result = &info->result;
    size_t sample_count = 0;
    FEDMQ_AUTO_FREE sample_t *samples = sort_finite_samples(info, &sample_count);
    size_t capacity = FEDMQ_MIN(sample_count, FEDMQ_MAX_METRICS);
    result->metrics = fedmq_alloc(capacity, sizeof *result->metrics);
    result->metric_totals = fedmq_alloc(capacity, sizeof *result->metric_totals);
    for (size_t i = 0; i < sample_count && result->metric_count < capacity;) {
        const char *name = samples[i].metric.name;
        long double weighted_sum = 0, unweighted_sum = 0, weight = 0;
        uint64_t site_count = 0;
        for (; i < sample_count && strcmp(samples[i].metric.name, name) == 0; i++) {
            long double value = samples[i].metric.value;
            weighted_sum += value * samples[i].totals.weight;
            unweighted_sum += value * samples[i].totals.site_count;
            weight += samples[i].totals.weight;
            site_count += samples[i].totals.site_count;
        }
        long double mean = weight > 0 ? weighted_sum / weight : unweighted_sum / site_count;
        result->metric_totals[result->metric_count] = (fedmq_metric_totals_t){weight, site_count};
        result->metrics[result->metric_count++] = (fedmq_metric_t){name, mean};
    }
}
