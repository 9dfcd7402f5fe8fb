/* Each update gets one ack, the "verdict" message, which is repeated if the update is. */
#include "broker/core/internal.h"

void fedmq_job_site_send_ack(const fedmq_job_site_t *self, uint64_t run, uint64_t assignment,
                             const char *rejection_reason)
{
    auto ack = fedmq_begin_message("verdict");
    fedmq_put_uint(&ack, "run", run);
    fedmq_put_uint(&ack, "assignment", assignment);
    fedmq_put_uint(&ack, "code", rejection_reason ? FEDMQ_REFUSED : FEDMQ_OK);
    fedmq_put_text(&ack, "text", rejection_reason);
    if (run == self->info.job->info.run && assignment == self->last_ack.assignment) {
        fedmq_put_flag(&ack, "late", self->last_ack.is_late);
        fedmq_put_flag(&ack, "unchanged", self->last_ack.is_unchanged);
    }
    fedmq_job_site_send(self, &ack);
}

bool fedmq_job_site_is_ack_deferred(const fedmq_job_site_t *self, uint64_t assignment)
{
    return self->deferring_task && self->deferred_assignment == assignment;
}

/* Sends the ack unless it is deferred, and stores it if `assignment` is the site's latest. */
void fedmq_job_site_record_ack(fedmq_job_site_t *self, uint64_t assignment,
                               const char *rejection_reason)
{
    char *text = rejection_reason ? fedmq_sanitize_text(fedmq_strdup(rejection_reason)) : nullptr;
    if (!fedmq_job_site_is_ack_deferred(self, assignment))
        fedmq_job_site_send_ack(self, self->info.job->info.run, assignment, text);
    if (assignment != self->last_ack.assignment) {
        free(text);
        return;
    }
    free(self->last_ack.rejection_reason);
    self->last_ack.rejection_reason = text;
}

void fedmq_job_site_send_deferred_ack(fedmq_job_site_t *self, const char *rejection_reason,
                                      bool is_late)
{
    self->deferring_task = nullptr;
    self->info.deferred_state = nullptr;
    self->last_ack.is_late |= is_late && self->deferred_assignment == self->last_ack.assignment;
    fedmq_job_site_record_ack(self, self->deferred_assignment, rejection_reason);
    fedmq_job_site_publish(self, FEDMQ_ON_SITE_PHASE_CHANGED);
}
