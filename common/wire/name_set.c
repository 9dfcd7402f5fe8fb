#include "common/wire/name_set.h"

#include "common/alloc.h"

#include <sodium.h>
#include <string.h>

static uint64_t hash_name(const char *name)
{
    static const uint8_t key[crypto_shorthash_siphash24_KEYBYTES] = {};
    uint64_t hash;
    crypto_shorthash_siphash24((uint8_t *)&hash, (const uint8_t *)name, strlen(name), key);
    return hash;
}

static fedmq_name_set_t allocate_set(size_t count)
{
    return (fedmq_name_set_t){count ? fedmq_alloc(count, sizeof(uint64_t)) : nullptr, count};
}

static fedmq_name_set_t sort_set(fedmq_name_set_t set)
{
    if (set.count > 0)
        qsort(set.hashes, set.count, sizeof *set.hashes, fedmq_compare_uint64);
    return set;
}

fedmq_name_set_t fedmq_name_set_new(const fedmq_layout_t *layout)
{
    fedmq_name_set_t set = allocate_set(layout->count);
    for (size_t i = 0; i < set.count; i++)
        set.hashes[i] = hash_name(layout->entries[i].name);
    return sort_set(set);
}

fedmq_name_set_t fedmq_name_set_copy(const fedmq_name_set_t *self)
{
    fedmq_name_set_t copy = allocate_set(self->count);
    for (size_t i = 0; i < copy.count; i++)
        copy.hashes[i] = self->hashes[i];
    return copy;
}

void fedmq_name_set_clear(fedmq_name_set_t *self)
{
    free(self->hashes);
    *self = (fedmq_name_set_t){};
}

bool fedmq_name_set_contains(const fedmq_name_set_t *self, const char *name)
{
    uint64_t hash = hash_name(name);
    return self->count > 0 &&
           bsearch(&hash, self->hashes, self->count, sizeof hash, fedmq_compare_uint64);
}

void fedmq_put_name_set(fedmq_message_builder_t *builder, const char *key,
                        const fedmq_name_set_t *self)
{
    if (self->count == 0)
        return;
    fedmq_put_list(builder, key);
    for (size_t i = 0; i < self->count; i++)
        fedmq_put_uint(builder, nullptr, self->hashes[i]);
    fedmq_put_end(builder);
}

fedmq_name_set_t fedmq_get_name_set(fedmq_value_t map, const char *key)
{
    fedmq_value_t list = fedmq_get_field(map, key);
    fedmq_name_set_t set = allocate_set(fedmq_as_count(list));
    for (size_t i = 0; i < set.count; i++)
        set.hashes[i] = fedmq_as_uint(fedmq_get_item(list, i));
    return sort_set(set);
}
