#include "common/tensor/params.h"

#include "common/alloc.h"
#include "common/text.h"

#include <fnmatch.h>
#include <string.h>

fedmq_params_t *fedmq_params_wrap(fedmq_layout_t *layout, fedmq_buffer_t *values,
                                  const char *metadata)
{
    return FEDMQ_NEW(fedmq_params_t, .layout = fedmq_layout_retain(layout),
                     .values = fedmq_buffer_retain(values), .metadata = fedmq_strdup(metadata),
                     .references = 1);
}

void fedmq_params_set_state(fedmq_params_t *self, fedmq_params_t *state)
{
    self->state = state ? fedmq_params_retain(state) : nullptr;
}

fedmq_params_t *fedmq_params_allocate(fedmq_layout_t *layout, const char *metadata,
                                      fedmq_buffer_pool_t *buffer_pool, fedmq_error_t *err)
{
    fedmq_buffer_t *values = fedmq_buffer_new(buffer_pool, layout->bytes, err);
    fedmq_params_t *self = values ? fedmq_params_wrap(layout, values, metadata) : nullptr;
    fedmq_buffer_release(&values);
    return self;
}

/* The tensor for each entry of `layout`; nullptr unless `tensors` match the layout exactly. */
static const fedmq_tensor_t **match_tensors(const fedmq_layout_t *layout,
                                            const fedmq_tensor_t *tensors, size_t count)
{
    if (count != layout->count)
        return nullptr;
    const fedmq_tensor_t **sources = fedmq_alloc(count, sizeof(const fedmq_tensor_t *));
    const fedmq_entry_t *next = layout->entries;
    for (const fedmq_tensor_t *tensor = tensors; count > 0; count--, tensor++) {
        const fedmq_entry_t *entry = nullptr;
        if (tensor->name) {
            /* Callers usually return tensors in the layout's order. */
            bool is_next =
                next < layout->entries + layout->count && strcmp(next->name, tensor->name) == 0;
            entry = is_next ? next : fedmq_layout_find(layout, tensor->name);
        }
        if (!entry || !fedmq_entry_matches(entry, tensor) || sources[entry - layout->entries]) {
            free((void *)sources);
            return nullptr;
        }
        sources[entry - layout->entries] = tensor;
        next = entry + 1;
    }
    return sources;
}

fedmq_params_t *fedmq_params_copy_tensors(const fedmq_tensor_t *tensors, size_t count,
                                          fedmq_layout_t *cached_layout,
                                          fedmq_buffer_pool_t *buffer_pool, fedmq_error_t *err)
{
    FEDMQ_AUTO_FREE const fedmq_tensor_t **sources =
        cached_layout ? match_tensors(cached_layout, tensors, count) : nullptr;
    fedmq_layout_t *layout =
        sources ? fedmq_layout_retain(cached_layout) : fedmq_layout_new(tensors, count, err);
    if (!layout)
        return nullptr;
    if (!sources)
        sources = match_tensors(layout, tensors, count);
    fedmq_params_t *self = fedmq_params_allocate(layout, nullptr, buffer_pool, err);
    for (size_t i = 0; self && i < count; i++) {
        const fedmq_entry_t *entry = &layout->entries[i];
        if (sources[i]->data)
            memcpy(self->values->data + entry->offset, sources[i]->data, entry->bytes);
        else
            memset(self->values->data + entry->offset, 0, entry->bytes);
    }
    fedmq_layout_release(&layout);
    return self;
}

fedmq_params_t *fedmq_params_new(const fedmq_tensor_t *tensors, size_t count, fedmq_error_t *err)
{
    return fedmq_params_copy_tensors(tensors, count, nullptr, nullptr, err);
}

