/* The fixed-point form of an update: 32-bit words, tensor by tensor, each under its own bound.
 *
 * A tensor has one word for each value or, at double width, all its integer parts and then all its
 * fractions. Where the model has NaN or Inf there is no difference, so the new value is encoded
 * instead, and the low bits of its last word count the sites that sent NaN or Inf. */
#pragma once

#include "common/reduce/format.h"
#include "common/secure/parameters.h"
#include "common/tensor/layout.h"

/* A sum's bound is scaled to this. The rest of 2^31 is headroom for all sites' rounding. */
#define FEDMQ_FULL_SCALE (0x1p31 - 0x1p16)

typedef struct {
    const fedmq_layout_t *layout; /* borrowed */
    double *bounds;               /* of each tensor */
    size_t *first_words;          /* of each tensor, followed by the total word count */
    int32_t counter_modulus;      /* a power of two above the number of sites */
    double fraction_scale;        /* keeps the sum of all sites' fractions within a word */
} fedmq_word_layout_t;

fedmq_word_layout_t fedmq_create_word_layout(const fedmq_layout_t *layout,
                                             const fedmq_sum_parameters_t *parameters);
void fedmq_clear_word_layout(fedmq_word_layout_t *self);

/* The index of the tensor that contains `word`. */
size_t fedmq_find_word_tensor(const fedmq_word_layout_t *self, size_t word);

static inline size_t fedmq_get_word_count(const fedmq_word_layout_t *self)
{
    return self->first_words[self->layout->count];
}

static inline size_t fedmq_get_value_count(const fedmq_entry_t *entry)
{
    return entry->bytes / fedmq_dtype_bytes(entry->dtype);
}

static inline bool fedmq_has_fractions(const fedmq_word_layout_t *self, size_t tensor)
{
    return self->first_words[tensor + 1] - self->first_words[tensor] >
           fedmq_get_value_count(&self->layout->entries[tensor]);
}

/* Maps an integer or BOOL to an unsigned number of the same order; `^ format.sign` inverts it. */
static inline uint64_t fedmq_load_ordinal(fedmq_dtype_t dtype, const uint8_t *values, size_t index)
{
    fedmq_format_t format = fedmq_get_format(dtype);
    uint64_t bits = fedmq_format_load(format, values, index);
    return dtype == FEDMQ_BOOL ? bits != 0 : bits ^ format.sign;
}

static inline uint64_t fedmq_get_max_ordinal(fedmq_dtype_t dtype)
{
    return dtype == FEDMQ_BOOL ? 1 : fedmq_format_get_mask(fedmq_get_format(dtype));
}
