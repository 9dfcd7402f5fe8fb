/* Runs a range of a benchmark's sites in one process. */
#include "cli/bench_sites.h"
#include "tunnel/client.h"

#include <err.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

static void print_round_timestamp(uint64_t round, double now_s, void *)
{
    printf("round %" PRIu64 " at %.6f\n", round, now_s);
}

int main(int argc, char **argv)
{
    if (argc < 5)
        errx(2, "usage: perf_sites JOB SITE_COUNT FIRST_INDEX KIT...");
    fedmq_tunnel_client_install();
    fedmq_bench_plan_t plan = {
        .options.job = argv[1],
        .job_sites = strtoull(argv[2], nullptr, 10),
        .first_index = strtoull(argv[3], nullptr, 10),
        .kits = argv + 4,
        .kit_count = (size_t)argc - 4,
        .on_round = print_round_timestamp,
    };
    fedmq_error_t error;
    fedmq_bench_sites_t *sites = fedmq_bench_sites_new(&plan, &error);
    if (!sites)
        errx(EXIT_FAILURE, "%s", error.text);
    warnx("connected");
    if (!fedmq_bench_sites_run(sites, &error))
        errx(EXIT_FAILURE, "%s", error.text);
    fedmq_bench_sites_destroy(&sites);
    return EXIT_SUCCESS;
}
