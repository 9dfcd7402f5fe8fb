/* Secure aggregation of one task; see docs/secure-aggregation.md.
 *
 * For the scheduler, a site has responded once it reports that it is ready. Its ack is deferred,
 * and when the task closes, the secure sums run among the sites that wait for an ack. */
#pragma once

#include "broker/aggregate/aggregate.h"
#include "broker/core/reducer.h"
#include "broker/core/update_receiver.h"
#include "broker/secure/secure_server.h"
#include "common/secure/fixed32.h"

#include <inttypes.h>

typedef struct fedmq_secure_task fedmq_secure_task_t;

/* A site that is ready. It is the site's `deferred_state` until it is released. */
typedef struct {
    fedmq_secure_task_t *secure;
    fedmq_job_site_t *site;
    const fedmq_site_info_t *site_info;
    size_t index;
    uint64_t assignment, disconnected_ms;
    uint64_t cohort_id; /* under which it has unmasked this round before, or 0 */
    json_t *metrics;    /* maps each name to whether the site has a finite value */
    bool is_late, is_released;
    fedmq_update_receiver_t receiver; /* of its masked values */
} fedmq_participant_t;

/* The sites of an earlier sum of this round, as the sites that unmasked that sum report them. */
typedef struct {
    uint64_t id;
    size_t site_count, reporter_count;
    json_t *names; /* maps each name to whether the task has been reopened for that site */
} fedmq_cohort_report_t;

struct fedmq_secure_task {
    size_t references;         /* one for the task, and one for each work item */
    fedmq_broker_task_t *task; /* nullptr once destroyed; the next three then dangle */
    fedmq_task_info_t *info;
    const fedmq_job_info_t *job;
    uint64_t *last_summed_round; /* in this run */
    fedmq_secure_options_t options;

    fedmq_participant_t **participants;
    size_t participant_count, participant_capacity;
    size_t zero_weight_count; /* accepted sites that are not participants */
    bool lacks_aegis, is_cancelled;

    fedmq_cohort_report_t *cohorts;
    size_t cohort_count, cohort_capacity;
    bool is_repetition; /* the sum needs every remaining participant */

    fedmq_secure_server_t *server;
    fedmq_sum_parameters_t parameters;
    uint64_t step_started_ms;
    double *totals;
    fedmq_masks_t masks;

    fedmq_word_layout_t word_layout;
    fedmq_aggregation_t *aggregation;
    fedmq_layout_t *masked_layout;
};

static inline bool fedmq_secure_is_in_step(const fedmq_secure_task_t *self)
{
    return self->server && fedmq_secure_server_get_step(self->server) != FEDMQ_STEP_NONE;
}

/* The participants that have not been excluded. */
static inline size_t fedmq_secure_count_remaining(const fedmq_secure_task_t *self)
{
    return self->info->accepted_count - self->zero_weight_count;
}

/* participant.c. `rejection_reason` is nullptr for an accepted update. */
void fedmq_participant_release(fedmq_participant_t *self, const char *rejection_reason);
void fedmq_participant_drop(fedmq_participant_t *self, const char *cause);
void fedmq_participant_send_request(const fedmq_participant_t *self);
bool fedmq_participant_handle_response(fedmq_participant_t *self, fedmq_value_t fields,
                                       fedmq_error_t *err);
void fedmq_secure_check_timeouts(const fedmq_secure_task_t *self);

/* cohort.c. The selection excludes the participants that cannot be in this round's sum, or reopens
 * the task for the missing sites of an earlier sum. */
void fedmq_cohort_add_report(fedmq_participant_t *participant, fedmq_value_t cohort);
void fedmq_cohort_select_participants(fedmq_secure_task_t *secure);

/* protocol.c. A repetition runs both sums again, over the sites of the last sum. */
void fedmq_secure_begin_sums(void *state);
void fedmq_secure_repeat_sums(fedmq_secure_task_t *self);
void fedmq_secure_advance(fedmq_secure_task_t *self);
void fedmq_secure_release(fedmq_secure_task_t **self_p);

/* masked_sum.c */
bool fedmq_masked_sum_open(fedmq_secure_task_t *self, fedmq_error_t *err);
void fedmq_masked_sum_close(fedmq_secure_task_t *self);
void fedmq_masked_sum_decode(void *secure, fedmq_params_t *sum, const fedmq_error_t *failure);
