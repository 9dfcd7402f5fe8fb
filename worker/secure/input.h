/* A site's update as an input to a secure sum: validated, measured, and encoded on demand. */
#pragma once

#include "common/secure/fixed32.h"
#include "common/secure/parameters.h"

#include <sodium.h>
#include <string.h>

/* A hash of a sequence of parts: each is hashed by BLAKE2b with the digest so far as the key.
 * Zero-initialize. */
typedef struct {
    uint8_t bytes[crypto_generichash_BYTES];
} fedmq_digest_t;

static inline fedmq_digest_t fedmq_digest_add(fedmq_digest_t before, const void *part, size_t bytes)
{
    fedmq_digest_t after;
    crypto_generichash(after.bytes, sizeof after, part, bytes, before.bytes, sizeof before);
    return after;
}

static inline fedmq_digest_t fedmq_digest_add_text(fedmq_digest_t before, const char *text)
{
    return fedmq_digest_add(before, text, strlen(text));
}

/* All pointers but `peaks` are borrowed. */
typedef struct {
    const fedmq_secure_options_t *secure_options;
    fedmq_digest_t task;
    fedmq_digest_t model;                /* of the values received, if the site has a policy */
    const fedmq_params_t *base, *values; /* nullptr if only metrics are summed */
    bool is_diff;
    double weight;
    const fedmq_metric_t *metrics;
    size_t metric_count;
    /* Set by fedmq_input_measure */
    double factor; /* multiplies each delta: the weight, or the clipping factor */
    double *peaks; /* the largest delta of each tensor, times `factor` */
} fedmq_input_t;

void fedmq_input_clear(fedmq_input_t *self);

/* Rejects what the broker would reject in plain text, and values that are out of range. *cause is
 * then a message that is safe to send to the broker, and `err` has the details. */
bool fedmq_input_measure(fedmq_input_t *self, const char **cause, fedmq_error_t *err);

/* False for a metric that is not finite, or that differential privacy withholds. */
bool fedmq_input_has_metric(const fedmq_input_t *self, const fedmq_metric_t *metric);

/* Fails unless the input is within `parameters`. */
bool fedmq_input_compute_totals(const fedmq_input_t *self, const fedmq_sum_parameters_t *parameters,
                                fedmq_fixed512_t *totals, fedmq_error_t *err);

/* Requires that the input is within the bounds of `encoding`. */
void fedmq_input_encode(const fedmq_input_t *self, const fedmq_word_layout_t *encoding,
                        size_t first, uint32_t *words, size_t count);
