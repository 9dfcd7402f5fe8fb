/* Workers and controllers wait in this queue until they can be attached to their job. */
#include "broker/server/internal.h"

enum {
    SCAN_INTERVAL_MS = 250,
    CLIENTS_PER_MS = 5, /* a long queue is scanned less often */
    PING_TIMEOUT_MS = 3000,
    WAIT_MESSAGE_DELAY_MS = 2000, /* a worker is often started just before its job */
    RESUME_GRACE_MS = 5000,       /* a worker may be started just before its ended job is resumed */
};

static void describe_conflict(const fedmq_client_t *client, const fedmq_client_t *holder,
                              const char *resource, fedmq_error_t *error)
{
    const char *job = holder->job->info->record.name;
    if (client->process_id && client->process_id == holder->process_id)
        fedmq_fail(error, FEDMQ_DENIED,
                   "%s is in use: an earlier %s of this process is still connected to job %s with "
                   "it. Close that object, or restart the process (in a notebook, the kernel)",
                   resource, client->kind == FEDMQ_WORKER ? "Worker" : "controller", job);
    else if (client->is_distributed && holder->is_distributed)
        fedmq_fail(error, FEDMQ_DENIED,
                   "%s is in use: another rank of a distributed run (DDP) is connected to job %s "
                   "with it. Connect on rank 0 only, and broadcast each task to the other ranks",
                   resource, job);
    else
        fedmq_fail(error, FEDMQ_DENIED,
                   "%s is in use: another process is connected to job %s with it. Stop that "
                   "process; if both are ranks of one DDP run, connect on rank 0 only",
                   resource, job);
}

/* True if `client` may attach in place of `holder`, which may be nullptr. The same instance
 * replaces `holder` immediately, and another instance only after a ping timeout. The rejection is
 * permanent, so two processes with one kit do not alternate. */
static bool resolve_duplicate_client(fedmq_client_t *client, fedmq_client_t *holder,
                                     const char *resource)
{
    uint64_t now_ms = client->broker->host.now_ms;
    fedmq_error_t error;
    if (!holder)
        return true;
    if (holder->instance == client->instance) {
        fedmq_client_close(holder, nullptr);
        return true;
    }
    /* `holder` can change while `client` waits, and each holder must be pinged. */
    if (holder->ping_ms < client->arrived_ms) {
        holder->ping_ms = now_ms;
        holder->pong_ms = 0;
        fedmq_message_builder_t ping = fedmq_begin_message("ping");
        fedmq_session_send(holder->session, &ping);
    } else if (holder->pong_ms >= holder->ping_ms) {
        describe_conflict(client, holder, resource, &error);
        fedmq_log_rate_limited(FEDMQ_LOG_WARNING, "rejected %s: %s", fedmq_client_get_name(client),
                               error.text);
        fedmq_client_close(client, &error);
    } else if (now_ms >= holder->ping_ms + PING_TIMEOUT_MS) {
        fedmq_fail(&error, FEDMQ_DENIED,
                   "%s is in use: this process missed a ping for %d ms, and was replaced", resource,
                   PING_TIMEOUT_MS);
        fedmq_client_close(holder, &error);
        return true;
    }
    return false;
}

/* `job` has ended, or is nullptr. */
static void reject_client(fedmq_client_t *client, const fedmq_hosted_job_t *job)
{
    fedmq_error_t error;
    if (!job)
        fedmq_fail(&error, FEDMQ_JOB_FAILED, "job %s has been deleted", client->requested_job);
    fedmq_client_send_job_end(
        client,
        job ? fedmq_job_get_failure(job->core, client->kind == FEDMQ_WORKER, &error) : &error);
}

static bool is_job_allowed(const fedmq_client_t *client, const fedmq_hosted_job_t *job)
{
    return fedmq_has_job_access(client, job) &&
           fedmq_matches_job_patterns(client->accepted_jobs, job->info->record.name);
}

/* Finds the only running job that an admin owns, if there is one. Fails if there are more. */
static bool find_only_job(const fedmq_client_t *client, fedmq_hosted_job_t **found,
                          fedmq_error_t *err)
{
    fedmq_hosted_job_t *job;
    TAILQ_FOREACH (job, &client->broker->jobs, link) {
        if (job->info->lifecycle > FEDMQ_JOB_RUNNING || !is_job_allowed(client, job) ||
            !fedmq_is_job_admin_owned(job))
            continue;
        if (*found)
            return fedmq_reject(
                err, "the broker runs several jobs, such as %s and %s: name the job to work for",
                (*found)->info->record.name, job->info->record.name);
        *found = job;
    }
    return true;
}

static bool has_waited_for(const fedmq_client_t *client, uint64_t duration_ms)
{
    return client->broker->host.now_ms >= client->arrived_ms + duration_ms;
}

