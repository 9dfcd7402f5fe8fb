/* faults_controller KIT MODEL SITE_COUNT ROUND_COUNT: a reproducible FedAvg that uses all of a
 * controller's threads. Callbacks download each result, and a separate thread each mean. */
#include <fedmq.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct {
    const char *model_path;
    size_t site_count;
    uint64_t round_count;
    size_t review_count, result_count; /* owned by the callback thread during a task */
} job_t;

/* Errors are ignored: they imply a lost connection, which also fails the run. */
static void *download_model(void *model)
{
    fedmq_params_t *params = fedmq_model_params(model, &(fedmq_error_t){});
    fedmq_params_release(&params);
    return nullptr;
}

static void review_result(fedmq_event_t *event, void *user)
{
    job_t *job = user;
    job->review_count++;
    download_model(event->result->model);
}

static void count_result(const fedmq_result_t *result, void *user)
{
    job_t *job = user;
    job->result_count += result->error == nullptr;
}

static bool check_outcome(const job_t *job, const fedmq_outcome_t *outcome, fedmq_error_t *err)
{
    if (!outcome->error && job->result_count == job->site_count &&
        job->review_count >= job->site_count)
        return true;
    err->code = FEDMQ_JOB_FAILED;
    snprintf(err->text, sizeof err->text, "%zu reviews and %zu results: %.900s", job->review_count,
             job->result_count, outcome->error ? outcome->error : "expected one of each per site");
    return false;
}

static bool run_round(fedmq_controller_t *controller, job_t *job, const fedmq_sites_t *sites,
                      fedmq_model_t **model_p, fedmq_error_t *err)
{
    fedmq_request_t request = fedmq_request("train", *model_p);
    request.targets = sites->names;
    request.target_count = request.quorum = sites->count;
    request.aggregate = FEDMQ_AGGREGATE_MEAN;
    request.reproducible = true;
    request.on_result = count_result;
    request.user = job;
    job->review_count = job->result_count = 0;

    pthread_t download_thread;
    if (pthread_create(&download_thread, nullptr, download_model, *model_p) != 0)
        abort();
    fedmq_outcome_t *outcome = fedmq_broadcast_model(controller, &request, err);
    pthread_join(download_thread, nullptr);
    bool ok = outcome && check_outcome(job, outcome, err);
    if (ok) {
        fedmq_model_release(model_p);
        *model_p = fedmq_model_retain(outcome->model);
    }
    fedmq_outcome_destroy(&outcome);
    return ok && fedmq_save_model(controller, *model_p, nullptr, err);
}

static bool run_job(fedmq_controller_t *controller, void *user, fedmq_error_t *err)
{
    job_t *job = user;
    fedmq_model_t *model = fedmq_load_model(controller, job->model_path, err);
    fedmq_sites_t *sites =
        model ? fedmq_wait_for_sites(controller, job->site_count, 0, err) : nullptr;
    bool ok = sites != nullptr;
    while (ok && fedmq_model_round(model) < job->round_count)
        ok = run_round(controller, job, sites, &model, err);
    fedmq_sites_destroy(&sites);
    fedmq_model_release(&model);
    return ok;
}

int main(int argc, char **argv)
{
    if (argc != 5)
        return 2;
    job_t job = {.model_path = argv[2],
                 .site_count = strtoul(argv[3], nullptr, 10),
                 .round_count = strtoull(argv[4], nullptr, 10)};
    fedmq_flow_t flow = {.run = run_job,
                         .on_event = review_result,
                         .events = 1U << FEDMQ_EVENT_BEFORE_ACCEPT,
                         .user = &job};
    fedmq_error_t err;
    if (fedmq_controller_run(&(fedmq_options_t){.kit = argv[1], .job = "job"}, &flow, &err))
        return 0;
    fprintf(stderr, "%s\n", err.text);
    return 1;
}
