#include "common/secure/parameters.h"

#include "common/alloc.h"
#include "common/limits.h"

#include <math.h>

void fedmq_put_secure_options(fedmq_message_builder_t *task, const fedmq_secure_options_t *self,
                              size_t tensor_count)
{
    fedmq_put_map(task, "secure");
    fedmq_put_uint(task, "threshold", self->threshold);
    fedmq_put_flag(task, "mean", self->has_values);
    fedmq_put_number(task, "max_weight", self->max_weight);
    fedmq_put_number(task, "range", self->range);
    fedmq_put_number(task, "clip_norm", self->clip_norm);
    if (self->frozen)
        fedmq_put_bytes(task, "frozen", self->frozen, tensor_count);
    fedmq_put_end(task);
}

static bool is_magnitude(double number)
{
    return isfinite(number) && number >= 0;
}

bool fedmq_get_secure_options(fedmq_value_t task, size_t tensor_count, fedmq_secure_options_t *self,
                              fedmq_error_t *err)
{
    *self = (fedmq_secure_options_t){};
    fedmq_value_t map = fedmq_get_field(task, "secure");
    if (!map.object)
        return true;
    *self = (fedmq_secure_options_t){.threshold = fedmq_get_uint(map, "threshold"),
                                     .has_values = fedmq_get_flag(map, "mean"),
                                     .max_weight = fedmq_get_number(map, "max_weight"),
                                     .range = fedmq_get_number(map, "range"),
                                     .clip_norm = fedmq_get_number(map, "clip_norm")};
    const uint8_t *frozen = fedmq_has_field(map, "frozen")
                                ? fedmq_get_required_bytes(map, "frozen", tensor_count)
                                : nullptr;
    if (frozen)
        self->frozen = memcpy(fedmq_alloc(tensor_count, 1), frozen, tensor_count);
    bool is_valid = self->threshold >= 2 && self->max_weight <= FEDMQ_MAX_WEIGHT &&
                    is_magnitude(self->range) && is_magnitude(self->clip_norm) &&
                    (!frozen || self->clip_norm > 0);
    return fedmq_message_check(task.message, err) &&
           (is_valid || fedmq_reject(err, "a number in \"secure\" is out of range"));
}

bool fedmq_secure_options_equal(const fedmq_secure_options_t *self,
                                const fedmq_secure_options_t *other, size_t tensor_count)
{
    return self->threshold == other->threshold && self->has_values == other->has_values &&
           self->max_weight == other->max_weight && self->range == other->range &&
           self->clip_norm == other->clip_norm &&
           (self->frozen && other->frozen ? memcmp(self->frozen, other->frozen, tensor_count) == 0
                                          : self->frozen == other->frozen);
}

void fedmq_put_sum_parameters(fedmq_message_builder_t *builder, const fedmq_sum_parameters_t *self)
{
    size_t bound_count = fedmq_sum_parameters_count_bounds(self);
    fedmq_put_flag(builder, "sizing", self->is_sizing);
    fedmq_put_flag(builder, "aegis", self->is_aegis);
    fedmq_put_flag(builder, "double_width", self->is_double_width);
    fedmq_put_uint(builder, "site_count", self->site_count);
    fedmq_put_uint(builder, "cohort", self->cohort_id);
    if (bound_count > 0)
        fedmq_put_bytes(builder, "bounds", self->bounds, bound_count * sizeof *self->bounds);
    fedmq_put_texts(builder, "metrics", self->metrics, self->metric_count);
}

static bool read_bounds(fedmq_value_t fields, fedmq_sum_parameters_t *self)
{
    size_t count = fedmq_sum_parameters_count_bounds(self), bytes = count * sizeof *self->bounds;
    const uint8_t *bounds = count > 0 ? fedmq_get_required_bytes(fields, "bounds", bytes) : nullptr;
    if (!bounds)
        return count == 0;
    self->bounds = memcpy(fedmq_message_alloc(fields.message, 1, bytes), bounds, bytes);
    for (size_t i = 0; i < count; i++)
        if (!is_magnitude(self->bounds[i]))
            return false;
    return true;
}

bool fedmq_get_sum_parameters(fedmq_value_t fields, size_t tensor_count,
                              fedmq_sum_parameters_t *self, fedmq_error_t *err)
{
    *self = (fedmq_sum_parameters_t){.is_sizing = fedmq_get_flag(fields, "sizing"),
                                     .is_aegis = fedmq_get_flag(fields, "aegis"),
                                     .is_double_width = fedmq_get_flag(fields, "double_width"),
                                     .site_count = fedmq_get_uint(fields, "site_count"),
                                     .cohort_id = fedmq_get_uint(fields, "cohort"),
                                     .tensor_count = tensor_count};
    if (self->cohort_id == 0)
        return fedmq_reject(err,
                            "the broker has version 1 of secure aggregation; upgrade the broker");
    self->metrics = fedmq_get_texts(fields, "metrics", &self->metric_count);
    bool is_valid = read_bounds(fields, self) && self->site_count <= FEDMQ_MAX_SITES &&
                    self->metric_count <= FEDMQ_MAX_METRICS &&
                    (!self->is_aegis || fedmq_masks_have_aegis());
    return fedmq_message_check(fields.message, err) &&
           (is_valid ||
            fedmq_reject(
                err, "the sum's bounds, site_count, metrics or cipher are invalid or unsupported"));
}
