/* Fashion-MNIST: grayscale images in ten classes, from Debian's dataset-fashion-mnist or from the
 * directory $FASHION_MNIST. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { PIXEL_COUNT = 28 * 28, CLASS_COUNT = 10, SITE_COUNT = 4 };

typedef struct {
    uint8_t pixels[PIXEL_COUNT];
    uint8_t label;
} example_t;

typedef struct {
    example_t *examples; /* the caller frees them */
    size_t count;
} dataset_t;

/* All three functions exit if the files are missing. */
dataset_t dataset_load_training(void);
dataset_t dataset_load_test(void);

/* The training examples of the site with site_index, below SITE_COUNT: most images of two or three
 * classes, and a few of the others. */
dataset_t dataset_load_shard(size_t site_index);
