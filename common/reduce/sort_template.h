/* The kernels of the trimmed mean. A sorting network has no branches, so each lane of a vector
 * sorts a coordinate of its own. */
#pragma once

#include "common/alloc.h"
#include "common/reduce/fold_template.h"

INLINE u64_vector_t load_vector(const uint8_t *values)
{
    return (u64_vector_t)load_doubles(values, 0);
}

INLINE void store_vector(uint8_t *values, u64_vector_t vector)
{
    store_doubles(values, 0, (f64_vector_t)vector);
}

/* Diffs */

INLINE void apply_narrow_floats(fedmq_dtype_t dtype, const uint8_t *diff, const uint8_t *base,
                                uint8_t *values, size_t bytes)
{
    for (size_t offset = 0; offset < bytes / fedmq_get_format(dtype).bytes; offset += WORDS) {
        u32_vector_t sums = round_floats(dtype, load_float_term(dtype, diff, base, offset));
        u32_vector_t base_values = load_words(dtype, base, offset);
        u32_vector_t is_masked = is_not_finite(dtype, base_values);
        store_words(dtype, values, offset, (base_values & is_masked) | (sums & ~is_masked));
    }
}

INLINE u64_vector_t apply_f64(f64_vector_t diff, f64_vector_t base)
{
    return blend((u64_vector_t)(abs_doubles(base) <= DBL_MAX), (u64_vector_t)(base - (0 - diff)),
                 (u64_vector_t)base);
}

INLINE u64_vector_t apply_bools(u64_vector_t diff, u64_vector_t base)
{
    return (u64_vector_t)((((LANES(int8_t))diff == 0) ^ ((LANES(int8_t))base == 0)) & 1);
}

/* Adds the top bits separately, so that no carry crosses into the next value. */
INLINE u64_vector_t apply_integers(uint64_t top_bits, u64_vector_t diff, u64_vector_t base)
{
    return ((diff & ~top_bits) + (base & ~top_bits)) ^ ((diff ^ base) & top_bits);
}

INLINE uint64_t get_top_bits(fedmq_dtype_t dtype)
{
    return repeat_bits(dtype, fedmq_format_get_mask(fedmq_get_format(dtype)) / 2 + 1);
}

static TARGET void apply_diff(fedmq_dtype_t dtype, const uint8_t *diff, const uint8_t *base,
                              uint8_t *values, size_t bytes)
{
    if (dtype == FEDMQ_F32) {
        apply_narrow_floats(FEDMQ_F32, diff, base, values, bytes);
    } else if (dtype == FEDMQ_F16) {
        apply_narrow_floats(FEDMQ_F16, diff, base, values, bytes);
    } else if (dtype == FEDMQ_BF16) {
        apply_narrow_floats(FEDMQ_BF16, diff, base, values, bytes);
    } else {
        uint64_t top_bits = get_top_bits(dtype);
        for (size_t offset = 0; offset < bytes; offset += VECTOR_BYTES) {
            u64_vector_t delta = load_vector(diff + offset);
            u64_vector_t base_values = load_vector(base + offset);
            store_vector(values + offset,
                         dtype == FEDMQ_F64
                             ? apply_f64((f64_vector_t)delta, (f64_vector_t)base_values)
                         : dtype == FEDMQ_BOOL ? apply_bools(delta, base_values)
                                               : apply_integers(top_bits, delta, base_values));
        }
    }
}

/* Sorting. Values are mapped to keys that compare as signed integers of their width, so all types
 * of one width share a kernel. The key of -0.0 is below that of 0.0. */

enum { GROUP_ROWS = FEDMQ_PASS_TERMS };

/* The bits that differ between a value and its key. */
typedef struct {
    uint64_t always;      /* the top bit of an unsigned integer */
    uint64_t if_negative; /* all of a float but its sign */
} key_masks_t;

INLINE key_masks_t get_key_masks(fedmq_dtype_t dtype)
{
    fedmq_format_t format = fedmq_get_format(dtype);
    return (key_masks_t){format.sign ? 0 : get_top_bits(dtype),
                         format.exponent ? ~get_top_bits(dtype) : 0};
}

/* Maps values to keys, and keys back to values. */
INLINE u64_vector_t toggle_key(size_t width, key_masks_t masks, u64_vector_t bits)
{
    return bits ^ masks.always ^ (is_less(width, bits, (u64_vector_t){}) & masks.if_negative);
}

