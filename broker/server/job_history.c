/* Writes a job's history, with a log line for each task, and sends it to its subscribers. */
#include "broker/reducers/privacy.h"
#include "broker/server/internal.h"
#include "common/clock.h"

#include <math.h>

enum { PAGE_BYTES = 1 << 20, MAX_REPLY_BYTES = 8 << 20, MAX_LOGGED_METRICS = 6 };

static bool open_history(fedmq_hosted_job_t *job, fedmq_error_t *err)
{
    if (!job->history)
        job->history = fedmq_history_open(job->broker->host.store, job->info->record.name, err);
    return job->history != nullptr;
}

/* An ended job holds no descriptor between requests. */
static void close_history_if_ended(fedmq_hosted_job_t *job)
{
    if (job->info->lifecycle >= FEDMQ_JOB_ENDED)
        fedmq_history_close(&job->history);
}

bool fedmq_job_history_rewind(fedmq_broker_task_t *task, fedmq_error_t *err)
{
    const fedmq_task_spec_t *spec = &fedmq_task_get_info(task)->spec;
    fedmq_hosted_job_t *job = fedmq_get_hosted_job(fedmq_task_get_info(task)->job);
    /* A round is evaluated after its checkpoint, so an earlier run may have left a line for this
     * task. A task that makes a model never repeats a round that the checkpoint includes. */
    bool makes_model = spec->is_aggregated || spec->options.pattern == FEDMQ_RELAY;
    bool may_repeat = spec->round == job->info->round && (spec->is_metrics_only || !makes_model);
    return job->info->has_opened_task ||
           (open_history(job, err) && fedmq_history_rewind(job->history, job->info->round, err) &&
            (!may_repeat || fedmq_history_rewind_task(job->history, spec->round, spec->name,
                                                      spec->input.name, err)));
}

static json_t *describe_metrics(const fedmq_metric_t *metrics, size_t count)
{
    json_t *object = json_object();
    for (size_t i = 0; i < count; i++)
        json_object_set_new(object, metrics[i].name,
                            isfinite(metrics[i].value) ? json_real(metrics[i].value) : json_null());
    return object;
}

static json_t *describe_task(const fedmq_task_info_t *task, double seconds)
{
    json_t *excluded = json_array(), *sites = task->hides_responses ? nullptr : json_object();
    for (size_t i = 0; i < task->response_count; i++) {
        const fedmq_response_t *response = &task->responses[i];
        const char *site = fedmq_job_site_get_info(response->site)->name;
        const char *cause = fedmq_response_get_exclusion_cause(response);
        if (cause)
            json_array_append_new(excluded, json_pack("{ssss}", "site", site, "cause", cause));
        else if (sites)
            json_object_set_new(
                sites, site,
                json_pack("{sfso}", "weight", response->weight, "metrics",
                          describe_metrics(response->metrics, response->metric_count)));
    }
    const fedmq_task_result_t *result = &task->result;
    json_t *line =
        json_pack("{sI ss ss sf sI so so so* so* ss*}", "round", (json_int_t)task->spec.round,
                  "task", task->spec.name, "status", fedmq_status_name(result->status), "seconds",
                  seconds, "accepted", (json_int_t)task->accepted_count, "metrics",
                  describe_metrics(result->metrics, result->metric_count), "left_out", excluded,
                  "sites", sites, "privacy", fedmq_privacy_describe_spend(task->job), "model",
                  task->spec.input.name[0] ? task->spec.input.name : nullptr);
    uint64_t job_round = fedmq_job_get_info(task->job)->round;
    if (job_round > task->result_round)
        json_object_set_new(line, "ended_in_round", json_integer((json_int_t)job_round));
    return line;
}

static void log_task(const char *job_name, const fedmq_task_info_t *task, double seconds)
{
    const fedmq_task_result_t *result = &task->result;
    char metrics[MAX_LOGGED_METRICS * 64] = "";
    for (size_t i = 0, used = 0; i < FEDMQ_MIN(result->metric_count, MAX_LOGGED_METRICS); i++)
        used += (size_t)snprintf(metrics + used, sizeof metrics - used, ", %.40s %.4g",
                                 result->metrics[i].name, result->metrics[i].value);
    fedmq_log(FEDMQ_LOG_INFO, "job %s: round %" PRIu64 ": %s %s, %zu accepted in %.3f s%s",
              job_name, task->spec.round, task->spec.name, fedmq_status_name(result->status),
              task->accepted_count, seconds, metrics);
}

