/* SCAFFOLD's control variates, and the table of each site's variate that c contains.
 *
 * SCAFFOLD converges only while c is the sum of the sites' variates over a fixed divisor. Each
 * update therefore has the id of the site's new variate, and each task the id that was last
 * counted. The table is a JSON object in the model's rule state, so it is saved atomically with c:
 *
 *   divisor     absent before the first round
 *   sites       site name to [id or null, consecutive missed rounds]
 *   complete    a site without an entry has a zero variate; otherwise its variate is unknown
 *   restarted   the variates have been reset at least once */
#pragma once

#include "common/tensor/params.h"

#include <jansson.h>

/* The key in a task's config, and the name of the metric in an update. */
#define FEDMQ_VARIATE_KEY "control_variate"

/* Returns a new reference. A model without a table has one that is empty and not complete. */
json_t *fedmq_variate_table_read(const fedmq_params_t *model);

/* Sets the state of `model` to only the table and `residual`, which may be nullptr. */
bool fedmq_variate_table_attach(const json_t *self, fedmq_params_t *model, fedmq_params_t *residual,
                                fedmq_error_t *err);

/* The table of a c that is zero. */
json_t *fedmq_variate_table_create_empty(void);

/* False if the site's counted variate is unknown. The id 0 is the zero variate. */
bool fedmq_variate_table_find_id(const json_t *self, const char *site, json_int_t *id);

/* `id` is negative if the site sent none. */
void fedmq_variate_table_count_variate(json_t *self, const char *site, json_int_t id);

/* The site's consecutive missed rounds, with this one; 0 if c has no variate of it. */
json_int_t fedmq_variate_table_count_miss(json_t *self, const char *site);

/* True if the id of every counted variate is known. */
bool fedmq_variate_table_has_all_ids(json_t *self);

/* The variates are among a model's tensors during training. Otherwise they are in its state, so
 * that only the model is published and evaluated. Variates that the state lacks are zeros. */
fedmq_params_t *fedmq_attach_variates(const fedmq_params_t *model, fedmq_buffer_pool_t *buffer_pool,
                                      fedmq_error_t *err);
fedmq_params_t *fedmq_detach_variates(const fedmq_params_t *model, fedmq_buffer_pool_t *buffer_pool,
                                      fedmq_error_t *err);

/* Multiplies the control variates among the tensors, in place, by a factor from 0 to 1. */
void fedmq_control_scale(fedmq_params_t *model, double factor);
