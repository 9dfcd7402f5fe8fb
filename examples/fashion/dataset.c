#include "dataset.h"

#include <err.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <zlib.h>

enum {
    TRAINING_EXAMPLE_COUNT = 60000,
    TEST_EXAMPLE_COUNT = 10000,
    IMAGES_HEADER_BYTES = 16,
    LABELS_HEADER_BYTES = 8,
    IID_INTERVAL = 4, /* one example in this many is assigned regardless of its label */
};

static gzFile open_idx_file(const char *split, const char *kind, long header_bytes)
{
    const char *directory = getenv("FASHION_MNIST");
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s-%s-ubyte.gz",
             directory ? directory : "/usr/share/datasets/fashion-mnist", split, kind);
    gzFile file = gzopen(path, "rb");
    if (!file || gzseek(file, header_bytes, SEEK_SET) < 0)
        err(EXIT_FAILURE, "install dataset-fashion-mnist, or set FASHION_MNIST: %s", path);
    return file;
}

static dataset_t load_split(const char *split, size_t count)
{
    gzFile images = open_idx_file(split, "images-idx3", IMAGES_HEADER_BYTES);
    gzFile labels = open_idx_file(split, "labels-idx1", LABELS_HEADER_BYTES);
    dataset_t dataset = {calloc(count, sizeof(example_t)), count};
    if (!dataset.examples)
        err(EXIT_FAILURE, "cannot allocate %zu examples", count);
    for (example_t *example = dataset.examples; example < dataset.examples + count; example++)
        if (gzread(images, example->pixels, PIXEL_COUNT) != PIXEL_COUNT ||
            gzread(labels, &example->label, 1) != 1 || example->label >= CLASS_COUNT)
            errx(EXIT_FAILURE, "the %s files of Fashion-MNIST are corrupt", split);
    gzclose(images);
    gzclose(labels);
    return dataset;
}

static size_t get_site_index(size_t index, uint8_t label)
{
    return (index % IID_INTERVAL == 0 ? index / IID_INTERVAL : label) % SITE_COUNT;
}

dataset_t dataset_load_training(void)
{
    return load_split("train", TRAINING_EXAMPLE_COUNT);
}

dataset_t dataset_load_shard(size_t site_index)
{
    dataset_t dataset = dataset_load_training();
    dataset_t shard = {dataset.examples, 0};
    for (size_t i = 0; i < dataset.count; i++)
        if (get_site_index(i, dataset.examples[i].label) == site_index)
            shard.examples[shard.count++] = dataset.examples[i];
    return shard;
}

dataset_t dataset_load_test(void)
{
    return load_split("t10k", TEST_EXAMPLE_COUNT);
}
