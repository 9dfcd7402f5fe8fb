/* Who has access to a job, and what the role of its owner implies. That role is read from the
 * current roster each time, since a name can be revoked and enrolled again with another role. */
#include "broker/server/internal.h"

bool fedmq_is_job_listed(const fedmq_hosted_job_t *job)
{
    return job->info->lifecycle > FEDMQ_JOB_SUBMITTING && job->info->lifecycle < FEDMQ_JOB_DELETING;
}

bool fedmq_has_job_access(const fedmq_client_t *client, const fedmq_hosted_job_t *job)
{
    fedmq_session_info_t info = fedmq_session_get_info(client->session);
    if (fedmq_role_is_site(info.role))
        return !job->allowed_sites || json_object_get(job->allowed_sites, info.name);
    return info.role == FEDMQ_ROLE_ADMIN || strcmp(job->info->record.owner, info.name) == 0;
}

bool fedmq_check_job_access(const fedmq_client_t *client, const fedmq_hosted_job_t *job,
                            fedmq_error_t *err)
{
    fedmq_session_info_t info = fedmq_session_get_info(client->session);
    return fedmq_has_job_access(client, job) ||
           fedmq_fail(err, FEDMQ_DENIED,
                      fedmq_role_is_site(info.role) ? "job %s does not have %s among its sites"
                                                    : "job %s does not belong to %s",
                      job->info->record.name, info.name);
}

fedmq_hosted_job_t *fedmq_find_job(const fedmq_client_t *client, const char *name,
                                   fedmq_error_t *err)
{
    fedmq_hosted_job_t *job = zhashx_lookup(client->broker->jobs_by_name, name);
    if (job && fedmq_is_job_listed(job))
        return fedmq_check_job_access(client, job, err) ? job : nullptr;
    fedmq_fail(err, FEDMQ_NOT_FOUND, "there is no job %.63s", name);
    return nullptr;
}

/* False if the owner is not enrolled. The owners "broker" and "" have the role admin. */
static bool get_owner_role(const fedmq_hosted_job_t *job, fedmq_role_t *role)
{
    const char *owner = job->info->record.owner;
    *role = FEDMQ_ROLE_ADMIN;
    return !*owner || strcmp(owner, "broker") == 0 ||
           fedmq_transport_get_role(job->broker->host.transport, owner, role);
}

static bool is_orphaned(const fedmq_hosted_job_t *job)
{
    fedmq_role_t role;
    return !get_owner_role(job, &role) || !fedmq_role_manages_jobs(role);
}

bool fedmq_is_job_admin_owned(const fedmq_hosted_job_t *job)
{
    if (job->broker->upstream)
        return job->upstream_owner == FEDMQ_OWNER_ADMIN;
    fedmq_role_t role;
    return get_owner_role(job, &role) && role == FEDMQ_ROLE_ADMIN;
}

bool fedmq_abort_orphaned_job(fedmq_hosted_job_t *job)
{
    if (job->info->lifecycle != FEDMQ_JOB_RUNNING || !is_orphaned(job))
        return false;
    FEDMQ_AUTO_FREE char *cause = fedmq_format("its owner %s was revoked", job->info->record.owner);
    fedmq_job_end(job->core, FEDMQ_STATE_ABORTED, cause);
    fedmq_write_audit(job->broker, "broker", "abort", job->info->record.name, nullptr);
    return true;
}

void fedmq_adopt_orphaned_job(fedmq_hosted_job_t *job, const fedmq_client_t *client)
{
    if (is_orphaned(job))
        fedmq_job_set_owner_name(job->core, fedmq_client_get_name(client));
}
