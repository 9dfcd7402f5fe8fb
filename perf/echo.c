/* A site that returns each model unchanged. Usage: FEDMQ_KIT=KIT perf_echo [JOB] */
#include "tunnel/client.h"

#include <err.h>
#include <fedmq.h>
#include <stdlib.h>

int main(int argc, char **argv)
{
    fedmq_tunnel_client_install();
    fedmq_error_t error;
    fedmq_worker_t *worker =
        fedmq_worker_new(&(fedmq_options_t){.job = argc > 1 ? argv[1] : nullptr}, &error);
    for (fedmq_task_t *task; worker && (task = fedmq_worker_next(worker, &error));)
        if (!fedmq_task_reply(task, &(fedmq_reply_t){task->params, .weight = 1}, &error))
            break;
    fedmq_worker_destroy(&worker);
    if (error.code != FEDMQ_OK)
        errx(EXIT_FAILURE, "%s", error.text);
    return EXIT_SUCCESS;
}
