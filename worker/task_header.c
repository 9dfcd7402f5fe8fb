#include "worker/task_header.h"

#include "common/alloc.h"

#include <stdio.h>

fedmq_assignment_id_t fedmq_get_assignment_id(fedmq_value_t fields)
{
    return (fedmq_assignment_id_t){fedmq_get_uint(fields, "run"),
                                   fedmq_get_uint(fields, "assignment")};
}

void fedmq_put_assignment_id(fedmq_message_builder_t *builder, fedmq_assignment_id_t id)
{
    fedmq_put_uint(builder, "run", id.run);
    fedmq_put_uint(builder, "assignment", id.assignment);
}

fedmq_task_header_t *fedmq_task_header_read(fedmq_value_t fields, fedmq_layout_t *cached_layout,
                                            fedmq_error_t *err)
{
    FEDMQ_AUTO(fedmq_task_header_destroy) fedmq_task_header_t *self = fedmq_alloc(1, sizeof *self);
    const uint8_t *model_id = fedmq_get_required_bytes(fields, "model", FEDMQ_ID_BYTES);
    const char *config = fedmq_get_text(fields, "config");
    self->id = fedmq_get_assignment_id(fields);
    self->job_id = fedmq_get_uint(fields, "job_id");
    self->round = fedmq_get_uint(fields, "round");
    self->has_fixed_layout = fedmq_get_flag(fields, "fixed_layout");
    snprintf(self->name, sizeof self->name, "%s", fedmq_get_required_text(fields, "name"));
    if (!fedmq_message_check(fields.message, err))
        return nullptr;
    memcpy(self->model_id, model_id, sizeof self->model_id);
    self->config = fedmq_strdup(config ? config : "{}");
    self->layout = fedmq_get_layout(fields, cached_layout, err);
    self->model_names = fedmq_get_name_set(fields, "model_names");
    bool is_valid =
        self->layout &&
        fedmq_get_secure_options(fields, self->layout->count, &self->secure_options, err) &&
        (self->secure_options.threshold ||
         fedmq_get_encoding(fields, self->layout, &self->encoding, err));
    return is_valid ? FEDMQ_TAKE(&self) : nullptr;
}

void fedmq_task_header_destroy(fedmq_task_header_t **self_p)
{
    fedmq_task_header_t *self = FEDMQ_TAKE(self_p);
    if (!self)
        return;
    fedmq_layout_release(&self->layout);
    fedmq_name_set_clear(&self->model_names);
    fedmq_encoding_destroy(&self->encoding);
    free(self->secure_options.frozen);
    free(self->config);
    free(self);
}

bool fedmq_task_header_has_id(const fedmq_task_header_t *self, fedmq_assignment_id_t id)
{
    return self && self->id.run == id.run && self->id.assignment == id.assignment;
}

bool fedmq_task_header_is_same_task(const fedmq_task_header_t *self,
                                    const fedmq_task_header_t *other)
{
    if (!self || (self->id.run == other->id.run && !fedmq_task_header_has_id(self, other->id)))
        return false;
    return self->job_id == other->job_id && self->round == other->round &&
           strcmp(self->name, other->name) == 0 && strcmp(self->config, other->config) == 0 &&
           memcmp(self->model_id, other->model_id, sizeof self->model_id) == 0 &&
           fedmq_get_codec(self->encoding) == fedmq_get_codec(other->encoding) &&
           fedmq_layout_equal(self->layout, other->layout) &&
           fedmq_secure_options_equal(&self->secure_options, &other->secure_options,
                                      self->layout->count);
}
