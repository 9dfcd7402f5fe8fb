/* The name, features and options of an aggregation rule or a built-in workflow. */
#pragma once

#include "broker/rules/features.h"
#include "common/schema.h"

enum { FEDMQ_MAX_OWN_KEYS = 4 };

typedef union {
    double number;  /* FEDMQ_KIND_NUMBER */
    uint64_t count; /* FEDMQ_KIND_COUNT, FEDMQ_KIND_DURATION or FEDMQ_KIND_SIZE */
} fedmq_option_value_t;

typedef struct {
    const char *name;
    fedmq_features_t features;
    fedmq_key_t keys[FEDMQ_MAX_OWN_KEYS];
} fedmq_descriptor_t;

/* The implementations in one directory, which the build lists. Each begins with its name. */
typedef struct {
    const char *kind; /* for error messages */
    const void *const *items;
    size_t count;
} fedmq_registry_t;

/* Fails with a list of the known names. `name` may be nullptr. */
const void *fedmq_registry_find(const fedmq_registry_t *self, const char *name, fedmq_error_t *err);

/* As fedmq_schema_read, with the keys of `shared` and of `self`. The items of `registry` begin with
 * descriptors, and their keys are reported as inapplicable rather than unknown. */
bool fedmq_descriptor_read_options(const fedmq_descriptor_t *self, const fedmq_registry_t *registry,
                                   const fedmq_schema_t *shared, json_t *json, void *target,
                                   const char **invalid_key, fedmq_error_t *err);
