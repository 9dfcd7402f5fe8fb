/* The mean of F64. There is no wider type to sum in, so this is float64 with an unbounded exponent:
 * nothing overflows or underflows, and within range the bits equal those of plain doubles. A value
 * that is the same in every term is copied, since rounding could change it. */
#include "common/alloc.h"
#include "common/reduce/kernel.h"

#include <float.h>
#include <math.h>
#include <string.h>

/* fraction * 2^exponent, with the fraction's magnitude in [0.5, 1) unless it is 0, NaN or Inf. */
typedef struct {
    double fraction;
    int exponent;
} extended_t;

typedef struct {
    extended_t sum;
    double common; /* the value that every term has had; NaN once they differ */
} state_t;

static extended_t normalize(double value, int exponent)
{
    if (value == 0 || !isfinite(value))
        return (extended_t){value, 0};
    int own_exponent;
    double fraction = frexp(value, &own_exponent);
    return (extended_t){fraction, exponent + own_exponent};
}

static extended_t add_extended(extended_t a, extended_t b)
{
    if (a.fraction == 0 || b.fraction == 0)
        return normalize(a.fraction + b.fraction, a.exponent + b.exponent);
    int exponent = FEDMQ_MAX(a.exponent, b.exponent);
    return normalize(ldexp(a.fraction, a.exponent - exponent) +
                         ldexp(b.fraction, b.exponent - exponent),
                     exponent);
}

static extended_t multiply_extended(extended_t a, extended_t b)
{
    return normalize(a.fraction * b.fraction, a.exponent + b.exponent);
}

/* Shares the exponent between the operands, so that even a subnormal quotient is rounded once. */
static double divide_extended(extended_t a, extended_t b)
{
    int exponent = a.fraction == 0 ? 0 : a.exponent - b.exponent;
    return ldexp(a.fraction, exponent / 2) / ldexp(b.fraction, exponent / 2 - exponent);
}

static double read_double(const uint8_t *address)
{
    double value;
    memcpy(&value, address, sizeof value);
    return value;
}

static double load_value(const fedmq_span_t *span, const uint8_t *values, size_t index)
{
    return read_double(values + span->offset + index * sizeof(double));
}

static state_t load_state(const fedmq_span_t *span, size_t index)
{
    if (span->fold->previous_totals.count == 0)
        return (state_t){.sum = {-0.0, 0}};
    const uint8_t *sums = span->fold->sums + span->sums_offset;
    return (state_t){normalize(read_double(sums + FEDMQ_F64_SUM_OFFSET(fraction, index)),
                               (int)read_double(sums + FEDMQ_F64_SUM_OFFSET(exponent, index))),
                     read_double(sums + FEDMQ_F64_SUM_OFFSET(common, index))};
}

/* A sum within range is stored as a plain double, which the kernels can continue. */
static void store_state(const fedmq_span_t *span, size_t index, state_t state)
{
    bool is_plain = state.sum.exponent >= DBL_MIN_EXP && state.sum.exponent <= DBL_MAX_EXP;
    double fraction = ldexp(state.sum.fraction, is_plain ? state.sum.exponent : 0);
    double exponent = is_plain ? 0 : state.sum.exponent;
    uint8_t *sums = span->fold->sums + span->sums_offset;
    memcpy(sums + FEDMQ_F64_SUM_OFFSET(fraction, index), &fraction, sizeof(double));
    memcpy(sums + FEDMQ_F64_SUM_OFFSET(exponent, index), &exponent, sizeof(double));
    memcpy(sums + FEDMQ_F64_SUM_OFFSET(common, index), &state.common, sizeof(double));
}

static state_t add_terms(const fedmq_span_t *span, size_t index, state_t state)
{
    const fedmq_fold_t *fold = span->fold;
    bool is_first = fold->previous_totals.count == 0;
    for (auto term = fold->terms; term < fold->terms + fold->term_count; term++) {
        if (term->weight == 0)
            continue;
        double term_value = load_value(span, term->values, index);
        extended_t value = term->is_diff /* as in floats.c */
                               ? add_extended(normalize(load_value(span, fold->base, index), 0),
                                              normalize(-(0 - term_value), 0))
                               : normalize(term_value, 0);
        state.sum = add_extended(state.sum, multiply_extended(normalize(term->weight, 0), value));
        double plain = ldexp(value.fraction, value.exponent);
        if (is_first)
            state.common = plain;
        else if (plain != state.common)
            state.common = NAN;
        is_first = false;
    }
    return state;
}