void fedmq_job_history_append(fedmq_hosted_job_t *job, const fedmq_task_info_t *task)
{
    double seconds = (double)(fedmq_get_time_us() - task->started_us) / 1e6;
    log_task(job->info->record.name, task, seconds);
    json_auto_t *line = describe_task(task, seconds);
    /* Under privacy the history shows no noise-free information about the updates. */
    if (task->result.is_unchanged && !job->info->has_private_tasks) {
        static const char warning[] = "no site changed any value of the model";
        json_object_set_new(line, "warning", json_string(warning));
        fedmq_log_rate_limited(FEDMQ_LOG_WARNING, "job %s: round %" PRIu64 ": %s",
                               job->info->record.name, task->spec.round, warning);
    }
    FEDMQ_AUTO_FREE char *text = json_dumps(line, JSON_COMPACT | JSON_REAL_PRECISION(15));
    fedmq_error_t err;
    if (!fedmq_history_append(job->history, text, &err))
        fedmq_job_end(job->core, FEDMQ_STATE_FAILED, err.text);
    job->has_unread_history = true;
}

json_t *fedmq_job_history_read_last(fedmq_hosted_job_t *job)
{
    bool is_open = open_history(job, &(fedmq_error_t){});
    FEDMQ_AUTO_FREE char *line = is_open ? fedmq_history_read_last(job->history) : nullptr;
    close_history_if_ended(job);
    return line ? json_loads(line, 0, nullptr) : nullptr;
}

/* One line can be longer than a message. The client then requests the same offset again, and skips
 * the fragments that it has. */
static void put_lines(fedmq_message_builder_t *reply, fedmq_client_t *client, char *lines,
                      uint64_t end_offset)
{
    char *rest = lines + strnlen(lines, client->history.skip_bytes);
    if (strnlen(rest, MAX_REPLY_BYTES + 1) <= MAX_REPLY_BYTES ||
        !client->history.accepts_fragments) {
        fedmq_put_text(reply, "lines", rest);
        client->history.offset = end_offset;
        return;
    }
    size_t fragment_bytes = MAX_REPLY_BYTES;
    while (fragment_bytes > MAX_REPLY_BYTES - 3 && (rest[fragment_bytes] & 0xC0) == 0x80)
        fragment_bytes--; /* to the start of a UTF-8 sequence */
    rest[fragment_bytes] = '\0';
    fedmq_put_text(reply, "fragment", rest);
}

/* False, without a reply, if `can_wait` and the job may still append the client's next line. */
static bool send_page(fedmq_hosted_job_t *job, fedmq_client_t *client, bool can_wait)
{
    fedmq_error_t err;
    uint64_t end_offset = client->history.offset;
    FEDMQ_AUTO_FREE char *lines = nullptr;
    if (open_history(job, &err))
        lines = fedmq_history_read(job->history, &end_offset, PAGE_BYTES, &err);
    close_history_if_ended(job);
    bool is_at_end = lines && !*lines, has_ended = job->info->lifecycle == FEDMQ_JOB_ENDED;
    if (is_at_end && can_wait && !has_ended) {
        client->history.offset = end_offset;
        return false;
    }
    fedmq_message_builder_t reply = fedmq_begin_reply(client->history.request);
    fedmq_put_error(&reply, lines ? nullptr : &err);
    if (lines)
        put_lines(&reply, client, lines, end_offset);
    fedmq_put_uint(&reply, "offset", client->history.offset);
    if (is_at_end && has_ended) {
        fedmq_put_map(&reply, "ending");
        fedmq_put_error(&reply, fedmq_job_get_failure(job->core, false, &err));
        fedmq_put_end(&reply);
    }
    fedmq_session_send(client->session, &reply);
    return true;
}

bool fedmq_on_history(fedmq_client_t *client, fedmq_value_t fields, fedmq_error_t *err)
{
    client->history.request = fedmq_get_uint(fields, "request");
    client->history.offset = fedmq_get_uint(fields, "offset");
    client->history.skip_bytes = fedmq_get_uint(fields, "skip");
    client->history.accepts_fragments = fedmq_has_field(fields, "skip");
    bool follows = fedmq_get_flag(fields, "follow");
    fedmq_hosted_job_t *job = fedmq_find_job(client, fedmq_get_required_text(fields, "job"), err);
    if (!job || !fedmq_message_check(fields.message, err))
        return false;
    /* With quick rounds there is always a new line, so a subscriber waits for the next tick. */
    bool is_deferred =
        follows && job->has_unread_history && job->info->lifecycle == FEDMQ_JOB_RUNNING;
    if (is_deferred || !send_page(job, client, follows))
        fedmq_client_set_queue(client, &job->subscribers);
    return true;
}

void fedmq_job_history_notify(fedmq_hosted_job_t *job)
{
    job->has_unread_history = false;
    for (fedmq_client_t *client = TAILQ_FIRST(&job->subscribers), *next; client; client = next) {
        next = TAILQ_NEXT(client, link);
        if (send_page(job, client, true))
            fedmq_client_set_queue(client, &job->broker->admins);
    }
    close_history_if_ended(job);
}
