/* A job file, and the models that it names. */
#pragma once

#include "broker/controllers/settings.h"
#include "cli/yaml_file.h"

#include <fedmq.h>

typedef struct {
    fedmq_settings_t settings;
    const char *model_directory; /* of relative model paths; nullptr: the file's directory */
    /* Private */
    fedmq_yaml_file_t yaml;
    char *json;
    fedmq_named_params_t *models;
    size_t model_count;
} fedmq_job_file_t;

/* Reads and validates the settings. Borrows `path`. Close `self` even on failure. */
bool fedmq_job_file_load(fedmq_job_file_t *self, const char *path, fedmq_error_t *err);
/* As fedmq_job_file_load, but takes ownership of `settings`. Errors begin with `label`. */
bool fedmq_job_file_adopt(fedmq_job_file_t *self, const char *label, json_t *settings,
                          fedmq_error_t *err);
void fedmq_job_file_close(fedmq_job_file_t *self);

/* Resolves a model path from the settings. The caller frees the result. */
char *fedmq_job_file_resolve_path(const fedmq_job_file_t *self, const char *path);

bool fedmq_job_file_load_models(fedmq_job_file_t *self, fedmq_error_t *err);

/* Submits the job and frees its models. Call fedmq_job_file_load_models first. */
bool fedmq_job_file_submit(fedmq_job_file_t *self, fedmq_admin_t *admin, fedmq_error_t *err);
