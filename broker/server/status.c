/* The reply to "status". A site sees only its own jobs, and in them only itself. */
#include "broker/reducers/privacy.h"
#include "broker/server/internal.h"

/* Sites and last lines share DETAIL_BYTES. The rest of a message holds the other keys of
 * FEDMQ_MAX_JOBS jobs. */
enum { DETAIL_BYTES = 13 << 20, MAX_LAST_LINE_BYTES = 1 << 20 };

static constexpr size_t DUMP_FLAGS = JSON_COMPACT | JSON_REAL_PRECISION(15);

/* Subtracts the size of `value` from *available_bytes, if it fits there and in `max_bytes`. */
static bool reserve_bytes(const json_t *value, size_t max_bytes, size_t *available_bytes)
{
    size_t bytes = json_dumpb(value, nullptr, 0, DUMP_FLAGS) + strlen(",");
    if (bytes > FEDMQ_MIN(max_bytes, *available_bytes))
        return false;
    *available_bytes -= bytes;
    return true;
}

fedmq_phase_t fedmq_get_site_phase(const fedmq_job_site_t *site)
{
    const fedmq_site_info_t *info = fedmq_job_site_get_info(site);
    const fedmq_session_t *session = info->connection.session;
    fedmq_upload_progress_t upload;
    if (fedmq_job_site_get_upload_progress(site, &upload))
        return upload.is_queued ? FEDMQ_PHASE_QUEUED : FEDMQ_PHASE_UPLOAD;
    if (info->deferred_state)
        return FEDMQ_PHASE_UPLOAD;
    if (session && fedmq_session_get_info(session).offered_bytes > 0)
        return FEDMQ_PHASE_DOWNLOAD;
    return info->assignment ? FEDMQ_PHASE_TRAINING : FEDMQ_PHASE_IDLE;
}

/* nullptr unless the job's driver has no tasks and has all its sites. `site` may be nullptr. */
static const char *get_driver_phase(const fedmq_job_info_t *job, const fedmq_job_site_t *site)
{
    return job->driver->get_phase ? job->driver->get_phase(job->driver_state, site) : nullptr;
}

static json_t *describe_site(const fedmq_hosted_job_t *job, const fedmq_job_site_t *site)
{
    const fedmq_site_info_t *info = fedmq_job_site_get_info(site);
    bool is_connected = info->connection.session != nullptr;
    fedmq_session_info_t session = {.last_contact_ms = job->last_contact_ms[info->index]};
    if (is_connected)
        session = fedmq_session_get_info(info->connection.session);
    const char *phase = session.offered_bytes ? nullptr : get_driver_phase(job->info, site);
    fedmq_upload_progress_t upload;
    if (fedmq_job_site_get_upload_progress(site, &upload)) {
        phase = "upload";
        session.sent_bytes = upload.received_bytes;
        session.offered_bytes = upload.total_bytes;
    }
    double silent_seconds = (double)(job->broker->host.now_ms - session.last_contact_ms) / 1e3;
    const char *lane = session.has_bulk_channel ? "bulk" : "control";
    return json_pack(
        "{ss sb ss sI sI so* ss* ss* ss*}", "name", info->name, "connected", is_connected, "phase",
        phase ? phase : fedmq_phase_names[fedmq_get_site_phase(site)], "bytes_done",
        (json_int_t)session.sent_bytes, "bytes_total", (json_int_t)session.offered_bytes,
        "last_contact_seconds", session.last_contact_ms ? json_real(silent_seconds) : nullptr,
        "cipher", session.cipher, "lane", is_connected ? lane : nullptr, "left_out",
        info->exclusion_cause);
}

/* False if some sites did not fit. */
static bool add_sites(json_t *array, const fedmq_hosted_job_t *job, size_t *available_bytes)
{
    FEDMQ_AUTO_FREE fedmq_job_site_t **sites = fedmq_job_sort_sites(job->core);
    for (size_t i = 0; i < job->info->site_count; i++) {
        json_auto_t *site = describe_site(job, sites[i]);
        if (!reserve_bytes(site, SIZE_MAX, available_bytes))
            return false;
        json_array_append(array, site);
    }
    return true;
}

