/* Sends a task to a site, and offers it the model. */
#include "broker/core/internal.h"
#include "common/wire/socket.h"

void fedmq_task_clear_message(fedmq_broker_task_t *self)
{
    fedmq_payload_stream_release(&self->message.stream);
    for (size_t i = 0; i < FEDMQ_COUNT(self->message.frames); i++) {
        zmq_msg_close(&self->message.frames[i]);
        zmq_msg_init(&self->message.frames[i]);
    }
}

static void begin_assignment(fedmq_broker_task_t *self, uint64_t assignment, size_t download_count)
{
    fedmq_host_t *host = self->info.host;
    const fedmq_params_t *params = self->info.spec.input.model.params;
    fedmq_task_clear_message(self);
    self->message.assignment = assignment;
    self->message.transfer = ++host->last_transfer;
    self->message.window_bytes =
        host->transport_ops.get_window_bytes(host->transport, download_count);
    if (!fedmq_is_inline(params->layout->bytes))
        self->message.stream = fedmq_memory_stream_new(params->values);
}

static void build_frame(fedmq_broker_task_t *self, const fedmq_job_site_t *site, bool has_layout,
                        zmq_msg_t *frame)
{
    const fedmq_task_spec_t *spec = &self->info.spec;
    const fedmq_snapshot_t *model = &spec->input.model;
    const fedmq_job_t *job = self->info.job;
    fedmq_task_message_t message = {site, .builder = fedmq_begin_message("task")};
    fedmq_message_builder_t *builder = &message.builder;
    FEDMQ_FOR_EACH_REDUCER (reducer, self)
        if (reducer->ops->put_task)
            reducer->ops->put_task(reducer->state, &message);
    fedmq_put_uint(builder, "run", job->info.run);
    fedmq_put_uint(builder, "assignment", self->message.assignment);
    fedmq_put_uint(builder, "job_id", job->info.record.id);
    fedmq_put_text(builder, "name", spec->name);
    fedmq_put_uint(builder, "round", spec->round);
    fedmq_put_text(builder, "config", message.config ? message.config : spec->config);
    fedmq_put_bytes(builder, "model", model->id, sizeof model->id);
    if (has_layout)
        fedmq_put_layout(builder, model->params->layout);
    fedmq_put_flag(builder, "fixed_layout",
                   model->params->layout->count > 0 && !spec->is_metrics_only &&
                       (spec->is_aggregated || spec->options.pattern == FEDMQ_RELAY));
    fedmq_put_name_set(builder, "model_names", &job->info.model_names);
    fedmq_put_values(builder, model->params->values, self->message.transfer,
                     self->message.window_bytes);
    fedmq_finish_message(builder);
    free(message.config);
    zmq_msg_close(frame);
    fedmq_init_owned_frame(frame, builder->bytes.data, builder->bytes.size);
}

void fedmq_task_send(fedmq_broker_task_t *self, fedmq_job_site_t *site, uint64_t assignment,
                     size_t download_count)
{
    fedmq_session_t *session = site->info.connection.session;
    /* A site that reconnects may have responded before its assignment is repeated. */
    if (!session || site->last_ack.assignment == assignment)
        return;
    site->pending_response_count += site->info.assignment != assignment;
    site->info.assignment = assignment;
    if (self->message.assignment != assignment)
        begin_assignment(self, assignment, download_count);

    fedmq_layout_t *layout = self->info.spec.input.model.params->layout;
    bool has_layout = !site->cached_layout || !fedmq_layout_equal(site->cached_layout, layout);
    if (has_layout) {
        fedmq_layout_release(&site->cached_layout);
        site->cached_layout = fedmq_layout_retain(layout);
    }
    zmq_msg_t *frame = &self->message.frames[has_layout];
    if (zmq_msg_size(frame) == 0 || self->info.has_site_messages)
        build_frame(self, site, has_layout, frame);

    const fedmq_transport_ops_t *transport = &self->info.host->transport_ops;
    transport->offer(session, self->message.transfer, self->message.stream,
                     self->message.window_bytes);
    fedmq_job_site_publish(site, FEDMQ_ON_SITE_PHASE_CHANGED);
    fedmq_job_publish(self->info.job,
                      (fedmq_job_event_t){FEDMQ_ON_TASK_ASSIGNED, .site = site, .task = self});
    transport->send_shared(session, frame);
}
