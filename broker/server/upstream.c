/* A leaf's connections to its parent, one for each job that its sites request. A job lasts as long
 * as it does at the parent, so the leaf polls nothing, and mirrors only its sites' jobs. */
#include "broker/drivers/leaf/leaf_job.h"
#include "broker/server/internal.h"

#include <sodium.h>
#include <sys/eventfd.h>

enum {
    MAX_CONNECTIONS = 100,     /* fewer than a parent allows for one kit */
    REQUEST_TIMEOUT_MS = 2000, /* a site in the join queue repeats its request more often */
};

typedef struct entry {
    fedmq_upstream_connection_t *connection;
    fedmq_hosted_job_t *job; /* nullptr until the parent has sent "joined" */
    uint64_t requested_ms;   /* of the last fedmq_upstream_request_job */
    TAILQ_ENTRY(entry) link;
} entry_t;

struct fedmq_upstream {
    fedmq_broker_t *broker;
    char *kit_path;
    int wakeup_fd;
    TAILQ_HEAD(, entry) entries;
    size_t entry_count;
};

static bool check_kit(const char *path, fedmq_error_t *err)
{
    fedmq_kit_t kit;
    bool is_valid = fedmq_kit_load(path, &kit, err) &&
                    (kit.role == FEDMQ_ROLE_LEAF ||
                     fedmq_reject(err, "kit %s has the role %s, and must be enrolled as a leaf",
                                  path, fedmq_get_role_name(kit.role)));
    sodium_memzero(&kit, sizeof kit);
    return is_valid;
}

static entry_t *add_entry(fedmq_upstream_t *self, const char *job_name, bool is_rejoining,
                          fedmq_error_t *err)
{
    if (self->entry_count == MAX_CONNECTIONS)
        return fedmq_reject_null(err, "a leaf can join at most %d jobs", MAX_CONNECTIONS);
    fedmq_upstream_connection_t *connection =
        fedmq_upstream_connection_new(self->kit_path, job_name, is_rejoining, self->wakeup_fd, err);
    if (!connection)
        return nullptr;
    entry_t *entry = FEDMQ_NEW(entry_t, .connection = connection);
    TAILQ_INSERT_TAIL(&self->entries, entry, link);
    self->entry_count++;
    return entry;
}

static void remove_entry(fedmq_upstream_t *self, entry_t *entry)
{
    if (entry->job)
        fedmq_leaf_job_set_upstream(entry->job->core, nullptr);
    TAILQ_REMOVE(&self->entries, entry, link);
    self->entry_count--;
    fedmq_upstream_connection_destroy(&entry->connection);
    free(entry);
}

static void attach_job(entry_t *entry, fedmq_hosted_job_t *job)
{
    entry->job = job;
    fedmq_leaf_job_set_upstream(job->core, entry->connection);
}

