/* Results and outcomes, which point into the messages that carry them. */
#include "common/alloc.h"
#include "worker/controller/controller.h"

typedef struct {
    fedmq_outcome_t outcome;     /* first, for casts from fedmq_outcome_t */
    fedmq_message_queue_t pages; /* the "done" message, then the "page" messages */
    fedmq_result_t *results;
} owned_outcome_t;

fedmq_result_t fedmq_result_read(fedmq_controller_t *self, fedmq_value_t fields)
{
    fedmq_result_t result = {.site = fedmq_get_required_text(fields, "site"),
                             .round = fedmq_get_uint(fields, "round"),
                             .weight = fedmq_get_number(fields, "weight"),
                             .error = fedmq_get_text(fields, "error"),
                             .late = fedmq_get_flag(fields, "late"),
                             .model = fedmq_model_read(self, fedmq_get_field(fields, "model")),
                             .is_diff = fedmq_get_flag(fields, "diff")};
    result.metrics = fedmq_get_metrics(fields, "metrics", &result.metric_count);
    return result;
}

void fedmq_message_queue_clear(fedmq_message_queue_t *self)
{
    for (fedmq_received_message_t *message; (message = STAILQ_FIRST(self));) {
        STAILQ_REMOVE_HEAD(self, entry);
        fedmq_received_message_destroy(&message);
    }
}

static void read_results(fedmq_controller_t *self, owned_outcome_t *owned)
{
    size_t count = 0;
    fedmq_received_message_t *page;
    STAILQ_FOREACH (page, &owned->pages, entry)
        count += fedmq_as_count(fedmq_get_field(page->message.fields, "results"));
    owned->outcome.results = owned->results = fedmq_alloc(count, sizeof *owned->results);
    STAILQ_FOREACH (page, &owned->pages, entry) {
        fedmq_value_t results = fedmq_get_field(page->message.fields, "results");
        for (size_t i = 0; i < fedmq_as_count(results); i++)
            owned->results[owned->outcome.result_count++] =
                fedmq_result_read(self, fedmq_get_item(results, i));
    }
}

fedmq_outcome_t *fedmq_outcome_read(fedmq_controller_t *self, fedmq_received_message_t **message_p,
                                    fedmq_message_queue_t *pages)
{
    owned_outcome_t *owned = fedmq_alloc(1, sizeof *owned);
    fedmq_value_t fields = (*message_p)->message.fields;
    STAILQ_INIT(&owned->pages);
    STAILQ_INSERT_TAIL(&owned->pages, *message_p, entry);
    STAILQ_CONCAT(&owned->pages, pages);
    *message_p = nullptr;

    fedmq_outcome_t *outcome = &owned->outcome;
    outcome->status = (fedmq_status_t)fedmq_get_choice(fields, "status", FEDMQ_STATUS_SITE_LOST);
    outcome->error = fedmq_get_text(fields, "error");
    outcome->error_cause = fedmq_get_text(fields, "error_cause");
    outcome->error_detail = fedmq_get_text(fields, "error_detail");
    outcome->model = fedmq_model_read(self, fedmq_get_field(fields, "model"));
    outcome->metrics = fedmq_get_metrics(fields, "metrics", &outcome->metric_count);
    outcome->missing = fedmq_get_texts(fields, "missing", &outcome->missing_count);
    read_results(self, owned);
    return outcome;
}

void fedmq_outcome_destroy(fedmq_outcome_t **self_p)
{
    owned_outcome_t *owned = (owned_outcome_t *)FEDMQ_TAKE(self_p);
    if (!owned)
        return;
    for (size_t i = 0; i < owned->outcome.result_count; i++)
        fedmq_model_release(&owned->results[i].model);
    fedmq_model_release(&owned->outcome.model);
    fedmq_message_queue_clear(&owned->pages);
    free(owned->results);
    free(owned);
}
