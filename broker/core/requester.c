#include "broker/core/requester.h"

#include "common/alloc.h"

#include <sodium.h>
#include <stdio.h>

/* A handle is the index of a slot, plus 1. */
typedef struct {
    fedmq_handle_t handle; /* model.params is nullptr while the slot is free */
    size_t next_free;
} slot_t;

struct fedmq_requester {
    const fedmq_host_t *host;
    fedmq_session_t *session; /* nullptr once closed */
    size_t references;
    slot_t *slots;
    size_t slot_count, slot_capacity, first_free;
};

fedmq_snapshot_t fedmq_snapshot_new(fedmq_params_t *params, uint64_t round)
{
    fedmq_snapshot_t model = {.params = params, .round = round};
    randombytes_buf(model.id, sizeof model.id);
    return model;
}

fedmq_snapshot_t fedmq_snapshot_share(const fedmq_snapshot_t *self)
{
    fedmq_params_retain(self->params);
    return *self;
}

fedmq_requester_t *fedmq_requester_new(const fedmq_host_t *host, fedmq_session_t *session)
{
    return FEDMQ_NEW(fedmq_requester_t, host, session, .references = 1);
}

fedmq_requester_t *fedmq_requester_retain(fedmq_requester_t *self)
{
    if (self)
        self->references++;
    return self;
}

void fedmq_requester_release(fedmq_requester_t **self_p)
{
    if (*self_p && --(*self_p)->references == 0)
        free(*self_p);
    *self_p = nullptr;
}

void fedmq_requester_close(fedmq_requester_t **self_p)
{
    fedmq_requester_t *self = *self_p;
    for (size_t i = 0; i < self->slot_count; i++)
        fedmq_params_release(&self->slots[i].handle.model.params);
    free(self->slots);
    *self = (fedmq_requester_t){.references = self->references};
    fedmq_requester_release(self_p);
}

fedmq_message_builder_t fedmq_begin_reply(uint64_t request)
{
    auto reply = fedmq_begin_message("reply");
    fedmq_put_uint(&reply, "request", request);
    return reply;
}

void fedmq_requester_send(const fedmq_requester_t *self, fedmq_message_builder_t *message)
{
    if (self && self->session)
        self->host->transport_ops.send(self->session, message);
    else
        free(message->bytes.data);
}

void fedmq_requester_reply(const fedmq_requester_t *self, uint64_t request,
                           const fedmq_error_t *failure)
{
    auto reply = fedmq_begin_reply(request);
    fedmq_put_error(&reply, failure);
    fedmq_requester_send(self, &reply);
}

static size_t allocate_handle(fedmq_requester_t *self)
{
    size_t handle = self->first_free;
    if (handle) {
        self->first_free = self->slots[handle - 1].next_free;
        return handle;
    }
    self->slots =
        fedmq_grow(self->slots, &self->slot_capacity, self->slot_count + 1, sizeof *self->slots);
    return ++self->slot_count;
}

void fedmq_requester_put_handle(fedmq_requester_t *self, fedmq_message_builder_t *message,
                                const fedmq_snapshot_t *model, const char *name)
{
    if (!model->params || !self || !self->session)
        return;
    size_t number = allocate_handle(self);
    fedmq_handle_t *handle = &self->slots[number - 1].handle;
    handle->model = fedmq_snapshot_share(model);
    snprintf(handle->name, sizeof handle->name, "%s", name ? name : "");
    fedmq_put_map(message, "model");
    fedmq_put_uint(message, "handle", number);
    fedmq_put_uint(message, "round", model->round);
    fedmq_put_uint(message, "tensor_count", model->params->layout->count);
    fedmq_put_text(message, "metadata", model->params->metadata);
    fedmq_put_end(message);
}

static bool holds_handle(const fedmq_requester_t *self, uint64_t number)
{
    return number > 0 && number <= self->slot_count && self->slots[number - 1].handle.model.params;
}

const fedmq_handle_t *fedmq_requester_find_handle(const fedmq_requester_t *self, fedmq_value_t map,
                                                  const char *key, fedmq_error_t *err)
{
    uint64_t number = fedmq_get_uint(map, key);
    if (holds_handle(self, number))
        return &self->slots[number - 1].handle;
    fedmq_reject(err, "\"%s\" is not a handle that this connection holds", key);
    return nullptr;
}

void fedmq_requester_release_handles(fedmq_requester_t *self, fedmq_value_t fields)
{
    fedmq_value_t list = fedmq_get_field(fields, "release");
    for (size_t i = 0, count = fedmq_as_count(list); i < count; i++) {
        uint64_t number = fedmq_as_uint(fedmq_get_item(list, i));
        if (!holds_handle(self, number))
            continue;
        fedmq_params_release(&self->slots[number - 1].handle.model.params);
        self->slots[number - 1].next_free = self->first_free;
        self->first_free = number;
    }
}
