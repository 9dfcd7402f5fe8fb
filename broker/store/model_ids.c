/* The ids of a model's two checkpoints, by checksum. Ids are random, so they have a separate file,
 * which keeps the checkpoints of reproducible runs identical. */
#include "broker/store/internal.h"

#include <sodium.h>
#include <string.h>

enum { ID_TEXT_BYTES = 2 * FEDMQ_ID_BYTES };

static bool read_matching_id(json_t *entry, const char *checksum, uint8_t *id)
{
    const char *saved, *text;
    return json_unpack(entry, "{ss ss}", "checksum", &saved, "id", &text) == 0 &&
           strcmp(saved, checksum) == 0 && strlen(text) == ID_TEXT_BYTES &&
           sodium_hex2bin(id, FEDMQ_ID_BYTES, text, ID_TEXT_BYTES, nullptr, nullptr, nullptr) == 0;
}

/* Returns an empty object for a missing or corrupt file. Sets `err` only on a read error. */
static json_t *load_ids(const char *path, fedmq_error_t *err)
{
    fedmq_error_t cause;
    json_t *document = store_json_file_load(path, &cause);
    if (document || cause.code != FEDMQ_SYSTEM)
        return document ? document : json_object();
    *err = cause;
    return nullptr;
}

bool store_id_find(const char *path, const char *checksum, uint8_t *id, fedmq_error_t *err)
{
    json_auto_t *document = load_ids(path, err);
    if (!read_matching_id(json_object_get(document, "latest"), checksum, id) &&
        !read_matching_id(json_object_get(document, "previous"), checksum, id))
        randombytes_buf(id, FEDMQ_ID_BYTES);
    return document != nullptr;
}

static json_t *make_entry(const char *checksum, const uint8_t *id)
{
    char text[ID_TEXT_BYTES + 1];
    sodium_bin2hex(text, sizeof text, id, FEDMQ_ID_BYTES);
    return json_pack("{ss ss}", "checksum", checksum, "id", text);
}

bool store_id_save(const char *path, const char *checksum, const uint8_t *id,
                   const char *previous_checksum, fedmq_error_t *err)
{
    uint8_t previous_id[FEDMQ_ID_BYTES];
    if (*previous_checksum && !store_id_find(path, previous_checksum, previous_id, err))
        return false;
    json_t *fields =
        json_pack("{so so*}", "latest", make_entry(checksum, id), "previous",
                  *previous_checksum ? make_entry(previous_checksum, previous_id) : nullptr);
    return store_json_file_save(path, fields, err);
}

bool store_id_check_previous(const char *path, bool *has_previous, fedmq_error_t *err)
{
    json_auto_t *document = load_ids(path, err);
    *has_previous = json_object_get(document, "previous") != nullptr;
    return document != nullptr;
}
