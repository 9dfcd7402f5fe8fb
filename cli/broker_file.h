/* DIR/broker.yaml. */
#pragma once

#include "broker/broker.h"

/* Writes the file, unless it exists, for a broker that sites connect to at `address`. */
bool fedmq_broker_file_create(const char *directory, const fedmq_address_t *address,
                              fedmq_error_t *err);

/* `settings` borrows `directory`. log_format takes effect immediately. */
bool fedmq_broker_file_load(const char *directory, fedmq_broker_settings_t *settings,
                            fedmq_error_t *err);
