/* The set is saved as a model whose one tensor holds the NUL-terminated names. It is thus as
 * durable as a checkpoint, and the model that sites receive has no site names. */

#include "broker/controllers/run.h"
#include "common/text.h"

#include <sodium.h>

#define SAVED_NAME "members"

static bool save_names(fedmq_controller_t *controller, const fedmq_sites_t *sites,
                       fedmq_error_t *err)
{
    FEDMQ_AUTO_FREE char *names = fedmq_alloc(sites->count, sizeof(fedmq_name_t));
    char *end = names;
    for (size_t i = 0; i < sites->count; i++)
        end = stpcpy(end, sites->names[i]) + 1;
    return fedmq_save_bytes(controller, SAVED_NAME, "names", names, (size_t)(end - names), err);
}

bool fedmq_pinned_sites_load(fedmq_pinned_sites_t *self, fedmq_controller_t *controller,
                             const fedmq_sites_t *connected, fedmq_error_t *err)
{
    self->saved = fedmq_load_params(controller, SAVED_NAME, err);
    if (!self->saved && err->code == FEDMQ_NOT_FOUND && save_names(controller, connected, err))
        self->saved = fedmq_load_params(controller, SAVED_NAME, err);
    if (!self->saved)
        return false;
    const char *text = fedmq_params_data(self->saved);
    size_t capacity = 0;
    for (size_t start = 0, offset = 0, bytes = fedmq_params_bytes(self->saved); offset < bytes;
         offset++) {
        if (text[offset])
            continue;
        self->names = fedmq_grow(self->names, &capacity, self->count + 1, sizeof *self->names);
        self->names[self->count++] = text + start;
        start = offset + 1;
    }
    self->sampled_names = fedmq_alloc(self->count, sizeof *self->sampled_names);
    return true;
}

/* Selection sampling: a name's probability is the remaining count over the remaining names. */
void fedmq_pinned_sites_sample(fedmq_pinned_sites_t *self, size_t count, uint64_t seed,
                               fedmq_request_t *request)
{
    request->targets = self->names;
    request->target_count = self->count;
    if (count == 0 || count >= self->count)
        return;
    const uint64_t key[crypto_shorthash_KEYBYTES / sizeof(uint64_t)] = {seed};
    for (uint64_t i = 0, sampled_count = 0; sampled_count < count; i++) {
        uint64_t draw;
        crypto_shorthash((uint8_t *)&draw, (const uint8_t *)&i, sizeof i, (const uint8_t *)key);
        if (draw % (self->count - i) < count - sampled_count)
            self->sampled_names[sampled_count++] = self->names[i];
    }
    request->targets = self->sampled_names;
    request->target_count = count;
}
