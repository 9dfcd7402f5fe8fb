#include "worker/secure/input.h"

#include "common/alloc.h"
#include "common/limits.h"
#include "common/reduce/convert.h"
#include "common/reduce/mean.h"
#include "common/reduce/vectorised.h"

#include <math.h>

/* Both are far above the least significant bit of a total. */
static constexpr double MIN_WEIGHT = 0x1p-128;
static constexpr double MIN_BOUND = 0x1p-200;

/* A range that suits parameters would not hold a round's count of batches. */
static constexpr double MIN_INTEGER_RANGE = 65536;

enum { BLOCK_VALUES = 512 };

/* Consecutive deltas of one tensor. */
typedef struct {
    alignas(64) double deltas[BLOCK_VALUES], base[BLOCK_VALUES];
    size_t count;
    bool has_non_finite_base;
    bool keeps_base[BLOCK_VALUES]; /* set only where `base` has NaN or Inf */
} delta_block_t;

/* A diff of integers is added in their own type, and so wraps. */
static double compute_integer_delta(const fedmq_input_t *self, fedmq_dtype_t dtype, size_t offset,
                                    size_t i)
{
    uint64_t from = fedmq_load_ordinal(dtype, self->base->values->data + offset, i);
    uint64_t to = fedmq_load_ordinal(dtype, self->values->values->data + offset, i);
    if (self->is_diff)
        to = (from + (to ^ fedmq_get_format(dtype).sign)) & fedmq_get_max_ordinal(dtype);
    return to >= from ? (double)(to - from) : -(double)(from - to);
}

/* Magnitudes are ordered like their bits, whose maximum the compiler can vectorise. */
FEDMQ_VECTORISED static double find_peak(const double *deltas, size_t count)
{
    int64_t max = 0;
    for (size_t i = 0; i < count; i++) {
        int64_t bits;
        memcpy(&bits, &deltas[i], sizeof bits);
        max = FEDMQ_MAX(max, bits & INT64_MAX);
    }
    double peak;
    memcpy(&peak, &max, sizeof peak);
    return peak;
}

/* As in the plain mean, only a number that is not a diff replaces NaN or Inf. */
static void read_replacements(const fedmq_input_t *self, fedmq_dtype_t dtype, size_t offset,
                              delta_block_t *block)
{
    alignas(64) double values[BLOCK_VALUES];
    fedmq_widen(dtype, self->values->values->data + offset, block->count, values);
    for (size_t i = 0; i < block->count; i++) {
        if (isfinite(block->base[i]))
            continue;
        block->keeps_base[i] =
            self->is_diff || self->secure_options->clip_norm > 0 || !isfinite(values[i]);
        block->deltas[i] = block->keeps_base[i] ? 0 : values[i];
    }
}

/* Reads at most `max_count` values of `tensor`, starting at `index`. */
static void read_block(const fedmq_input_t *self, size_t tensor, size_t index, size_t max_count,
                       delta_block_t *block)
{
    const fedmq_entry_t *entry = &self->base->layout->entries[tensor];
    fedmq_format_t format = fedmq_get_format(entry->dtype);
    size_t offset = entry->offset + index * format.bytes;
    size_t remaining_count = fedmq_get_value_count(entry) - index;
    block->count = FEDMQ_MIN(FEDMQ_MIN(remaining_count, max_count), (size_t)BLOCK_VALUES);
    block->has_non_finite_base = false;
    if (self->secure_options->frozen && self->secure_options->frozen[tensor]) {
        memset(block->deltas, 0, sizeof block->deltas);
    } else if (format.exponent) {
        fedmq_widen(entry->dtype, self->base->values->data + offset, block->count, block->base);
        fedmq_widen(entry->dtype, self->values->values->data + offset, block->count, block->deltas);
        fedmq_compute_delta(block->base, self->is_diff, block->count, block->deltas);
        block->has_non_finite_base = !isfinite(find_peak(block->base, block->count));
        if (block->has_non_finite_base)
            read_replacements(self, entry->dtype, offset, block);
    } else {
        for (size_t i = 0; i < block->count; i++)
            block->deltas[i] = compute_integer_delta(self, entry->dtype, offset, i);
    }
}

/* ---- Measuring ------------------------------------------------------------------------------- */

