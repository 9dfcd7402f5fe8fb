/* Attaches clients to jobs, detaches them, and ends their sessions. */
#include "broker/server/internal.h"

const char *fedmq_client_get_name(const fedmq_client_t *self)
{
    return fedmq_session_get_info(self->session).name;
}

void fedmq_client_set_queue(fedmq_client_t *self, fedmq_client_queue_t *queue)
{
    if (self->queue)
        TAILQ_REMOVE(self->queue, self, link);
    self->queue = queue;
    if (queue)
        TAILQ_INSERT_TAIL(queue, self, link);
}

void fedmq_client_attach_site(fedmq_client_t *self, fedmq_job_site_t *site)
{
    const fedmq_site_info_t *info = fedmq_job_site_get_info(site);
    fedmq_client_set_queue(self, nullptr);
    self->job = fedmq_get_hosted_job(info->job);
    self->site = site;
    const char *job_name = self->job->info->record.name;
    if (self->job->last_contact_ms[info->index] == 0)
        fedmq_write_audit(self->broker, info->name, "work", job_name, nullptr);
    fedmq_log_rate_limited(FEDMQ_LOG_INFO, "job %s: %s %s", job_name, info->name,
                           info->state == FEDMQ_SITE_DISCONNECTED ? "has rejoined" : "has joined");
    fedmq_message_builder_t joined = fedmq_begin_message("joined");
    fedmq_put_text(&joined, "job", job_name);
    fedmq_put_flag(&joined, "needs_name", !fedmq_is_job_admin_owned(self->job));
    fedmq_session_send(self->session, &joined);
    fedmq_job_site_connect(
        site, (fedmq_site_connection_t){self->session, self, self->is_leaf, self->collective_id});
}

void fedmq_client_attach_controller(fedmq_client_t *self, fedmq_hosted_job_t *job)
{
    fedmq_client_set_queue(self, nullptr);
    fedmq_session_info_t session = fedmq_session_get_info(self->session);
    if (!session.is_in_process)
        fedmq_write_audit(self->broker, session.name, "control", job->info->record.name, nullptr);
    self->job = job;
    job->controller = self;
    fedmq_job_set_round(job->core, job->saved_round);
    fedmq_job_begin_run(job->core, self->requester);
}

void fedmq_client_detach(fedmq_client_t *self, bool is_permanent)
{
    fedmq_hosted_job_t *job = self->job;
    fedmq_job_site_t *site = self->site;
    self->job = nullptr;
    self->site = nullptr;
    fedmq_client_set_queue(self, nullptr);
    if (site) {
        job->last_contact_ms[fedmq_job_site_get_info(site)->index] =
            fedmq_session_get_info(self->session).last_contact_ms;
        fedmq_job_site_disconnect(site, is_permanent);
    } else if (job) {
        job->controller = nullptr;
        fedmq_job_end_run(job->core);
    }
}

void fedmq_client_close(fedmq_client_t *self, const fedmq_error_t *error)
{
    fedmq_client_detach(self, false);
    fedmq_session_close(self->session, error);
}

void fedmq_client_close_for_shutdown(fedmq_client_t *self)
{
    bool is_in_process = fedmq_session_get_info(self->session).is_in_process;
    fedmq_client_close(self, &(fedmq_error_t){is_in_process ? FEDMQ_INTERRUPTED : FEDMQ_RESTARTED,
                                              "the broker is stopping"});
}

/* A client acknowledges "end" by disconnecting, which an in-process socket does not report. */
void fedmq_client_send_job_end(fedmq_client_t *self, const fedmq_error_t *failure)
{
    fedmq_client_detach(self, true);
    fedmq_message_builder_t end = fedmq_begin_message("end");
    fedmq_put_error(&end, failure);
    fedmq_session_send(self->session, &end);
    if (fedmq_session_get_info(self->session).is_in_process)
        fedmq_session_close(self->session, nullptr);
    else
        fedmq_client_set_queue(self, &self->broker->ended_clients);
}

void *fedmq_client_create_work(const fedmq_client_t *self, fedmq_value_t fields, size_t bytes,
                               fedmq_work_run_fn *run, fedmq_work_done_fn *done)
{
    fedmq_async_work_t *work = fedmq_async_work_new(bytes, run, done);
    fedmq_async_work_set_request(work, self->requester, fedmq_get_uint(fields, "request"));
    return work;
}
