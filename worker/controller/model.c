/* Requests about the models that a controller holds in the broker. */
#include "common/alloc.h"
#include "worker/controller/controller.h"

uint64_t fedmq_model_round(const fedmq_model_t *self)
{
    return self->round;
}

size_t fedmq_model_tensor_count(const fedmq_model_t *self)
{
    return self->tensor_count;
}

const char *fedmq_model_metadata(const fedmq_model_t *self)
{
    return self->metadata;
}

/* Takes `response`, which may be nullptr. */
static fedmq_model_t *read_response(fedmq_controller_t *self, fedmq_received_message_t *response)
{
    if (!response)
        return nullptr;
    const char *warning = fedmq_get_text(response->message.fields, "warning");
    if (warning)
        fedmq_client_connection_warn(&self->rpc.connection, "%s", warning);
    auto model = fedmq_model_read(self, fedmq_get_field(response->message.fields, "model"));
    fedmq_received_message_destroy(&response);
    return model;
}

/* Consumes `request`, and returns the model in its response. */
static fedmq_model_t *request_model(fedmq_controller_t *self, fedmq_message_builder_t *request,
                                    fedmq_error_t *err)
{
    FEDMQ_AUTO_UNLOCK auto connection = fedmq_controller_lock(self, err);
    if (!connection) {
        free(request->bytes.data);
        return nullptr;
    }
    fedmq_models_collect(self, request);
    return read_response(self, fedmq_rpc_call(&self->rpc, request, err));
}

static fedmq_message_builder_t begin_model_request(const char *type, const fedmq_model_t *model)
{
    auto request = fedmq_begin_message(type);
    fedmq_put_uint(&request, "model", model->handle);
    return request;
}

fedmq_model_t *fedmq_load_named_model(fedmq_controller_t *self, const char *name,
                                      fedmq_error_t *err)
{
    if (!fedmq_name_check(name, "model name", err))
        return nullptr;
    auto request = fedmq_begin_message("load");
    fedmq_put_text(&request, "name", name);
    return request_model(self, &request, err);
}

fedmq_model_t *fedmq_put_model(fedmq_controller_t *self, fedmq_params_t *params, uint64_t round,
                               const char *metadata, fedmq_error_t *err)
{
    FEDMQ_AUTO_UNLOCK auto connection = fedmq_controller_lock(self, err);
    if (!connection)
        return nullptr;
    return read_response(self, fedmq_rpc_put_model(&self->rpc, params, round, metadata, err));
}

static bool send_save(fedmq_controller_t *self, const fedmq_model_t *model, const fedmq_save_t *how,
                      fedmq_error_t *err)
{
    FEDMQ_AUTO_UNLOCK auto connection = fedmq_controller_lock(self, err);
    if (!connection)
        return false;
    auto request = begin_model_request("save", model);
    fedmq_models_collect(self, &request);
    fedmq_put_uint(&request, "mode", how->mode);
    fedmq_put_text(&request, "name", how->name);
    fedmq_put_text(&request, "metadata", how->metadata);
    return how->mode == FEDMQ_SAVE_NOW
               ? fedmq_rpc_command(&self->rpc, &request, err)
               : fedmq_client_connection_send_checked(connection, &request, err);
}

/* The model is saved immediately, so that round 1 has the same model after a restart. */
static fedmq_model_t *put_initial_model(fedmq_controller_t *self, const char *path,
                                        fedmq_params_t *initial, fedmq_error_t *err)
{
    fedmq_params_t *params = initial ? fedmq_params_retain(initial)
                             : path  ? fedmq_params_load(path, err)
                                     : fedmq_params_new(nullptr, 0, err);
    fedmq_model_t *model = params ? fedmq_put_model(self, params, 0, nullptr, err) : nullptr;
    fedmq_params_release(&params);
    if (model && model->tensor_count > 0 && !send_save(self, model, &(fedmq_save_t){}, err))
        fedmq_model_release(&model);
    return model;
}

