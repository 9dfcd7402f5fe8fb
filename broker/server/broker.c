/* Creates the broker's components, and runs its event loop. */
#include "broker/server/internal.h"
#include "common/clock.h"
#include "common/resources.h"
#include "common/thread.h"
#include "tunnel/server.h"

#include <malloc.h>
#include <poll.h>
#include <sodium.h>
#include <sys/eventfd.h>

enum {
    TICK_MS = 25,
    MAX_CLOCK_STEP_MS = 4 * TICK_MS,
    DEFAULT_HEARTBEAT_MS = 5000,
    DISK_THREADS = 2,
    LINGER_MS = 3000,
    MMAP_THRESHOLD_BYTES = 4 << 20,
    TRIM_THRESHOLD_BYTES = 64 << 20,
};

static const fedmq_host_t host_callbacks = {
    .reducers = fedmq_reducers,
    .transport_ops = {.send = fedmq_session_send,
                      .send_shared = fedmq_session_send_shared,
                      .offer = fedmq_session_offer,
                      .is_enrolled = fedmq_transport_is_enrolled,
                      .get_window_bytes = fedmq_transport_get_window_bytes,
                      .create_receiver = fedmq_chunk_receiver_new,
                      .attach_receiver = fedmq_chunk_receiver_attach,
                      .get_received_bytes = fedmq_chunk_receiver_get_received_bytes,
                      .destroy_receiver = fedmq_chunk_receiver_destroy},
    .submit_work = fedmq_pool_submit,
    .save_record = fedmq_store_save_record,
    .admit_task = fedmq_job_history_rewind,
    .handle_event = fedmq_handle_job_event};

static void prepare_process(size_t thread_count)
{
    /* Each chunk in flight is from malloc, which would otherwise map it and fault it in again. */
    mallopt(M_MMAP_THRESHOLD, MMAP_THRESHOLD_BYTES);
    mallopt(M_TRIM_THRESHOLD, TRIM_THRESHOLD_BYTES);
    fedmq_raise_descriptor_limit();
    fedmq_set_batch_scheduling();
    fedmq_sockets_use_threads(thread_count);
}

static bool load_jobs(fedmq_broker_t *self, fedmq_error_t *err)
{
    size_t count;
    FEDMQ_AUTO_FREE fedmq_job_record_t *records =
        fedmq_store_load_jobs(self->host.store, &count, err);
    if (!records)
        return false;
    for (size_t i = 0; i < count; i++) {
        bool is_running = records[i].state == FEDMQ_STATE_RUNNING;
        fedmq_hosted_job_t *job =
            fedmq_add_job(self, records[i], is_running ? FEDMQ_JOB_OPENING : FEDMQ_JOB_ENDED);
        job->has_saved = fedmq_store_read_saved_round(self->host.store, records[i].name,
                                                      FEDMQ_MAIN_MODEL, &job->saved_round);
        fedmq_job_set_round(job->core, job->saved_round);
        if (!is_running)
            self->reconnect_deadline_ms = self->host.now_ms + FEDMQ_RECONNECT_MS;
    }
    return true;
}

static bool admit_tunnel_peer(void *broker, const struct sockaddr_storage *peer)
{
    return fedmq_tunnel_server_admit(((fedmq_broker_t *)broker)->tunnel, peer);
}

static bool open_components(fedmq_broker_t *self, const fedmq_broker_settings_t *settings,
                            fedmq_error_t *err)
{
    fedmq_host_t *host = &self->host;
    if (self->stop_fd < 0)
        return fedmq_fail_errno(err, "cannot create an eventfd");
    if (sodium_init() < 0)
        return fedmq_fail(err, FEDMQ_SYSTEM, "cannot initialize libsodium");
    host->thread_count = settings->threads ? settings->threads : fedmq_get_cpu_count();
    prepare_process(host->thread_count);
    if (!(host->empty_params = fedmq_params_new(nullptr, 0, err)) ||
        !(host->store = fedmq_store_open(settings->directory, err)) ||
        !(host->pool = fedmq_pool_new("fedmq-bulk", host->thread_count, err)) ||
        !(host->disk_pool = fedmq_pool_new("fedmq-disk", DISK_THREADS, err)))
        return false;
    host->memory_budget = fedmq_memory_budget_new(settings->stage_budget_bytes, settings->directory,
                                                  host->buffer_pool, host->state_pool, host->pool);
    host->transport = fedmq_transport_new(
        &(fedmq_transport_settings_t){
            .kit = fedmq_store_get_broker_kit(host->store),
            .listen = settings->listen,
            .in_process_endpoint = FEDMQ_KIT_IN_PROCESS,
            .one_port = settings->one_port,
            .heartbeat_ms = settings->heartbeat_ms ? settings->heartbeat_ms : DEFAULT_HEARTBEAT_MS,
            .pool = host->pool,
            .events = fedmq_get_transport_events(self),
            .on_authenticated = settings->tunnel.port ? admit_tunnel_peer : nullptr},
        err);
    if (!host->transport)
        return false;
    if (settings->tunnel.port &&
        !(self->tunnel = fedmq_tunnel_server_new(&settings->tunnel, &settings->listen, err)))
        return false;
    size_t count;
    const fedmq_identity_t *identities = fedmq_store_get_identities(host->store, &count);
    for (size_t i = 0; i < count; i++)
        fedmq_enrol_identity_keys(self, &identities[i]);
    fedmq_receipts_init(self);
    return fedmq_monitoring_start(self, settings, err) &&
           (!settings->upstream[0] || fedmq_upstream_open(self, settings->upstream, err)) &&
           load_jobs(self, err) &&
           (!self->upstream || fedmq_upstream_rejoin_jobs(self->upstream, err));
}

