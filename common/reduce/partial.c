/* Splits a partial into ranges of one type, each with its own fedmq_partial_format_t. */
#include "common/reduce/partial.h"

#include "common/alloc.h"
#include "common/reduce/format.h"
#include "common/reduce/scalar.h"

/* Each range starts at a multiple of this, as each chunk does, so no chunk splits a sum. */
enum { RANGE_ALIGNMENT = 256 };

static const fedmq_partial_format_t *get_partial_format(fedmq_dtype_t dtype)
{
    return dtype == FEDMQ_F64                 ? &fedmq_partial_format_doubles
           : fedmq_get_format(dtype).exponent ? &fedmq_partial_format_floats
                                              : &fedmq_partial_format_integers;
}

static size_t get_sums_bytes(const fedmq_dtype_range_t *range, const fedmq_totals_t *totals,
                             size_t value_bytes)
{
    return value_bytes / fedmq_dtype_bytes(range->dtype) *
           get_partial_format(range->dtype)->get_sum_bytes(totals);
}

size_t fedmq_get_partial_offset(const fedmq_layout_t *layout, const fedmq_totals_t *totals,
                                size_t offset)
{
    size_t position = 0;
    for (size_t i = 0; totals->count > 0 && i < layout->range_count; i++) {
        const fedmq_dtype_range_t *range = &layout->ranges[i];
        if (offset < range->offset + range->bytes)
            return position + get_sums_bytes(range, totals, offset - range->offset);
        position += (get_sums_bytes(range, totals, range->bytes) + RANGE_ALIGNMENT - 1) /
                    RANGE_ALIGNMENT * RANGE_ALIGNMENT;
    }
    return position;
}

fedmq_layout_t *fedmq_create_partial_layout(const fedmq_layout_t *layout,
                                            const fedmq_totals_t *totals, fedmq_error_t *err)
{
    uint64_t bytes = fedmq_get_partial_offset(layout, totals, layout->bytes);
    fedmq_tensor_t sums = {.name = "sums", .dtype = FEDMQ_U8, .rank = 1, .shape = &bytes};
    return fedmq_layout_new(&sums, totals->count > 0, err);
}

/* The offset of the span's sums within the fold's range of a partial with `totals`. */
static size_t get_span_offset(const fedmq_span_t *span, const fedmq_totals_t *totals)
{
    const fedmq_fold_t *fold = span->fold;
    return fedmq_get_partial_offset(fold->layout, totals, fold->begin + span->offset) -
           fedmq_get_partial_offset(fold->layout, totals, fold->begin);
}

void fedmq_partial_write(const fedmq_fold_t *fold, uint8_t *partial)
{
    const fedmq_totals_t *totals = &fold->previous_totals;
    for (size_t i = 0; totals->count > 0 && i < fold->layout->range_count; i++) {
        fedmq_span_t span = fedmq_get_span(fold, totals, &fold->layout->ranges[i]);
        if (span.count == 0)
            continue;
        const fedmq_partial_format_t *partial_format = get_partial_format(span.dtype);
        size_t begin = get_span_offset(&span, totals),
               end = begin + span.count * partial_format->get_sum_bytes(totals);
        partial_format->write(&span, partial + begin);
        span.offset += span.count * fedmq_dtype_bytes(span.dtype);
        memset(partial + end, 0, get_span_offset(&span, totals) - end);
    }
}

void fedmq_partial_add(fedmq_fold_t *fold, const uint8_t *partial, const fedmq_totals_t *totals)
{
    fedmq_totals_t merged = fold->previous_totals;
    fedmq_totals_merge(&merged, totals);
    for (size_t i = 0; totals->count > 0 && i < fold->layout->range_count; i++) {
        fedmq_span_t span = fedmq_get_span(fold, &merged, &fold->layout->ranges[i]);
        if (span.count > 0)
            get_partial_format(span.dtype)
                ->add(&span, partial + get_span_offset(&span, totals), totals);
    }
    fold->previous_totals = merged;
}

/* Where the model has NaN or Inf, any sum is valid: a non-finite sum keeps the model's value. */
static bool check_range(const fedmq_layout_t *layout, const fedmq_dtype_range_t *range,
                        const fedmq_totals_t *totals, size_t first, size_t end, const uint8_t *sums,
                        const uint8_t *base, fedmq_error_t *err)
{
    const fedmq_partial_format_t *partial_format = get_partial_format(range->dtype);
    fedmq_format_t format = fedmq_get_format(range->dtype);
    size_t sum_bytes = partial_format->get_sum_bytes(totals);
    for (size_t position = first; position < end; position++) {
        position += partial_format->skip_valid(
            range->dtype, totals, sums + (position - first) * sum_bytes, end - position);
        if (position == end)
            break;
        if (format.exponent &&
            !fedmq_format_is_finite(format,
                                    fedmq_format_load(format, base + range->offset, position)))
            continue;
        size_t offset = range->offset + position * format.bytes;
        const fedmq_entry_t *entry = fedmq_layout_locate(layout, offset);
        fedmq_fail(err, FEDMQ_INVALID, "the sum of value %zu is NaN, or too large for its weight",
                   (offset - entry->offset) / fedmq_dtype_bytes(range->dtype));
        return fedmq_add_tensor_context(entry->name, err);
    }
    return true;
}

bool fedmq_partial_check(const fedmq_layout_t *layout, const fedmq_totals_t *totals, size_t begin,
                         size_t end, const uint8_t *partial, const uint8_t *base,
                         fedmq_error_t *err)
{
    for (auto range = layout->ranges; range < layout->ranges + layout->range_count; range++) {
        size_t start = fedmq_get_partial_offset(layout, totals, range->offset);
        size_t from = FEDMQ_MAX(begin, start);
        size_t to = FEDMQ_MIN(end, start + get_sums_bytes(range, totals, range->bytes));
        size_t sum_bytes = get_partial_format(range->dtype)->get_sum_bytes(totals);
        if (from < to &&
            !check_range(layout, range, totals, (from - start) / sum_bytes,
                         (to - start) / sum_bytes, partial + (from - begin), base, err))
            return false;
    }
    return true;
}
