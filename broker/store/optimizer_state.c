/* Each part of a model's optimizer state is a separate checkpoint, so that users can load the
 * model's checkpoint as it is. The parts form a chain: each header holds the checksum of the next
 * part, which is in that part's file name. Renaming the model's checkpoint thus commits them all.
 */
#include "broker/store/internal.h"

#include <string.h>
#include <unistd.h>

static store_path_t get_state_path(const char *latest, const char *checksum)
{
    return store_format_path("%s.state-%s", latest, checksum);
}

bool store_state_write(const char *latest, const fedmq_snapshot_t *model,
                       store_checksum_t *checksum, fedmq_error_t *err)
{
    fedmq_snapshot_t state = {.params = model->params->state, .round = model->round};
    if (!state.params)
        return true;
    checkpoint_header_t header = {};
    if (!store_state_write(latest, &state, &header.state, err))
        return false;
    fedmq_atomic_file_t *file =
        fedmq_atomic_file_open(get_state_path(latest, "").text, STORE_FILE_MODE, err);
    bool ok = file && store_checkpoint_write(file, &state, &header, err);
    if (ok) {
        free(file->path);
        file->path = fedmq_strdup(get_state_path(latest, header.checksum.hex).text);
        *checksum = header.checksum;
    }
    ok = ok && fedmq_atomic_file_sync(file, err) && fedmq_atomic_file_commit(file, err);
    fedmq_atomic_file_close(&file);
    return ok;
}

checkpoint_status_t store_read_with_state(const char *latest, const char *path,
                                          fedmq_params_t **params, checkpoint_header_t *header,
                                          fedmq_error_t *err)
{
    checkpoint_status_t status = store_checkpoint_read(path, params, header, err);
    checkpoint_header_t part = *header;
    for (fedmq_params_t **tail = params; status == CHECKPOINT_VALID && *part.state.hex;) {
        store_checksum_t expected = part.state;
        store_path_t part_path = get_state_path(latest, expected.hex);
        tail = tail ? &(*tail)->state : nullptr;
        status = store_checkpoint_read(part_path.text, tail, &part, err);
        if (status == CHECKPOINT_VALID && strcmp(part.checksum.hex, expected.hex) != 0) {
            store_report_corruption(part_path.text, "the checksum differs from the file name", err);
            status = CHECKPOINT_CORRUPT;
        }
        if (status == CHECKPOINT_MISSING)
            status = CHECKPOINT_CORRUPT;
        if (status != CHECKPOINT_VALID && params)
            fedmq_params_release(params);
    }
    return status;
}

enum { MAX_STATE_PARTS = 2 };

typedef struct {
    store_path_t prefix;
    store_checksum_t checksums[2 * MAX_STATE_PARTS];
    size_t count;
} state_references_t;

/* Returns false if a header is unreadable, since the references of `path` are then unknown. */
static bool add_references(state_references_t *references, const char *latest, const char *path)
{
    checkpoint_header_t header;
    fedmq_error_t err;
    checkpoint_status_t status = store_checkpoint_read_header(path, &header, &err);
    for (size_t i = 0; status == CHECKPOINT_VALID && *header.state.hex && i < MAX_STATE_PARTS;
         i++) {
        references->checksums[references->count++] = header.state;
        store_path_t part_path = get_state_path(latest, header.state.hex);
        status = store_checkpoint_read_header(part_path.text, &header, &err);
    }
    return status == CHECKPOINT_VALID;
}

static bool remove_if_unreferenced(const char *path, const char *name, void *user, fedmq_error_t *)
{
    const state_references_t *references = user;
    const char *prefix = basename(references->prefix.text);
    if (strncmp(name, prefix, strlen(prefix)) != 0)
        return true;
    const char *checksum = name + strlen(prefix);
    for (size_t i = 0; i < references->count; i++)
        if (strcmp(checksum, references->checksums[i].hex) == 0)
            return true;
    if (!strchr(checksum, '.'))
        unlink(path);
    return true;
}

void store_remove_unreferenced_states(const char *latest, const char *previous)
{
    state_references_t references = {.prefix = get_state_path(latest, "")};
    if (!add_references(&references, latest, latest) ||
        !add_references(&references, latest, previous))
        return;
    char *directory = fedmq_get_sibling_path(latest, ".");
    store_visit_entries(directory, remove_if_unreferenced, &references, &(fedmq_error_t){});
    free(directory);
}
