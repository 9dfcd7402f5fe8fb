/* The driver of a collective job, which has no tasks. The sites' messages go to the collective
 * state machine, and their values to the collective transfer. */
#include "broker/controllers/settings.h"
#include "broker/core/driver.h"
#include "broker/drivers/collective/transfer.h"
#include "broker/scheduler/collective_state.h"
#include "common/log.h"
#include "common/wire/collective_call.h"

#include <sodium.h>

constexpr size_t NO_RANK = SIZE_MAX;

typedef struct {
    fedmq_job_t *job;
    const fedmq_job_info_t *info;
    uint64_t id; /* random, to detect ranks of an earlier start; 0 unless the job runs */
    size_t world_size, connected_count;
    char *config;
    fedmq_collective_state_timeouts_t timeouts;
    /* Once `world_size` sites have connected */
    fedmq_job_site_t **sites; /* by rank */
    size_t *ranks;            /* by site index, for the first `indexed_site_count` sites */
    size_t indexed_site_count;
    fedmq_collective_state_t *state;
    fedmq_collective_transfer_t *transfer;
} collective_job_t;

static void start_job(collective_job_t *self)
{
    FEDMQ_AUTO(fedmq_settings_clear) fedmq_settings_t settings;
    fedmq_error_t err;
    if (!fedmq_settings_parse(&settings, self->info->record.settings, &err)) {
        fedmq_job_end(self->job, FEDMQ_STATE_FAILED, err.text);
        return;
    }
    self->id = (uint64_t)randombytes_random() << 32 | randombytes_random() | 1;
    self->world_size = settings.min_sites;
    self->config = settings.config ? fedmq_json_format(settings.config) : fedmq_strdup("{}");
    self->timeouts = (typeof(self->timeouts)){.step_ms = settings.start_timeout_ms,
                                              .call_ms = settings.max_call_interval_ms,
                                              .progress_ms = settings.progress_timeout_ms,
                                              .site_ms = settings.site_timeout_ms};
    fedmq_job_set_round(self->job, 0);
}

static void clear_state(collective_job_t *self)
{
    fedmq_collective_transfer_destroy(&self->transfer);
    fedmq_collective_state_destroy(&self->state);
    free(self->sites);
    free(self->ranks);
    free(self->config);
    *self = (collective_job_t){.job = self->job, .info = self->info};
}

/* `site` may be nullptr. */
static size_t get_rank(const collective_job_t *self, const fedmq_job_site_t *site)
{
    size_t index = site ? fedmq_job_site_get_info(site)->index : SIZE_MAX;
    return index < self->indexed_site_count ? self->ranks[index] : NO_RANK;
}

static fedmq_session_t *get_session(const fedmq_job_site_t *site)
{
    return fedmq_job_site_get_info(site)->connection.session;
}

static void send_empty_message(const fedmq_job_site_t *site, const char *type)
{
    fedmq_message_builder_t message = fedmq_begin_message(type);
    fedmq_job_site_send(site, &message);
}

static void reject_site(const collective_job_t *self, fedmq_job_site_t *site, const char *reason)
{
    fedmq_error_t error;
    fedmq_fail(&error, FEDMQ_JOB_FAILED, "job %s has no rank for %s: %s", self->info->record.name,
               fedmq_job_site_get_info(site)->name, reason);
    fedmq_log_rate_limited(FEDMQ_LOG_WARNING, "%s", error.text);
    fedmq_job_site_reject(site, &error);
}

static void configure_site(collective_job_t *self, fedmq_job_site_t *site)
{
    if (get_rank(self, site) == NO_RANK) {
        reject_site(self, site, "other sites hold all min_sites ranks");
        return;
    }
    fedmq_message_builder_t message = fedmq_begin_message("configure");
    fedmq_put_uint(&message, "group", self->id);
    fedmq_put_uint(&message, "rank", get_rank(self, site));
    fedmq_put_uint(&message, "world_size", self->world_size);
    fedmq_put_text(&message, "config", self->config);
    fedmq_put_uint(&message, "site_timeout_ms", self->timeouts.site_ms);
    fedmq_job_site_send(site, &message);
}