/* An exact name always matches, even if it contains brackets. */
static bool mark_matches(const fedmq_layout_t *layout, const char *pattern, bool *is_selected,
                         fedmq_error_t *err)
{
    const fedmq_entry_t *named = fedmq_layout_find(layout, pattern);
    bool is_matched = named != nullptr;
    if (named)
        is_selected[named - layout->entries] = true;
    bool has_wildcards = strpbrk(pattern, "*?[\\") != nullptr;
    for (size_t i = 0; has_wildcards && i < layout->count; i++) {
        if (fnmatch(pattern, layout->entries[i].name, 0) == 0)
            is_matched = is_selected[i] = true;
    }
    if (is_matched)
        return true;
    if (layout->count == 0)
        return fedmq_reject(err, "the model has no tensors to choose from");
    return fedmq_reject_text(err, "no tensor matches \"%.200s\"; the names look like \"%.200s\"",
                             pattern, layout->entries[0].name);
}

fedmq_params_t *fedmq_params_select(const fedmq_params_t *self, const char *const *patterns,
                                    size_t count, fedmq_error_t *err)
{
    const fedmq_layout_t *layout = self->layout;
    FEDMQ_AUTO_FREE bool *is_selected = fedmq_alloc(layout->count, sizeof *is_selected);
    for (size_t i = 0; i < count; i++)
        if (!mark_matches(layout, patterns[i], is_selected, err))
            return nullptr;
    FEDMQ_AUTO_FREE fedmq_tensor_t *selected = fedmq_alloc(layout->count, sizeof *selected);
    size_t selected_count = 0;
    for (size_t i = 0; i < layout->count; i++)
        if (is_selected[i])
            selected[selected_count++] = fedmq_params_at(self, i);
    fedmq_params_t *subset = fedmq_params_new(selected, selected_count, err);
    if (subset)
        subset->metadata = fedmq_strdup(self->metadata);
    return subset;
}

fedmq_params_t *fedmq_params_merge(const fedmq_params_t *self, const fedmq_params_t *subset,
                                   fedmq_buffer_pool_t *buffer_pool, fedmq_error_t *err)
{
    if (!fedmq_layout_expect_subset(self->layout, subset->layout, err))
        return nullptr;
    fedmq_params_t *merged = fedmq_params_allocate(self->layout, self->metadata, buffer_pool, err);
    for (size_t i = 0; merged && i < self->layout->count; i++) {
        const fedmq_entry_t *entry = &self->layout->entries[i];
        fedmq_tensor_t source = fedmq_params_at(self, i);
        fedmq_params_find(subset, entry->name, &source);
        memcpy(merged->values->data + entry->offset, source.data, entry->bytes);
    }
    return merged;
}

fedmq_params_t *fedmq_params_retain(fedmq_params_t *self)
{
    atomic_fetch_add(&self->references, 1);
    return self;
}

void fedmq_params_release(fedmq_params_t **self_p)
{
    fedmq_params_t *self = FEDMQ_TAKE(self_p);
    while (self && atomic_fetch_sub(&self->references, 1) == 1) {
        fedmq_params_t *state = self->state;
        fedmq_layout_release(&self->layout);
        fedmq_buffer_release(&self->values);
        free(self->metadata);
        free(self);
        self = state;
    }
}

size_t fedmq_params_count(const fedmq_params_t *self)
{
    return self->layout->count;
}

fedmq_tensor_t fedmq_params_at(const fedmq_params_t *self, size_t index)
{
    return fedmq_entry_get_tensor(&self->layout->entries[index], self->values->data);
}

bool fedmq_params_find(const fedmq_params_t *self, const char *name, fedmq_tensor_t *tensor)
{
    const fedmq_entry_t *entry = fedmq_layout_find(self->layout, name);
    if (entry)
        *tensor = fedmq_entry_get_tensor(entry, self->values->data);
    return entry != nullptr;
}

void *fedmq_params_data(const fedmq_params_t *self)
{
    return self->values->data;
}

size_t fedmq_params_bytes(const fedmq_params_t *self)
{
    return self->layout->bytes;
}

const uint8_t *fedmq_params_layout_id(const fedmq_params_t *self)
{
    return self->layout->id;
}

const char *fedmq_params_metadata(const fedmq_params_t *self)
{
    return self->metadata;
}
