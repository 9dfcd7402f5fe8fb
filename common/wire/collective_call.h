/* The fields of a "call" message that describe a collective operation. */
#pragma once

#include "common/collective_call.h"
#include "common/wire/message.h"
#include "common/wire/message_builder.h"

void fedmq_put_collective_call(fedmq_message_builder_t *builder,
                               const fedmq_collective_call_t *call);

/* On success, `call` has passed fedmq_collective_call_check. */
bool fedmq_get_collective_call(fedmq_value_t map, fedmq_collective_call_t *call,
                               fedmq_error_t *err);
