/* The mean of F32, F16 and BF16: summed in float64, divided, and rounded once. */
#include "common/reduce/format.h"
#include "common/reduce/scalar.h"
#include "common/reduce/vectorised.h"

#include <math.h>

static double load_value(const fedmq_span_t *span, const uint8_t *values, size_t index)
{
    uint64_t bits = fedmq_format_load(fedmq_get_format(span->dtype), values + span->offset, index);
    union {
        uint32_t bits;
        float f32;
        _Float16 f16;
    } value = {.bits = (uint32_t)(span->dtype == FEDMQ_BF16 ? bits << 16 : bits)};
    return span->dtype == FEDMQ_F16 ? (float)value.f16 : value.f32;
}

/* Rounds to nearest, ties to even. NaN, Inf and overflow give Inf. */
static uint64_t round_to_format(fedmq_format_t format, double value)
{
    if (!isfinite(value))
        return format.exponent;
    int fraction_bits = __builtin_ctzll(format.exponent);
    int min_exponent = 1 - (int)(format.exponent >> (fraction_bits + 1));
    int exponent = ilogb(fmax(fabs(value), ldexp(1, min_exponent)));
    /* The significand's leading bit, or its carry, adds to the exponent's field. */
    uint64_t significand = (uint64_t)nearbyint(ldexp(fabs(value), fraction_bits - exponent));
    uint64_t bits = ((uint64_t)(exponent - min_exponent) << fraction_bits) + significand;
    return bits >= format.exponent ? format.exponent : bits | (signbit(value) ? format.sign : 0);
}

bool fedmq_span_store(const fedmq_span_t *span, size_t index, uint64_t bits)
{
    const fedmq_fold_t *fold = span->fold;
    fedmq_format_t format = fedmq_get_format(span->dtype);
    if (!fedmq_format_is_finite(format, bits)) {
        bits = fold->base ? fedmq_format_load(format, fold->base + span->offset, index) : 0;
        if (fedmq_format_is_finite(format, bits))
            return false;
    }
    fedmq_format_store(format, fold->result + span->offset, index, bits);
    return true;
}

static double add_terms(const fedmq_span_t *span, size_t index, double sum)
{
    const fedmq_fold_t *fold = span->fold;
    for (auto term = fold->terms; term < fold->terms + fold->term_count; term++) {
        if (term->weight == 0)
            continue;
        double value = load_value(span, term->values, index);
        /* Each diff is added to the base first: separate sums would lose the remainder where they
         * cancel. Unlike an addition, this form preserves -0.0 under a diff of 0. */
        if (term->is_diff)
            value = load_value(span, fold->base, index) - (0 - value);
        sum += term->weight * FEDMQ_WEIGHT_SCALE * value;
    }
    return sum;
}

size_t fedmq_fold_floats(const fedmq_span_t *span)
{
    const fedmq_fold_t *fold = span->fold;
    double weight = span->totals->weight * FEDMQ_WEIGHT_SCALE;
    for (size_t i = 0; i < span->count; i++) {
        double sum = -0.0; /* the additive identity, which preserves a zero's sign */
        size_t sum_offset = span->sums_offset + i * sizeof sum;
        if (fold->previous_totals.count > 0)
            memcpy(&sum, fold->sums + sum_offset, sizeof sum);
        sum = add_terms(span, i, sum);
        if (!fold->result)
            memcpy(fold->sums + sum_offset, &sum, sizeof sum);
        else if (!fedmq_span_store(span, i,
                                   round_to_format(fedmq_get_format(span->dtype), sum / weight)))
            return i;
    }
    return span->count;
}

/* In a partial, the sums are unchanged. */
static size_t get_sum_bytes(const fedmq_totals_t *)
{
    return sizeof(double);
}

static void write_partial(const fedmq_span_t *span, uint8_t *partial)
{
    memcpy(partial, span->fold->sums + span->sums_offset, span->count * sizeof(double));
}

FEDMQ_VECTORISED static bool are_within_limit(const uint8_t *sums, size_t count, double limit)
{
    uint64_t is_exceeded = 0;
    for (size_t i = 0; i < count; i++) {
        double sum;
        memcpy(&sum, sums + i * sizeof sum, sizeof sum);
        is_exceeded |= !(fabs(sum) <= limit);
    }
    return !is_exceeded;
}

/* A value is below 2^16 or 2^128, a diff can double it, and the other 2 is for rounding. */
static size_t skip_valid(fedmq_dtype_t dtype, const fedmq_totals_t *totals, const uint8_t *partial,
                         size_t count)
{
    double limit = totals->weight * FEDMQ_WEIGHT_SCALE * (dtype == FEDMQ_F16 ? 0x1p18 : 0x1p130);
    if (are_within_limit(partial, count, limit))
        return count;
    size_t valid_count = 0;
    while (are_within_limit(partial + valid_count * sizeof(double), 1, limit))
        valid_count++;
    return valid_count;
}

FEDMQ_VECTORISED static void add_partial(const fedmq_span_t *span, const uint8_t *partial,
                                         const fedmq_totals_t *)
{
    uint8_t *sums = span->fold->sums + span->sums_offset;
    size_t bytes = span->count * sizeof(double);
    if (span->fold->previous_totals.count == 0) {
        memcpy(sums, partial, bytes);
        return;
    }
    for (size_t offset = 0; offset < bytes; offset += sizeof(double)) {
        double sum, addend;
        memcpy(&sum, sums + offset, sizeof sum);
        memcpy(&addend, partial + offset, sizeof addend);
        sum += addend;
        memcpy(sums + offset, &sum, sizeof sum);
    }
}

const fedmq_partial_format_t fedmq_partial_format_floats = {get_sum_bytes, write_partial,
                                                            skip_valid, add_partial};
