/* The receiver of replies on one session, and the models that it holds by handle. Asynchronous work
 * can hold a reference beyond the session. Messages to a closed or null requester are dropped. */
#pragma once

#include "broker/core/host.h"

typedef struct fedmq_requester fedmq_requester_t;

typedef struct {
    fedmq_snapshot_t model;
    fedmq_name_t name; /* under which it was loaded, or empty */
} fedmq_handle_t;

/* A new model with a random id. It takes over the caller's reference to `params`. */
fedmq_snapshot_t fedmq_snapshot_new(fedmq_params_t *params, uint64_t round);
fedmq_snapshot_t fedmq_snapshot_share(const fedmq_snapshot_t *self);

fedmq_requester_t *fedmq_requester_new(const fedmq_host_t *host, fedmq_session_t *session);
fedmq_requester_t *fedmq_requester_retain(fedmq_requester_t *self);
void fedmq_requester_release(fedmq_requester_t **self_p);

/* The session has ended: frees the handles, and releases the caller's reference. */
void fedmq_requester_close(fedmq_requester_t **self_p);

fedmq_message_builder_t fedmq_begin_reply(uint64_t request);
void fedmq_requester_send(const fedmq_requester_t *self, fedmq_message_builder_t *message);
void fedmq_requester_reply(const fedmq_requester_t *self, uint64_t request,
                           const fedmq_error_t *failure);

/* Puts a new handle into `message` as "model", if `model` has params. `name` may be nullptr. */
void fedmq_requester_put_handle(fedmq_requester_t *self, fedmq_message_builder_t *message,
                                const fedmq_snapshot_t *model, const char *name);
const fedmq_handle_t *fedmq_requester_find_handle(const fedmq_requester_t *self, fedmq_value_t map,
                                                  const char *key, fedmq_error_t *err);

/* Frees the handles that a message lists under "release". */
void fedmq_requester_release_handles(fedmq_requester_t *self, fedmq_value_t fields);
