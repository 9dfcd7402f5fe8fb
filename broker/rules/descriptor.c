#include "broker/rules/descriptor.h"

#include "common/alloc.h"

#include <stdio.h>

const void *fedmq_registry_find(const fedmq_registry_t *self, const char *name, fedmq_error_t *err)
{
    char known_names[256] = "";
    for (size_t i = 0; i < self->count; i++) {
        const char *item_name = *(const char *const *)self->items[i];
        if (name && strcmp(name, item_name) == 0)
            return self->items[i];
        size_t length = strlen(known_names);
        snprintf(known_names + length, sizeof known_names - length, "%s%s", i ? ", " : "",
                 item_name);
    }
    if (name)
        fedmq_reject(err, "\"%.80s\" is not one of %s", name, known_names);
    else
        fedmq_reject(err, "the %s needs a name, one of %s", self->kind, known_names);
    return nullptr;
}

bool fedmq_descriptor_read_options(const fedmq_descriptor_t *self, const fedmq_registry_t *registry,
                                   const fedmq_schema_t *shared, json_t *json, void *target,
                                   const char **invalid_key, fedmq_error_t *err)
{
    FEDMQ_AUTO_FREE fedmq_key_t *keys =
        fedmq_alloc(shared->key_count + FEDMQ_MAX_OWN_KEYS, sizeof *keys);
    memcpy(keys, shared->keys, shared->key_count * sizeof *keys);
    fedmq_schema_t schema = {keys, shared->key_count, shared->version};
    for (size_t i = 0; i < FEDMQ_MAX_OWN_KEYS && self->keys[i].name; i++)
        keys[schema.key_count++] = self->keys[i];
    for (size_t i = 0; i < registry->count; i++) {
        const fedmq_descriptor_t *other = registry->items[i];
        for (size_t k = 0; k < FEDMQ_MAX_OWN_KEYS && other->keys[k].name; k++) {
            const char *name = *invalid_key = other->keys[k].name;
            if (json_is_null(json_object_get(json, name)))
                json_object_del(json, name);
            if (json_object_get(json, name) && !fedmq_schema_find(&schema, name))
                return fedmq_reject(err, "%s does not apply to the %s %s", name, self->name,
                                    registry->kind);
        }
    }
    return fedmq_schema_read(&schema, json, target, invalid_key, err);
}
