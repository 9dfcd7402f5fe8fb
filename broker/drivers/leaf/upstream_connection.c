#include "broker/drivers/leaf/upstream_connection.h"

#include "common/alloc.h"
#include "common/clock.h"
#include "common/log.h"
#include "common/thread.h"

#include <stdio.h>
#include <sys/eventfd.h>

void fedmq_upstream_connection_set_site_counts(fedmq_upstream_connection_t *self,
                                               fedmq_site_counts_t site_counts)
{
    self->site_counts = site_counts;
    if (!self->is_attached)
        return;
    fedmq_message_builder_t message = fedmq_begin_message("census");
    fedmq_put_site_counts(&message, site_counts);
    fedmq_client_connection_send(&self->protocol.connection, &message);
}

static void put_hello(void *protocol, fedmq_message_builder_t *hello)
{
    ((fedmq_upstream_connection_t *)protocol)->is_attached = false;
    fedmq_put_flag(hello, "leaf", true);
}

static void put_update(void *protocol, fedmq_message_builder_t *update)
{
    fedmq_put_partial_metadata(update, ((fedmq_upstream_connection_t *)protocol)->partial);
}

static void on_message(void *protocol, fedmq_message_t *message)
{
    fedmq_upstream_connection_t *self = protocol;
    fedmq_value_t fields = message->fields;
    if (strcmp(message->type, "joined") == 0) {
        self->has_joined = self->is_attached = true;
        self->needs_name = fedmq_get_flag(fields, "needs_name");
        fedmq_upstream_connection_set_site_counts(self, self->site_counts);
    } else if (strcmp(message->type, "orders") == 0) {
        self->task_options = (fedmq_leaf_task_options_t){
            .received_ms = fedmq_get_time_ms(),
            .timeout_ms = fedmq_get_uint(fields, "timeout_ms"),
            .site_timeout_ms = fedmq_get_uint(fields, "site_timeout_ms"),
            .site_count = fedmq_get_uint(fields, "sites"),
            .max_weight = fedmq_get_number(fields, "max_weight"),
            .is_aggregated = fedmq_get_flag(fields, "mean"),
            .is_metrics_only = fedmq_get_flag(fields, "metrics_only"),
            .ignores_errors = fedmq_get_flag(fields, "ignore_errors")};
        fedmq_get_success(fields, &self->task_options.unsupported_feature);
    }
}

static void signal_wakeup(fedmq_upstream_connection_t *self)
{
    atomic_store(&self->has_events, true);
    eventfd_write(self->wakeup_fd, 1);
}

/* Runs after each poll of the connection. Returns true once the job has ended. */
static bool process_events(void *user)
{
    fedmq_upstream_connection_t *self = user;
    fedmq_site_protocol_t *protocol = &self->protocol;
    bool has_task = fedmq_site_protocol_advance(protocol);
    unsigned flags =
        (unsigned)protocol->state << 2 | protocol->is_withdrawn << 1 | self->has_joined;
    if (has_task || flags != self->state_flags)
        signal_wakeup(self);
    self->state_flags = flags;
    return protocol->has_job_ended;
}

static void log_line(fedmq_level_t level, const char *text, void *)
{
    fedmq_log(level, "upstream: %s", text);
}

static bool is_stop_requested(void *user)
{
    return atomic_load(&((fedmq_upstream_connection_t *)user)->is_stop_requested);
}

static void *run_thread(void *user)
{
    fedmq_upstream_connection_t *self = user;
    fedmq_options_t options = {.kit = self->kit_path,
                               .job = self->requested_job[0] ? self->requested_job : nullptr,
                               .connect_timeout_ms = UINT64_MAX,
                               .log = log_line,
                               .interrupted = is_stop_requested,
                               .user = self};
    if (fedmq_site_protocol_open(&self->protocol, &options, &self->failure)) {
        atomic_store(&self->is_open, true);
        fedmq_upstream_connection_lock(self);
        fedmq_client_connection_wait(&self->protocol.connection,
                                     (fedmq_wait_t){process_events, .subject = self},
                                     &self->failure);
        fedmq_upstream_connection_unlock(self);
    }
    atomic_store(&self->has_ended, true);
    signal_wakeup(self);
    return nullptr;
}

fedmq_upstream_connection_t *fedmq_upstream_connection_new(const char *kit_path, const char *job,
                                                           bool is_rejoining, int wakeup_fd,
                                                           fedmq_error_t *err)
{
    static const fedmq_site_protocol_hooks_t hooks = {put_hello, put_update, on_message};
    auto self =
        FEDMQ_NEW(fedmq_upstream_connection_t, .kit_path = kit_path, .wakeup_fd = wakeup_fd);
    self->protocol.hooks = &hooks;
    self->protocol.has_joined = is_rejoining;
    snprintf(self->requested_job, sizeof self->requested_job, "%s", job);
    if (fedmq_thread_start(&self->thread, "fedmq-upstream", run_thread, self, err))
        return self;
    free(self);
    return nullptr;
}

void fedmq_upstream_connection_destroy(fedmq_upstream_connection_t **self_p)
{
    fedmq_upstream_connection_t *self = *self_p;
    *self_p = nullptr;
    atomic_store(&self->is_stop_requested, true);
    if (atomic_load(&self->is_open))
        fedmq_client_connection_shutdown(&self->protocol.connection);
    pthread_join(self->thread, nullptr);
    fedmq_site_protocol_destroy(&self->protocol);
    fedmq_partial_metadata_destroy(&self->partial);
    free(self);
}

void fedmq_upstream_connection_lock(fedmq_upstream_connection_t *self)
{
    fedmq_client_connection_lock(&self->protocol.connection, &(fedmq_error_t){});
}

void fedmq_upstream_connection_unlock(fedmq_upstream_connection_t *self)
{
    fedmq_client_connection_unlock(&self->protocol.connection);
}

void fedmq_upstream_connection_send_update(fedmq_upstream_connection_t *self,
                                           fedmq_outgoing_update_t update,
                                           fedmq_partial_metadata_t *partial)
{
    fedmq_partial_metadata_destroy(&self->partial);
    self->partial = partial;
    fedmq_site_protocol_send_update(&self->protocol, update);
}
