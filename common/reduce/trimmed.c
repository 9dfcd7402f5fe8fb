/* Sorts a tile of the terms into ascending rows, and takes the mean of the middle rows. */
#include "common/reduce/trimmed.h"

#include "common/alloc.h"
#include "common/reduce/kernel.h"

#include <assert.h>
#include <float.h>
#include <string.h>

/* The rows stay in the first-level cache if they can, but each holds whole blocks of the mean. */
enum { ROWS_BYTES = 24 << 10, ROW_UNIT_BYTES = 512, MAX_ROW_BYTES = 1024, CACHE_LINE_BYTES = 64 };

typedef struct {
    const fedmq_kernel_set_t *kernels;
    const fedmq_fold_t *fold;
    fedmq_sort_t sort; /* with one more row, for the base */
    fedmq_term_t *middle;
    fedmq_totals_t totals; /* of the middle rows */
    fedmq_dtype_t dtype;   /* of the terms' current range, which `sort` may widen to F32 */
    bool has_diff;
} trim_state_t;

size_t fedmq_get_trim_count(double fraction, size_t count)
{
    bool is_default = fraction == FEDMQ_DEFAULT_TRIM_FRACTION;
    assert((is_default || (fraction >= 0 && fraction <= FEDMQ_MEDIAN_FRACTION)) && count > 0);
    /* 0.29 of 100 is 29, though the double nearest to 0.29 is a little less. */
    size_t trim_count = is_default ? FEDMQ_MAX(count / 5, 1)
                                   : (size_t)(fraction * (double)count * (1 + 2 * DBL_EPSILON));
    return FEDMQ_MIN(trim_count, (count - 1) / 2);
}

static uint8_t *get_row(const trim_state_t *self, size_t index)
{
    return self->sort.rows + index * self->sort.stride_bytes;
}

/* Rounding base + diff to F16 or BF16 would drop a small diff that the caller's sums can hold. */
static fedmq_dtype_t get_sort_dtype(const trim_state_t *self)
{
    return self->has_diff && fedmq_fold_keeps_sums(self->fold, self->dtype) ? FEDMQ_F32
                                                                            : self->dtype;
}

static const uint8_t *widen_into_row(const trim_state_t *self, size_t row, const uint8_t *values,
                                     size_t count)
{
    alignas(64) double wide[MAX_ROW_BYTES / sizeof(float)];
    self->kernels->widen(self->dtype, values, count, wide);
    self->kernels->narrow(FEDMQ_F32, wide, count, get_row(self, row));
    return get_row(self, row);
}

/* Kernels read whole cache lines, so a tile that ends within a line is copied to a row. */
static const uint8_t *pad_values(const trim_state_t *self, size_t row, const uint8_t *values,
                                 size_t bytes)
{
    if (self->sort.dtype != self->dtype)
        return widen_into_row(self, row, values, bytes / fedmq_dtype_bytes(self->dtype));
    return bytes == self->sort.bytes ? values : memcpy(get_row(self, row), values, bytes);
}

static void sort_tile(trim_state_t *self, size_t offset, size_t bytes)
{
    const fedmq_fold_t *fold = self->fold;
    fedmq_sort_t *sort = &self->sort;
    size_t row_bytes = bytes / fedmq_dtype_bytes(self->dtype) * fedmq_dtype_bytes(sort->dtype);
    sort->bytes = (row_bytes + CACHE_LINE_BYTES - 1) / CACHE_LINE_BYTES * CACHE_LINE_BYTES;
    const uint8_t *base =
        fold->base ? pad_values(self, sort->count, fold->base + offset, bytes) : nullptr;
    size_t row = 0;
    for (auto term = fold->terms; term < fold->terms + fold->term_count; term++) {
        if (term->weight == 0)
            continue;
        const uint8_t *values = pad_values(self, row, term->values + offset, bytes);
        if (term->is_diff) {
            self->kernels->apply_diff(sort->dtype, values, base, get_row(self, row), sort->bytes);
            values = get_row(self, row);
        }
        sort->values[row++] = values;
    }
    self->kernels->sort(sort);
}

