/* A job's sites, and their connection states. */
#include "broker/core/internal.h"

fedmq_job_site_t *fedmq_job_find_site(const fedmq_job_t *job, const char *name)
{
    return zhashx_lookup(job->sites_by_name, name);
}

fedmq_job_site_t *fedmq_job_find_or_add_site(fedmq_job_t *job, const char *name)
{
    fedmq_job_site_t *self = fedmq_job_find_site(job, name);
    if (self)
        return self;
    fedmq_job_info_t *info = &job->info;
    self = FEDMQ_NEW(fedmq_job_site_t, .info = {.job = job, .index = info->site_count});
    snprintf(self->info.name, sizeof self->info.name, "%s", name);
    self->absent_since_ms = job->resumed_ms ? job->resumed_ms : info->host->now_ms;
    info->sites = fedmq_grow(info->sites, &job->site_capacity, info->site_count + 1, sizeof self);
    info->sites[info->site_count++] = self;
    zhashx_insert(job->sites_by_name, name, self);
    fedmq_job_site_publish(self, FEDMQ_ON_SITE_ADDED);
    return self;
}

static int compare_names(const void *left, const void *right)
{
    const fedmq_job_site_t *const *a = left, *const *b = right;
    return strcmp((*a)->info.name, (*b)->info.name);
}

fedmq_job_site_t **fedmq_job_sort_sites(const fedmq_job_t *job)
{
    fedmq_job_site_t **sites = fedmq_alloc(job->info.site_count, sizeof *sites);
    for (size_t i = 0; i < job->info.site_count; i++)
        sites[i] = job->info.sites[i];
    qsort(sites, job->info.site_count, sizeof *sites, compare_names);
    return sites;
}

const fedmq_site_info_t *fedmq_job_site_get_info(const fedmq_job_site_t *self)
{
    return &self->info;
}

void fedmq_job_site_publish(fedmq_job_site_t *self, fedmq_job_event_kind_t kind)
{
    bool is_for_task = kind == FEDMQ_ON_SITE_CONNECTED || kind == FEDMQ_ON_SITE_DISCONNECTED;
    fedmq_broker_task_t *task = is_for_task ? self->deferring_task : nullptr;
    fedmq_job_publish(self->info.job, (fedmq_job_event_t){kind, .site = self, .task = task});
}

void fedmq_job_site_set_state(fedmq_job_site_t *self, fedmq_site_state_t state)
{
    self->info.state = state;
    fedmq_job_site_publish(self, FEDMQ_ON_SITE_STATE_CHANGED);
    fedmq_job_schedule(self->info.job);
}

void fedmq_job_site_send(const fedmq_job_site_t *self, fedmq_message_builder_t *message)
{
    if (self->info.connection.session)
        self->info.job->info.host->transport_ops.send(self->info.connection.session, message);
    else
        free(message->bytes.data);
}

void fedmq_job_site_withdraw_offer(const fedmq_job_site_t *self)
{
    fedmq_session_t *session = self->info.connection.session;
    if (session)
        self->info.job->info.host->transport_ops.offer(session, 0, nullptr, 0);
}

void fedmq_job_site_connect(fedmq_job_site_t *self, fedmq_site_connection_t connection)
{
    fedmq_job_t *job = self->info.job;
    fedmq_job_site_reset_counts(self);
    self->info.connection = connection;
    self->info.is_revoked = self->info.has_left = false;
    self->has_connected = self->is_known_to_scheduler = true;
    fedmq_job_site_set_state(self, FEDMQ_SITE_CONNECTED);
    if (job->scheduler)
        fedmq_scheduler_connect_site(job->scheduler, self->info.index, job->info.host->now_ms);
    fedmq_job_site_publish(self, FEDMQ_ON_SITE_CONNECTED);
}

void fedmq_job_site_disconnect(fedmq_job_site_t *self, bool has_left)
{
    fedmq_job_t *job = self->info.job;
    uint64_t now_ms = self->absent_since_ms = job->info.host->now_ms;
    self->info.has_left = has_left;
    fedmq_job_site_publish(self, FEDMQ_ON_SITE_DISCONNECTED);
    fedmq_job_site_withdraw_offer(self);
    self->info.connection.session = nullptr;
    self->info.connection.owner = nullptr;
    fedmq_layout_release(&self->cached_layout);
    fedmq_job_site_set_state(self, has_left ? FEDMQ_SITE_REMOVED : FEDMQ_SITE_DISCONNECTED);
    if (job->scheduler)
        fedmq_scheduler_disconnect_site(job->scheduler, self->info.index, has_left, now_ms);
}

void fedmq_job_site_report_absence(fedmq_job_site_t *self)
{
    const fedmq_job_t *job = self->info.job;
    self->is_known_to_scheduler = true;
    fedmq_scheduler_set_site_absent(job->scheduler, self->info.index, self->absent_since_ms);
    if (self->info.has_left || self->info.is_revoked)
        fedmq_scheduler_disconnect_site(job->scheduler, self->info.index, true,
                                        job->info.host->now_ms);
}

void fedmq_job_site_revoke(fedmq_job_site_t *self)
{
    self->info.is_revoked = true;
    fedmq_job_site_publish(self, FEDMQ_ON_SITE_REVOKED);
    fedmq_job_site_remove(self);
    if (self->info.job->scheduler)
        fedmq_job_site_report_absence(self);
}

void fedmq_job_site_reject(fedmq_job_site_t *self, const fedmq_error_t *error)
{
    fedmq_job_publish(self->info.job,
                      (fedmq_job_event_t){FEDMQ_ON_SITE_REJECTED, .site = self, .error = error});
}

void fedmq_job_site_remove(fedmq_job_site_t *self)
{
    fedmq_job_site_set_state(self, FEDMQ_SITE_REMOVED);
}

const char *fedmq_job_site_get_absence_cause(const fedmq_job_site_t *self)
{
    if (self->info.is_revoked)
        return self->has_connected ? "its kit was revoked" : "its kit was revoked, or never issued";
    return self->info.has_left ? "it left the job"
                               : "it was lost: it did not reconnect within site_timeout";
}