INLINE void compare_exchange(size_t width, u64_vector_t *low, u64_vector_t *high)
{
    u64_vector_t minimum = min_lanes(width, *low, *high);
    *high ^= *low ^ minimum;
    *low = minimum;
}

/* Sorts a few terms in registers, from the term `first` on, into their rows as keys. */
INLINE void sort_group(size_t width, fedmq_sort_t job, size_t first, size_t count)
{
    static const uint8_t network[][2] = {
        {0, 2}, {1, 3}, {4, 6}, {5, 7}, {0, 4}, {1, 5}, {2, 6}, {3, 7}, {0, 1}, {2, 3},
        {4, 5}, {6, 7}, {2, 4}, {3, 5}, {1, 4}, {3, 6}, {1, 2}, {3, 4}, {5, 6},
    };
    key_masks_t masks = get_key_masks(job.dtype);
    u64_vector_t max_key = ~get_top_bits(job.dtype) + (u64_vector_t){};
    for (size_t offset = 0; offset < job.bytes; offset += VECTOR_BYTES) {
        u64_vector_t keys[GROUP_ROWS];
        UNROLLED
        for (size_t i = 0; i < GROUP_ROWS; i++) {
            keys[i] = max_key;
            if (i < count) {
                prefetch(job.values[first + i] + offset, VECTOR_BYTES);
                keys[i] = toggle_key(width, masks, load_vector(job.values[first + i] + offset));
            }
        }
        UNROLLED
        for (size_t i = 0; i < FEDMQ_COUNT(network); i++)
            compare_exchange(width, &keys[network[i][0]], &keys[network[i][1]]);
        UNROLLED
        for (size_t i = 0; i < GROUP_ROWS; i++) {
            if (i < count)
                store_vector(job.rows + (first + i) * job.stride_bytes + offset, keys[i]);
        }
    }
}

INLINE void order_rows(size_t width, fedmq_sort_t job, size_t low, size_t high)
{
    u64_vector_t *lows = (u64_vector_t *)(job.rows + low * job.stride_bytes);
    u64_vector_t *highs = (u64_vector_t *)(job.rows + high * job.stride_bytes);
    for (size_t i = 0; i < job.bytes / VECTOR_BYTES; i++) {
        u64_vector_t pair[] = {lows[i], highs[i]};
        compare_exchange(width, &pair[0], &pair[1]);
        lows[i] = pair[0];
        highs[i] = pair[1];
    }
}

/* Batcher's odd-even merge of the two sorted runs, of `run_rows` rows each, that begin at `first`.
 * Rows past the last would hold the greatest keys, and so would never move. */
INLINE void merge_runs(size_t width, fedmq_sort_t job, size_t first, size_t run_rows)
{
    size_t end = FEDMQ_MIN(first + 2 * run_rows, job.count);
    for (size_t gap = run_rows; gap > 0; gap /= 2) {
        for (size_t start = first + (gap < run_rows ? gap : 0); start + gap < end;
             start += 2 * gap) {
            for (size_t low = start; low < start + gap && low + gap < end; low++)
                order_rows(width, job, low, low + gap);
        }
    }
}

INLINE void sort_width(size_t width, fedmq_sort_t job)
{
    for (size_t first = 0; first < job.count; first += GROUP_ROWS)
        sort_group(width, job, first, job.count - first);
    for (size_t run_rows = GROUP_ROWS; run_rows < job.count; run_rows *= 2) {
        for (size_t first = 0; first + run_rows < job.count; first += 2 * run_rows)
            merge_runs(width, job, first, run_rows);
    }
    key_masks_t masks = get_key_masks(job.dtype);
    for (size_t row = job.trim_count; row < job.count - job.trim_count; row++) {
        u64_vector_t *keys = (u64_vector_t *)(job.rows + row * job.stride_bytes);
        for (size_t i = 0; i < job.bytes / VECTOR_BYTES; i++)
            keys[i] = toggle_key(width, masks, keys[i]);
    }
}

static TARGET void sort(const fedmq_sort_t *job)
{
    size_t width = fedmq_get_format(job->dtype).bytes;
    if (width == 8)
        sort_width(8, *job);
    else if (width == 4)
        sort_width(4, *job);
    else if (width == 2)
        sort_width(2, *job);
    else
        sort_width(1, *job);
}
