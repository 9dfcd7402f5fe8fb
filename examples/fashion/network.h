/* A classifier with one hidden layer, whose weights are the tensors of a fedmq model. */
#pragma once

#include "dataset.h"

#include <fedmq.h>

/* Returns random weights from a fixed seed. */
fedmq_params_t *network_new(fedmq_error_t *err);

/* Runs one epoch of stochastic gradient descent on params, in place, and returns the mean loss.
 * This and network_compute_accuracy exit if params lacks the network's layers. */
double network_train(fedmq_params_t *params, const dataset_t *data, double learning_rate);

/* Returns the fraction of data that is classified correctly. */
double network_compute_accuracy(const fedmq_params_t *params, const dataset_t *data);
