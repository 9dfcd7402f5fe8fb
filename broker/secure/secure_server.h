/* The server side of one task's secure sums. It has no socket, clock or thread, and never sees
 * the masked values. Sites are indexed from 0. One thread at a time.
 *
 * In each step, send the request to every awaited site, then pass in its response or drop the
 * site. When no site is awaited, advance. */
#pragma once

#include "common/secure/parameters.h"

typedef struct fedmq_secure_server fedmq_secure_server_t;

typedef struct {
    size_t threshold;
    size_t quorum;     /* the minimum number of sites in a sum, if above `threshold` */
    size_t neighbours; /* the minimum, in a sparse graph; 0 derives it from the security bounds */
} fedmq_secure_server_options_t;

/* `names` is copied, but its strings must outlive the server. */
fedmq_secure_server_t *fedmq_secure_server_new(const char *const *names, size_t count,
                                               fedmq_secure_server_options_t options);
void fedmq_secure_server_destroy(fedmq_secure_server_t **self_p);

void fedmq_secure_server_set_quorum(fedmq_secure_server_t *self, size_t quorum);

/* Begins a sum among the remaining sites. `parameters` must outlive the sum. */
void fedmq_secure_server_begin(fedmq_secure_server_t *self,
                               const fedmq_sum_parameters_t *parameters);

fedmq_secure_step_t fedmq_secure_server_get_step(const fedmq_secure_server_t *self);
bool fedmq_secure_server_awaits(const fedmq_secure_server_t *self, size_t site);
bool fedmq_secure_server_is_waiting(const fedmq_secure_server_t *self);
void fedmq_secure_server_put_request(const fedmq_secure_server_t *self, size_t site,
                                     fedmq_message_builder_t *builder);

/* False for a response to a previous step, or a duplicate. */
bool fedmq_secure_server_expects_response(const fedmq_secure_server_t *self, size_t site,
                                          fedmq_value_t response);

/* Processes an expected response. On failure, drop the site. In FEDMQ_STEP_MASK the site is awaited
 * until it is marked counted, which must follow the arrival of all its values. */
bool fedmq_secure_server_receive_response(fedmq_secure_server_t *self, size_t site,
                                          fedmq_value_t response, fedmq_error_t *err);
void fedmq_secure_server_mark_counted(fedmq_secure_server_t *self, size_t site);

/* Sends `site` no further requests. A site that was counted stays in this sum. */
void fedmq_secure_server_drop(fedmq_secure_server_t *self, size_t site);
bool fedmq_secure_server_has_counted(const fedmq_secure_server_t *self, size_t site);

/* Enters the next step; FEDMQ_STEP_NONE after the last, or on failure if too few sites remain. */
bool fedmq_secure_server_advance(fedmq_secure_server_t *self, fedmq_error_t *err);

/* Slow; call after the last step. Sets `totals`, and the `masks` to apply to the sum of the counted
 * sites' values. The caller clears `masks`, even on failure. */
bool fedmq_secure_server_recover_secrets(const fedmq_secure_server_t *self, double *totals,
                                         fedmq_masks_t *masks, fedmq_error_t *err);
