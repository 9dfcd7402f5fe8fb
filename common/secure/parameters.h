/* The parameters of a secure task. docs/secure-aggregation.md explains the protocol, and
 * docs/protocol.md lists its messages. */
#pragma once

#include "common/secure/shares.h"
#include "common/wire/tensors.h"

/* The steps of one sum. The values are part of the wire protocol. */
typedef enum {
    FEDMQ_STEP_NONE,
    FEDMQ_STEP_KEYS,
    FEDMQ_STEP_SHARES,
    FEDMQ_STEP_MASK,
    FEDMQ_STEP_CONFIRM, /* only if a site requires secure aggregation */
    FEDMQ_STEP_UNMASK,
} fedmq_secure_step_t;

enum {
    FEDMQ_SECURE_VERSION = 2,
    FEDMQ_SIGNATURE_BYTES = 64,
    FEDMQ_ENCRYPTED_SHARES_BYTES = 2 * sizeof(fedmq_share_t) + 16, /* one per secret, and a tag */
};

/* A site's public keys for one sum. */
typedef struct {
    uint8_t for_shares[FEDMQ_SEED_BYTES], for_masks[FEDMQ_SEED_BYTES];
} fedmq_round_keys_t;

/* The totals of a sum. Each site counts itself, which shows whether the masks have cancelled. */
enum {
    FEDMQ_TOTAL_SITES,
    FEDMQ_TOTAL_WEIGHT,
    FEDMQ_TOTAL_METRICS,    /* the first metric times the weight */
    FEDMQ_TOTAL_BOUNDS = 1, /* in a sizing sum, the first tensor's bound */
};

/* A task's secure aggregation options. */
typedef struct {
    uint64_t threshold; /* 0 if the task is not secure */
    bool has_values;    /* otherwise only weights and metrics are summed */
    double max_weight;
    double range;     /* the largest allowed difference; 0 for no limit */
    double clip_norm; /* above 0 with privacy */
    uint8_t *frozen;  /* for each tensor, whether it must stay unchanged; or nullptr */
} fedmq_secure_options_t;

void fedmq_put_secure_options(fedmq_message_builder_t *task, const fedmq_secure_options_t *self,
                              size_t tensor_count);

/* The caller frees `frozen`, even if this fails. */
bool fedmq_get_secure_options(fedmq_value_t task, size_t tensor_count, fedmq_secure_options_t *self,
                              fedmq_error_t *err);
bool fedmq_secure_options_equal(const fedmq_secure_options_t *self,
                                const fedmq_secure_options_t *other, size_t tensor_count);

/* With privacy the rounding must not depend on the data, so clip_norm bounds every tensor. */
static inline bool fedmq_secure_options_needs_sizing(const fedmq_secure_options_t *self)
{
    return self->has_values && self->clip_norm == 0;
}

/* The parameters of one sum. A sizing sum has only totals, and yields the next sum's bounds. */
typedef struct {
    bool is_sizing, is_aegis;
    bool is_double_width; /* every tensor has two words for each value */
    uint64_t site_count;  /* the maximum number of sites in the sum */
    uint64_t cohort_id;   /* the same in every repetition of a round's sum */
    double *bounds;       /* for each tensor, on the sum of the largest weighted differences */
    size_t tensor_count;  /* 0 if only weights and metrics are summed */
    const char **metrics;
    size_t metric_count;
} fedmq_sum_parameters_t;

void fedmq_put_sum_parameters(fedmq_message_builder_t *builder, const fedmq_sum_parameters_t *self);

/* The pointers in `self` live as long as the message. */
bool fedmq_get_sum_parameters(fedmq_value_t fields, size_t tensor_count,
                              fedmq_sum_parameters_t *self, fedmq_error_t *err);

static inline size_t fedmq_sum_parameters_count_bounds(const fedmq_sum_parameters_t *self)
{
    return self->is_sizing ? 0 : self->tensor_count;
}

static inline size_t fedmq_sum_parameters_count_totals(const fedmq_sum_parameters_t *self)
{
    return self->is_sizing ? FEDMQ_TOTAL_BOUNDS + self->tensor_count
                           : FEDMQ_TOTAL_METRICS + self->metric_count;
}
