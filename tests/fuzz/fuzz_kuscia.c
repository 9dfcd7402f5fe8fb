/* The input as a Kuscia task config. */
#include "cli/kuscia/plan.h"
#include "tests/fuzz/memory_file.h"

#include <string.h>

/* Every party must choose the same broker. */
static void check_parties_agree(fedmq_kuscia_task_t *task, const fedmq_kuscia_party_t *broker)
{
    enum { MAX_CHECKED_PARTIES = 4 };
    for (size_t i = 0; i < task->party_count && i < MAX_CHECKED_PARTIES; i++) {
        task->own = &task->parties[i];
        fedmq_kuscia_plan_t plan;
        fedmq_kuscia_plan_init(&plan, task, i % 2, &(fedmq_error_t){});
        assert(plan.broker == broker);
        fedmq_job_file_close(&plan.job);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    fedmq_kuscia_task_t task;
    fedmq_kuscia_plan_t plan = {};
    fedmq_error_t err;
    if (fedmq_kuscia_task_load(&task, write_memory_file(data, bytes), &err)) {
        assert(task.own && task.port && !strchr(task.id, '/'));
        if (fedmq_kuscia_plan_init(&plan, &task, true, &err))
            check_parties_agree(&task, plan.broker);
    }
    fedmq_job_file_close(&plan.job);
    fedmq_kuscia_task_close(&task);
    return 0;
}
