/* Prints, for each type, a digest of the named kernel set's results on the samples. Builds for
 * different CPUs must print the same digests. Needs only libc. */
#include "common/alloc.h"
#include "tests/mean/samples.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* FNV-1a */
static void hash_bytes(uint64_t *digest, const void *data, size_t bytes)
{
    for (size_t i = 0; i < bytes; i++)
        *digest = (*digest ^ ((const uint8_t *)data)[i]) * 0x100000001B3;
}

static bool hash_sample(uint64_t *digest, sample_t *sample, const fedmq_kernel_set_t *kernels,
                        fedmq_error_t *err)
{
    size_t bytes = sample->layout.bytes;
    uint8_t *single_fold = sample_fold(sample, kernels, err);
    uint8_t *partitioned = sample_fold_partitioned(sample, kernels, err);
    uint8_t *trimmed =
        sample_fold_trimmed(sample, kernels, (double)sample_pick(sample, 5) / 8, err);
    bool ok = single_fold && partitioned && trimmed;
    if (ok) {
        hash_bytes(digest, single_fold, bytes);
        hash_bytes(digest, partitioned, bytes);
        hash_bytes(digest, trimmed, bytes);
        memset(single_fold + sample_pick(sample, sample->count) * (bytes / sample->count), 0xFF,
               bytes / sample->count);
        if (!fedmq_values_check_with_kernels(kernels, &sample->layout, 0, bytes, single_fold,
                                             nullptr, false, err))
            hash_bytes(digest, err->text, strlen(err->text));
    }
    free(single_fold);
    free(partitioned);
    free(trimmed);
    return ok;
}

static bool print_digest(const fedmq_kernel_set_t *kernels, fedmq_dtype_t dtype, fedmq_error_t *err)
{
    uint64_t digest = 0xCBF29CE484222325;
    for (uint64_t seed = 0; seed < SAMPLE_SEEDS; seed++) {
        sample_t *sample = sample_new(dtype, seed);
        bool ok = hash_sample(&digest, sample, kernels, err);
        sample_destroy(sample);
        if (!ok)
            return fedmq_wrap(err, "seed %" PRIu64, seed);
        if (dtype <= FEDMQ_BF16) {
            sample_codes_t codes;
            sample_quantize(dtype, seed, kernels, &codes);
            hash_bytes(&digest, &codes, sizeof codes);
        }
    }
    printf("%s %016" PRIx64 "\n", fedmq_dtype_name(dtype), digest);
    return true;
}

static bool print_digests(const char *name, fedmq_error_t *err)
{
    const fedmq_kernel_set_t *kernels;
    for (size_t i = 0; (kernels = fedmq_get_kernel_set(i)) && strcmp(kernels->name, name) != 0;)
        i++;
    bool ok = kernels || fedmq_fail(err, FEDMQ_INVALID, "this CPU has no kernel set \"%s\"", name);
    for (fedmq_dtype_t dtype = 0; ok && dtype <= FEDMQ_BOOL; dtype++)
        ok = print_digest(kernels, dtype, err);
    return ok;
}

int main(int argc, char **argv)
{
    fedmq_error_t err;
    if (print_digests(argc == 2 ? argv[1] : "", &err))
        return 0;
    fprintf(stderr, "%s\n", err.text);
    return 1;
}
