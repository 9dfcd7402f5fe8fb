/* The "hello" fields that identify the client's process, so that the broker can report the cause
 * when two clients use one kit. */
#include "worker/connection/client_connection.h"

#include "common/alloc.h"

#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

static uint64_t process_seed;

static void init_process_seed(void)
{
    arc4random_buf(&process_seed, sizeof process_seed);
}

/* The seed separates equal PIDs on different hosts; the PID separates a fork from its parent. */
static uint64_t get_process_id(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, init_process_seed);
    return (process_seed ^ (uint64_t)getpid()) | UINT64_C(1) << 63;
}

/* The variables are those of torchrun, Slurm, Open MPI and MPICH. */
static bool is_distributed(void)
{
    static const char *const names[] = {"WORLD_SIZE", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE",
                                        "PMI_SIZE"};
    for (size_t i = 0; i < FEDMQ_COUNT(names); i++) {
        const char *rank_count = getenv(names[i]);
        if (rank_count && strtol(rank_count, nullptr, 10) > 1)
            return true;
    }
    return false;
}

void fedmq_put_process_info(fedmq_message_builder_t *hello)
{
    fedmq_put_uint(hello, "process", get_process_id());
    fedmq_put_flag(hello, "distributed", is_distributed());
}
