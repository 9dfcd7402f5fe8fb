/* Forwards the calls of a local XGBoost to the broker, as one rank of a collective job. */
#pragma once

#include "cli/xgboost/listener.h"

#include <fedmq.h>

/* Joins the job and serves `listener` until the job ends. Starts `command` once the site has a
 * rank, and reports its exit code; if `command` is nullptr, the rank is done when XGBoost
 * disconnects. Overwrites options.interrupted and options.user. */
bool fedmq_bridge_run(int listener, const fedmq_address_t *address, fedmq_options_t options,
                      char *const *command, fedmq_error_t *err);
