/* The messages that report a task's responses and result to its controller. */
#include "broker/drivers/controller/internal.h"

#include <math.h>

/* A page of this size plus any one response fits in a message. */
constexpr size_t PAGE_BYTES = 1 << 20;

/* The relative difference between two sums of the same weights. */
constexpr double WEIGHT_TOLERANCE = 1e-11;

/* A leaf's mean of a metric is NaN unless all its sites that have weight sent a finite value. */
static void put_metrics(fedmq_message_builder_t *message, const fedmq_response_t *response)
{
    const fedmq_partial_metadata_t *partial = response->partial;
    FEDMQ_AUTO_FREE fedmq_metric_t *copy =
        partial ? fedmq_metrics_copy(response->metrics, response->metric_count) : nullptr;
    for (size_t i = 0; copy && i < response->metric_count; i++)
        if (partial->metric_totals[i].site_count < partial->site_count &&
            partial->metric_totals[i].weight < response->weight * (1 - WEIGHT_TOLERANCE))
            copy[i].value = NAN;
    fedmq_put_metrics(message, "metrics", copy ? copy : response->metrics, response->metric_count);
}

static void put_response(fedmq_requester_t *controller, fedmq_message_builder_t *message,
                         const char *key, const fedmq_response_t *response)
{
    fedmq_put_map(message, key);
    fedmq_put_text(message, "site", fedmq_job_site_get_info(response->site)->name);
    fedmq_put_uint(message, "round", response->round);
    fedmq_put_number(message, "weight", response->weight);
    put_metrics(message, response);
    fedmq_put_text(message, "error", response->error);
    fedmq_put_flag(message, "late", response->is_late);
    fedmq_put_flag(message, "diff", response->is_diff);
    fedmq_requester_put_handle(controller, message, &response->model, nullptr);
    fedmq_put_end(message);
}

void fedmq_send_response(fedmq_requester_t *controller, const fedmq_job_event_t *event)
{
    bool is_review = event->kind == FEDMQ_ON_UPDATE_REVIEW;
    const fedmq_task_spec_t *spec = event->task ? &fedmq_task_get_info(event->task)->spec : nullptr;
    if (spec && !is_review && !spec->notifies_responses)
        return;
    auto message = fedmq_begin_message(is_review ? "review" : "result");
    fedmq_put_uint(&message, "task", spec ? spec->options.id : 0);
    fedmq_put_uint(&message, "review", is_review ? event->response->review_id : 0);
    put_response(controller, &message, "result", event->response);
    fedmq_requester_send(controller, &message);
}

/* Starts at the response `index`, and returns the index at which the next page starts. */
static size_t put_page(fedmq_requester_t *controller, fedmq_message_builder_t *message,
                       const fedmq_task_info_t *task, size_t index)
{
    size_t max_bytes = message->bytes.size + PAGE_BYTES;
    fedmq_put_uint(message, "task", task->spec.options.id);
    fedmq_put_list(message, "results");
    for (; index < task->response_count && message->bytes.size < max_bytes; index++)
        if (!task->responses[index].is_missing)
            put_response(controller, message, nullptr, &task->responses[index]);
    fedmq_put_end(message);
    return index;
}

/* "done" has the first page, and is sent after the other pages. */
void fedmq_send_task_result(fedmq_requester_t *controller, const fedmq_task_info_t *task)
{
    const fedmq_task_result_t *result = &task->result;
    FEDMQ_AUTO_FREE char *error =
        result->detail ? fedmq_format("%s; %s", result->cause, result->detail) : nullptr;
    auto done = fedmq_begin_message("done");
    fedmq_put_uint(&done, "status", result->status);
    fedmq_put_text(&done, "error", error ? error : result->cause);
    fedmq_put_text(&done, "error_cause", result->cause);
    fedmq_put_text(&done, "error_detail", result->detail);
    fedmq_put_metrics(&done, "metrics", result->metrics, result->metric_count);
    fedmq_put_list(&done, "missing");
    for (size_t i = 0; i < task->response_count; i++)
        if (task->responses[i].is_missing)
            fedmq_put_text(&done, nullptr, fedmq_job_site_get_info(task->responses[i].site)->name);
    fedmq_put_end(&done);
    for (size_t index = put_page(controller, &done, task, 0); index < task->response_count;) {
        auto page = fedmq_begin_message("page");
        index = put_page(controller, &page, task, index);
        fedmq_requester_send(controller, &page);
    }
    fedmq_requester_put_handle(controller, &done, &result->model, nullptr);
    fedmq_requester_send(controller, &done);
}
