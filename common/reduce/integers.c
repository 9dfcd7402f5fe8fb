/* The exact mean of integers. Every double is a multiple of 2^-1074, so weights and sums are held
 * without rounding in fixed point: 64-bit limbs, the least significant first, 17 of them below the
 * point. Only the limbs that the weights reach are touched, which is two for whole weights. */
#include "common/alloc.h"
#include "common/limits.h"
#include "common/reduce/format.h"
#include "common/reduce/partial.h"
#include "common/reduce/scalar.h"

#include <assert.h>
#include <float.h>
#include <math.h>
#include <stdckdint.h>

enum { POINT_BIT = 17 * 64, SUM_LIMBS = FEDMQ_WEIGHT_LIMBS + 1, BLOCK_VALUES = 64 };

typedef unsigned __int128 uint128_t;

/* The limbs from `low` up to `high`, exclusive. */
typedef struct {
    size_t low, high;
} window_t;

/* A positive weight, as two limbs and the index of its lowest set bit. */
typedef struct {
    uint64_t limbs[2];
    size_t low_bit;
} fixed_t;

static fixed_t convert_to_fixed(double weight)
{
    int exponent;
    uint64_t significand = (uint64_t)ldexp(frexp(weight, &exponent), DBL_MANT_DIG);
    int zeros = __builtin_ctzll(significand);
    size_t low_bit = POINT_BIT + exponent - DBL_MANT_DIG + zeros;
    uint128_t shifted = (uint128_t)(significand >> zeros) << low_bit % 64;
    return (fixed_t){{(uint64_t)shifted, (uint64_t)(shifted >> 64)}, low_bit};
}

/* sum += weight * factor */
static void add_product(uint64_t *sum, fixed_t weight, uint64_t factor)
{
    uint64_t *limb = sum + weight.low_bit / 64;
    uint128_t carry = (uint128_t)weight.limbs[0] * factor + *limb;
    *limb = (uint64_t)carry;
    for (carry = (carry >> 64) + (uint128_t)weight.limbs[1] * factor; carry != 0; carry >>= 64) {
        carry += *++limb;
        *limb = (uint64_t)carry;
    }
}

void fedmq_totals_add(fedmq_totals_t *self, const fedmq_term_t *term)
{
    assert(term->weight >= 0 && term->weight <= FEDMQ_MAX_WEIGHT);
    if (term->weight == 0)
        return;
    self->count++;
    self->weight += term->weight;
    self->diff_weight += term->is_diff ? term->weight : 0;
    fixed_t weight = convert_to_fixed(term->weight);
    add_product(self->limbs, weight, 1);
    if (weight.low_bit + self->fraction_bits < POINT_BIT)
        self->fraction_bits = POINT_BIT - weight.low_bit;
}

/* The limbs of a sum under these totals: those of the weight, and one more. */
static window_t get_window(const fedmq_totals_t *totals)
{
    window_t window = {(POINT_BIT - totals->fraction_bits) / 64, SUM_LIMBS};
    while (window.high > window.low + 2 && totals->limbs[window.high - 2] == 0)
        window.high--;
    return window;
}

/* sum -= weight * factor, which is at most the sum. */
static void subtract_product(uint64_t *sum, const uint64_t *weight, uint64_t factor,
                             window_t window)
{
    uint128_t borrow = 0;
    for (size_t i = window.low; i < window.high; i++) {
        borrow += (uint128_t)weight[i] * factor;
        borrow = (borrow >> 64) + ckd_sub(&sum[i], sum[i], (uint64_t)borrow);
    }
}

static int compare_limbs(const uint64_t *a, const uint64_t *b, window_t window)
{
    for (size_t i = window.high; i-- > window.low;) {
        if (a[i] != b[i])
            return a[i] < b[i] ? -1 : 1;
    }
    return 0;
}

/* The number's leading bits: those from `bit` on, which is less than 192 below the window's end. */
static uint128_t get_leading_bits(const uint64_t *limbs, size_t bit, window_t window)
{
    uint128_t upper = 0;
    for (size_t i = window.high; i-- > bit / 64 + 1;)
        upper = upper << 64 | limbs[i];
    return upper << (64 - bit % 64) | limbs[bit / 64] >> bit % 64;
}

