#include "network.h"

#include <err.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { HIDDEN_SIZE = 64 };

/* A layer has a row of weights for each input, and a last row of biases. */
static const fedmq_tensor_t layers[] = {
    {"hidden", FEDMQ_F32, 2, (const uint64_t[]){PIXEL_COUNT + 1, HIDDEN_SIZE}, NULL},
    {"output", FEDMQ_F32, 2, (const uint64_t[]){HIDDEN_SIZE + 1, CLASS_COUNT}, NULL},
};

typedef struct {
    float *hidden;
    float *output;
} weights_t;

typedef struct {
    float input[PIXEL_COUNT + 1];
    float hidden[HIDDEN_SIZE + 1];
    float probability[CLASS_COUNT];
} activations_t;

static float *find_layer(const fedmq_params_t *params, const fedmq_tensor_t *layer)
{
    fedmq_tensor_t found;
    if (!fedmq_params_find(params, layer->name, &found) || found.dtype != layer->dtype ||
        fedmq_tensor_values(&found) != fedmq_tensor_values(layer))
        errx(EXIT_FAILURE, "the job's model has no F32 tensor \"%s\" of %zu values", layer->name,
             fedmq_tensor_values(layer));
    return found.data;
}

static weights_t get_weights(const fedmq_params_t *params)
{
    return (weights_t){find_layer(params, &layers[0]), find_layer(params, &layers[1])};
}

fedmq_params_t *network_new(fedmq_error_t *err)
{
    fedmq_params_t *params = fedmq_params_new(layers, 2, err);
    unsigned short seed[3] = {1, 2, 3};
    for (const fedmq_tensor_t *layer = layers; params && layer < layers + 2; layer++) {
        float *weights = find_layer(params, layer);
        double bound = sqrt(6.0 / (double)(layer->shape[0] + layer->shape[1]));
        for (size_t i = 0; i < fedmq_tensor_values(layer); i++)
            weights[i] = (float)((2 * erand48(seed) - 1) * bound);
    }
    return params;
}

static inline void add_scaled(float *restrict sum, const float *restrict values, size_t count,
                              float scale)
{
    for (size_t i = 0; i < count; i++)
        sum[i] += scale * values[i];
}

/* Returns the most probable class. Skips inputs of 0, which are half of all pixels. */
static size_t run_forward_pass(weights_t weights, const example_t *example,
                               activations_t *activations)
{
    *activations = (activations_t){.input[PIXEL_COUNT] = 1, .hidden[HIDDEN_SIZE] = 1};
    for (size_t i = 0; i < PIXEL_COUNT; i++)
        activations->input[i] = (float)example->pixels[i] / UINT8_MAX;
    for (size_t i = 0; i <= PIXEL_COUNT; i++)
        if (activations->input[i] > 0)
            add_scaled(activations->hidden, weights.hidden + i * HIDDEN_SIZE, HIDDEN_SIZE,
                       activations->input[i]);

    float score[CLASS_COUNT] = {0};
    for (size_t i = 0; i <= HIDDEN_SIZE; i++) {
        activations->hidden[i] = activations->hidden[i] > 0 ? activations->hidden[i] : 0;
        add_scaled(score, weights.output + i * CLASS_COUNT, CLASS_COUNT, activations->hidden[i]);
    }

    size_t best_class = 0;
    for (size_t i = 0; i < CLASS_COUNT; i++)
        best_class = score[i] > score[best_class] ? i : best_class;
    float total = 0;
    for (size_t i = 0; i < CLASS_COUNT; i++)
        total += expf(score[i] - score[best_class]);
    for (size_t i = 0; i < CLASS_COUNT; i++)
        activations->probability[i] = expf(score[i] - score[best_class]) / total;
    return best_class;
}

/* One gradient descent step on the cross-entropy loss. */
static void run_backward_pass(weights_t weights, uint8_t label, const activations_t *activations,
                              float learning_rate)
{
    float output_gradient[CLASS_COUNT];
    memcpy(output_gradient, activations->probability, sizeof output_gradient);
    output_gradient[label] -= 1;

    float hidden_gradient[HIDDEN_SIZE] = {0};
    for (size_t i = 0; i < HIDDEN_SIZE; i++)
        for (size_t j = 0; activations->hidden[i] > 0 && j < CLASS_COUNT; j++)
            hidden_gradient[i] += weights.output[i * CLASS_COUNT + j] * output_gradient[j];

    for (size_t i = 0; i <= HIDDEN_SIZE; i++)
        add_scaled(weights.output + i * CLASS_COUNT, output_gradient, CLASS_COUNT,
                   -learning_rate * activations->hidden[i]);
    for (size_t i = 0; i <= PIXEL_COUNT; i++)
        if (activations->input[i] > 0)
            add_scaled(weights.hidden + i * HIDDEN_SIZE, hidden_gradient, HIDDEN_SIZE,
                       -learning_rate * activations->input[i]);
}

double network_train(fedmq_params_t *params, const dataset_t *data, double learning_rate)
{
    weights_t weights = get_weights(params);
    double loss = 0;
    for (size_t i = 0; i < data->count; i++) {
        const example_t *example = &data->examples[i];
        activations_t activations;
        run_forward_pass(weights, example, &activations);
        loss -= logf(activations.probability[example->label] + 1e-9F);
        run_backward_pass(weights, example->label, &activations, (float)learning_rate);
    }
    return loss / (double)data->count;
}

double network_compute_accuracy(const fedmq_params_t *params, const dataset_t *data)
{
    weights_t weights = get_weights(params);
    size_t correct_count = 0;
    for (size_t i = 0; i < data->count; i++) {
        activations_t activations;
        correct_count +=
            run_forward_pass(weights, &data->examples[i], &activations) == data->examples[i].label;
    }
    return (double)correct_count / (double)data->count;
}
