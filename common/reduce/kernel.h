/* The SIMD kernel sets. kernel_template.h is compiled once for each, and all give the same bits.
 *
 * A mean kernel processes whole blocks of ordinary values, and stops at a short tail, a value out
 * of range, or an integer mean too near a tie. The scalar code of scalar.h, which defines the
 * arithmetic, then processes one block. */
#pragma once

#include "common/reduce/quantize.h"
#include "common/reduce/scalar.h"

/* More input streams exceed the capacity of the CPU's prefetchers. */
enum { FEDMQ_PASS_TERMS = 8 };

typedef struct {
    const uint8_t *values;
    double weight; /* scaled, and not 0 */
    bool is_diff;
    bool is_exact; /* no product is rounded, so a fused multiply-add gives the same bits */
} fedmq_pass_term_t;

/* Adds a few terms to a tile of values of one type, which is not a 64-bit integer. */
typedef struct {
    fedmq_dtype_t dtype;
    size_t count;
    fedmq_pass_term_t terms[FEDMQ_PASS_TERMS];
    size_t term_count;
    const uint8_t *base;
    const uint8_t *previous_sums; /* nullptr in the first pass */
    uint8_t *sums;                /* written if there is no result */
    uint8_t *result;
    bool is_last;      /* only the last pass over a tile stops before its tail */
    double weight;     /* of all terms, scaled */
    double tie_margin; /* the error bound of the float64 mean of integers */
} fedmq_pass_t;

enum { FEDMQ_F64_GROUP = 8 };

/* The sums of 64 bytes of F64, which come first in a layout, so that no range divides a group. The
 * sum of any other type, within a kernel, is a double. */
typedef struct {
    double fraction[FEDMQ_F64_GROUP];
    double exponent[FEDMQ_F64_GROUP]; /* 0, unless the sum is outside the range of a double */
    double common[FEDMQ_F64_GROUP];   /* the value that every term has had; NaN once they differ */
} fedmq_f64_sums_t;

/* The byte offset of a field of value `index` within the sums. */
#define FEDMQ_F64_SUM_OFFSET(field, index)                                                         \
    ((index) / FEDMQ_F64_GROUP * sizeof(fedmq_f64_sums_t) + offsetof(fedmq_f64_sums_t, field) +    \
     (index) % FEDMQ_F64_GROUP * sizeof(double))

/* Sorts each coordinate of a tile across the terms. */
typedef struct {
    fedmq_dtype_t dtype;
    size_t bytes;           /* a multiple of 64 */
    const uint8_t **values; /* of each term; may point into the term's row */
    size_t count;
    size_t trim_count; /* this many rows at each end are left undefined */
    uint8_t *rows;     /* one per term, 64-byte aligned, in ascending order after the sort */
    size_t stride_bytes;
} fedmq_sort_t;

typedef struct {
    const char *name;
    bool (*is_supported)(void);
    size_t block_values;
    /* Starts at value `index`, and returns the index of the first unprocessed value. */
    size_t (*fold)(const fedmq_pass_t *pass, size_t index);
    /* How many bytes, in whole blocks from the start, are free of NaN and Inf. */
    size_t (*skip_finite)(const uint8_t *values, size_t bytes, fedmq_dtype_t dtype);
    /* base + diff in their own type, for a multiple of 64 bytes. A float too large becomes Inf,
     * and NaN or Inf in the base is copied. `values` may be `diff`. */
    void (*apply_diff)(fedmq_dtype_t dtype, const uint8_t *diff, const uint8_t *base,
                       uint8_t *values, size_t bytes);
    void (*sort)(const fedmq_sort_t *job);
    /* fedmq_combine */
    void (*combine)(fedmq_reduction_t reduction, fedmq_dtype_t dtype, uint8_t *into,
                    const uint8_t *values, size_t bytes);
    /* Adds `residual` to the block's deltas, and replaces it with the quantization error. False if
     * a delta or a decoded value is NaN or Inf. */
    bool (*quantize)(fedmq_quantizer_options_t options, const uint8_t *values, float *residual,
                     uint8_t *encoded);
    void (*dequantize)(fedmq_quantizer_options_t options, const uint8_t *encoded, uint8_t *values);
    /* fedmq_widen and fedmq_narrow */
    void (*widen)(fedmq_dtype_t dtype, const uint8_t *values, size_t count, double *wide);
    bool (*narrow)(fedmq_dtype_t dtype, const double *wide, size_t count, uint8_t *values);
} fedmq_kernel_set_t;

enum { FEDMQ_CHECK_BLOCK_BYTES = 1024 };

extern const fedmq_kernel_set_t fedmq_kernels_avx512, fedmq_kernels_avx2, fedmq_kernels_neon,
    fedmq_kernels_baseline;

/* The kernel sets that this CPU supports, fastest first; nullptr past the last. */
const fedmq_kernel_set_t *fedmq_get_kernel_set(size_t index);

/* The mean of one span, with `kernels` where possible and scalar code elsewhere. */
bool fedmq_fold_span(const fedmq_kernel_set_t *kernels, fedmq_span_t span, fedmq_error_t *err);

/* fedmq_fold, fedmq_fold_trimmed and fedmq_values_check, with the given `kernels`. */
bool fedmq_fold_with_kernels(const fedmq_kernel_set_t *kernels, const fedmq_fold_t *fold,
                             fedmq_error_t *err);
bool fedmq_fold_trimmed_with_kernels(const fedmq_kernel_set_t *kernels, const fedmq_fold_t *fold,
                                     double fraction, fedmq_error_t *err);
bool fedmq_values_check_with_kernels(const fedmq_kernel_set_t *kernels,
                                     const fedmq_layout_t *layout, size_t begin, size_t end,
                                     const uint8_t *values, const uint8_t *base, bool is_diff,
                                     fedmq_error_t *err);
