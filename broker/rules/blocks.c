#include "broker/rules/blocks.h"

#include "common/reduce/convert.h"
#include "common/reduce/format.h"

bool fedmq_is_variate_name(const char *name)
{
    return strncmp(name, FEDMQ_CONTROL_PREFIX, strlen(FEDMQ_CONTROL_PREFIX)) == 0;
}

fedmq_tensor_role_t fedmq_get_tensor_role(const fedmq_entry_t *entry, const fedmq_rules_t *rules)
{
    if (!fedmq_get_format(entry->dtype).exponent)
        return FEDMQ_NOT_FLOAT;
    if (rules->aggregator.descriptor.features & FEDMQ_FEATURE_SCAFFOLD &&
        fedmq_is_variate_name(entry->name))
        return FEDMQ_CONTROL;
    return fedmq_rules_is_buffer_tensor(rules, entry->name) ? FEDMQ_BUFFER : FEDMQ_PARAMETER;
}

fedmq_segment_map_t fedmq_segment_map_new(fedmq_params_t *model, const fedmq_rules_t *rules)
{
    const fedmq_layout_t *layout = model->layout;
    fedmq_segment_map_t self = {.model = fedmq_params_retain(model),
                                .segments = fedmq_alloc(layout->count, sizeof *self.segments)};
    const fedmq_dtype_range_t *range = layout->ranges;
    fedmq_segment_t *last = nullptr;
    for (auto entry = layout->entries; entry < layout->entries + layout->count; entry++) {
        if (entry->bytes == 0)
            continue;
        while (range->declared_dtype != entry->declared_dtype)
            range++;
        fedmq_tensor_role_t role = fedmq_get_tensor_role(entry, rules);
        if (!last || last->role != role || last->range != range) {
            last = &self.segments[self.count++];
            *last = (fedmq_segment_t){role, range, .begin = entry->offset};
        }
        last->end = entry->offset + entry->bytes;
    }
    return self;
}

void fedmq_segment_map_clear(fedmq_segment_map_t *self)
{
    fedmq_params_release(&self->model);
    free(self->segments);
}

static int compare_offset(const void *offset, const void *item)
{
    const fedmq_segment_t *segment = item;
    return (*(const size_t *)offset >= segment->end) - (*(const size_t *)offset < segment->begin);
}

void fedmq_block_start(fedmq_block_t *self, const fedmq_segment_map_t *segment_map, size_t begin,
                       size_t end)
{
    self->segment_map = segment_map;
    self->segment = bsearch(&begin, segment_map->segments, segment_map->count,
                            sizeof *segment_map->segments, compare_offset);
    self->offset = begin;
    self->bytes = 0;
    self->end = end;
}

bool fedmq_block_next(fedmq_block_t *self)
{
    self->offset += self->bytes;
    if (self->offset == self->end)
        return false;
    self->segment += self->offset == self->segment->end;
    self->role = self->segment->role;
    self->declared_dtype = self->segment->range->declared_dtype;
    self->dtype = self->segment->range->dtype;
    size_t width = fedmq_dtype_bytes(self->dtype);
    size_t remaining_bytes = FEDMQ_MIN(self->end, self->segment->end) - self->offset;
    self->bytes = FEDMQ_MIN(remaining_bytes, FEDMQ_BLOCK_VALUES * width);
    self->count = self->bytes / width;
    self->index = (self->offset - self->segment->range->offset) / width;
    if (self->role != FEDMQ_NOT_FLOAT)
        fedmq_widen(self->dtype, self->segment_map->model->values->data + self->offset, self->count,
                    self->base);
    return true;
}

void fedmq_block_compute_delta(const fedmq_block_t *self, const uint8_t *values, bool is_diff,
                               double *delta)
{
    fedmq_widen(self->dtype, values, self->count, delta);
    fedmq_compute_delta(self->base, is_diff, self->count, delta);
}

/* The lanes are explicit, so that the order of the sum does not depend on a vector's width. */
FEDMQ_VECTORISED static double sum_squares(const double *a, const double *b, size_t count)
{
    enum { LANE_COUNT = 32 };
    double sums[LANE_COUNT] = {};
    size_t index = 0;
    for (; index + LANE_COUNT <= count; index += LANE_COUNT)
        for (size_t i = 0; i < LANE_COUNT; i++)
            sums[i] += (a[index + i] - b[index + i]) * (a[index + i] - b[index + i]);
    double total = 0;
    for (; index < count; index++)
        total += (a[index] - b[index]) * (a[index] - b[index]);
    for (size_t i = 0; i < LANE_COUNT / 4; i++)
        total += (sums[i] + sums[i + 8]) + (sums[i + 16] + sums[i + 24]);
    return total;
}

double fedmq_compute_squared_distance(const double *a, const double *b, size_t count)
{
    return sum_squares(a, b, count);
}