bool fedmq_upstream_open(fedmq_broker_t *broker, const char *kit_path, fedmq_error_t *err)
{
    fedmq_upstream_t *self = broker->upstream =
        FEDMQ_NEW(fedmq_upstream_t, broker, fedmq_strdup(kit_path),
                  .wakeup_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    TAILQ_INIT(&self->entries);
    if (self->wakeup_fd < 0)
        return fedmq_fail_errno(err, "upstream: cannot create an eventfd");
    return check_kit(kit_path, err) || fedmq_wrap(err, "upstream");
}

bool fedmq_upstream_rejoin_jobs(fedmq_upstream_t *self, fedmq_error_t *err)
{
    fedmq_hosted_job_t *job;
    TAILQ_FOREACH (job, &self->broker->jobs, link) {
        if (job->info->lifecycle != FEDMQ_JOB_OPENING)
            continue;
        if (job->info->record.settings)
            return fedmq_reject(err,
                                "upstream: a leaf runs no job of its own, and %s is unfinished: "
                                "abort it first, without upstream",
                                job->info->record.name);
        entry_t *entry = add_entry(self, job->info->record.name, true, err);
        if (!entry)
            return fedmq_wrap(err, "upstream");
        attach_job(entry, job);
    }
    return true;
}

void fedmq_upstream_destroy(fedmq_upstream_t **self_p)
{
    fedmq_upstream_t *self = *self_p;
    *self_p = nullptr;
    if (!self)
        return;
    for (entry_t *entry = TAILQ_FIRST(&self->entries), *next; entry; entry = next) {
        next = TAILQ_NEXT(entry, link);
        remove_entry(self, entry);
    }
    if (self->wakeup_fd >= 0)
        close(self->wakeup_fd);
    free(self->kit_path);
    free(self);
}

int fedmq_upstream_get_wakeup_fd(const fedmq_upstream_t *self)
{
    return self ? self->wakeup_fd : -1;
}

/* The entry without a job that requests the job of `site`, or nullptr. */
static entry_t *find_request(const fedmq_client_t *site)
{
    entry_t *entry;
    TAILQ_FOREACH (entry, &site->broker->upstream->entries, link)
        if (!entry->job && strcmp(entry->connection->requested_job, site->requested_job) == 0)
            break;
    return entry;
}

bool fedmq_upstream_request_job(const fedmq_client_t *site, fedmq_error_t *err)
{
    fedmq_upstream_t *self = site->broker->upstream;
    entry_t *entry = find_request(site);
    if (!entry && !(entry = add_entry(self, site->requested_job, site->is_rejoining, err)))
        return false;
    entry->requested_ms = self->broker->host.now_ms;
    return true;
}

char *fedmq_upstream_format_wait_message(const fedmq_client_t *site)
{
    const entry_t *entry = find_request(site);
    if (!entry || !atomic_load(&entry->connection->is_open))
        return nullptr;
    fedmq_upstream_connection_lock(entry->connection);
    const char *message = entry->connection->protocol.wait_message;
    char *text = *message ? fedmq_format("upstream: %s", message) : nullptr;
    fedmq_upstream_connection_unlock(entry->connection);
    return text;
}

bool fedmq_upstream_is_owner_pending(const fedmq_upstream_t *self)
{
    if (!self)
        return false;
    const entry_t *entry;
    TAILQ_FOREACH (entry, &self->entries, link)
        if (entry->job && entry->job->upstream_owner == FEDMQ_OWNER_UNKNOWN)
            return true;
    return false;
}

/* Under the connection's lock. */
static void update_owner(const entry_t *entry)
{
    fedmq_hosted_job_t *job = entry->job;
    if (!job || !entry->connection->has_joined)
        return;
    job->broker->is_join_queue_pending |= job->upstream_owner == FEDMQ_OWNER_UNKNOWN;
    job->upstream_owner = entry->connection->needs_name ? FEDMQ_OWNER_OTHER : FEDMQ_OWNER_ADMIN;
}

/* Opens the job that the parent's "joined" names, once an earlier job of that name has ended. */
static void open_joined_job(fedmq_broker_t *broker, entry_t *entry)
{
    fedmq_job_record_t record = {};
    memcpy(record.name, entry->connection->protocol.connection.job, sizeof record.name);
    fedmq_hosted_job_t *job = zhashx_lookup(broker->jobs_by_name, record.name);
    fedmq_error_t err;
    if (job && job->info->lifecycle != FEDMQ_JOB_ENDED)
        return;
    if (job ? !job->info->record.settings && !job->info->record.is_corrupt
            : fedmq_check_job_addable(broker, record.name, &err)) {
        attach_job(entry, job ? job : fedmq_add_job(broker, record, FEDMQ_JOB_ENDED));
        update_owner(entry);
        fedmq_job_open(entry->job->core, nullptr, 0);
        return;
    }
    if (job)
        fedmq_fail(&err, FEDMQ_EXISTS, "the leaf has another job %s: delete it there", record.name);
    fedmq_client_connection_close(&entry->connection->protocol.connection, &err);
}

static void process_events(fedmq_upstream_t *self, entry_t *entry)
{
    fedmq_upstream_connection_t *connection = entry->connection;
    const fedmq_hosted_job_t *job = entry->job;
    if (!atomic_load(&connection->is_open) || (job && job->info->lifecycle != FEDMQ_JOB_RUNNING))
        return;
    if (job && !atomic_exchange(&connection->has_events, false) &&
        !fedmq_leaf_job_is_due(job->core))
        return;
    fedmq_upstream_connection_lock(connection);
    update_owner(entry);
    if (job)
        fedmq_leaf_job_advance(job->core);
    else if (connection->has_joined &&
             connection->protocol.connection.state != FEDMQ_CONNECTION_CLOSED)
        open_joined_job(self->broker, entry);
    fedmq_upstream_connection_unlock(connection);
}

/* A job requested both with and without its name gets two connections; the parent rejects one. */
static bool is_served(const fedmq_upstream_t *self, const char *requested_job)
{
    const entry_t *entry;
    TAILQ_FOREACH (entry, &self->entries, link)
        if (entry->job &&
            (requested_job[0] ? strcmp(entry->job->info->record.name, requested_job) == 0
                              : fedmq_is_job_admin_owned(entry->job)))
            return true;
    return false;
}

/* Passes the result of an ended connection to its job, or to the sites waiting for it. */
static void forward_result(fedmq_upstream_t *self, const entry_t *entry)
{
    const fedmq_upstream_connection_t *connection = entry->connection;
    bool has_job_ended = connection->protocol.has_job_ended;
    fedmq_error_t error = has_job_ended ? connection->protocol.job_result : connection->failure;
    const fedmq_error_t *failure = error.code == FEDMQ_OK ? nullptr : &error;
    if (failure)
        fedmq_wrap(&error, "upstream");
    if (entry->job) {
        fedmq_job_end(entry->job->core, failure ? FEDMQ_STATE_FAILED : FEDMQ_STATE_FINISHED,
                      failure ? error.text : nullptr);
        return;
    }
    if (is_served(self, connection->requested_job))
        return;
    if (!has_job_ended)
        fedmq_log_rate_limited(FEDMQ_LOG_ERROR, "%s", error.text);
    for (fedmq_client_t *site = TAILQ_FIRST(&self->broker->join_queue), *next; site; site = next) {
        next = TAILQ_NEXT(site, link);
        if (strcmp(site->requested_job, connection->requested_job) == 0)
            (has_job_ended ? fedmq_client_send_job_end : fedmq_client_close)(site, failure);
    }
}

static void remove_entry_if_done(fedmq_upstream_t *self, entry_t *entry)
{
    const fedmq_hosted_job_t *job = entry->job;
    if (job && job->info->lifecycle == FEDMQ_JOB_OPENING)
        return;
    bool has_ended = atomic_load(&entry->connection->has_ended);
    if (has_ended)
        forward_result(self, entry);
    if (has_ended || self->broker->is_stopping ||
        (job ? job->info->lifecycle != FEDMQ_JOB_RUNNING
             : self->broker->host.now_ms >= entry->requested_ms + REQUEST_TIMEOUT_MS))
        remove_entry(self, entry);
}

void fedmq_upstream_advance(fedmq_upstream_t *self)
{
    if (!self)
        return;
    eventfd_read(self->wakeup_fd, &(eventfd_t){});
    entry_t *entry, *next;
    TAILQ_FOREACH (entry, &self->entries, link)
        process_events(self, entry);
    for (entry = TAILQ_FIRST(&self->entries); entry; entry = next) {
        next = TAILQ_NEXT(entry, link);
        remove_entry_if_done(self, entry);
    }
}