static void perform_action(collective_job_t *self, size_t rank, fedmq_collective_action_t action)
{
    fedmq_error_t err;
    const fedmq_error_t *result = fedmq_collective_state_get_result(self->state);
    if (action == FEDMQ_COLLECTIVE_START_ALL)
        for (size_t i = 0; i < self->world_size; i++)
            send_empty_message(self->sites[i], "start");
    else if (action == FEDMQ_COLLECTIVE_START_ONE)
        send_empty_message(self->sites[rank], "start");
    else if (action == FEDMQ_COLLECTIVE_REJECT)
        reject_site(self, self->sites[rank], "an earlier process of this site has finished");
    else if (action == FEDMQ_COLLECTIVE_RESUME)
        fedmq_collective_transfer_resume(self->transfer, rank);
    else if (action == FEDMQ_COLLECTIVE_END && result->code == FEDMQ_OK)
        fedmq_job_end(self->job, FEDMQ_STATE_FINISHED, nullptr);
    else if (action == FEDMQ_COLLECTIVE_END)
        fedmq_job_fail(self->job, result->code, result->text, result->text);
    else if (action == FEDMQ_COLLECTIVE_COMBINE &&
             !fedmq_collective_transfer_begin(self->transfer, &err))
        fedmq_job_end(self->job, FEDMQ_STATE_FAILED, err.text);
}

static void on_combined(void *owner, const fedmq_error_t *)
{
    collective_job_t *self = owner;
    fedmq_collective_state_on_combined(self->state, self->info->host->now_ms);
    fedmq_job_set_round(self->job, fedmq_collective_state_count_operations(self->state));
}

/* The first `world_size` connected sites by name get the ranks, and the others are rejected. */
static void assign_ranks(collective_job_t *self)
{
    const fedmq_host_t *host = self->info->host;
    size_t site_count = self->indexed_site_count = self->info->site_count, count = 0;
    self->sites = fedmq_job_sort_sites(self->job);
    self->ranks = fedmq_alloc(site_count, sizeof *self->ranks);
    FEDMQ_AUTO_FREE const char **names = fedmq_alloc(site_count, sizeof *names);
    for (size_t i = 0; i < site_count; i++) {
        const fedmq_site_info_t *site = fedmq_job_site_get_info(self->sites[i]);
        bool has_rank = site->connection.session && count < self->world_size;
        self->ranks[site->index] = has_rank ? count : NO_RANK;
        if (site->connection.session) {
            names[count] = site->name;
            self->sites[count++] = self->sites[i];
        }
    }
    self->state = fedmq_collective_state_new(names, self->world_size, self->timeouts, host->now_ms);
    self->transfer = fedmq_collective_transfer_new(host->transport, self->world_size,
                                                   (fedmq_completion_t){on_combined, self});
    fedmq_log(FEDMQ_LOG_INFO, "job %s: starting %zu ranks", self->info->record.name,
              self->world_size);
    for (size_t i = 0; i < count; i++)
        configure_site(self, self->sites[i]);
}

static bool is_stale(const collective_job_t *self, const fedmq_job_site_t *site)
{
    uint64_t id = fedmq_job_site_get_info(site)->connection.collective_id;
    return id && id != self->id;
}

static void connect_site(collective_job_t *self, fedmq_job_site_t *site)
{
    self->connected_count++;
    if (is_stale(self, site))
        reject_site(self, site,
                    "its operations were lost when the broker or the job was restarted; start "
                    "every site again");
    else if (self->state)
        configure_site(self, site);
}

static void disconnect_rank(collective_job_t *self, size_t rank, bool has_left)
{
    fedmq_collective_transfer_set_session(self->transfer, rank, nullptr);
    perform_action(self, rank,
                   fedmq_collective_state_on_disconnect(self->state, rank, has_left,
                                                        self->info->host->now_ms));
}

static void check_timeouts(collective_job_t *self)
{
    uint64_t now_ms = self->info->host->now_ms;
    for (size_t rank = 0; rank < self->world_size; rank++) {
        const fedmq_session_t *session = get_session(self->sites[rank]);
        if (session && fedmq_session_get_info(session).offered_bytes > 0)
            fedmq_collective_state_on_receiving(self->state, rank, now_ms);
    }
    perform_action(self, NO_RANK, fedmq_collective_state_tick(self->state, now_ms));
}

