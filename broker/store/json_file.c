#include "common/json_file.h"
#include "broker/store/internal.h"

#include <inttypes.h>
#include <string.h>

bool store_report_corruption(const char *path, const char *cause, fedmq_error_t *err)
{
    return fedmq_reject_text(err, "%s is corrupt: %s", path, cause);
}

bool store_report_unknown_format(const char *path, uint64_t version, fedmq_error_t *err)
{
    return fedmq_reject(
        err, "%s has format version %" PRIu64 ", and this fedmq reads version %d; upgrade it", path,
        version, STORE_FORMAT_VERSION);
}

json_t *store_json_file_load(const char *path, fedmq_error_t *err)
{
    json_auto_t *document = fedmq_load_json_file(path, err);
    json_int_t version = json_integer_value(json_object_get(document, "version"));
    if (version == STORE_FORMAT_VERSION)
        return json_incref(document);
    if (version > STORE_FORMAT_VERSION)
        store_report_unknown_format(path, (uint64_t)version, err);
    else if (document)
        store_report_corruption(path, "no valid \"version\"", err);
    return nullptr;
}

bool store_json_file_save(const char *path, json_t *fields, fedmq_error_t *err)
{
    json_auto_t *document = json_pack("{si}", "version", STORE_FORMAT_VERSION);
    char *text = json_object_update_new(document, fields) == 0
                     ? json_dumps(document, JSON_INDENT(2))
                     : nullptr;
    if (!text)
        return fedmq_reject(err, "cannot write %s: a string is not UTF-8", path);
    size_t bytes = strlen(text);
    text[bytes++] = '\n';
    bool ok = fedmq_file_replace(path, STORE_FILE_MODE, text, bytes, err);
    free(text);
    return ok;
}
