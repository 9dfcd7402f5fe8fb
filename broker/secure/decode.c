#include "broker/secure/decode.h"

#include "common/reduce/vectorised.h"

#include <math.h>

/* The rounding error of a sum below this times the number of sites can exceed 2^-15 of it. */
static constexpr double MIN_PRECISE_STEPS = 0x1p14;

/* The summed words of one tensor. */
typedef struct {
    const int32_t *words, *fractions; /* `fractions` is nullptr at single width */
    size_t count;
    double unit, step; /* the Δ for 1 in a word, and for 1 in a value's last word */
} tensor_sum_t;

static tensor_sum_t get_tensor_sum(const fedmq_sum_decoder_t *self, const fedmq_entry_t *entry)
{
    const fedmq_word_layout_t *word_layout = self->word_layout;
    size_t tensor = (size_t)(entry - word_layout->layout->entries);
    tensor_sum_t sum = {.words = self->words + word_layout->first_words[tensor],
                        .count = fedmq_get_value_count(entry),
                        .unit = word_layout->bounds[tensor] / FEDMQ_FULL_SCALE / self->divisor};
    sum.fractions = fedmq_has_fractions(word_layout, tensor) ? sum.words + sum.count : nullptr;
    sum.step = sum.fractions ? sum.unit / word_layout->fraction_scale : sum.unit;
    return sum;
}

static double get_delta(const tensor_sum_t *sum, size_t index)
{
    return sum->words[index] * sum->unit + (sum->fractions ? sum->fractions[index] * sum->step : 0);
}

bool fedmq_has_imprecise_tensor(const fedmq_sum_decoder_t *self)
{
    const fedmq_layout_t *layout = self->word_layout->layout;
    for (size_t tensor = 0; tensor < layout->count; tensor++) {
        tensor_sum_t sum = get_tensor_sum(self, &layout->entries[tensor]);
        double min_delta = MIN_PRECISE_STEPS * (double)self->site_count * sum.step;
        size_t index = 0;
        while (index < sum.count && fabs(get_delta(&sum, index)) < min_delta)
            index++;
        if (sum.count > 0 && index == sum.count)
            return true;
    }
    return false;
}

FEDMQ_VECTORISED static void scale_words(const int32_t *restrict words, size_t count, double unit,
                                         double *restrict deltas)
{
    for (size_t i = 0; i < count; i++)
        deltas[i] = words[i] * unit;
}

/* Where the model has NaN or Inf, the delta is the sites' mean value, or the model's value if a
 * site sent NaN or Inf. A block may span several tensors. */
static void read_deltas(const void *source, const fedmq_block_t *block, double *deltas)
{
    const fedmq_sum_decoder_t *self = source;
    size_t width = fedmq_dtype_bytes(block->dtype);
    for (size_t index = 0, count; index < block->count; index += count) {
        size_t offset = block->offset + index * width;
        const fedmq_entry_t *entry = fedmq_layout_locate(self->word_layout->layout, offset);
        tensor_sum_t sum = get_tensor_sum(self, entry);
        size_t first = (offset - entry->offset) / width;
        count = FEDMQ_MIN(block->count - index, sum.count - first);
        if (!sum.fractions)
            scale_words(sum.words + first, count, sum.unit, deltas + index);
        for (size_t i = 0; sum.fractions && i < count; i++)
            deltas[index + i] = get_delta(&sum, first + i);
        const int32_t *last_words = (sum.fractions ? sum.fractions : sum.words) + first;
        for (size_t i = 0; i < count; i++)
            if (!isfinite(block->base[index + i]) &&
                last_words[i] % self->word_layout->counter_modulus)
                deltas[index + i] = block->base[index + i];
    }
}

/* Rounds as the plain mean does: to nearest, and to even within `error` of a tie. */
static uint64_t add_rounded_delta(uint64_t ordinal, uint64_t max_ordinal, double delta,
                                  double error)
{
    double integer_part = floor(fabs(delta)), excess = fabs(delta) - integer_part - 0.5;
    uint64_t headroom = delta < 0 ? ordinal : max_ordinal - ordinal;
    if (integer_part >= (double)headroom)
        return delta < 0 ? 0 : max_ordinal;
    uint64_t distance = (uint64_t)integer_part;
    bool is_tie = fabs(excess) <= error && error < 0.25;
    distance += is_tie ? (ordinal ^ distance) & 1 : excess > 0;
    return delta < 0 ? ordinal - distance : ordinal + distance;
}

static void decode_integers(const fedmq_sum_decoder_t *self, const fedmq_entry_t *entry,
                            size_t begin, size_t end, uint8_t *model)
{
    const uint8_t *base = self->step->segment_map.model->values->data + entry->offset;
    fedmq_format_t format = fedmq_get_format(entry->dtype);
    tensor_sum_t sum = get_tensor_sum(self, entry);
    /* The second term is float64's rounding at full scale. */
    double error = (sum.step / 2 + sum.unit * 0x1p-20) * (double)self->site_count;
    size_t width = fedmq_dtype_bytes(entry->dtype);
    for (size_t i = (begin - entry->offset) / width; i < (end - entry->offset) / width; i++) {
        uint64_t ordinal =
            add_rounded_delta(fedmq_load_ordinal(entry->dtype, base, i),
                              fedmq_get_max_ordinal(entry->dtype), get_delta(&sum, i), error);
        fedmq_format_store(format, model + entry->offset, i, ordinal ^ format.sign);
    }
}

bool fedmq_decode_sum(const fedmq_sum_decoder_t *self, size_t begin, size_t end, uint8_t *model,
                      fedmq_error_t *err)
{
    for (size_t offset = begin, next; offset < end; offset = next) {
        const fedmq_entry_t *entry = fedmq_layout_locate(self->word_layout->layout, offset);
        next = FEDMQ_MIN(end, entry->offset + entry->bytes);
        if (!fedmq_get_format(entry->dtype).exponent)
            decode_integers(self, entry, offset, next, model);
    }
    return fedmq_step_take(self->step, begin, end, read_deltas, read_deltas, self, model + begin,
                           err);
}