static double compute_mean(state_t state, const fedmq_totals_t *totals)
{
    if (isfinite(state.common))
        return state.common;
    extended_t weight = normalize(totals->weight, 0);
    double mean = divide_extended(state.sum, weight);
    if (isfinite(mean))
        return mean;
    /* Rounding alone can make a mean of values near DBL_MAX overflow. */
    double half = divide_extended(normalize(state.sum.fraction, state.sum.exponent - 1), weight);
    double tolerance = (double)(totals->count + 2) * DBL_EPSILON;
    return fabs(half) <= DBL_MAX / 2 * (1 + tolerance) ? copysign(DBL_MAX, half) : mean;
}

typedef union {
    double value;
    uint64_t bits;
} double_bits_t;

size_t fedmq_fold_doubles(const fedmq_span_t *span)
{
    for (size_t i = 0; i < span->count; i++) {
        state_t state = add_terms(span, i, load_state(span, i));
        if (!span->fold->result)
            store_state(span, i, state);
        else if (!fedmq_span_store(span, i,
                                   (double_bits_t){compute_mean(state, span->totals)}.bits))
            return i;
    }
    return span->count;
}

/* In a partial: a fraction and an exponent, or the common value and NaN. */
typedef struct {
    double value, exponent;
} serialized_sum_t;

enum { MAX_EXPONENT = 4 * DBL_MAX_EXP }; /* beyond that of any weight times any value */

static size_t get_sum_bytes(const fedmq_totals_t *)
{
    return sizeof(serialized_sum_t);
}

static void write_partial(const fedmq_span_t *span, uint8_t *partial)
{
    for (size_t i = 0; i < span->count; i++) {
        state_t state = load_state(span, i);
        serialized_sum_t serialized =
            isfinite(state.common) ? (serialized_sum_t){state.common, NAN}
                                   : (serialized_sum_t){state.sum.fraction, state.sum.exponent};
        memcpy(partial + i * sizeof serialized, &serialized, sizeof serialized);
    }
}

/* A sum with an impossible exponent reads as NaN. */
static state_t read_partial(const uint8_t *partial, size_t index, extended_t weight)
{
    serialized_sum_t serialized;
    memcpy(&serialized, partial + index * sizeof serialized, sizeof serialized);
    if (isnan(serialized.exponent))
        return (state_t){multiply_extended(weight, normalize(serialized.value, 0)),
                         serialized.value};
    bool is_valid = fabs(serialized.exponent) <= MAX_EXPONENT;
    return (state_t){
        is_valid ? normalize(serialized.value, (int)serialized.exponent) : normalize(NAN, 0), NAN};
}

/* As in floats.c, a sum may reach four times the weight times the largest value. */
static size_t skip_valid(fedmq_dtype_t, const fedmq_totals_t *totals, const uint8_t *partial,
                         size_t count)
{
    extended_t weight = normalize(totals->weight, 0);
    for (size_t i = 0; i < count; i++) {
        extended_t sum = read_partial(partial, i, weight).sum;
        if (!isfinite(sum.fraction) ||
            (sum.fraction != 0 && sum.exponent > weight.exponent + DBL_MAX_EXP + 2))
            return i;
    }
    return count;
}

static void add_partial(const fedmq_span_t *span, const uint8_t *partial,
                        const fedmq_totals_t *totals)
{
    extended_t weight = normalize(totals->weight, 0);
    for (size_t i = 0; i < span->count; i++) {
        state_t state = read_partial(partial, i, weight);
        if (span->fold->previous_totals.count > 0) {
            state_t previous = load_state(span, i);
            state = (state_t){add_extended(previous.sum, state.sum),
                              previous.common == state.common ? previous.common : NAN};
        }
        store_state(span, i, state);
    }
}

const fedmq_partial_format_t fedmq_partial_format_doubles = {get_sum_bytes, write_partial,
                                                             skip_valid, add_partial};
