/* Splits a fold into ranges of one type, ranges into tiles, and terms into kernel passes. */
#include "common/reduce/mean.h"

#include "common/alloc.h"
#include "common/reduce/format.h"
#include "common/reduce/kernel.h"

#include <float.h>
#include <math.h>

/* Between passes, a tile's sums stay in the first-level cache. Every block divides a tile. */
enum { TILE_SUMS_BYTES = 24 << 10 };

static bool is_float(fedmq_dtype_t dtype)
{
    return fedmq_get_format(dtype).exponent != 0;
}

static size_t get_kernel_sum_bytes(fedmq_dtype_t dtype)
{
    return dtype == FEDMQ_F64 ? sizeof(fedmq_f64_sums_t) / FEDMQ_F64_GROUP : sizeof(double);
}

static size_t get_sum_bytes(fedmq_dtype_t dtype)
{
    return is_float(dtype) ? get_kernel_sum_bytes(dtype) : FEDMQ_INTEGER_SUM_BYTES;
}

size_t fedmq_get_sums_offset(const fedmq_layout_t *layout, size_t offset)
{
    size_t sums_offset = 0;
    for (size_t i = 0; i < layout->range_count && layout->ranges[i].offset < offset; i++) {
        const fedmq_dtype_range_t *range = &layout->ranges[i];
        size_t count =
            FEDMQ_MIN(offset - range->offset, range->bytes) / fedmq_dtype_bytes(range->dtype);
        if (range->dtype == FEDMQ_F64)
            count = (count + FEDMQ_F64_GROUP - 1) / FEDMQ_F64_GROUP * FEDMQ_F64_GROUP;
        sums_offset += count * get_sum_bytes(range->dtype);
    }
    return sums_offset;
}

static fedmq_span_t slice_span(fedmq_span_t span, size_t first, size_t max_count)
{
    span.offset += first * fedmq_get_format(span.dtype).bytes;
    span.sums_offset += first * get_sum_bytes(span.dtype);
    span.count = FEDMQ_MIN(span.count - first, max_count);
    return span;
}

static bool fold_scalar(fedmq_span_t span, fedmq_error_t *err)
{
    size_t done_count = span.dtype == FEDMQ_F64 ? fedmq_fold_doubles(&span)
                        : is_float(span.dtype)  ? fedmq_fold_floats(&span)
                                                : fedmq_fold_integers(&span);
    if (done_count == span.count)
        return true;
    size_t offset = span.fold->begin + slice_span(span, done_count, 1).offset;
    const fedmq_entry_t *entry = fedmq_layout_locate(span.fold->layout, offset);
    fedmq_fail(err, FEDMQ_INVALID, "the mean of value %zu is out of the range of %s",
               (offset - entry->offset) / fedmq_dtype_bytes(entry->declared_dtype),
               fedmq_dtype_name(entry->declared_dtype));
    return fedmq_add_tensor_context(entry->name, err);
}

/* A kernel estimates an integer mean in float64, which determines nearly every rounding. It can
 * neither keep exact sums nor hold 64-bit values. */
static bool has_kernel(const fedmq_span_t *span)
{
    if (is_float(span->dtype))
        return true;
    return fedmq_get_format(span->dtype).bytes < 8 && span->fold->previous_totals.count == 0 &&
           span->fold->result;
}

/* 0 if float64 holds every sum exactly with these weights, and so detects every tie. */
static double get_tie_margin(const fedmq_span_t *span)
{
    double value_range = ldexp(1, 8 * (int)fedmq_get_format(span->dtype).bytes);
    double units = ldexp(span->totals->weight, (int)span->totals->fraction_bits);
    return units * value_range <= 1 / DBL_EPSILON
               ? 0
               : (double)(span->totals->count + 2) * DBL_EPSILON * value_range;
}

static double get_weight_scale(fedmq_dtype_t dtype)
{
    return dtype == FEDMQ_F64 ? 1 : FEDMQ_WEIGHT_SCALE;
}

/* True if `weight` times any value is exact in a double, as for a count of examples. */
static bool multiplies_exactly(double weight, fedmq_dtype_t dtype)
{
    uint64_t bits;
    memcpy(&bits, &weight, sizeof bits);
    return (bits & fedmq_format_get_mask(fedmq_get_format(dtype))) == 0;
}