/* sum / weight, to nearest, ties to even. Overwrites `sum`. */
static uint64_t divide_limbs(uint64_t *sum, const uint64_t *weight, window_t window)
{
    /* The weight's leading 64 bits, rounded up, give a quotient that is at most 3 short. */
    size_t top = window.high - 2;
    size_t bit = top * 64 - (top > window.low ? (size_t)__builtin_clzll(weight[top]) : 0);
    uint128_t divisor = get_leading_bits(weight, bit, window) + (top > window.low);
    uint64_t quotient = (uint64_t)(get_leading_bits(sum, bit, window) / divisor);
    subtract_product(sum, weight, quotient, window);
    for (; compare_limbs(sum, weight, window) >= 0; quotient++)
        subtract_product(sum, weight, 1, window);

    for (size_t i = window.high; i-- > window.low;)
        sum[i] = sum[i] << 1 | (i > window.low ? sum[i - 1] >> 63 : 0);
    int half_order = compare_limbs(sum, weight, window);
    return quotient + (half_order == 0 ? quotient % 2 : half_order > 0);
}

/* A term's value, without a sign: flipping that bit adds an even number, which keeps ties even.
 * A diff wraps around, as the subtraction that made it did; for BOOL, true means flipped. */
static uint64_t load_value(const fedmq_span_t *span, const fedmq_term_t *term, size_t index)
{
    fedmq_format_t format = fedmq_get_format(span->dtype);
    uint64_t value = fedmq_format_load(format, term->values + span->offset, index);
    uint64_t base =
        term->is_diff ? fedmq_format_load(format, span->fold->base + span->offset, index) : 0;
    if (span->dtype == FEDMQ_BOOL)
        return (value != 0) != (base != 0);
    return ((value + base) & fedmq_format_get_mask(format)) ^ format.sign;
}

static uint8_t *get_stored_limbs(const fedmq_span_t *span, size_t index, window_t window)
{
    return span->fold->sums + span->sums_offset + index * FEDMQ_INTEGER_SUM_BYTES +
           window.low * sizeof(uint64_t);
}

static size_t get_window_bytes(window_t window)
{
    return (window.high - window.low) * sizeof(uint64_t);
}

static void fold_block(const fedmq_span_t *span, size_t first, size_t count)
{
    const fedmq_fold_t *fold = span->fold;
    fedmq_format_t format = fedmq_get_format(span->dtype);
    uint64_t sums[BLOCK_VALUES][SUM_LIMBS] = {};
    window_t previous = get_window(&fold->previous_totals);
    for (size_t i = 0; fold->previous_totals.count > 0 && i < count; i++)
        memcpy(sums[i] + previous.low, get_stored_limbs(span, first + i, previous),
               get_window_bytes(previous));

    for (auto term = fold->terms; term < fold->terms + fold->term_count; term++) {
        if (term->weight == 0)
            continue;
        fixed_t weight = convert_to_fixed(term->weight);
        for (size_t i = 0; i < count; i++)
            add_product(sums[i], weight, load_value(span, term, first + i));
    }

    window_t window = get_window(span->totals);
    uint64_t weight[SUM_LIMBS] = {};
    memcpy(weight, span->totals->limbs, sizeof span->totals->limbs);
    for (size_t i = 0; i < count; i++) {
        if (fold->result)
            fedmq_format_store(format, fold->result + span->offset, first + i,
                               divide_limbs(sums[i], weight, window) ^ format.sign);
        else
            memcpy(get_stored_limbs(span, first + i, window), sums[i] + window.low,
                   get_window_bytes(window));
    }
}

size_t fedmq_fold_integers(const fedmq_span_t *span)
{
    for (size_t first = 0; first < span->count; first += BLOCK_VALUES)
        fold_block(span, first, FEDMQ_MIN(span->count - first, BLOCK_VALUES));
    return span->count;
}

/* In a partial: the window's limbs, zero-padded to a power of two. */

