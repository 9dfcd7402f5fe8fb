/* A model's metadata: a JSON object of strings. */

#include "common/alloc.h"
#include "common/tensor/header.h"
#include "common/tensor/params.h"
#include "common/text.h"

static bool check_strings(const json_t *object, fedmq_error_t *err)
{
    if (!json_is_object(object))
        return fedmq_reject(err, "metadata must be a JSON object of strings");
    const char *key;
    const json_t *value;
    json_object_foreach ((json_t *)object, key, value)
        if (!json_is_string(value))
            return fedmq_reject_text(err, "metadata \"%.200s\" must be a string", key);
    return true;
}

char *fedmq_metadata_format(const json_t *object, fedmq_error_t *err)
{
    if (!check_strings(object, err))
        return nullptr;
    size_t bytes = json_dumpb(object, nullptr, 0, JSON_COMPACT);
    if (bytes > FEDMQ_MAX_JSON_BYTES)
        return fedmq_reject_null(err, "the metadata has %zu bytes; the limit is %d", bytes,
                                 FEDMQ_MAX_JSON_BYTES);
    char *text = fedmq_alloc(bytes + 1, 1);
    json_dumpb(object, text, bytes, JSON_COMPACT | JSON_SORT_KEYS);
    return text;
}

static bool merge_json(json_t *merged, const char *metadata, fedmq_error_t *err)
{
    if (!metadata)
        return true;
    json_auto_t *object = json_loads(metadata, JSON_ALLOW_NUL, nullptr);
    if (!check_strings(object, err))
        return false;
    json_object_update(merged, object);
    return true;
}

char *fedmq_metadata_merge(const char *metadata, const char *extra, fedmq_error_t *err)
{
    json_auto_t *merged = json_object();
    return merge_json(merged, metadata, err) && merge_json(merged, extra, err)
               ? fedmq_metadata_format(merged, err)
               : nullptr;
}