static bool fold_tile(trim_state_t *self, size_t begin, size_t bytes, fedmq_error_t *err)
{
    const fedmq_fold_t *fold = self->fold;
    size_t offset = begin - fold->begin;
    sort_tile(self, offset, bytes);
    fedmq_fold_t mean = {
        .layout = fold->layout,
        .begin = begin,
        .end = begin + bytes,
        .base = fold->base ? fold->base + offset : nullptr,
        .terms = self->middle,
        .term_count = self->totals.count,
    };
    if (fedmq_fold_keeps_sums(fold, self->sort.dtype))
        mean.sums = fold->sums + fedmq_get_sums_offset(fold->layout, begin) -
                    fedmq_get_sums_offset(fold->layout, fold->begin);
    else
        mean.result = fold->result + offset;
    fedmq_span_t span = {.fold = &mean,
                         .totals = &self->totals,
                         .dtype = self->sort.dtype,
                         .count = bytes / fedmq_dtype_bytes(self->dtype)};
    return fedmq_fold_span(self->kernels, span, err);
}

static bool fold_ranges(trim_state_t *self, size_t row_bytes, fedmq_error_t *err)
{
    const fedmq_layout_t *layout = self->fold->layout;
    for (auto range = layout->ranges; range < layout->ranges + layout->range_count; range++) {
        size_t end = FEDMQ_MIN(self->fold->end, range->offset + range->bytes);
        self->dtype = range->dtype;
        self->sort.dtype = get_sort_dtype(self);
        size_t tile_bytes =
            row_bytes / fedmq_dtype_bytes(self->sort.dtype) * fedmq_dtype_bytes(self->dtype);
        for (size_t offset = FEDMQ_MAX(self->fold->begin, range->offset); offset < end;
             offset += tile_bytes) {
            if (!fold_tile(self, offset, FEDMQ_MIN(tile_bytes, end - offset), err))
                return false;
        }
    }
    return true;
}

bool fedmq_fold_trimmed_with_kernels(const fedmq_kernel_set_t *kernels, const fedmq_fold_t *fold,
                                     double fraction, fedmq_error_t *err)
{
    assert(fold->result && fold->previous_totals.count == 0);
    size_t count = 0;
    for (size_t i = 0; i < fold->term_count; i++)
        count += fold->terms[i].weight > 0;
    if (count == 0)
        return fedmq_fold_with_kernels(kernels, fold, err); /* reports the zero weight */
    if (!fedmq_fold_check_opaque(fold, err))
        return false;

    size_t tile_bytes = count * MAX_ROW_BYTES <= ROWS_BYTES ? MAX_ROW_BYTES : ROW_UNIT_BYTES;
    /* An odd number of lines spreads the rows over all sets of the cache. */
    size_t stride_bytes = tile_bytes + CACHE_LINE_BYTES;
    uint8_t *memory = fedmq_alloc((count + 1) * stride_bytes + CACHE_LINE_BYTES, 1);
    trim_state_t self = {
        .kernels = kernels,
        .fold = fold,
        .sort = {.values = fedmq_alloc(count, sizeof(uint8_t *)),
                 .count = count,
                 .trim_count = fedmq_get_trim_count(fraction, count),
                 .rows = memory + -(uintptr_t)memory % CACHE_LINE_BYTES,
                 .stride_bytes = stride_bytes},
        .middle = fedmq_alloc(count, sizeof(fedmq_term_t)),
    };
    for (size_t i = 0; i < count - 2 * self.sort.trim_count; i++) {
        self.middle[i] =
            (fedmq_term_t){.values = get_row(&self, self.sort.trim_count + i), .weight = 1};
        fedmq_totals_add(&self.totals, &self.middle[i]);
    }
    for (size_t i = 0; i < fold->term_count; i++)
        self.has_diff |= fold->terms[i].is_diff;
    bool ok = fold_ranges(&self, tile_bytes, err);
    free(self.middle);
    free((void *)self.sort.values);
    free(memory);
    return ok;
}

bool fedmq_fold_trimmed(const fedmq_fold_t *fold, double fraction, fedmq_error_t *err)
{
    return fedmq_fold_trimmed_with_kernels(fedmq_get_kernel_set(0), fold, fraction, err);
}
