/* Decides whether a job file describes the job of that name in a state directory. */
#pragma once

#include "broker/store/store.h"
#include "cli/job_file.h"

/* FEDMQ_EXISTS if the settings or an initial model differ. A model's file may be missing. */
bool fedmq_check_existing_job(fedmq_store_t *store, const char *state_directory,
                              const fedmq_job_record_t *record, const fedmq_job_file_t *job,
                              fedmq_error_t *err);