static fedmq_model_t *load_or_initialize(fedmq_controller_t *self, const char *initial_path,
                                         fedmq_params_t *initial, fedmq_error_t *err)
{
    fedmq_model_t *model = fedmq_load_named_model(self, "model", err);
    if (!model && err->code == FEDMQ_NOT_FOUND)
        model = put_initial_model(self, initial_path, initial, err);
    if (model && model->tensor_count == 0 && !self->flow.allow_empty_model) {
        fedmq_model_release(&model);
        fedmq_fail(err, FEDMQ_JOB_FAILED,
                   "the model is empty: pass an initial model, or set allow_empty_model");
        fedmq_controller_panic(self, err->text);
    }
    if (model)
        fedmq_controller_emit(self, &(fedmq_event_t){FEDMQ_EVENT_MODEL_LOADED, .model = model});
    return model;
}

fedmq_model_t *fedmq_load_model(fedmq_controller_t *self, const char *initial_path,
                                fedmq_error_t *err)
{
    return load_or_initialize(self, initial_path, nullptr, err);
}

fedmq_model_t *fedmq_load_model_or(fedmq_controller_t *self, fedmq_params_t *initial,
                                   fedmq_error_t *err)
{
    return load_or_initialize(self, nullptr, initial, err);
}

bool fedmq_save_model(fedmq_controller_t *self, fedmq_model_t *model, const fedmq_save_t *how,
                      fedmq_error_t *err)
{
    how = how ? how : &(fedmq_save_t){};
    if (!fedmq_model_check(self, model, err) ||
        (how->name && !fedmq_name_check(how->name, "model name", err)))
        return false;
    fedmq_controller_emit(self, &(fedmq_event_t){FEDMQ_EVENT_BEFORE_SAVE, .model = model});
    if (!send_save(self, model, how, err))
        return false;
    fedmq_controller_emit(self, &(fedmq_event_t){FEDMQ_EVENT_AFTER_SAVE, .model = model});
    return true;
}

fedmq_params_t *fedmq_model_params(fedmq_model_t *self, fedmq_error_t *err)
{
    FEDMQ_AUTO_UNLOCK auto connection = fedmq_controller_lock(self->controller, err);
    return connection ? fedmq_rpc_get_model(&self->controller->rpc, self->handle, err) : nullptr;
}

fedmq_model_t *fedmq_model_select(fedmq_model_t *self, const char *const *patterns, size_t count,
                                  fedmq_error_t *err)
{
    auto request = begin_model_request("select", self);
    fedmq_put_texts(&request, "patterns", patterns, count);
    return request_model(self->controller, &request, err);
}

fedmq_model_t *fedmq_model_merge(fedmq_model_t *self, fedmq_model_t *part, fedmq_error_t *err)
{
    if (!fedmq_model_check(self->controller, part, err))
        return nullptr;
    auto request = begin_model_request("merge", self);
    fedmq_put_uint(&request, "part", part->handle);
    return request_model(self->controller, &request, err);
}

static fedmq_model_t *set_variates(fedmq_model_t *self, bool is_attached, fedmq_error_t *err)
{
    auto request = begin_model_request("control", self);
    fedmq_put_flag(&request, "show", is_attached);
    return request_model(self->controller, &request, err);
}

fedmq_model_t *fedmq_model_with_control(fedmq_model_t *self, fedmq_error_t *err)
{
    return set_variates(self, true, err);
}

fedmq_model_t *fedmq_model_without_control(fedmq_model_t *self, fedmq_error_t *err)
{
    return set_variates(self, false, err);
}

fedmq_model_t *fedmq_model_apply(fedmq_model_t *self, const fedmq_change_t *changes, size_t count,
                                 const char *rules, fedmq_error_t *err)
{
    fedmq_controller_t *controller = self->controller;
    for (size_t i = 0; i < count; i++)
        if (!fedmq_model_check(controller, changes[i].before, err) ||
            !fedmq_model_check(controller, changes[i].after, err))
            return nullptr;
    auto request = begin_model_request("apply", self);
    fedmq_put_text(&request, "rules", rules);
    fedmq_put_list(&request, "changes");
    for (size_t i = 0; i < count; i++) {
        fedmq_put_map(&request, nullptr);
        fedmq_put_uint(&request, "before", changes[i].before->handle);
        fedmq_put_uint(&request, "after", changes[i].after->handle);
        fedmq_put_number(&request, "scale", changes[i].scale);
        fedmq_put_end(&request);
    }
    fedmq_put_end(&request);
    return request_model(controller, &request, err);
}
