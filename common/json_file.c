#include "common/json_file.h"

#include "common/text.h"

#include <errno.h>
#include <string.h>

json_t *fedmq_load_json_file(const char *path, fedmq_error_t *err)
{
    FILE *file = fopen(path, "re");
    if (!file) {
        bool is_missing = errno == ENOENT;
        fedmq_fail_errno(err, "cannot read %s", path);
        if (is_missing)
            err->code = FEDMQ_NOT_FOUND;
        return nullptr;
    }
    char prefix[sizeof FEDMQ_BYTE_ORDER_MARK];
    if (!fgets(prefix, sizeof prefix, file) || strcmp(prefix, FEDMQ_BYTE_ORDER_MARK) != 0)
        fseek(file, 0, SEEK_SET);
    json_error_t parse_error;
    json_t *document = json_loadf(file, JSON_REJECT_DUPLICATES, &parse_error);
    if (!document && ferror(file))
        fedmq_fail_errno(err, "cannot read %s", path);
    else if (!document)
        fedmq_reject_text(err, "%s is corrupt: line %d: %s", path, parse_error.line,
                          parse_error.text);
    fclose(file);
    return document;
}
