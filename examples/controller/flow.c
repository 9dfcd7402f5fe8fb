/* A controller in C: it averages the sites of train.py until their loss stops decreasing. Start the
 * broker and the sites as described in flow.py, then run:
 *
 *     cc flow.c -lfedmq -o flow && ./flow demo/admin.kit
 */
#include <fedmq.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

enum { SITE_COUNT = 3, MAX_ROUNDS = 30 };

static fedmq_model_t *load_or_create_model(fedmq_controller_t *controller, fedmq_error_t *err)
{
    fedmq_tensor_t zeros = {.name = "w", .dtype = FEDMQ_F64, .rank = 1, .shape = (uint64_t[]){3}};
    fedmq_params_t *params = fedmq_params_new(&zeros, 1, err);
    fedmq_model_t *model = params ? fedmq_load_model_or(controller, params, err) : NULL;
    fedmq_params_release(&params);
    return model;
}

/* A failed task also has an outcome. This converts it to an error, which fails the job. */
static fedmq_outcome_t *broadcast_task(fedmq_controller_t *controller,
                                       const fedmq_request_t *request, fedmq_error_t *err)
{
    fedmq_outcome_t *outcome = fedmq_broadcast_model(controller, request, err);
    if (outcome && outcome->error) {
        err->code = FEDMQ_JOB_FAILED;
        snprintf(err->text, sizeof err->text, "%s: %s", request->name, outcome->error);
        fedmq_outcome_destroy(&outcome);
    }
    return outcome;
}

static bool train_model(fedmq_controller_t *controller, fedmq_model_t **model_p, fedmq_error_t *err)
{
    fedmq_request_t request = fedmq_request("train", *model_p);
    request.config = "{\"lr\": 0.5}";
    request.aggregate = FEDMQ_AGGREGATE_MEAN;
    fedmq_outcome_t *outcome = broadcast_task(controller, &request, err);
    if (!outcome)
        return false;
    fedmq_model_release(model_p);
    *model_p = fedmq_model_retain(outcome->model);
    fedmq_outcome_destroy(&outcome);
    return fedmq_save_model(controller, *model_p, NULL, err);
}

static bool evaluate_model(fedmq_controller_t *controller, fedmq_model_t *model, double *loss,
                           fedmq_error_t *err)
{
    fedmq_request_t request = fedmq_request("evaluate", model);
    request.round = fedmq_model_round(model);
    fedmq_outcome_t *outcome = broadcast_task(controller, &request, err);
    if (!outcome)
        return false;
    for (size_t i = 0; i < outcome->metric_count; i++)
        if (strcmp(outcome->metrics[i].name, "loss") == 0)
            *loss = outcome->metrics[i].value;
    fedmq_outcome_destroy(&outcome);
    printf("round %llu: loss %.4f\n", (unsigned long long)request.round, *loss);
    return true;
}

static bool run_flow(fedmq_controller_t *controller, void *user, fedmq_error_t *err)
{
    (void)user;
    fedmq_sites_t *sites = fedmq_wait_for_sites(controller, SITE_COUNT, 0, err);
    fedmq_model_t *model = sites ? load_or_create_model(controller, err) : NULL;
    fedmq_sites_destroy(&sites);

    bool ok = model != NULL;
    bool is_improving = true;
    double loss = INFINITY;
    while (ok && is_improving && fedmq_model_round(model) < MAX_ROUNDS) {
        double previous_loss = loss;
        ok = train_model(controller, &model, err) && evaluate_model(controller, model, &loss, err);
        is_improving = loss < 0.99 * previous_loss;
    }
    fedmq_model_release(&model);
    return ok;
}

int main(int argc, char **argv)
{
    if (argc != 2) {
        fprintf(stderr, "usage: %s ADMIN_KIT\n", argv[0]);
        return 2;
    }
    fedmq_options_t options = {.kit = argv[1], .job = "line"};
    fedmq_error_t err;
    if (fedmq_controller_run(&options, &(fedmq_flow_t){.run = run_flow}, &err))
        return 0;
    fprintf(stderr, "%s\n", err.text);
    return 1;
}