/* Takes `text`, and sends it unless it equals client->wait_message. */
static void send_wait_message(fedmq_client_t *client, char *text)
{
    if (!text || (client->wait_message && strcmp(client->wait_message, text) == 0)) {
        free(text);
        return;
    }
    free(client->wait_message);
    client->wait_message = text;
    fedmq_log_rate_limited(FEDMQ_LOG_INFO, "%s", text);
    fedmq_message_builder_t waiting = fedmq_begin_message("waiting");
    fedmq_put_text(&waiting, "text", text);
    fedmq_session_send(client->session, &waiting);
}

/* The job that a worker without a job name was most likely started for: a running job that it
 * must name, else the job that ended last. nullptr if there is none. */
static const fedmq_hosted_job_t *find_likely_job(const fedmq_client_t *client)
{
    const fedmq_hosted_job_t *job, *last_ended = nullptr;
    TAILQ_FOREACH (job, &client->broker->jobs, link) {
        if (!is_job_allowed(client, job))
            continue;
        if (job->info->lifecycle == FEDMQ_JOB_RUNNING)
            return job;
        /* Among jobs that ended before the broker started, an unfinished job is preferred. */
        bool is_unfinished = job->info->record.state != FEDMQ_STATE_FINISHED;
        if (job->info->lifecycle == FEDMQ_JOB_ENDED &&
            (!last_ended || job->ended_ms > last_ended->ended_ms ||
             (job->ended_ms == last_ended->ended_ms && is_unfinished)))
            last_ended = job;
    }
    return last_ended;
}

/* A misspelt name may also be a future job's name, so the worker waits and gets the reason. */
static char *format_wait_message(const fedmq_client_t *client)
{
    const char *site = fedmq_client_get_name(client), *name = client->requested_job;
    const fedmq_hosted_job_t *job = *name ? nullptr : find_likely_job(client);
    if (!job)
        return fedmq_format("%s waits, since the broker has no job %s%s. An admin lists the jobs "
                            "with `fedmq status`, and starts one with `fedmq submit`",
                            site, *name ? "named " : "for this site", name);
    name = job->info->record.name;
    if (job->info->lifecycle == FEDMQ_JOB_RUNNING)
        return fedmq_format("%s waits, since a worker that names no job serves only admins' jobs, "
                            "and job %s belongs to a researcher. To serve it, give its name as "
                            "the worker's job",
                            site, name);
    fedmq_error_t error;
    if (fedmq_job_get_failure(job->core, true, &error))
        return fedmq_format("%s waits, since no job is running: %s. An admin continues it with "
                            "`fedmq resume %s`, or starts another with `fedmq submit`",
                            site, error.text, name);
    return fedmq_format("%s waits, since no job is running: job %s has finished. An admin starts "
                        "another with `fedmq submit`",
                        site, name);
}

static bool wait_for_current_roster(fedmq_client_t *client)
{
    fedmq_error_t error;
    if (fedmq_check_roster_current(client->broker, &error))
        return false;
    /* Controllers of version 0.1.0, which store no receipts, do not handle "waiting". */
    if (client->kind == FEDMQ_WORKER || client->stores_receipts)
        send_wait_message(
            client, fedmq_format("%s waits, since %s", fedmq_client_get_name(client), error.text));
    return true;
}

static bool join_running_job(fedmq_client_t *client, fedmq_hosted_job_t *job, fedmq_error_t *err)
{
    if (client->is_leaf && strcmp(job->workflow, "collective") == 0 &&
        !fedmq_features_check(FEDMQ_FEATURE_COLLECTIVE | FEDMQ_FEATURE_TIERS, &(fedmq_rules_t){},
                              nullptr, err))
        return fedmq_wrap(err, "%s is a leaf", fedmq_client_get_name(client));
    if (client->is_job_unnamed && !fedmq_is_job_admin_owned(job))
        return fedmq_upstream_is_owner_pending(client->broker->upstream) ||
               fedmq_fail(err, FEDMQ_DENIED,
                          "job %s now belongs to a researcher, and a worker that names no job "
                          "serves only admins' jobs",
                          job->info->record.name);
    fedmq_receipts_restore_spend(client, job);
    if (wait_for_current_roster(client))
        return true;
    fedmq_job_site_t *site = fedmq_job_find_or_add_site(job->core, fedmq_client_get_name(client));
    if (resolve_duplicate_client(client, fedmq_get_site_client(site), "this kit")) {
        fedmq_receipts_send_budget(client, job);
        fedmq_client_attach_site(client, site);
    }
    return true;
}

static bool request_upstream_job(fedmq_client_t *client, fedmq_error_t *err)
{
    /* A second upstream connection to the same job could displace the one that is rejoining it. */
    if (!client->requested_job[0] && fedmq_upstream_is_owner_pending(client->broker->upstream))
        return true;
    if (has_waited_for(client, WAIT_MESSAGE_DELAY_MS))
        send_wait_message(client, fedmq_upstream_format_wait_message(client));
    return fedmq_upstream_request_job(client, err);
}