fedmq_broker_t *fedmq_broker_new(const fedmq_broker_settings_t *settings, fedmq_error_t *err)
{
    fedmq_broker_t *self = fedmq_alloc(1, sizeof *self);
    self->host = host_callbacks;
    self->host.buffer_pool = fedmq_buffer_pool_new();
    self->host.state_pool = fedmq_buffer_pool_new();
    self->host.max_update_bytes = fedmq_get_memory_bytes() / 4;
    self->host.now_ms = self->monotonic_ms = fedmq_get_time_ms();
    self->jobs_by_name = zhashx_new();
    self->audit_path = fedmq_format("%s/audit.jsonl", settings->directory);
    STAILQ_INIT(&self->roster_queue);
    TAILQ_INIT(&self->jobs);
    TAILQ_INIT(&self->pending_jobs);
    TAILQ_INIT(&self->join_queue);
    TAILQ_INIT(&self->ended_clients);
    TAILQ_INIT(&self->admins);
    self->stop_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (!open_components(self, settings, err)) {
        fedmq_broker_destroy(&self);
        return nullptr;
    }
    FEDMQ_AUTO_FREE char *address = fedmq_address_format(&settings->listen);
    fedmq_log(FEDMQ_LOG_INFO, "listening on %s, with %s; threads: %zu, memory: %.0f MiB", address,
              fedmq_cipher_get_name(fedmq_get_cipher(0)), self->host.thread_count,
              (double)fedmq_get_memory_bytes() / (1 << 20));
    return self;
}

void fedmq_broker_destroy(fedmq_broker_t **self_p)
{
    fedmq_broker_t *self = *self_p;
    *self_p = nullptr;
    if (!self)
        return;
    fedmq_host_t *host = &self->host;
    fedmq_http_destroy(&self->http);
    if (host->transport)
        fedmq_transport_stop(host->transport);
    fedmq_upstream_destroy(&self->upstream);
    fedmq_pool_destroy(&host->disk_pool);
    fedmq_pool_destroy(&host->pool);
    while (!TAILQ_EMPTY(&self->jobs))
        fedmq_remove_job(TAILQ_FIRST(&self->jobs));
    fedmq_stats_registry_destroy(&self->stats);
    fedmq_transport_destroy(&host->transport);
    fedmq_tunnel_server_destroy(&self->tunnel);
    fedmq_memory_budget_destroy(&host->memory_budget);
    fedmq_store_close(&host->store);
    zhashx_destroy(&self->jobs_by_name);
    fedmq_params_release(&host->empty_params);
    free(self->audit_path);
    fedmq_buffer_pool_destroy(&host->buffer_pool);
    fedmq_buffer_pool_destroy(&host->state_pool);
    if (self->stop_fd >= 0)
        close(self->stop_fd);
    free(self);
}

void fedmq_broker_stop(fedmq_broker_t *self)
{
    eventfd_write(self->stop_fd, 1);
}

void fedmq_broker_advance(fedmq_broker_t *self)
{
    do {
        fedmq_join_queue_advance(self);
        for (fedmq_hosted_job_t *job; (job = TAILQ_FIRST(&self->pending_jobs));) {
            fedmq_set_job_pending(job, false);
            fedmq_job_advance(job->core);
            if (job->info->lifecycle == FEDMQ_JOB_DELETED) {
                fedmq_remove_job(job);
                fedmq_release_free_memory(self);
            }
        }
        fedmq_memory_budget_advance(self->host.memory_budget);
    } while (self->is_join_queue_pending || !TAILQ_EMPTY(&self->pending_jobs));
}

void fedmq_broker_tick(fedmq_broker_t *self)
{
    const fedmq_host_t *host = &self->host;
    fedmq_transport_tick(host->transport, host->now_ms);
    fedmq_memory_budget_tick(host->memory_budget, fedmq_transport_get_moved_bytes(host->transport),
                             host->now_ms);
    self->is_join_queue_pending |= host->now_ms >= self->next_join_scan_ms;
    fedmq_receipts_tick(self);
    fedmq_upstream_advance(self->upstream);
    const fedmq_hosted_job_t *job;
    TAILQ_FOREACH (job, &self->jobs, link)
        fedmq_job_tick(job->core);
    fedmq_monitoring_tick(self);
}

