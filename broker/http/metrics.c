#include "broker/http/internal.h"
#include "common/alloc.h"
#include "common/clock.h"
#include "common/resources.h"

#include <math.h>
#include <time.h>

/* Writes one job's samples of the family `name`. */
typedef void job_writer_fn(FILE *out, const char *name, const fedmq_job_stats_t *job);

static void write_header(FILE *out, const char *name, const char *type, const char *help)
{
    fprintf(out, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
}

static void write_scalar(FILE *out, const char *name, const char *type, const char *help,
                         double value)
{
    write_header(out, name, type, help);
    fprintf(out, "%s %.15g\n", name, value);
}

/* Prometheus reserves the label "job". A job's name never needs escaping. */
static void write_sample(FILE *out, const char *name, const fedmq_job_stats_t *job, double value)
{
    fprintf(out, "%s{job_name=\"%s\"} %.15g\n", name, job->name, value);
}

static void write_labelled(FILE *out, const char *name, const fedmq_job_stats_t *job,
                           const char *label, const char *text, double value)
{
    fprintf(out, "%s{job_name=\"%s\",%s=\"%s\"} %.15g\n", name, job->name, label, text, value);
}

static void write_state(FILE *out, const char *name, const fedmq_job_stats_t *job)
{
    write_labelled(out, name, job, "state", job->summary.state, 1);
}

static void write_round(FILE *out, const char *name, const fedmq_job_stats_t *job)
{
    write_sample(out, name, job, (double)job->summary.round);
}

static void write_planned_rounds(FILE *out, const char *name, const fedmq_job_stats_t *job)
{
    if (job->summary.planned_rounds)
        write_sample(out, name, job, (double)job->summary.planned_rounds);
}

static void write_saved_round(FILE *out, const char *name, const fedmq_job_stats_t *job)
{
    write_sample(out, name, job, (double)job->summary.saved_round);
}

static void write_task_age(FILE *out, const char *name, const fedmq_job_stats_t *job)
{
    uint64_t since_us = job->summary.oldest_task_us;
    write_sample(out, name, job,
                 since_us ? fedmq_us_to_seconds(fedmq_get_time_us() - since_us) : 0);
}

static void write_site_counts(FILE *out, const char *name, const fedmq_job_stats_t *job)
{
    for (size_t i = 0; i < FEDMQ_PHASE_COUNT; i++)
        write_labelled(out, name, job, "phase", fedmq_phase_names[i], (double)job->phase_counts[i]);
}

static void write_site_seconds(FILE *out, const char *name, const fedmq_job_stats_t *job)
{
    for (size_t i = 0; i < FEDMQ_PHASE_COUNT; i++)
        write_labelled(out, name, job, "phase", fedmq_phase_names[i],
                       fedmq_us_to_seconds(job->phase_us[i]));
}

static void write_result_counts(FILE *out, const char *name, const fedmq_job_stats_t *job)
{
    for (size_t i = 0; i < FEDMQ_RESULT_STATUS_COUNT; i++)
        write_labelled(out, name, job, "result", fedmq_result_status_names[i],
                       (double)job->result_counts[i]);
}

static void write_histogram(FILE *out, const char *name, const fedmq_job_stats_t *job)
{
    char sample_name[80], bound[16];
    snprintf(sample_name, sizeof sample_name, "%s_bucket", name);
    for (uint64_t i = 0, count = 0; i < FEDMQ_BUCKET_COUNT; i++) {
        count += job->bucket_counts[i];
        snprintf(bound, sizeof bound, "%g", fedmq_bucket_seconds[i]);
        write_labelled(out, sample_name, job, "le", isinf(fedmq_bucket_seconds[i]) ? "+Inf" : bound,
                       (double)count);
    }
    snprintf(sample_name, sizeof sample_name, "%s_sum", name);
    write_sample(out, sample_name, job, fedmq_us_to_seconds(job->tasks_us));
    snprintf(sample_name, sizeof sample_name, "%s_count", name);
    write_sample(out, sample_name, job, (double)job->ended_task_count);
}

static const struct {
    const char *name, *type, *help;
    job_writer_fn *write;
    bool requires_sites; /* limits the series of jobs that are only on disk */
} families[] = {
    {"fedmq_job_state", "gauge", "1 for the job's current state.", write_state, false},
    {"fedmq_job_round", "gauge", "Completed rounds.", write_round, false},
    {"fedmq_job_planned_rounds", "gauge", "Planned rounds.", write_planned_rounds, false},
    {"fedmq_job_saved_round", "gauge", "Round of the saved model.", write_saved_round, false},
    {"fedmq_job_open_task_seconds", "gauge", "Age of the oldest open task.", write_task_age, true},
    {"fedmq_job_sites", "gauge", "Sites by phase.", write_site_counts, true},
    {"fedmq_job_site_seconds_total", "counter", "Time that tasks waited for sites, by phase.",
     write_site_seconds, true},
    {"fedmq_job_results_total", "counter", "Results of sites in tasks.", write_result_counts, true},
    {"fedmq_job_task_duration_seconds", "histogram", "Duration of tasks.", write_histogram, true},
};

static void write_process_metrics(FILE *out)
{
    struct timespec cpu;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &cpu);
    write_scalar(out, "process_cpu_seconds_total", "counter", "User and system CPU time.",
                 (double)cpu.tv_sec + (double)cpu.tv_nsec / 1e9);
    write_scalar(out, "process_resident_memory_bytes", "gauge", "Resident memory.",
                 (double)fedmq_get_resident_bytes());
    write_scalar(out, "fedmq_memory_limit_bytes", "gauge", "The broker's memory limit.",
                 (double)fedmq_get_memory_bytes());
}

void fedmq_metrics_write(FILE *out, fedmq_stats_registry_t *registry)
{
    write_header(out, "fedmq_build_info", "gauge", "1, with the broker's version.");
    fputs("fedmq_build_info{version=\"" FEDMQ_VERSION "\"} 1\n", out);
    write_process_metrics(out);
    fedmq_broker_stats_t stats = fedmq_stats_get_broker(registry);
    write_scalar(out, "fedmq_loop_silence_seconds", "gauge", "Time since the last loop iteration.",
                 stats.now_us ? fedmq_us_to_seconds(fedmq_get_time_us() - stats.now_us) : 0);
    write_scalar(out, "fedmq_chunk_bytes_total", "counter", "Chunk bytes sent and received.",
                 (double)stats.moved_bytes);
    write_scalar(out, "fedmq_stage_bytes", "gauge", "Memory used for incoming updates.",
                 (double)stats.staged_bytes);
    write_scalar(out, "fedmq_stage_budget_bytes", "gauge", "Memory budget for incoming updates.",
                 (double)stats.stage_budget_bytes);

    size_t count;
    fedmq_job_stats_t *jobs = fedmq_stats_copy_jobs(registry, &count);
    for (size_t f = 0; f < FEDMQ_COUNT(families); f++) {
        write_header(out, families[f].name, families[f].type, families[f].help);
        for (size_t i = 0; i < count; i++)
            if (jobs[i].site_count > 0 || !families[f].requires_sites)
                families[f].write(out, families[f].name, &jobs[i]);
    }
    free(jobs);
}