/* Removes the keys whose size depends on the sites, until `task` fits. False if any was removed. */
static bool trim_task(json_t *task, size_t *available_bytes)
{
    static const char *const keys[] = {"sites", "left_out", "metrics"};
    size_t count = 0;
    while (!reserve_bytes(task, MAX_LAST_LINE_BYTES, available_bytes) && count < FEDMQ_COUNT(keys))
        json_object_del(task, keys[count++]);
    return count == 0;
}

static void add_details(json_t *description, fedmq_hosted_job_t *job, size_t *available_bytes)
{
    json_t *last = fedmq_job_history_read_last(job);
    bool is_complete = !last || trim_task(last, available_bytes);
    if (last)
        json_object_set_new(description, "last", last);
    if (!add_sites(json_object_get(description, "sites"), job, available_bytes) || !is_complete)
        json_object_set_new(description, "truncated", json_true());
}

const char *fedmq_get_job_state(const fedmq_hosted_job_t *job)
{
    const fedmq_job_info_t *info = job->info;
    if (info->lifecycle == FEDMQ_JOB_ENDED)
        return fedmq_get_job_state_name(info->record.state);
    bool has_begun = info->lifecycle > FEDMQ_JOB_RUNNING || get_driver_phase(info, nullptr) ||
                     (info->run && info->has_opened_task);
    return has_begun ? "running" : "waiting";
}

/* A site gets neither the job's error nor its history, which can name other sites. */
static json_t *describe_job(fedmq_hosted_job_t *job, const char *site_name, size_t *available_bytes)
{
    const fedmq_job_info_t *info = job->info;
    const fedmq_job_site_t *site = site_name ? fedmq_job_find_site(job->core, site_name) : nullptr;
    json_t *description = json_pack(
        "{ss ss* ss ss* sI so* so* so* so* s[o*]}", "name", info->record.name, "workflow",
        job->workflow[0] ? job->workflow : nullptr, "state", fedmq_get_job_state(job), "error",
        !site_name && info->lifecycle == FEDMQ_JOB_ENDED ? info->record.error : nullptr, "round",
        (json_int_t)info->round, "rounds",
        job->planned_rounds ? json_integer((json_int_t)job->planned_rounds) : nullptr, "min_sites",
        job->min_sites ? json_integer((json_int_t)job->min_sites) : nullptr, "saved_round",
        job->has_saved ? json_integer((json_int_t)job->saved_round) : nullptr, "privacy",
        fedmq_privacy_describe_spend(job->core), "sites",
        site ? describe_site(job, site) : nullptr);
    if (!site_name)
        add_details(description, job, available_bytes);
    return description;
}

bool fedmq_on_status(fedmq_client_t *client, fedmq_value_t fields, fedmq_error_t *err)
{
    fedmq_session_info_t sender = fedmq_session_get_info(client->session);
    const char *site_name = fedmq_role_is_site(sender.role) ? sender.name : nullptr;
    const char *name = fedmq_get_text(fields, "job");
    fedmq_hosted_job_t *requested = name ? fedmq_find_job(client, name, err) : nullptr, *job;
    if (name && !requested)
        return false;
    json_t *jobs = json_array();
    size_t available_bytes = DETAIL_BYTES;
    TAILQ_FOREACH (job, &client->broker->jobs, link)
        if (requested ? job == requested
                      : fedmq_is_job_listed(job) && fedmq_has_job_access(client, job) &&
                            (!site_name || fedmq_job_find_site(job->core, site_name)))
            json_array_append_new(jobs, describe_job(job, site_name, &available_bytes));
    json_auto_t *status = json_pack("{so}", "jobs", jobs);
    FEDMQ_AUTO_FREE char *text = json_dumps(status, DUMP_FLAGS);
    fedmq_message_builder_t reply = fedmq_begin_reply(fedmq_get_uint(fields, "request"));
    fedmq_put_text(&reply, "json", text);
    fedmq_session_send(client->session, &reply);
    return true;
}