static bool check_range(const fedmq_secure_options_t *options, const fedmq_entry_t *entry,
                        double peak, fedmq_error_t *err)
{
    double range = FEDMQ_FIXED512_LIMIT / FEDMQ_MAX_WEIGHT / 4;
    double min_range = fedmq_get_format(entry->dtype).exponent ? 0 : MIN_INTEGER_RANGE;
    if (options->range > 0)
        range = fmin(range, fmax(options->range, min_range));
    if (peak <= range)
        return true;
    fedmq_reject(err, "a value has changed by %g, and the range is %g", peak, range);
    return fedmq_add_tensor_context(entry->name, err);
}

static bool measure_values(fedmq_input_t *self, fedmq_error_t *err)
{
    const fedmq_secure_options_t *options = self->secure_options;
    const fedmq_layout_t *layout = self->base->layout;
    free(self->peaks);
    self->peaks = fedmq_alloc(layout->count, sizeof *self->peaks);
    double square_sum = 0;
    delta_block_t block;
    for (size_t tensor = 0; tensor < layout->count; tensor++) {
        const fedmq_entry_t *entry = &layout->entries[tensor];
        for (size_t index = 0; index < fedmq_get_value_count(entry); index += block.count) {
            read_block(self, tensor, index, SIZE_MAX, &block);
            self->peaks[tensor] = fmax(self->peaks[tensor], find_peak(block.deltas, block.count));
            for (size_t i = 0; options->clip_norm > 0 && i < block.count; i++)
                square_sum += block.deltas[i] * block.deltas[i];
        }
        if (!check_range(options, entry, self->peaks[tensor], err))
            return false;
    }
    if (sqrt(square_sum) > options->clip_norm)
        self->factor *= options->clip_norm / sqrt(square_sum);
    for (size_t tensor = 0; tensor < layout->count; tensor++)
        self->peaks[tensor] *= self->factor;
    return true;
}

void fedmq_input_clear(fedmq_input_t *self)
{
    free(self->peaks);
    *self = (fedmq_input_t){};
}

bool fedmq_input_measure(fedmq_input_t *self, const char **cause, fedmq_error_t *err)
{
    *cause = "its weight is not between 0 and max_weight";
    if (!fedmq_weight_check(self->weight, self->secure_options->max_weight, err))
        return false;
    if (self->weight > 0 && self->weight < MIN_WEIGHT)
        return fedmq_reject(err, "%s", *cause = "its weight is too small to be summed");
    if (self->secure_options->clip_norm > 0)
        self->weight = self->weight > 0;
    self->factor = self->weight;
    if (!self->values)
        return true;

    const fedmq_layout_t *layout = self->base->layout;
    *cause = "its tensors are not the model's";
    if (!fedmq_layout_expect(layout, self->values->layout, err))
        return false;
    *cause = "it changed a tensor whose type cannot be averaged";
    if (!fedmq_values_check_opaque(layout, 0, layout->bytes, self->values->values->data,
                                   self->base->values->data, self->is_diff, err))
        return false;
    *cause = "its update has NaN or Inf";
    if (!fedmq_values_check(layout, 0, layout->bytes, self->values->values->data,
                            self->base->values->data, self->is_diff, err))
        return false;
    *cause = "its update is out of the range of secure_aggregation";
    return measure_values(self, err);
}

/* ---- Totals ---------------------------------------------------------------------------------- */

bool fedmq_input_has_metric(const fedmq_input_t *self, const fedmq_metric_t *metric)
{
    return self->secure_options->clip_norm == 0 &&
           fabs(self->weight * metric->value) < FEDMQ_FIXED512_LIMIT;
}

/* The next power of two, so that even the sum over the sites reveals little. */
static double round_up_bound(double peak)
{
    return peak > 0 ? fmax(ldexp(2, ilogb(peak)), MIN_BOUND) : 0;
}

static const fedmq_metric_t *find_metric(const fedmq_input_t *self, const char *name)
{
    for (size_t i = 0; i < self->metric_count; i++)
        if (strcmp(self->metrics[i].name, name) == 0 &&
            fedmq_input_has_metric(self, &self->metrics[i]))
            return &self->metrics[i];
    return nullptr;
}

