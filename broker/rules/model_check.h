/* Rejects rules that would corrupt a given model. */
#pragma once

#include "broker/rules/rules.h"
#include "common/tensor/params.h"

/* True if the float tensors are named by index, as in "3" or "dense#3", and `buffers` is unset.
 * The rules then cannot distinguish running statistics from parameters. */
bool fedmq_rules_lack_buffer_names(const fedmq_rules_t *rules, const fedmq_layout_t *layout);

/* The name of a rule that can move a parameter outside the range of the sites' values, or nullptr.
 * `adds_deltas`: parameters move by deltas from other models, as in FedBuff. */
const char *fedmq_rules_find_extrapolating(const fedmq_rules_t *rules, bool adds_deltas);

/* FEDMQ_INVALID, naming the tensors and the remedy, unless the rules can train `model`. Call
 * fedmq_rules_find_masks first. */
bool fedmq_rules_check_model(const fedmq_rules_t *rules, const fedmq_snapshot_t *model,
                             bool adds_deltas, fedmq_error_t *err);
