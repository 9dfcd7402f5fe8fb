#include "worker/sent_log.h"

#include "common/alloc.h"
#include "common/file.h"
#include "common/jsonl_log.h"

#include <math.h>

/* A read-only volume or a full disk must not stop a site that did not request a log. */
static bool on_write_failure(fedmq_sent_log_t *self, fedmq_error_t *err)
{
    if (self->is_required)
        return fedmq_wrap(err, "FEDMQ_SENT_LOG");
    fedmq_client_connection_warn(
        self->connection, "keeping no log of what is sent (%s); FEDMQ_SENT_LOG names another file",
        err->text);
    fedmq_sent_log_close(self);
    return true;
}

bool fedmq_sent_log_open(fedmq_sent_log_t *self, fedmq_client_connection_t *connection,
                         fedmq_error_t *err)
{
    const char *configured_path = fedmq_get_variable("FEDMQ_SENT_LOG");
    *self = (fedmq_sent_log_t){connection, -1, .is_required = configured_path};
    if (!self->is_required && !connection->kit_path)
        return true;
    FEDMQ_AUTO_FREE char *path = self->is_required
                                     ? fedmq_strdup(configured_path)
                                     : fedmq_format("%s.sent.jsonl", connection->kit_path);
    self->descriptor = fedmq_jsonl_log_open(path, err);
    return self->descriptor >= 0 || on_write_failure(self, err);
}

void fedmq_sent_log_close(fedmq_sent_log_t *self)
{
    if (self->connection)
        fedmq_close_descriptor(&self->descriptor);
}

static json_t *encode_number(double value)
{
    return isfinite(value) ? json_real(value) : json_null();
}

static void add_update_fields(json_t *entry, const fedmq_outgoing_update_t *update)
{
    json_t *metrics = json_object();
    for (size_t i = 0; i < update->metric_count; i++)
        json_object_set_new(metrics, update->metrics[i].name,
                            encode_number(update->metrics[i].value));
    json_object_set_new(entry, "tensors", json_integer((json_int_t)update->params->layout->count));
    json_object_set_new(entry, "bytes", json_integer((json_int_t)update->params->values->bytes));
    json_object_set_new(entry, "diff", json_boolean(update->is_diff));
    json_object_set_new(entry, "weight", encode_number(update->weight));
    json_object_set_new(entry, "metrics", metrics);
}

bool fedmq_sent_log_add(fedmq_sent_log_t *self, const fedmq_task_t *task,
                        const fedmq_outgoing_update_t *update, fedmq_error_t *err)
{
    if (self->descriptor < 0)
        return true;
    json_t *entry = json_pack("{ss ss sI ss*}", "job", task->job, "task", task->name, "round",
                              (json_int_t)task->round, "error", update->error);
    if (update->params) {
        add_update_fields(entry, update);
        json_object_set_new(entry, "masked", json_boolean(task->is_masked));
    }
    return fedmq_jsonl_log_append(self->descriptor, entry, err) || on_write_failure(self, err);
}

bool fedmq_sent_log_add_call(fedmq_sent_log_t *self, const fedmq_collective_call_t *call,
                             fedmq_error_t *err)
{
    if (self->descriptor < 0)
        return true;
    json_t *entry =
        json_pack("{ss ss sI sI}", "job", self->connection->job, "operation",
                  fedmq_get_operation_name(call->operation), "sequence", (json_int_t)call->sequence,
                  "bytes", (json_int_t)fedmq_collective_call_get_bytes(call));
    return fedmq_jsonl_log_append(self->descriptor, entry, err) || on_write_failure(self, err);
}