static void begin_shutdown(fedmq_broker_t *self)
{
    self->is_stopping = true;
    fedmq_hosted_job_t *job;
    TAILQ_FOREACH (job, &self->jobs, link) {
        if (job->info->lifecycle == FEDMQ_JOB_RUNNING && job->controller)
            fedmq_client_close_for_shutdown(job->controller);
        if (job->info->lifecycle == FEDMQ_JOB_RUNNING || job->info->lifecycle == FEDMQ_JOB_ENDED)
            fedmq_checkpoint_queue_flush(job);
    }
}

/* No site can deliver a result while the broker is suspended, so that time counts toward no
 * deadline. Reading pending input first is not enough: an upload waits for the broker's "pull". */
static void advance_clock(fedmq_broker_t *self)
{
    uint64_t monotonic_ms = fedmq_get_time_ms();
    self->host.now_ms += FEDMQ_MIN(monotonic_ms - self->monotonic_ms, MAX_CLOCK_STEP_MS);
    self->monotonic_ms = monotonic_ms;
}

/* Waits for events until `deadline_ms`, and handles them. */
static void process_events(fedmq_broker_t *self, uint64_t deadline_ms)
{
    const fedmq_host_t *host = &self->host;
    enum { POOL = FEDMQ_TRANSPORT_SOCKETS, DISK_POOL, UPSTREAM, STOP, DESCRIPTOR_COUNT };
    struct pollfd descriptors[DESCRIPTOR_COUNT] = {
        [POOL] = {fedmq_pool_get_descriptor(host->pool), POLLIN, 0},
        [DISK_POOL] = {fedmq_pool_get_descriptor(host->disk_pool), POLLIN, 0},
        [UPSTREAM] = {fedmq_upstream_get_wakeup_fd(self->upstream), POLLIN, 0},
        [STOP] = {self->is_stopping ? -1 : self->stop_fd, POLLIN, 0}};
    for (size_t i = 0; i < FEDMQ_TRANSPORT_SOCKETS; i++) {
        const fedmq_socket_t *socket = fedmq_transport_get_socket(host->transport, i);
        descriptors[i] = (struct pollfd){socket->zmq ? socket->descriptor : -1, POLLIN, 0};
    }
    bool is_due = fedmq_transport_is_pending(host->transport) || deadline_ms <= host->now_ms;
    poll(descriptors, DESCRIPTOR_COUNT, is_due ? 0 : (int)(deadline_ms - host->now_ms));
    advance_clock(self);

    for (size_t i = 0; i < FEDMQ_TRANSPORT_SOCKETS; i++)
        fedmq_transport_get_socket(host->transport, i)->is_pending |= descriptors[i].revents != 0;
    fedmq_transport_process_events(host->transport, host->now_ms);
    if (descriptors[POOL].revents)
        fedmq_pool_collect(host->pool);
    if (descriptors[DISK_POOL].revents)
        fedmq_pool_collect(host->disk_pool);
    /* Disk work can end a job, which must be detached before a "delete" message frees it. */
    if (descriptors[UPSTREAM].revents || descriptors[DISK_POOL].revents)
        fedmq_upstream_advance(self->upstream);
    if (descriptors[STOP].revents)
        begin_shutdown(self);
}

static bool is_shutdown_complete(const fedmq_broker_t *self, uint64_t *linger_deadline_ms)
{
    uint64_t now_ms = self->host.now_ms;
    if (!self->is_stopping || !fedmq_pool_is_idle(self->host.disk_pool)) {
        *linger_deadline_ms = now_ms + LINGER_MS;
        return false;
    }
    return now_ms >= *linger_deadline_ms ||
           (TAILQ_EMPTY(&self->ended_clients) && now_ms >= self->reconnect_deadline_ms);
}

bool fedmq_broker_run(fedmq_broker_t *self, fedmq_error_t *err)
{
    const fedmq_hosted_job_t *job;
    TAILQ_FOREACH (job, &self->jobs, link)
        if (job->info->lifecycle == FEDMQ_JOB_OPENING)
            fedmq_job_start(job->core);
    for (uint64_t tick_ms = 0, linger_ms = 0; !is_shutdown_complete(self, &linger_ms);) {
        process_events(self, tick_ms);
        if (self->host.now_ms >= tick_ms) {
            tick_ms = self->host.now_ms + TICK_MS;
            fedmq_broker_tick(self);
        }
        fedmq_broker_advance(self);
    }
    while (!TAILQ_EMPTY(&self->admins))
        fedmq_client_close_for_shutdown(TAILQ_FIRST(&self->admins));
    *err = self->shutdown_failure;
    return err->code == FEDMQ_OK;
}
