/* The arguments of `fedmq aggregate`. */
#include "cli/aggregate_files.h"
#include "cli/command.h"
#include "common/alloc.h"
#include "common/limits.h"
#include "common/reduce/trimmed.h"

#include <fnmatch.h>
#include <stdio.h>
#include <string.h>

static bool parse_weights(const char *list, double *weights, size_t count, fedmq_error_t *err)
{
    size_t weight_count = 0;
    double total = 0;
    for (const char *item = list; item; weight_count++) {
        char *end;
        double weight = strtod(item, &end);
        const char *next = end + strspn(end, " ");
        if (end == item || (*next != ',' && *next != '\0'))
            return fedmq_reject(err, "\"%.*s\" is not a number", (int)strcspn(item, ","), item);
        if (!fedmq_weight_check(weight, FEDMQ_MAX_WEIGHT, err))
            return false;
        if (weight_count < count)
            weights[weight_count] = weight;
        total += weight;
        item = *next ? next + 1 : nullptr;
    }
    if (weight_count != count)
        return fedmq_reject(err, "give one weight for each file: %zu, not %zu", count,
                            weight_count);
    return total > 0 || fedmq_reject(err, "the weights sum to zero");
}

/* *fraction is the fraction of the values to drop at each end: 0 for the mean. */
static bool parse_method(const fedmq_arguments_t *arguments, double *fraction, fedmq_error_t *err)
{
    const char *method = fedmq_get_option(arguments, "method");
    const char *text = fedmq_get_option(arguments, "fraction");
    bool is_mean = !method || strcmp(method, "mean") == 0;
    bool is_trimmed = !is_mean && strcmp(method, "trimmed_mean") == 0;
    if (!is_mean && !is_trimmed && strcmp(method, "median") != 0)
        return fedmq_fail(err, FEDMQ_USAGE,
                          "--method must be mean, median or trimmed_mean, not \"%s\"", method);
    if (!is_mean && fedmq_get_option(arguments, "weights"))
        return fedmq_fail(err, FEDMQ_USAGE, "--method %s counts every file equally; omit --weights",
                          method);
    *fraction = is_mean ? 0 : is_trimmed ? FEDMQ_DEFAULT_TRIM_FRACTION : FEDMQ_MEDIAN_FRACTION;
    if (!text)
        return true;
    if (!is_trimmed)
        return fedmq_fail(err, FEDMQ_USAGE, "--fraction needs --method trimmed_mean");
    char *end;
    *fraction = strtod(text, &end);
    return (end > text && *end == '\0' && *fraction >= 0 && *fraction < FEDMQ_MEDIAN_FRACTION) ||
           fedmq_fail(err, FEDMQ_USAGE,
                      "--fraction must be a number from 0 to below 0.5, not \"%s\"", text);
}

static void print_summary(size_t count, double fraction, const char *output)
{
    const char *name = fraction == 0                      ? "mean"
                       : fraction < FEDMQ_MEDIAN_FRACTION ? "trimmed mean"
                                                          : "median";
    printf("Wrote the %s of %zu model%s", name, count, count == 1 ? "" : "s");
    if (fraction != 0 && fraction < FEDMQ_MEDIAN_FRACTION)
        printf(", with %zu dropped at each end,", fedmq_get_trim_count(fraction, count));
    printf(" to %s\n", output);
}

static bool run_command(const fedmq_arguments_t *arguments, fedmq_error_t *err)
{
    double fraction = 0;
    if (!parse_method(arguments, &fraction, err))
        return false;
    const char *output = fedmq_get_option(arguments, "output");
    if (*output == '\0' || fnmatch("*.json", output, FNM_CASEFOLD) == 0)
        return fedmq_fail(err, FEDMQ_USAGE, "--output must name one safetensors file, not \"%s\"",
                          output);

    size_t count = arguments->operand_count;
    FEDMQ_AUTO_FREE double *weights = fedmq_alloc(count, sizeof *weights);
    for (size_t i = 0; i < count; i++)
        weights[i] = 1;
    const char *list = fedmq_get_option(arguments, "weights");
    if (list && !parse_weights(list, weights, count, err))
        return fedmq_fail_option(err, "weights");
    if (!fedmq_aggregate_files(arguments->operands, weights, count, fraction, output, err))
        return false;
    print_summary(count, fraction, output);
    return true;
}

const fedmq_command_t fedmq_aggregate_command = {
    .name = "aggregate",
    .usage = "-o OUT FILE... [--weights 1,3,...] [--method mean|median|trimmed_mean]",
    .summary = "Average model files, without a broker",
    .details =
        "Each FILE is a safetensors file, a shard index, or a directory that contains either.\n"
        "All must have the same tensors. OUT gets the metadata of the first FILE, and may be an\n"
        "input: OUT is replaced only once the complete result is on disk.\n"
        "The median and the trimmed mean are computed per value, without weights.\n",
    .example = "fedmq aggregate -o mean.safetensors a.safetensors b.safetensors --weights 1,3",
    .options = {{"output", "OUT", "the safetensors file to write", 'o', .is_required = true},
                {"weights", "LIST", .help = "a weight for each FILE (default: equal weights)"},
                {"method", "NAME", .help = "mean (the default), median or trimmed_mean"},
                {"fraction", "F",
                 .help = "what trimmed_mean drops at each end (default: 0.2, at least one)"}},
    .operand_count = {.min = 1, .max = SIZE_MAX},
    .run = run_command,
};
