/* Reference counts of a controller and of its model handles. */
#include "common/alloc.h"
#include "worker/controller/controller.h"

fedmq_controller_t *fedmq_controller_retain(fedmq_controller_t *self)
{
    self->reference_count++;
    return self;
}

void fedmq_controller_release(fedmq_controller_t **self_p)
{
    fedmq_controller_t *self = FEDMQ_TAKE(self_p);
    if (!self || --self->reference_count > 0)
        return;
    fedmq_models_collect(self, nullptr);
    fedmq_client_connection_destroy(&self->rpc.connection);
    free(self->sites);
    free(self);
}

fedmq_model_t *fedmq_model_read(fedmq_controller_t *self, fedmq_value_t description)
{
    if (!description.object)
        return nullptr;
    return FEDMQ_NEW(fedmq_model_t, .controller = fedmq_controller_retain(self),
                     .reference_count = 1, .handle = fedmq_get_uint(description, "handle"),
                     .round = fedmq_get_uint(description, "round"),
                     .tensor_count = fedmq_get_uint(description, "tensor_count"),
                     .metadata = fedmq_strdup(fedmq_get_text(description, "metadata")));
}

fedmq_model_t *fedmq_model_retain(fedmq_model_t *self)
{
    self->reference_count++;
    return self;
}

void fedmq_model_release(fedmq_model_t **self_p)
{
    fedmq_model_t *self = FEDMQ_TAKE(self_p);
    if (!self || fedmq_client_connection_is_inherited(&self->controller->rpc.connection) ||
        --self->reference_count > 0)
        return;
    fedmq_controller_t *controller = self->controller;
    self->next_released = atomic_load(&controller->released);
    while (!atomic_compare_exchange_weak(&controller->released, &self->next_released, self))
        continue;
    fedmq_controller_release(&controller);
}

void fedmq_models_collect(fedmq_controller_t *self, fedmq_message_builder_t *builder)
{
    fedmq_model_t *model = atomic_exchange(&self->released, nullptr);
    if (!model)
        return;
    if (builder)
        fedmq_put_list(builder, "release");
    for (fedmq_model_t *next; model; model = next) {
        next = model->next_released;
        if (builder)
            fedmq_put_uint(builder, nullptr, model->handle);
        free(model->metadata);
        free(model);
    }
    if (builder)
        fedmq_put_end(builder);
}

bool fedmq_model_check(const fedmq_controller_t *self, const fedmq_model_t *model,
                       fedmq_error_t *err)
{
    if (!model)
        return fedmq_reject(err, "model must not be NULL");
    return model->controller == self ||
           fedmq_reject(err, "model belongs to another run; load it again");
}
