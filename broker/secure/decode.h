/* Decodes the unmasked sum of the sites' words into the next model. */
#pragma once

#include "broker/rules/step.h"
#include "common/secure/fixed32.h"

typedef struct {
    const fedmq_step_t *step;
    const fedmq_word_layout_t *word_layout;
    const int32_t *words;
    double divisor; /* of the sum of the weighted differences */
    size_t site_count;
} fedmq_sum_decoder_t;

/* True if some tensor's sum is too far below its bound to be precise, as when the site that set
 * the bound has dropped out. Reads each tensor only up to its first large word. */
bool fedmq_has_imprecise_tensor(const fedmq_sum_decoder_t *self);

/* Writes the next model's bytes from `begin` to `end` into `model`, which points at its start.
 * Threads may work on ranges that do not overlap. */
bool fedmq_decode_sum(const fedmq_sum_decoder_t *self, size_t begin, size_t end, uint8_t *model,
                      fedmq_error_t *err);
