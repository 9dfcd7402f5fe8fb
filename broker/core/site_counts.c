/* The number of sites that one entry of a job represents. */
#include "broker/core/internal.h"

fedmq_site_counts_t fedmq_job_site_get_counts(const fedmq_job_site_t *self)
{
    fedmq_site_state_t state = self->info.state;
    if (!self->info.connection.is_leaf)
        return (fedmq_site_counts_t){state == FEDMQ_SITE_CONNECTED,
                                     state == FEDMQ_SITE_DISCONNECTED, !self->is_child};
    fedmq_site_counts_t reported = self->reported_counts;
    uint64_t unseen_count =
        FEDMQ_MAX(self->awaited_count, reported.seen_count) - reported.seen_count;
    uint64_t total_count = reported.connected_count + reported.disconnected_count + unseen_count;
    uint64_t connected_count = self->info.connection.session ? reported.connected_count : 0;
    return (fedmq_site_counts_t){connected_count,
                                 state == FEDMQ_SITE_REMOVED ? 0 : total_count - connected_count,
                                 self->max_seen_count};
}

/* After a leaf's restart, its sites count as disconnected until it has seen as many again. */
void fedmq_job_site_reset_counts(fedmq_job_site_t *self)
{
    fedmq_site_counts_t counts = fedmq_job_site_get_counts(self);
    self->awaited_count =
        self->info.connection.is_leaf ? counts.connected_count + counts.disconnected_count : 0;
    self->reported_counts = (fedmq_site_counts_t){};
}

bool fedmq_job_site_handle_counts(fedmq_job_site_t *self, fedmq_value_t fields, fedmq_error_t *err)
{
    fedmq_site_counts_t counts;
    if (!self->info.connection.is_leaf)
        return fedmq_fail(err, FEDMQ_DENIED, "only a leaf may send a \"census\" message");
    if (!fedmq_get_site_counts(fields, &counts, err))
        return false;
    self->reported_counts = counts;
    self->max_seen_count = FEDMQ_MAX(self->max_seen_count, counts.seen_count);
    fedmq_job_site_set_state(self, self->info.state); /* publishes the counts */
    return true;
}

void fedmq_job_site_drop_unseen_children(fedmq_job_site_t *self)
{
    if (self->awaited_count <= self->reported_counts.seen_count)
        return;
    self->awaited_count = 0;
    fedmq_job_site_set_state(self, self->info.state); /* publishes the counts */
}

fedmq_job_site_t *fedmq_job_site_find_or_add_child(fedmq_job_site_t *self, const char *name)
{
    bool has_capacity = self->info.job->info.site_count < FEDMQ_MAX_SITES;
    FEDMQ_AUTO_FREE char *path = fedmq_format("%s/%s", self->info.name, has_capacity ? name : "*");
    fedmq_job_site_t *child = fedmq_job_find_or_add_site(self->info.job, path);
    child->is_child = true;
    return child;
}
