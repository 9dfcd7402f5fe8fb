#include "common/secure/fixed32.h"

#include "common/alloc.h"

enum { MAX_DOUBLE_WIDTH_VECTOR_VALUES = 1 << 16 };

/* A vector of per-channel statistics, such as variances, spans many orders of magnitude. */
static bool needs_double_width(const fedmq_entry_t *entry)
{
    size_t axis_count = 0;
    for (size_t axis = 0; axis < entry->rank; axis++)
        axis_count += entry->shape[axis] > 1;
    fedmq_format_t format = fedmq_get_format(entry->dtype);
    return format.bytes >= (format.exponent ? 8 : 4) ||
           (axis_count <= 1 && fedmq_get_value_count(entry) <= MAX_DOUBLE_WIDTH_VECTOR_VALUES);
}

fedmq_word_layout_t fedmq_create_word_layout(const fedmq_layout_t *layout,
                                             const fedmq_sum_parameters_t *parameters)
{
    fedmq_word_layout_t self = {.layout = layout,
                                .bounds = fedmq_alloc(layout->count, sizeof *self.bounds),
                                .first_words = fedmq_alloc(layout->count + 1, sizeof(size_t)),
                                .counter_modulus = 1};
    while ((uint64_t)self.counter_modulus <= parameters->site_count)
        self.counter_modulus *= 2;
    self.fraction_scale = 0x1p30 / self.counter_modulus;
    for (size_t i = 0; i < layout->count; i++) {
        const fedmq_entry_t *entry = &layout->entries[i];
        size_t width = parameters->is_double_width || needs_double_width(entry) ? 2 : 1;
        self.bounds[i] = parameters->bounds[i];
        self.first_words[i + 1] = self.first_words[i] + width * fedmq_get_value_count(entry);
    }
    return self;
}

void fedmq_clear_word_layout(fedmq_word_layout_t *self)
{
    free(self->bounds);
    free(self->first_words);
    *self = (fedmq_word_layout_t){};
}

static int compare_word_to_range(const void *key, const void *item)
{
    const size_t *word = key, *range = item;
    return (*word >= range[1]) - (*word < range[0]);
}

size_t fedmq_find_word_tensor(const fedmq_word_layout_t *self, size_t word)
{
    const size_t *found = bsearch(&word, self->first_words, self->layout->count,
                                  sizeof *self->first_words, compare_word_to_range);
    return (size_t)(found - self->first_words);
}
