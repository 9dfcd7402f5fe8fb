#include "tests/mean/exact.h"

#include <gmp.h>
#include <math.h>
#include <string.h>

/* Covers the largest sum's highest bit to the smallest product's lowest bit. */
enum { PRECISION_BITS = 3600 };

static const struct {
    int fraction_bits, exponent_bits;
} float_formats[] = {
    [FEDMQ_F64] = {52, 11}, [FEDMQ_F32] = {23, 8}, [FEDMQ_F16] = {10, 5}, [FEDMQ_BF16] = {7, 8}};

typedef struct {
    const sample_t *sample;
    size_t index;
    mpf_t weight, sum, absolute_sum, value, scratch;
    size_t term_count;
} oracle_t;

static uint64_t load_bits(const oracle_t *self, const uint8_t *values)
{
    uint64_t bits = 0;
    size_t bytes = fedmq_dtype_bytes(self->sample->dtype);
    memcpy(&bits, values + self->index * bytes, bytes);
    return bits;
}

static int get_exponent_field(fedmq_dtype_t dtype, uint64_t bits)
{
    return (int)(bits >> float_formats[dtype].fraction_bits) &
           ((1 << float_formats[dtype].exponent_bits) - 1);
}

static double get_ulp(fedmq_dtype_t dtype, uint64_t bits)
{
    int field = get_exponent_field(dtype, bits);
    int bias = (1 << (float_formats[dtype].exponent_bits - 1)) - 1;
    return ldexp(1, (field ? field : 1) - bias - float_formats[dtype].fraction_bits);
}

static double decode_float(fedmq_dtype_t dtype, uint64_t bits)
{
    uint64_t one = UINT64_C(1) << float_formats[dtype].fraction_bits;
    double magnitude =
        (double)(bits % one + (get_exponent_field(dtype, bits) ? one : 0)) * get_ulp(dtype, bits);
    if (get_exponent_field(dtype, ~bits) == 0)
        magnitude = bits % one ? NAN : INFINITY;
    return bits >> (8 * fedmq_dtype_bytes(dtype) - 1) ? -magnitude : magnitude;
}

static bool is_float(fedmq_dtype_t dtype)
{
    return dtype <= FEDMQ_BF16;
}

int exact_compare(fedmq_dtype_t dtype, uint64_t left, uint64_t right)
{
    if (is_float(dtype)) {
        double a = decode_float(dtype, left), b = decode_float(dtype, right);
        return a == b ? !signbit(a) - !signbit(b) : (a > b) - (a < b);
    }
    int unused_bits = 64 - 8 * (int)fedmq_dtype_bytes(dtype);
    int64_t a = (int64_t)(left << unused_bits), b = (int64_t)(right << unused_bits);
    return dtype <= FEDMQ_I8 ? (a > b) - (a < b) : (left > right) - (left < right);
}

static void set_value(mpf_t value, fedmq_dtype_t dtype, uint64_t bits)
{
    int unused_bits = 64 - 8 * (int)fedmq_dtype_bytes(dtype);
    if (is_float(dtype))
        mpf_set_d(value, decode_float(dtype, bits));
    else if (dtype <= FEDMQ_I8)
        mpf_set_si(value, (int64_t)(bits << unused_bits) >> unused_bits);
    else
        mpf_set_ui(value, dtype == FEDMQ_BOOL ? bits % 2 : bits << unused_bits >> unused_bits);
}

static void add_term(oracle_t *self, const fedmq_term_t *term)
{
    fedmq_dtype_t dtype = self->sample->dtype;
    uint64_t bits = load_bits(self, term->values);
    uint64_t base = term->is_diff ? load_bits(self, self->sample->base) : 0;
    set_value(self->value, dtype, is_float(dtype) ? bits : bits + base);
    set_value(self->scratch, dtype, is_float(dtype) ? base : 0);
    mpf_add(self->value, self->value, self->scratch);
    mpf_set_d(self->scratch, term->weight);
    mpf_add(self->weight, self->weight, self->scratch);
    mpf_mul(self->value, self->value, self->scratch);
    mpf_add(self->sum, self->sum, self->value);
    mpf_abs(self->value, self->value);
    mpf_add(self->absolute_sum, self->absolute_sum, self->value);
    self->term_count++;
}

static bool is_unchanged(const oracle_t *self, const fedmq_term_t *term)
{
    fedmq_dtype_t dtype = self->sample->dtype;
    uint64_t bits = load_bits(self, term->values);
    if (!term->is_diff)
        return bits == load_bits(self, self->sample->base);
    return is_float(dtype) ? decode_float(dtype, bits) == 0 : bits == 0;
}

/* Both sides are multiplied by the total weight, so nothing is divided. The tolerance for
 * floats is half an ulp, although the documented bound is one ulp. */
static bool is_within_bound(oracle_t *self, uint64_t result)
{
    fedmq_dtype_t dtype = self->sample->dtype;
    mpf_ptr error = self->value;
    mpf_ptr allowed = self->scratch;
    set_value(error, dtype, result);
    mpf_mul(error, error, self->weight);
    mpf_sub(error, error, self->sum);
    mpf_abs(error, error);
    mpf_set_d(allowed, is_float(dtype) ? get_ulp(dtype, result) : 1);
    mpf_mul(allowed, allowed, self->weight);
    mpf_div_2exp(allowed, allowed, 1);
    if (!is_float(dtype))
        return mpf_cmp(error, allowed) < 0 || (mpf_cmp(error, allowed) == 0 && result % 2 == 0);
    mpf_mul_ui(self->absolute_sum, self->absolute_sum, self->term_count + 2);
    mpf_div_2exp(self->absolute_sum, self->absolute_sum, 52);
    mpf_add(allowed, allowed, self->absolute_sum);
    return mpf_cmp(error, allowed) <= 0;
}

static bool is_correct(oracle_t *self, uint64_t result)
{
    const sample_t *sample = self->sample;
    uint64_t base = load_bits(self, sample->base);
    if (is_float(sample->dtype) && !isfinite(decode_float(sample->dtype, base)))
        return result == base;
    if (is_float(sample->dtype) && !isfinite(decode_float(sample->dtype, result)))
        return false;
    mpf_set_ui(self->weight, 0);
    mpf_set_ui(self->sum, 0);
    mpf_set_ui(self->absolute_sum, 0);
    self->term_count = 0;
    bool are_all_unchanged = true;
    for (size_t i = 0; i < sample->term_count; i++) {
        if (sample->terms[i].weight > 0) {
            add_term(self, &sample->terms[i]);
            are_all_unchanged &= is_unchanged(self, &sample->terms[i]);
        }
    }
    return are_all_unchanged ? result == base : is_within_bound(self, result);
}

size_t exact_find_first_error(const sample_t *sample, const uint8_t *result)
{
    oracle_t self = {.sample = sample};
    mpf_set_default_prec(PRECISION_BITS);
    mpf_inits(self.weight, self.sum, self.absolute_sum, self.value, self.scratch, nullptr);
    while (self.index < sample->count && is_correct(&self, load_bits(&self, result)))
        self.index++;
    mpf_clears(self.weight, self.sum, self.absolute_sum, self.value, self.scratch, nullptr);
    return self.index;
}