static void add_limbs(uint64_t *sum, const uint64_t *addend, size_t count)
{
    uint128_t carry = 0;
    for (size_t i = 0; i < count; i++, carry >>= 64) {
        carry += (uint128_t)sum[i] + addend[i];
        sum[i] = (uint64_t)carry;
    }
}

void fedmq_totals_merge(fedmq_totals_t *self, const fedmq_totals_t *other)
{
    self->count += other->count;
    self->weight += other->weight;
    add_limbs(self->limbs, other->limbs, FEDMQ_WEIGHT_LIMBS);
    self->fraction_bits = FEDMQ_MAX(self->fraction_bits, other->fraction_bits);
}

bool fedmq_totals_check(const fedmq_totals_t *self, fedmq_error_t *err)
{
    bool is_valid = self->fraction_bits <= DBL_MANT_DIG - DBL_MIN_EXP &&
                    (self->count > 0) == (self->weight > 0);
    long double exact = 0;
    for (size_t i = 0; i < FEDMQ_WEIGHT_LIMBS; i++) {
        exact += ldexpl(self->limbs[i], 64 * (int)i - POINT_BIT);
        is_valid = is_valid && (self->limbs[i] == 0 || i >= get_window(self).low);
    }
    return (is_valid && fabsl(exact - self->weight) <= exact * self->count * DBL_EPSILON) ||
           fedmq_fail(err, FEDMQ_INVALID, "the weight, exact weight and terms do not agree");
}

static size_t get_sum_bytes(const fedmq_totals_t *totals)
{
    size_t bytes = 2 * sizeof(uint64_t);
    while (bytes < get_window_bytes(get_window(totals)))
        bytes *= 2;
    return bytes;
}

static void write_partial(const fedmq_span_t *span, uint8_t *partial)
{
    window_t window = get_window(span->totals);
    size_t sum_bytes = get_sum_bytes(span->totals);
    memset(partial, 0, span->count * sum_bytes);
    for (size_t i = 0; i < span->count; i++)
        memcpy(partial + i * sum_bytes, get_stored_limbs(span, i, window),
               get_window_bytes(window));
}

static size_t skip_valid(fedmq_dtype_t dtype, const fedmq_totals_t *totals, const uint8_t *partial,
                         size_t count)
{
    uint64_t max_value = dtype == FEDMQ_BOOL ? 1 : fedmq_format_get_mask(fedmq_get_format(dtype));
    uint64_t limit[SUM_LIMBS] = {}, sum[SUM_LIMBS];
    for (size_t i = 0; i < FEDMQ_WEIGHT_LIMBS; i++)
        add_product(limit, (fixed_t){{totals->limbs[i], 0}, 64 * i}, max_value);
    window_t window = get_window(totals);
    size_t sum_bytes = get_sum_bytes(totals);
    for (size_t i = 0; i < count; i++) {
        memcpy(sum + window.low, partial + i * sum_bytes, get_window_bytes(window));
        if (compare_limbs(sum, limit, window) > 0)
            return i;
    }
    return count;
}

static void add_partial(const fedmq_span_t *span, const uint8_t *partial,
                        const fedmq_totals_t *totals)
{
    window_t previous = get_window(&span->fold->previous_totals), own = get_window(totals);
    window_t window = get_window(span->totals);
    size_t sum_bytes = get_sum_bytes(totals);
    for (size_t i = 0; i < span->count; i++) {
        uint64_t sum[SUM_LIMBS] = {}, addend[SUM_LIMBS] = {};
        if (span->fold->previous_totals.count > 0)
            memcpy(sum + previous.low, get_stored_limbs(span, i, previous),
                   get_window_bytes(previous));
        memcpy(addend + own.low, partial + i * sum_bytes, get_window_bytes(own));
        add_limbs(sum + window.low, addend + window.low, window.high - window.low);
        memcpy(get_stored_limbs(span, i, window), sum + window.low, get_window_bytes(window));
    }
}

const fedmq_partial_format_t fedmq_partial_format_integers = {get_sum_bytes, write_partial,
                                                              skip_valid, add_partial};
