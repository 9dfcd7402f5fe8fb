#include "tests/mean/samples.h"

#include "common/alloc.h"
#include "common/reduce/format.h"

#include <assert.h>
#include <math.h>

typedef enum {
    ANY_BITS,
    NEAR_ONE,
    NEAR_MAX,
    NEAR_ZERO,
    NEIGHBOURS,
    UNCHANGED,
    DISTRIBUTION_COUNT
} distribution_t;

/* SplitMix64 */
static uint64_t generate_random(sample_t *self)
{
    uint64_t bits = self->random += 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
}

uint64_t sample_pick(sample_t *self, uint64_t limit)
{
    assert(limit > 0);
    return generate_random(self) % limit;
}

static double pick_weight(sample_t *self, uint64_t distribution)
{
    double fraction = ldexp((double)(generate_random(self) >> 11 | 1), -53);
    uint64_t small = 1 + sample_pick(self, 4);
    switch (distribution) {
    case 0:
        return 3;
    case 1:
        return (double)(1 + sample_pick(self, 60000));
    case 2:
        return (double)small / 10;
    case 3:
        return fraction;
    case 4:
        return 0x1p53 - (double)(small - 1);
    case 5:
        return (double)small * 0x1p-1074;
    default:
        return ldexp(0.5 + fraction / 2, 53 - (int)sample_pick(self, 1120));
    }
}

static uint64_t pick_value(sample_t *self, distribution_t distribution, uint64_t base)
{
    fedmq_format_t format = fedmq_get_format(self->dtype);
    uint64_t bits = generate_random(self) & fedmq_format_get_mask(format);
    uint64_t sign = bits & format.sign;
    uint64_t max_bits =
        format.exponent ? format.exponent - 1 : fedmq_format_get_mask(format) ^ format.sign;
    uint64_t binade = format.exponent & -format.exponent;
    if (distribution == NEAR_ONE && format.exponent)
        bits = sign | (format.exponent / 2 - 4 * binade + bits % (8 * binade));
    else if (distribution == NEAR_MAX)
        bits = (self->count % 2 ? sign : base & format.sign) | (max_bits - bits % 3);
    else if (distribution == NEAR_ZERO)
        bits = sign | (bits & ~format.sign) >> sample_pick(self, 8 * format.bytes) >> 4;
    else if (distribution == NEIGHBOURS)
        bits = base ^ (bits & 3);
    else if (distribution == UNCHANGED)
        bits = base;
    if (self->dtype == FEDMQ_BOOL)
        return bits & 1;
    return format.exponent && !fedmq_format_is_finite(format, bits) ? bits - binade : bits;
}

/* A float diff has at most the magnitude of `base` and the opposite sign, so the sum is finite. */
static uint64_t pick_diff(sample_t *self, distribution_t distribution, uint64_t base)
{
    fedmq_format_t format = fedmq_get_format(self->dtype);
    if (distribution == UNCHANGED)
        return format.exponent ? generate_random(self) & format.sign : 0;
    uint64_t bits = pick_value(self, distribution, base);
    if (!format.exponent)
        return bits;
    return (~base & format.sign) | FEDMQ_MIN(bits & ~format.sign, base & ~format.sign);
}

static uint8_t *allocate_values(sample_t *self, size_t index)
{
    size_t misalignment = sample_pick(self, 2) ? sample_pick(self, 64) : 0;
    self->allocations[index] = fedmq_alloc(misalignment + self->layout.bytes, 1);
    return (uint8_t *)self->allocations[index] + misalignment;
}

static void fill_base(sample_t *self, distribution_t distribution)
{
    fedmq_format_t format = fedmq_get_format(self->dtype);
    bool has_mask = format.exponent && sample_pick(self, 4) == 0;
    self->base = allocate_values(self, SAMPLE_MAX_TERMS);
    for (size_t i = 0; i < self->count; i++) {
        distribution_t base_distribution = distribution < NEIGHBOURS
                                               ? distribution
                                               : (distribution_t)sample_pick(self, NEIGHBOURS);
        uint64_t bits = pick_value(self, base_distribution, generate_random(self));
        if (has_mask && sample_pick(self, 30) == 0)
            bits = format.exponent | (bits & (format.sign | 1));
        fedmq_format_store(format, self->base, i, bits);
    }
}

static void fill_term(sample_t *self, size_t index, distribution_t distribution)
{
    fedmq_format_t format = fedmq_get_format(self->dtype);
    fedmq_term_t *term = &self->terms[index];
    uint8_t *values = allocate_values(self, index);
    term->values = values;
    for (size_t i = 0; i < self->count; i++) {
        uint64_t base = fedmq_format_load(format, self->base, i);
        uint64_t bits;
        if (term->weight == 0)
            bits = UINT64_MAX; /* NaN, which must not be read */
        else if (format.exponent && !fedmq_format_is_finite(format, base))
            bits = term->is_diff ? UINT64_MAX : base;
        else
            bits = term->is_diff ? pick_diff(self, distribution, base)
                                 : pick_value(self, distribution, base);
        fedmq_format_store(format, values, i, bits);
    }
}

