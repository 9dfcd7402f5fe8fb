/* Limits the number of sites that work on a broadcast at once. While sites respond immediately, a
 * higher limit gains nothing: their updates only queue in memory and leave the cache. While they
 * are slow, the limit rises by one step for each tick, about as fast as the broker can send. */
#include "broker/core/internal.h"

constexpr size_t FLIGHT_BYTES_PER_THREAD = 8 << 20;
constexpr size_t SMALL_ROUND_BYTES = 256 << 20;
constexpr size_t MIN_SITES_PER_THREAD = 8;
constexpr size_t MAX_SITES_PER_THREAD = 48;
constexpr size_t SLOW_DIVISOR = 4; /* sites are slow if under 1/4 of a step respond in a tick */

static size_t get_model_bytes(const fedmq_broker_task_t *task)
{
    return task->info.spec.input.model.params->layout->bytes;
}

void fedmq_limiter_init(fedmq_broker_task_t *task)
{
    size_t site_count = FLIGHT_BYTES_PER_THREAD / FEDMQ_MAX(get_model_bytes(task), 1);
    site_count = FEDMQ_MIN(FEDMQ_MAX(site_count, MIN_SITES_PER_THREAD), MAX_SITES_PER_THREAD);
    TAILQ_INIT(&task->limiter.queue);
    task->limiter.width = task->limiter.step = site_count * task->info.host->thread_count;
}

/* The limit may reach all targets, and then only a small round can afford wide windows. */
static size_t count_downloads(const fedmq_broker_task_t *task)
{
    const fedmq_task_options_t *options = &task->info.spec.options;
    if (options->pattern != FEDMQ_BROADCAST)
        return 1;
    bool is_small_round = options->target_count * get_model_bytes(task) <= SMALL_ROUND_BYTES;
    return is_small_round ? FEDMQ_MIN(options->target_count, task->limiter.step)
                          : options->target_count;
}

bool fedmq_limiter_dequeue(fedmq_job_site_t *site)
{
    if (!site->queued_task)
        return false;
    TAILQ_REMOVE(&site->queued_task->limiter.queue, site, queue_link);
    site->queued_task = nullptr;
    return true;
}

void fedmq_limiter_assign(fedmq_broker_task_t *task, fedmq_job_site_t *site, uint64_t assignment)
{
    if (site->queued_task == task)
        return;
    fedmq_limiter_dequeue(site);
    if (task->info.spec.options.pattern != FEDMQ_BROADCAST || site->info.assignment == assignment) {
        fedmq_task_send(task, site, assignment, count_downloads(task));
        return;
    }
    site->queued_task = task;
    task->limiter.assignment = assignment;
    TAILQ_INSERT_TAIL(&task->limiter.queue, site, queue_link);
    fedmq_limiter_advance(task);
}

void fedmq_limiter_advance(fedmq_broker_task_t *task)
{
    auto limiter = &task->limiter;
    while (!TAILQ_EMPTY(&limiter->queue) &&
           limiter->sent_count < task->info.response_count + limiter->width) {
        fedmq_job_site_t *site = TAILQ_FIRST(&limiter->queue);
        fedmq_limiter_dequeue(site);
        limiter->sent_count++;
        fedmq_task_send(task, site, limiter->assignment, count_downloads(task));
    }
}

void fedmq_limiter_tick(fedmq_broker_task_t *task)
{
    auto limiter = &task->limiter;
    if (TAILQ_EMPTY(&limiter->queue))
        return;
    size_t response_count = task->info.response_count;
    if ((response_count - limiter->previous_response_count) * SLOW_DIVISOR < limiter->step)
        limiter->width += limiter->step;
    limiter->previous_response_count = response_count;
    fedmq_limiter_advance(task);
}