static bool admit_worker(fedmq_client_t *client, fedmq_hosted_job_t *job, fedmq_error_t *err)
{
    const fedmq_broker_t *broker = client->broker;
    if (!client->requested_job[0] && !find_only_job(client, &job, err))
        return false;
    if (job && !fedmq_matches_job_patterns(client->accepted_jobs, job->info->record.name))
        return true; /* the client is about to disconnect */
    if (job && job->info->lifecycle == FEDMQ_JOB_RUNNING)
        return join_running_job(client, job, err);
    bool has_ended = job && job->info->lifecycle == FEDMQ_JOB_ENDED;
    /* At a leaf the parent decides, unless the job has ended with this site in it. */
    if (broker->upstream && !broker->is_stopping && (!job || (has_ended && !client->is_rejoining)))
        return request_upstream_job(client, err);
    bool is_grace_over = broker->is_stopping || has_waited_for(client, RESUME_GRACE_MS);
    if (job ? has_ended && (client->is_rejoining || is_grace_over) : client->is_rejoining)
        reject_client(client, job);
    else if (!job && has_waited_for(client, WAIT_MESSAGE_DELAY_MS))
        send_wait_message(client, format_wait_message(client));
    return true;
}

/* The controller then counts as rejoining, so it gets the cause if the job cannot be opened. */
static bool open_job(fedmq_client_t *client, fedmq_hosted_job_t *job, fedmq_error_t *err)
{
    if (!job) {
        if (!fedmq_check_job_addable(client->broker, client->requested_job, err))
            return false;
        fedmq_job_record_t record = {};
        memcpy(record.name, client->requested_job, sizeof record.name);
        snprintf(record.owner, sizeof record.owner, "%s", fedmq_client_get_name(client));
        job = fedmq_add_job(client->broker, record, FEDMQ_JOB_ENDED);
    }
    client->is_rejoining = true;
    fedmq_adopt_orphaned_job(job, client);
    fedmq_job_open(job->core, nullptr, 0);
    return true;
}

static bool admit_controller(fedmq_client_t *client, fedmq_hosted_job_t *job, fedmq_error_t *err)
{
    bool is_built_in = fedmq_session_get_info(client->session).is_in_process;
    const fedmq_job_info_t *info = job ? job->info : nullptr;
    if (client->broker->is_stopping &&
        !(job && info->lifecycle > FEDMQ_JOB_RUNNING && client->is_rejoining)) {
        fedmq_client_close_for_shutdown(client);
    } else if (job && info->record.settings && !is_built_in) {
        return fedmq_fail(err, FEDMQ_EXISTS,
                          "job %s runs the built-in workflow %s: use another name, or delete it",
                          info->record.name, job->workflow);
    } else if (!job || info->lifecycle == FEDMQ_JOB_ENDED) {
        if (!client->is_rejoining && !is_built_in &&
            !(job && (info->record.state == FEDMQ_STATE_ABORTED || info->record.is_corrupt)))
            return open_job(client, job, err);
        reject_client(client, job);
    } else if (info->lifecycle == FEDMQ_JOB_RUNNING && !wait_for_current_roster(client) &&
               resolve_duplicate_client(client, job->controller, "the controller role")) {
        fedmq_client_attach_controller(client, job);
    }
    return true;
}

static void admit_client(fedmq_client_t *client)
{
    fedmq_hosted_job_t *job = zhashx_lookup(client->broker->jobs_by_name, client->requested_job);
    fedmq_error_t err;
    bool is_worker = client->kind == FEDMQ_WORKER;
    if (job && !fedmq_check_job_access(client, job, &err))
        fedmq_write_audit(client->broker, fedmq_client_get_name(client),
                          is_worker ? "work" : "control", job->info->record.name, &err);
    else if ((is_worker ? admit_worker : admit_controller)(client, job, &err))
        return;
    fedmq_client_close(client, &err);
}

void fedmq_join_queue_add(fedmq_client_t *client)
{
    client->arrived_ms = client->broker->host.now_ms;
    fedmq_client_set_queue(client, &client->broker->join_queue);
    admit_client(client);
}

void fedmq_join_queue_advance(fedmq_broker_t *broker)
{
    if (!broker->is_join_queue_pending)
        return;
    broker->is_join_queue_pending = false;
    size_t count = 0;
    for (fedmq_client_t *client = TAILQ_FIRST(&broker->join_queue), *next; client; client = next) {
        next = TAILQ_NEXT(client, link);
        admit_client(client);
        count++;
    }
    broker->next_join_scan_ms = broker->host.now_ms + SCAN_INTERVAL_MS + count / CLIENTS_PER_MS;
}