sample_t *sample_new(fedmq_dtype_t dtype, uint64_t seed)
{
    sample_t *self = fedmq_alloc(1, sizeof *self);
    self->random = seed << 8 | dtype;
    self->dtype = dtype;
    self->count = seed % 49 == 0 ? 3100 + sample_pick(self, 200) : 1 + sample_pick(self, 400);
    size_t bytes = self->count * fedmq_dtype_bytes(dtype);
    self->entry =
        (fedmq_entry_t){.name = "sample", .declared_dtype = dtype, .dtype = dtype, .bytes = bytes};
    self->layout =
        (fedmq_layout_t){.entries = &self->entry,
                         .count = 1,
                         .bytes = bytes,
                         .ranges = {{.declared_dtype = dtype, .dtype = dtype, .bytes = bytes}},
                         .range_count = 1};
    distribution_t distribution = seed % DISTRIBUTION_COUNT;
    uint64_t weight_distribution = seed / DISTRIBUTION_COUNT % 7;
    uint64_t diff_probability_halves = sample_pick(self, 3);
    self->term_count = 1 + sample_pick(self, seed % 7 == 0 ? SAMPLE_MAX_TERMS : 6);
    size_t weighted_index = sample_pick(self, self->term_count);
    fill_base(self, distribution);
    for (size_t i = 0; i < self->term_count; i++) {
        if (i == weighted_index || sample_pick(self, 8) > 0)
            self->terms[i].weight = pick_weight(self, weight_distribution);
        self->terms[i].is_diff = sample_pick(self, 2) < diff_probability_halves;
        fill_term(self, i, distribution);
    }
    return self;
}

void sample_destroy(sample_t *self)
{
    for (size_t i = 0; i < FEDMQ_COUNT(self->allocations); i++)
        free(self->allocations[i]);
    free(self);
}

static uint8_t *free_on_failure(bool ok, uint8_t *result)
{
    if (ok)
        return result;
    free(result);
    return nullptr;
}

static fedmq_fold_t create_full_fold(const sample_t *self)
{
    return (fedmq_fold_t){
        .layout = &self->layout,
        .end = self->layout.bytes,
        .base = self->base,
        .terms = self->terms,
        .term_count = self->term_count,
        .result = fedmq_alloc(self->layout.bytes, 1),
    };
}

uint8_t *sample_fold(const sample_t *self, const fedmq_kernel_set_t *kernels, fedmq_error_t *err)
{
    fedmq_fold_t fold = create_full_fold(self);
    return free_on_failure(fedmq_fold_with_kernels(kernels, &fold, err), fold.result);
}

uint8_t *sample_fold_trimmed(const sample_t *self, const fedmq_kernel_set_t *kernels,
                             double fraction, fedmq_error_t *err)
{
    fedmq_fold_t fold = create_full_fold(self);
    return free_on_failure(fedmq_fold_trimmed_with_kernels(kernels, &fold, fraction, err),
                           fold.result);
}

/* `result` holds the values of the last term. */
static bool fold_range(sample_t *self, const fedmq_kernel_set_t *kernels, size_t begin, size_t end,
                       uint8_t *result, fedmq_error_t *err)
{
    fedmq_term_t terms[SAMPLE_MAX_TERMS];
    for (size_t i = 0; i < self->term_count; i++) {
        terms[i] = self->terms[i];
        terms[i].values = (i + 1 < self->term_count ? terms[i].values : result) + begin;
    }
    size_t sums_bytes =
        fedmq_get_sums_offset(&self->layout, end) - fedmq_get_sums_offset(&self->layout, begin);
    fedmq_fold_t fold = {.layout = &self->layout,
                         .begin = begin,
                         .end = end,
                         .base = self->base + begin,
                         .terms = terms,
                         .sums = memset(fedmq_alloc(sums_bytes, 1), 0xA5, sums_bytes)};
    bool ok = true;
    for (size_t remaining_count = self->term_count; ok && !fold.result;
         remaining_count -= fold.term_count) {
        fold.term_count = sample_pick(self, remaining_count + 1);
        if (fold.term_count == remaining_count && sample_pick(self, 2))
            fold.result = result + begin;
        ok = fedmq_fold_with_kernels(kernels, &fold, err);
        for (size_t i = 0; i < fold.term_count; i++)
            fedmq_totals_add(&fold.previous_totals, fold.terms++);
    }
    free(fold.sums);
    return ok;
}

uint8_t *sample_fold_partitioned(sample_t *self, const fedmq_kernel_set_t *kernels,
                                 fedmq_error_t *err)
{
    size_t bytes = self->layout.bytes;
    uint8_t *result =
        memcpy(fedmq_alloc(bytes, 1), self->terms[self->term_count - 1].values, bytes);
    bool ok = true;
    for (size_t begin = 0, end; ok && begin < bytes; begin = end) {
        end = begin + 64 * (1 + sample_pick(self, bytes / 64 + 1));
        ok = fold_range(self, kernels, begin, FEDMQ_MIN(end, bytes), result, err);
    }
    return free_on_failure(ok, result);
}

void sample_quantize(fedmq_dtype_t dtype, uint64_t seed, const fedmq_kernel_set_t *kernels,
                     sample_codes_t *out)
{
    sample_t *self = sample_new(dtype, seed);
    assert(self->layout.bytes > 0);
    uint8_t values[sizeof out->decoded + 1], base[sizeof out->decoded + 1];
    for (size_t i = 0; i < sizeof out->decoded; i++) {
        values[i + 1] = self->terms->values[i % self->layout.bytes];
        base[i + 1] = self->base ? self->base[i % self->layout.bytes] : 0;
    }
    static const fedmq_dtype_t code_dtypes[] = {FEDMQ_BF16, FEDMQ_F16, FEDMQ_I8};
    fedmq_quantizer_options_t options = {code_dtypes[seed % 3], dtype,
                                         self->terms->is_diff ? nullptr : base + 1};
    *out = (sample_codes_t){.is_encoded = true};
    for (size_t round = 0; round < 2 && out->is_encoded; round++)
        out->is_encoded = kernels->quantize(options, values + 1, out->residual, out->encoded);
    if (out->is_encoded)
        kernels->dequantize(options, out->encoded, out->decoded);
    else
        *out = (sample_codes_t){};
    sample_destroy(self);
}
