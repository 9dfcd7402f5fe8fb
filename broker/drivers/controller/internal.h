#pragma once

#include "broker/core/driver.h"

/* start.c: opens the task of a "start" message, and sends the controller any error */
void fedmq_handle_start(fedmq_job_t *job, fedmq_value_t fields);

/* results.c. `event` is FEDMQ_ON_UPDATE_REVIEW or FEDMQ_ON_RESPONSE_RECEIVED. */
void fedmq_send_response(fedmq_requester_t *controller, const fedmq_job_event_t *event);
void fedmq_send_task_result(fedmq_requester_t *controller, const fedmq_task_info_t *task);
