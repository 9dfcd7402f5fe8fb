/* Every all_reduce kernel set against scalar C. */
#include "common/alloc.h"
#include "common/collective_call.h"
#include "common/reduce/format.h"
#include "common/reduce/kernel.h"

#include <inttypes.h>
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

enum { COUNT = 4099 };

static uint64_t generate_random(uint64_t *state)
{
    *state ^= *state << 13;
    *state ^= *state >> 7;
    return *state ^= *state << 17;
}

/* Half are special: zeros, minimum and maximum, Inf and NaN, of either sign. */
static uint64_t generate_value(fedmq_format_t format, uint64_t *state)
{
    uint64_t special[] = {
        0, 1, format.exponent, format.exponent - 1, format.exponent + 1, format.sign - 1};
    uint64_t bits = generate_random(state),
             choice = generate_random(state) % (2 * FEDMQ_COUNT(special));
    if (choice < FEDMQ_COUNT(special))
        bits = special[choice] ^ (bits & format.sign);
    return bits & fedmq_format_get_mask(format);
}

static double decode_float(fedmq_format_t format, uint64_t bits)
{
    int fraction_bits = __builtin_ctzll(format.exponent);
    int bias = (int)(format.exponent >> fraction_bits) / 2;
    int exponent = (int)((bits & format.exponent) >> fraction_bits);
    double fraction = ldexp((double)(bits & ~format.exponent & ~format.sign), -fraction_bits);
    double value = exponent == 2 * bias + 1 ? (fraction > 0 ? NAN : INFINITY)
                   : exponent == 0          ? ldexp(fraction, 1 - bias)
                                            : ldexp(1 + fraction, exponent - bias);
    return bits & format.sign ? -value : value;
}

/* The nearest value of the format, by bisection; a tie goes to the even one. */
static uint64_t encode_float(fedmq_format_t format, double value)
{
    if (isnan(value))
        return fedmq_format_get_mask(format);
    uint64_t low = 0, high = format.exponent;
    while (high - low > 1) {
        uint64_t middle = low + (high - low) / 2;
        *(decode_float(format, middle) <= fabs(value) ? &low : &high) = middle;
    }
    double gap = high == format.exponent ? decode_float(format, low) - decode_float(format, low - 1)
                                         : decode_float(format, high) - decode_float(format, low);
    double twice_excess = 2 * (fabs(value) - decode_float(format, low));
    bool rounds_up = twice_excess > gap || (twice_excess == gap && low % 2 == 1);
    return (rounds_up ? high : low) | (signbit(value) ? format.sign : 0);
}

static uint64_t compute_expected(fedmq_reduction_t reduction, fedmq_format_t format, uint64_t a,
                                 uint64_t b)
{
    bool is_less = (a ^ format.sign) < (b ^ format.sign);
    if (format.exponent) {
        double x = decode_float(format, a), y = decode_float(format, b);
        if (reduction == FEDMQ_REDUCE_SUM || isnan(x) || isnan(y))
            return encode_float(format, x + y);
        is_less = x == y ? signbit(x) != 0 : x < y;
    }
    const uint64_t results[] = {a + b, is_less ? a : b, is_less ? b : a, a & b, a | b, a ^ b};
    return results[reduction] & fedmq_format_get_mask(format);
}

static void check_reduction(const fedmq_kernel_set_t *kernels, fedmq_reduction_t reduction,
                            fedmq_dtype_t dtype)
{
    fedmq_format_t format = fedmq_get_format(dtype);
    /* At odd addresses, and ending with their blocks, so that a sanitizer sees any overrun. */
    uint8_t *accumulator = fedmq_alloc(COUNT * format.bytes + 1, 1);
    uint8_t *values = fedmq_alloc(COUNT * format.bytes + 3, 1);
    uint64_t expected[COUNT], state = 88172645463325252U + dtype;
    for (size_t i = 0; i < COUNT; i++) {
        uint64_t a = generate_value(format, &state), b = generate_value(format, &state);
        if (i % 3 == 0) /* close enough for the sum to need rounding */
            b = a ^ (generate_random(&state) & (format.sign | (format.sign - 1) >> 4));
        fedmq_format_store(format, accumulator + 1, i, a);
        fedmq_format_store(format, values + 3, i, b);
        expected[i] = compute_expected(reduction, format, a, b & fedmq_format_get_mask(format));
    }
    kernels->combine(reduction, dtype, accumulator + 1, values + 3, COUNT * format.bytes);
    for (size_t i = 0; i < COUNT; i++)
        if (fedmq_format_load(format, accumulator + 1, i) != expected[i])
            fail_msg("%s: %s of %s, value %zu: %" PRIx64 ", not %" PRIx64, kernels->name,
                     fedmq_get_reduction_name(reduction), fedmq_dtype_name(dtype), i,
                     fedmq_format_load(format, accumulator + 1, i), expected[i]);
    free(accumulator);
    free(values);
}

static void test_every_kernel_set_matches_scalar_code(void **)
{
    size_t pair_count = 0;
    for (fedmq_dtype_t dtype = 0; dtype < FEDMQ_DTYPE_COUNT; dtype++) {
        for (fedmq_reduction_t reduction = 0; fedmq_get_reduction_name(reduction); reduction++) {
            fedmq_collective_call_t call = {.reduction = reduction, .dtype = dtype};
            if (!fedmq_collective_call_check(&call, &(fedmq_error_t){}))
                continue;
            pair_count++;
            for (size_t index = 0; fedmq_get_kernel_set(index); index++)
                check_reduction(fedmq_get_kernel_set(index), reduction, dtype);
        }
    }
    assert_int_equal(pair_count, 4 * 3 + 8 * 6 + 5);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_every_kernel_set_matches_scalar_code)};
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
