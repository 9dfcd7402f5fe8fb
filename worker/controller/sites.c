/* The controller's view of its job's sites, which the broker keeps up to date. */
#include "common/alloc.h"
#include "common/round_seed.h"
#include "worker/controller/controller.h"

#include <endian.h>
#include <sodium.h>
#include <stdio.h>

/* The index of `name` in `sites`, or its insertion point. */
static size_t find_site_index(const fedmq_controller_t *self, const char *name)
{
    size_t low = 0, high = self->site_count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (strcmp(self->sites[middle].name, name) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static void update_site(fedmq_controller_t *self, const char *name, fedmq_site_entry_t entry)
{
    self->sites =
        fedmq_grow(self->sites, &self->site_capacity, self->site_count + 1, sizeof *self->sites);
    size_t index = find_site_index(self, name);
    fedmq_site_entry_t *site = &self->sites[index];
    if (index == self->site_count || strcmp(site->name, name) != 0)
        memmove(site + 1, site, (self->site_count++ - index) * sizeof *site);
    else
        self->connected_count -= site->connected_count;
    *site = entry;
    snprintf(site->name, sizeof site->name, "%s", name);
    self->connected_count += site->connected_count;
    if (site->connected_count + site->disconnected_count == 0)
        memmove(site, site + 1, (--self->site_count - index) * sizeof *site);
}

static void update_sites(fedmq_controller_t *self, fedmq_value_t fields, const char *key,
                         fedmq_site_entry_t entry)
{
    size_t count;
    const char **names = fedmq_get_texts(fields, key, &count);
    for (size_t i = 0; i < count; i++)
        update_site(self, names[i], entry);
}

void fedmq_sites_on_change(fedmq_controller_t *self, fedmq_value_t fields)
{
    update_sites(self, fields, "connected", (fedmq_site_entry_t){.connected_count = 1});
    update_sites(self, fields, "away", (fedmq_site_entry_t){.disconnected_count = 1});
    update_sites(self, fields, "gone", (fedmq_site_entry_t){});
    fedmq_value_t leaves = fedmq_get_field(fields, "leaves");
    for (size_t i = 0, count = fedmq_as_count(leaves); i < count; i++) {
        fedmq_value_t leaf = fedmq_get_item(leaves, i);
        update_site(self, fedmq_get_required_text(leaf, "name"),
                    (fedmq_site_entry_t){.is_leaf = true,
                                         .connected_count = fedmq_get_uint(leaf, "connected"),
                                         .disconnected_count = fedmq_get_uint(leaf, "away")});
    }
}

/* One allocation holds the pointers, then the names. */
static fedmq_sites_t *list_sites(const fedmq_controller_t *self, bool only_connected)
{
    size_t capacity = self->site_count;
    fedmq_sites_t *list =
        fedmq_alloc(1, sizeof *list + capacity * (sizeof(char *) + sizeof(fedmq_name_t)));
    fedmq_name_t *names = (fedmq_name_t *)&list->names[capacity];
    for (size_t i = 0; i < capacity; i++) {
        const fedmq_site_entry_t *site = &self->sites[i];
        size_t site_count = site->connected_count + (only_connected ? 0 : site->disconnected_count);
        if (site_count == 0)
            continue;
        list->names[list->count++] = memcpy(names[i], site->name, sizeof names[i]);
        list->leaf_count += site->is_leaf;
        list->site_count += site_count;
    }
    return list;
}

void fedmq_sites_destroy(fedmq_sites_t **self_p)
{
    free(FEDMQ_TAKE(self_p));
}

typedef struct {
    const fedmq_controller_t *controller;
    size_t count;
} site_count_condition_t;

static bool has_enough_sites(void *subject)
{
    const site_count_condition_t *condition = subject;
    return condition->controller->connected_count >= condition->count &&
           condition->controller->rpc.connection.state == FEDMQ_CONNECTION_UP;
}

static fedmq_sites_t *wait_and_list_sites(fedmq_controller_t *self, size_t count,
                                          uint64_t timeout_ms, bool only_connected,
                                          fedmq_error_t *err)
{
    FEDMQ_AUTO_UNLOCK auto connection = fedmq_controller_lock(self, err);
    if (!connection)
        return nullptr;
    fedmq_wait_t wait = {has_enough_sites, &(site_count_condition_t){self, count},
                         .timeout_ms = timeout_ms};
    if (fedmq_client_connection_wait(connection, wait, err))
        return list_sites(self, only_connected);
    if (err->code == FEDMQ_TIMED_OUT)
        fedmq_fail(err, FEDMQ_TIMED_OUT, "only %zu of %zu sites connected in time",
                   self->connected_count, count);
    return nullptr;
}

fedmq_sites_t *fedmq_wait_for_sites(fedmq_controller_t *self, size_t count, uint64_t timeout_ms,
                                    fedmq_error_t *err)
{
    return wait_and_list_sites(self, count, timeout_ms, true, err);
}

typedef struct {
    uint64_t hash; /* first: the sort key */
    const char *name;
} sample_key_t;

static int compare_names(const void *left, const void *right)
{
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

/* A site's sort key hashes only `seed` and its name, so other sites barely affect the sample. */
fedmq_sites_t *fedmq_sample_sites(fedmq_controller_t *self, size_t count, uint64_t seed,
                                  fedmq_error_t *err)
{
    FEDMQ_AUTO(fedmq_sites_destroy) auto list = wait_and_list_sites(self, 0, 0, false, err);
    if (!list || count == 0 || count >= list->site_count)
        return FEDMQ_TAKE(&list);
    if (list->leaf_count > 0)
        return fedmq_reject_null(err,
                                 "cannot sample %zu of %zu sites across tiers, since a leaf takes "
                                 "part with all its sites",
                                 count, list->site_count);
    list->site_count = count;
    const uint64_t key[crypto_shorthash_KEYBYTES / sizeof(uint64_t)] = {htole64(seed)};
    FEDMQ_AUTO_FREE sample_key_t *keys = fedmq_alloc(list->count, sizeof *keys);
    for (size_t i = 0; i < list->count; i++) {
        uint64_t hash;
        crypto_shorthash((uint8_t *)&hash, (const uint8_t *)list->names[i], strlen(list->names[i]),
                         (const uint8_t *)key);
        keys[i] = (sample_key_t){le64toh(hash), list->names[i]};
    }
    qsort(keys, list->count, sizeof *keys, fedmq_compare_uint64);
    for (list->count = 0; list->count < count; list->count++)
        list->names[list->count] = keys[list->count].name;
    qsort(list->names, count, sizeof *list->names, compare_names);
    return FEDMQ_TAKE(&list);
}

fedmq_sites_t *fedmq_sample_sites_for_round(fedmq_controller_t *self, size_t count, uint64_t seed,
                                            uint64_t round, fedmq_error_t *err)
{
    return fedmq_sample_sites(self, count, fedmq_derive_round_seed(seed, round), err);
}