static void handle_event(void *state, const fedmq_job_event_t *event)
{
    collective_job_t *self = state;
    size_t rank = get_rank(self, event->site);
    if (event->kind == FEDMQ_ON_JOB_STARTED)
        start_job(self);
    if (self->id == 0)
        return;
    switch (event->kind) {
    case FEDMQ_ON_JOB_ENDING:
        clear_state(self);
        break;
    case FEDMQ_ON_ADVANCE:
        if (!self->state && self->connected_count >= self->world_size)
            assign_ranks(self);
        break;
    case FEDMQ_ON_TICK:
        if (self->state && self->info->lifecycle == FEDMQ_JOB_RUNNING)
            check_timeouts(self);
        break;
    case FEDMQ_ON_SITE_CONNECTED:
        connect_site(self, event->site);
        break;
    case FEDMQ_ON_SITE_DISCONNECTED:
        self->connected_count--;
        if (rank != NO_RANK && !is_stale(self, event->site))
            disconnect_rank(self, rank, fedmq_job_site_get_info(event->site)->has_left);
        break;
    case FEDMQ_ON_SITE_REVOKED:
        if (rank != NO_RANK)
            disconnect_rank(self, rank, true);
        break;
    default:
        break;
    }
}

static bool handle_call(collective_job_t *self, size_t rank, fedmq_value_t fields,
                        fedmq_collective_action_t *action, fedmq_error_t *err)
{
    fedmq_collective_call_t call;
    fedmq_payload_t payload;
    if (!fedmq_get_collective_call(fields, &call, err) ||
        !fedmq_get_values(fields, fedmq_collective_call_get_bytes(&call), &payload, err))
        return false;
    *action = fedmq_collective_state_on_call(self->state, rank, &call);
    if (*action == FEDMQ_COLLECTIVE_KEEP || *action == FEDMQ_COLLECTIVE_COMBINE)
        fedmq_collective_transfer_add_input(self->transfer, &call, &payload);
    fedmq_collective_transfer_set_session(self->transfer, rank, get_session(self->sites[rank]));
    return true;
}

static bool handle_message(void *state, fedmq_job_site_t *site, fedmq_value_t fields,
                           fedmq_error_t *err)
{
    collective_job_t *self = state;
    const char *type = fields.message->type;
    size_t rank = get_rank(self, site);
    if (rank == NO_RANK)
        return fedmq_reject(err, "\"%s\" needs a rank in a collective job", type);
    uint64_t call_count = fedmq_get_uint(fields, "calls"), now_ms = self->info->host->now_ms;
    uint64_t exit_code = fedmq_get_uint(fields, "exit_code");
    fedmq_collective_action_t action;
    if (!fedmq_message_check(fields.message, err))
        return false;
    if (strcmp(type, "configured") == 0) {
        action = fedmq_collective_state_on_configured(self->state, rank, call_count, now_ms);
    } else if (strcmp(type, "started") == 0) {
        action = fedmq_collective_state_on_started(self->state, rank, now_ms);
    } else if (strcmp(type, "done") == 0) {
        action = fedmq_collective_state_on_done(self->state, rank, exit_code);
        if (action != FEDMQ_COLLECTIVE_END)
            send_empty_message(site, "noted");
    } else if (!handle_call(self, rank, fields, &action, err)) {
        return false;
    }
    perform_action(self, rank, action);
    return true;
}

static const char *get_phase(const void *state, const fedmq_job_site_t *site)
{
    const collective_job_t *self = state;
    size_t rank = get_rank(self, site);
    if (rank != NO_RANK)
        return fedmq_collective_state_get_phase(self->state, rank);
    return self->state ? "idle" : nullptr;
}

static void *create_state(fedmq_job_t *job)
{
    return FEDMQ_NEW(collective_job_t, job, .info = fedmq_job_get_info(job));
}

static void destroy_state(void *state)
{
    clear_state(state);
    free(state);
}

const fedmq_driver_t fedmq_driver_collective = {"collective",  create_state,   handle_event,
                                                destroy_state, handle_message, get_phase};
