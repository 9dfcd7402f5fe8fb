/* Masks and tied tensors, which privacy's noise must preserve. Both are detected in the model that
 * is sent, which is public, so the detection reveals nothing about a site's update. */
#pragma once

#include "broker/rules/rules.h"
#include "common/tensor/params.h"

/* With privacy, sets rules->masks to the model's masks, which then count as buffers. */
void fedmq_rules_find_masks(fedmq_rules_t *rules, const fedmq_params_t *model);

/* True if all values of a float tensor are in [min, max]. */
bool fedmq_tensor_is_within(const fedmq_params_t *model, const fedmq_entry_t *entry, double min,
                            double max);

typedef struct {
    const fedmq_entry_t *source, *alias;
} fedmq_tie_t;

/* The entries belong to the model's layout. The owner frees `items`. */
typedef struct {
    fedmq_tie_t *items;
    size_t count;
    size_t group_count;    /* distinct sources */
    double max_difference; /* that noise alone can cause between a source and its alias */
} fedmq_ties_t;

/* The parameters with identical values: those that match privacy.tied or, if that is unset, those
 * that are not constant. */
fedmq_ties_t fedmq_ties_find(const fedmq_rules_t *rules, const fedmq_params_t *model);

/* Copies each source of the noisy model over its alias, unless they differ by more than
 * max_difference, which shows that the sites train them separately. */
void fedmq_ties_restore(const fedmq_ties_t *self, fedmq_params_t *noisy_model);
