#include "worker/compressor.h"

#include "common/codec/encoding.h"

/* The residual is stale if `run` and `model_id` changed and `round` did not increase: the job
 * restarted from an earlier checkpoint. */
static bool is_residual_stale(const fedmq_compressor_t *self, const fedmq_task_header_t *task,
                              bool is_same_model)
{
    return !self->encoding || self->encoding->codec != task->encoding->codec ||
           !fedmq_layout_equal(self->encoding->layout, task->encoding->layout) ||
           (!is_same_model && task->id.run != self->run && task->round <= self->round);
}

/* With the same `model_id`, the last update has not been applied. The next update replaces it, and
 * so starts from the same residual. */
static void select_residual(fedmq_compressor_t *self, const fedmq_task_header_t *task)
{
    bool is_same_model = memcmp(self->model_id, task->model_id, FEDMQ_ID_BYTES) == 0;
    if (is_residual_stale(self, task, is_same_model)) {
        fedmq_buffer_release(&self->previous_residual);
    } else if (!is_same_model && self->next_residual) {
        fedmq_buffer_release(&self->previous_residual);
        self->previous_residual = fedmq_buffer_retain(self->next_residual);
    }
    fedmq_buffer_release(&self->next_residual);
}

bool fedmq_compressor_begin_task(fedmq_compressor_t *self, const fedmq_task_header_t *task,
                                 const fedmq_params_t *model, bool was_rejected,
                                 fedmq_buffer_pool_t *buffer_pool, fedmq_error_t *err)
{
    if (self->awaits_ack && was_rejected)
        fedmq_buffer_release(&self->next_residual);
    self->awaits_ack = false;
    fedmq_buffer_release(&self->base);
    if (!task->encoding)
        return true;
    select_residual(self, task);
    fedmq_encoding_destroy(&self->encoding);
    self->encoding = fedmq_encoding_copy(task->encoding);
    self->run = task->id.run;
    self->round = task->round;
    memcpy(self->model_id, task->model_id, FEDMQ_ID_BYTES);
    self->base = fedmq_buffer_new(buffer_pool, model->layout->bytes, err);
    if (self->base)
        memcpy(self->base->data, model->values->data, model->layout->bytes);
    return self->base != nullptr;
}

static float *get_floats(const fedmq_buffer_t *buffer)
{
    return buffer ? (float *)buffer->data : nullptr;
}

bool fedmq_compressor_encode_update(fedmq_compressor_t *self, fedmq_outgoing_update_t *update,
                                    fedmq_buffer_pool_t *buffer_pool, fedmq_error_t *err)
{
    fedmq_layout_t *layout = update->params->layout;
    if (!self->base || !fedmq_layout_equal(layout, self->encoding->layout))
        return true;
    fedmq_params_t *encoded = fedmq_params_allocate(layout, nullptr, buffer_pool, err);
    if (encoded && self->encoding->codec->has_error_feedback) {
        self->next_residual =
            fedmq_buffer_new(buffer_pool, fedmq_count_residual_values(layout) * sizeof(float), err);
        if (!self->next_residual)
            fedmq_params_release(&encoded);
    }
    if (!encoded)
        return false;
    update->encoding = fedmq_encoding_copy(self->encoding);
    fedmq_encode(update->encoding,
                 (fedmq_encode_job_t){.values = update->params->values->data,
                                      .base = update->is_diff ? nullptr : self->base->data,
                                      .previous_residual = get_floats(self->previous_residual),
                                      .next_residual = get_floats(self->next_residual),
                                      .payload = encoded->values->data});
    encoded->values->bytes = update->encoding->bytes;
    fedmq_params_release(&update->params);
    update->params = encoded;
    fedmq_buffer_release(&self->base);
    self->awaits_ack = true;
    return true;
}

void fedmq_compressor_destroy(fedmq_compressor_t *self)
{
    fedmq_encoding_destroy(&self->encoding);
    fedmq_buffer_release(&self->base);
    fedmq_buffer_release(&self->previous_residual);
    fedmq_buffer_release(&self->next_residual);
}
