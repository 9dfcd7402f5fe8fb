/* The fields of a "task" message, and the update that a site sends in response. */
#pragma once

#include "common/codec/encoding.h"
#include "common/secure/parameters.h"
#include "common/text.h"
#include "common/wire/name_set.h"

/* Identifies a task in its update. A run is one start of a job's controller. */
typedef struct {
    uint64_t run, assignment;
} fedmq_assignment_id_t;

typedef struct {
    fedmq_assignment_id_t id;
    fedmq_name_t name;
    uint64_t job_id, round;
    char *config;
    uint8_t model_id[FEDMQ_ID_BYTES];
    fedmq_layout_t *layout;
    bool has_fixed_layout;        /* an update with another layout is rejected */
    fedmq_name_set_t model_names; /* of the whole model, if the task may have a subset */
    fedmq_encoding_t *encoding;   /* nullptr unless the update is to be compressed */
    fedmq_secure_options_t secure_options;
} fedmq_task_header_t;

typedef struct {
    fedmq_params_t *params;     /* nullptr for an error */
    fedmq_encoding_t *encoding; /* if not nullptr, `params` holds encoded values */
    char *error;
    double weight;
    bool is_diff;
    fedmq_metric_t *metrics;
    size_t metric_count;
    uint64_t transfer;
} fedmq_outgoing_update_t;

fedmq_assignment_id_t fedmq_get_assignment_id(fedmq_value_t fields);
void fedmq_put_assignment_id(fedmq_message_builder_t *builder, fedmq_assignment_id_t id);

/* `cached_layout` is the layout of the previous task, or nullptr. */
fedmq_task_header_t *fedmq_task_header_read(fedmq_value_t fields, fedmq_layout_t *cached_layout,
                                            fedmq_error_t *err);
void fedmq_task_header_destroy(fedmq_task_header_t **self_p);

/* `self` may be nullptr in these. */
bool fedmq_task_header_has_id(const fedmq_task_header_t *self, fedmq_assignment_id_t id);

/* True if `other` is the same assignment after a reconnection, or the same task on the same model
 * after a restart of the broker or the controller. */
bool fedmq_task_header_is_same_task(const fedmq_task_header_t *self,
                                    const fedmq_task_header_t *other);
