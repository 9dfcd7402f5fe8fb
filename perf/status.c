/* Requests a broker's status every POLL_INTERVAL_US until it is killed, and prints each request's
 * start time and latency. */
#include "fedmq.h"

#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum { POLL_INTERVAL_US = 10000 };

static double get_time_s(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

int main(int argc, char **argv)
{
    if (argc != 2)
        errx(2, "usage: perf_status KIT");
    setlinebuf(stdout);
    fedmq_error_t error;
    fedmq_admin_t *admin = fedmq_admin_new(&(fedmq_options_t){.kit = argv[1]}, &error);
    while (admin) {
        double start_s = get_time_s();
        char *status = fedmq_admin_status(admin, nullptr, &error);
        if (!status)
            break;
        printf("request at %.6f took %.6f\n", start_s, get_time_s() - start_s);
        free(status);
        usleep(POLL_INTERVAL_US);
    }
    errx(EXIT_FAILURE, "%s", error.text);
}
