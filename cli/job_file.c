#include "cli/job_file.h"

#include "common/alloc.h"
#include "common/file.h"
#include "common/limits.h"

#include <fnmatch.h>
#include <string.h>

static bool read_settings(fedmq_job_file_t *self, fedmq_error_t *err)
{
    if (!json_object_get(self->yaml.root, "workflow"))
        json_object_set_new(self->yaml.root, "workflow", json_string("fedavg"));
    const char *invalid_key;
    if (!fedmq_settings_read(&self->settings, self->yaml.root, &invalid_key, err))
        return fedmq_yaml_file_add_context(&self->yaml, invalid_key, err);
    self->json = fedmq_json_format(self->settings.json);
    return strlen(self->json) <= FEDMQ_MAX_JSON_BYTES ||
           fedmq_reject(err, "%s is larger than %d bytes as JSON", self->yaml.path,
                        FEDMQ_MAX_JSON_BYTES);
}

bool fedmq_job_file_load(fedmq_job_file_t *self, const char *path, fedmq_error_t *err)
{
    *self = (fedmq_job_file_t){};
    return fedmq_yaml_file_load(&self->yaml, path, &fedmq_settings_schema, err) &&
           read_settings(self, err);
}

bool fedmq_job_file_adopt(fedmq_job_file_t *self, const char *label, json_t *settings,
                          fedmq_error_t *err)
{
    *self = (fedmq_job_file_t){.yaml = {.path = label, .root = settings}};
    return read_settings(self, err);
}

static void release_models(fedmq_job_file_t *self)
{
    while (self->model_count)
        fedmq_params_release(&self->models[--self->model_count].params);
}

void fedmq_job_file_close(fedmq_job_file_t *self)
{
    release_models(self);
    free(self->models);
    free(self->json);
    fedmq_settings_clear(&self->settings);
    fedmq_yaml_file_close(&self->yaml);
}

static bool has_match(const fedmq_params_t *params, const char *pattern)
{
    for (size_t i = 0; i < fedmq_params_count(params); i++)
        if (fnmatch(pattern, fedmq_params_at(params, i).name, 0) == 0)
            return true;
    return false;
}

/* The workflow detects these errors too, but only after the job's name is taken. */
static bool check_model(const fedmq_job_file_t *self, const fedmq_params_t *params,
                        const char *path, fedmq_error_t *err)
{
    const fedmq_settings_t *settings = &self->settings;
    if (fedmq_params_count(params) == 0 && !settings->allow_empty_model)
        return fedmq_reject(err, "%s has no tensors", path);
    for (size_t i = 0; i < settings->trainable.count; i++)
        if (!has_match(params, settings->trainable.items[i]))
            return fedmq_reject(err, "no tensor of %s matches the trainable pattern \"%s\"", path,
                                settings->trainable.items[i]);
    return true;
}

char *fedmq_job_file_resolve_path(const fedmq_job_file_t *self, const char *path)
{
    return *path == '/'            ? fedmq_strdup(path)
           : self->model_directory ? fedmq_format("%s/%s", self->model_directory, path)
                                   : fedmq_get_sibling_path(self->yaml.path, path);
}

bool fedmq_job_file_load_models(fedmq_job_file_t *self, fedmq_error_t *err)
{
    self->models = fedmq_alloc(json_object_size(self->settings.models), sizeof *self->models);
    const char *name;
    json_t *value;
    json_object_foreach (self->settings.models, name, value) {
        FEDMQ_AUTO_FREE char *path = fedmq_job_file_resolve_path(self, json_string_value(value));
        fedmq_params_t *params = fedmq_params_load(path, err);
        self->models[self->model_count++] = (fedmq_named_params_t){name, params};
        if (!params || !check_model(self, params, path, err))
            return fedmq_yaml_file_add_context(&self->yaml,
                                               self->settings.model ? "model" : "models", err);
    }
    return true;
}

bool fedmq_job_file_submit(fedmq_job_file_t *self, fedmq_admin_t *admin, fedmq_error_t *err)
{
    bool ok = fedmq_admin_submit(admin, self->json, self->models, self->model_count, err);
    release_models(self);
    return ok;
}