/* Fills `pass` with the terms from `next`, and returns the index of the first remaining term. */
static size_t fill_pass(fedmq_pass_t *pass, const fedmq_span_t *tile, size_t next)
{
    pass->term_count = 0;
    for (; next < tile->fold->term_count; next++) {
        fedmq_term_t term = tile->fold->terms[next];
        if (term.weight == 0)
            continue;
        if (pass->term_count == FEDMQ_PASS_TERMS)
            break;
        double weight = term.weight * get_weight_scale(tile->dtype);
        pass->terms[pass->term_count++] = (fedmq_pass_term_t){
            .values = term.values + tile->offset,
            .weight = weight,
            .is_diff = term.is_diff,
            .is_exact = !term.is_diff && multiplies_exactly(weight, tile->dtype),
        };
    }
    return next;
}

/* Only the last pass writes to the fold's memory, so the scalar code finds its inputs unchanged. */
static bool fold_tile(const fedmq_kernel_set_t *kernels, fedmq_span_t tile, fedmq_error_t *err)
{
    const fedmq_fold_t *fold = tile.fold;
    alignas(64) uint8_t scratch[TILE_SUMS_BYTES];
    fedmq_pass_t pass = {
        .dtype = tile.dtype,
        .count = tile.count,
        .base = fold->base ? fold->base + tile.offset : nullptr,
        .previous_sums = fold->previous_totals.count > 0 ? fold->sums + tile.sums_offset : nullptr,
        .sums = scratch,
        .weight = tile.totals->weight * get_weight_scale(tile.dtype),
        .tie_margin = is_float(tile.dtype) ? 0 : get_tie_margin(&tile),
    };
    for (size_t next = 0; (next = fill_pass(&pass, &tile, next)) < fold->term_count;) {
        kernels->fold(&pass, 0);
        pass.previous_sums = scratch;
    }
    pass.is_last = true;
    if (fold->result)
        pass.result = fold->result + tile.offset;
    else
        pass.sums = fold->sums + tile.sums_offset;
    for (size_t index = 0; (index = kernels->fold(&pass, index)) < tile.count;
         index += kernels->block_values) {
        if (!fold_scalar(slice_span(tile, index, kernels->block_values), err))
            return false;
    }
    return true;
}

bool fedmq_fold_span(const fedmq_kernel_set_t *kernels, fedmq_span_t span, fedmq_error_t *err)
{
    if (!has_kernel(&span))
        return fold_scalar(span, err);
    if (span.fold->term_count <= FEDMQ_PASS_TERMS)
        return fold_tile(kernels, span, err); /* one pass needs no scratch */
    size_t tile_values = TILE_SUMS_BYTES / get_kernel_sum_bytes(span.dtype);
    for (size_t first = 0; first < span.count; first += tile_values) {
        if (!fold_tile(kernels, slice_span(span, first, tile_values), err))
            return false;
    }
    return true;
}

fedmq_span_t fedmq_get_span(const fedmq_fold_t *fold, const fedmq_totals_t *totals,
                            const fedmq_dtype_range_t *range)
{
    size_t begin = FEDMQ_MAX(fold->begin, range->offset);
    size_t end = FEDMQ_MIN(fold->end, range->offset + range->bytes);
    if (begin >= end)
        return (fedmq_span_t){};
    return (fedmq_span_t){
        .fold = fold,
        .totals = totals,
        .dtype = range->dtype,
        .offset = begin - fold->begin,
        .sums_offset = fedmq_get_sums_offset(fold->layout, begin) -
                       fedmq_get_sums_offset(fold->layout, fold->begin),
        .count = (end - begin) / fedmq_dtype_bytes(range->dtype),
    };
}

bool fedmq_fold_with_kernels(const fedmq_kernel_set_t *kernels, const fedmq_fold_t *fold,
                             fedmq_error_t *err)
{
    if (!fedmq_fold_check_opaque(fold, err))
        return false;
    fedmq_totals_t totals = fold->previous_totals;
    for (size_t i = 0; i < fold->term_count; i++)
        fedmq_totals_add(&totals, &fold->terms[i]);
    if (totals.count == 0)
        return !fold->result ||
               fedmq_fail(err, FEDMQ_INVALID, "the weights sum to zero, so there is no mean");
    const fedmq_layout_t *layout = fold->layout;
    fedmq_fold_t unfinished = *fold;
    unfinished.result = nullptr;
    for (auto range = layout->ranges; range < layout->ranges + layout->range_count; range++) {
        fedmq_span_t span = fedmq_get_span(
            fedmq_fold_keeps_sums(fold, range->dtype) ? &unfinished : fold, &totals, range);
        if (span.count > 0 && !fedmq_fold_span(kernels, span, err))
            return false;
    }
    return true;
}

bool fedmq_fold(const fedmq_fold_t *fold, fedmq_error_t *err)
{
    return fedmq_fold_with_kernels(fedmq_get_kernel_set(0), fold, err);
}
