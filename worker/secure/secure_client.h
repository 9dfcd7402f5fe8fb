/* A site's side of the secure sums of one task. It maps requests to responses, with no socket,
 * clock or file. Steps run in order and once: a request with the same "turn" gets the same
 * response, whatever else it contains. One thread at a time. */
#pragma once

#include "worker/secure/cohort.h"
#include "worker/secure/input.h"
#include "worker/secure/secure_policy.h"

typedef struct fedmq_secure_client fedmq_secure_client_t;

/* `input` and `policy`, which may be nullptr, must outlive the client. */
fedmq_secure_client_t *fedmq_secure_client_new(const fedmq_input_t *input,
                                               const fedmq_secure_policy_t *policy);

/* Wipes the client's secrets. */
void fedmq_secure_client_destroy(fedmq_secure_client_t **self_p);

/* After a failure, every request fails. `err` is safe to send to the broker. */
bool fedmq_secure_client_receive_request(fedmq_secure_client_t *self, fedmq_value_t request,
                                         fedmq_error_t *err);

/* Writes the response to the last accepted request, without the masked values. */
void fedmq_secure_client_put_response(const fedmq_secure_client_t *self,
                                      fedmq_message_builder_t *builder);

/* True if that response helps to unmask a sum of updates. */
bool fedmq_secure_client_is_unmasking(const fedmq_secure_client_t *self);

/* Gets the sites that remain in a sum of updates. False in any other sum, or before the group is
 * known. */
bool fedmq_secure_client_get_cohort(const fedmq_secure_client_t *self, fedmq_cohort_t *cohort);

/* True if masked values accompany that response. Sets *bytes to their size. */
bool fedmq_secure_client_has_values(const fedmq_secure_client_t *self, size_t *bytes);

/* Generates masked values. `offset` is a multiple of the tile size, and `values` is aligned. */
void fedmq_secure_client_fill(const fedmq_secure_client_t *self, size_t offset, uint8_t *values,
                              size_t bytes);