bool fedmq_input_compute_totals(const fedmq_input_t *self, const fedmq_sum_parameters_t *parameters,
                                fedmq_fixed512_t *totals, fedmq_error_t *err)
{
    if (self->weight == 0)
        return fedmq_fail(err, FEDMQ_DENIED, "its weight is 0, so it would hide no other site");
    totals[FEDMQ_TOTAL_SITES] = fedmq_fixed512_from_double(1);
    for (size_t tensor = 0; tensor < parameters->tensor_count; tensor++) {
        /* Not the peak itself, which a broker could find by trying bounds. */
        double bound = fedmq_secure_options_needs_sizing(self->secure_options)
                           ? round_up_bound(self->peaks[tensor])
                           : self->secure_options->clip_norm;
        if (parameters->is_sizing)
            totals[FEDMQ_TOTAL_BOUNDS + tensor] = fedmq_fixed512_from_double(bound);
        else if (bound > parameters->bounds[tensor])
            return fedmq_fail(err, FEDMQ_DENIED, "its update could overflow the sum");
    }
    if (parameters->is_sizing)
        return true;
    totals[FEDMQ_TOTAL_WEIGHT] = fedmq_fixed512_from_double(self->weight);
    for (size_t i = 0; i < parameters->metric_count; i++) {
        const fedmq_metric_t *metric = find_metric(self, parameters->metrics[i]);
        if (!metric)
            return fedmq_fail(err, FEDMQ_DENIED, "a requested metric is missing");
        totals[FEDMQ_TOTAL_METRICS + i] = fedmq_fixed512_from_double(self->weight * metric->value);
    }
    return true;
}

/* ---- Encoding -------------------------------------------------------------------------------- */

/* `half` is 0.5 to round to nearest, or 0 to round towards zero. */
FEDMQ_VECTORISED static void quantize(const double *restrict deltas, size_t count, double factor,
                                      double half, uint32_t *restrict words)
{
    for (size_t i = 0; i < count; i++)
        words[i] = (uint32_t)(int32_t)(deltas[i] * factor + copysign(half, deltas[i]));
}

/* Scales the deltas by `factor`, and keeps only their fractional parts. */
static void extract_fractions(delta_block_t *block, double factor)
{
    for (size_t i = 0; i < block->count; i++)
        block->deltas[i] = block->deltas[i] * factor - (int32_t)(block->deltas[i] * factor);
}

static void encode_counters(const delta_block_t *block, int32_t modulus, uint32_t *words)
{
    for (size_t i = 0; i < block->count; i++)
        if (!isfinite(block->base[i]))
            words[i] = block->keeps_base[i] ? 1 : (uint32_t)((int32_t)words[i] / modulus * modulus);
}

/* Encodes at most `max_count` words, starting at `first`, and returns their number. */
static size_t encode_block(const fedmq_input_t *self, const fedmq_word_layout_t *encoding,
                           size_t first, uint32_t *words, size_t max_count)
{
    size_t tensor = fedmq_find_word_tensor(encoding, first);
    size_t value_count = fedmq_get_value_count(&encoding->layout->entries[tensor]);
    size_t position = first - encoding->first_words[tensor];
    bool is_fraction = position >= value_count;
    bool is_last_word = is_fraction || !fedmq_has_fractions(encoding, tensor);
    delta_block_t block;
    read_block(self, tensor, position % value_count, max_count, &block);
    double bound = encoding->bounds[tensor];
    double factor = bound >= MIN_BOUND ? self->factor * FEDMQ_FULL_SCALE / bound : 0;
    if (is_fraction) {
        extract_fractions(&block, factor);
        factor = encoding->fraction_scale;
    }
    bool truncates =
        !is_last_word || self->secure_options->clip_norm > 0; /* a norm must not grow */
    quantize(block.deltas, block.count, factor, truncates ? 0 : 0.5, words);
    if (is_last_word && block.has_non_finite_base)
        encode_counters(&block, encoding->counter_modulus, words);
    return block.count;
}

void fedmq_input_encode(const fedmq_input_t *self, const fedmq_word_layout_t *encoding,
                        size_t first, uint32_t *words, size_t count)
{
    for (size_t offset = 0; offset < count;)
        offset += encode_block(self, encoding, first + offset, words + offset, count - offset);
}
