/* model.safetensors.index.json, which says which shard holds each tensor. */
#include "common/tensor/header.h"
#include "common/tensor/json_reader.h"
#include "common/text.h"

#include <limits.h>
#include <string.h>

typedef struct {
    json_t *shards;
    size_t tensor_count;
} index_t;

/* A lexical check: a model hub's cache links each shard to a file outside the directory. */
static bool stays_in_directory(const char *path)
{
    for (const char *component = path; *component; component += strspn(component, "/")) {
        size_t bytes = strcspn(component, "/");
        if (bytes == 0 || (bytes == 2 && strncmp(component, "..", bytes) == 0))
            return false;
        component += bytes;
    }
    return *path != '\0';
}

static bool assign_shard(index_t *index, const char *tensor, const json_t *shard,
                         fedmq_error_t *err)
{
    const char *path = json_string_value(shard);
    if (!path)
        return fedmq_reject(err, "the shard must be the name of a file");
    if (!stays_in_directory(path) || strlen(path) != json_string_length(shard))
        return fedmq_reject(err, "the shard \"%.200s\" must be in the index's directory", path);
    if (!json_object_get(index->shards, path))
        json_object_set_new(index->shards, path, json_object());
    json_object_set_new(json_object_get(index->shards, path), tensor, json_true());
    return true;
}

static bool read_tensor(fedmq_json_reader_t *reader, const char *name, void *context,
                        fedmq_error_t *err)
{
    index_t *index = context;
    if (index->tensor_count++ == FEDMQ_MAX_TENSORS)
        return fedmq_reject(err, "the index lists more than %d tensors, which is the limit",
                            FEDMQ_MAX_TENSORS);
    json_auto_t *shard = fedmq_json_reader_read_value(reader, PATH_MAX, err);
    return (shard && assign_shard(index, name, shard, err)) || fedmq_add_tensor_context(name, err);
}

static bool read_section(fedmq_json_reader_t *reader, const char *key, void *index,
                         fedmq_error_t *err)
{
    if (strcmp(key, "weight_map") == 0)
        return fedmq_json_reader_visit_members(reader, read_tensor, index, err);
    json_auto_t *ignored = fedmq_json_reader_read_value(reader, FEDMQ_MAX_JSON_BYTES, err);
    return ignored != nullptr;
}

json_t *fedmq_index_parse(const char *text, size_t bytes, fedmq_error_t *err)
{
    fedmq_json_reader_t reader = {.text = text, .bytes = bytes};
    size_t mark_bytes = strlen(FEDMQ_BYTE_ORDER_MARK);
    if (bytes >= mark_bytes && memcmp(text, FEDMQ_BYTE_ORDER_MARK, mark_bytes) == 0)
        reader.offset = mark_bytes;
    json_auto_t *shards = json_object();
    index_t index = {.shards = shards};
    if (!fedmq_json_reader_visit_members(&reader, read_section, &index, err) ||
        !fedmq_json_reader_expect_end(&reader, err))
        return nullptr;
    if (index.tensor_count > 0)
        return json_incref(shards);
    return fedmq_reject_null(err,
                             "the file is not an index of shards: no \"weight_map\" lists them");
}
