/* The host of the job core: sessions, the list of jobs, and the requests that need no task. All of
 * it runs on the event loop. Messages and completed work only record events; the actions that
 * follow are performed in fedmq_broker_advance, so nothing is freed under a caller. */
#pragma once

#include "broker/aggregate/aggregate.h"
#include "broker/broker.h"
#include "broker/core/driver.h"
#include "broker/http/server.h"
#include "broker/store/history.h"
#include "broker/transport/transport.h"
#include "common/log.h"
#include "common/wire/receipt.h"

#include <czmq.h>
#include <fedmq.h>
#include <jansson.h>

/* The name of the checkpoint from which a job resumes. */
#define FEDMQ_MAIN_MODEL "model"

/* A site that has lost its connection reconnects within this time. */
enum { FEDMQ_RECONNECT_MS = 2500 };

typedef struct fedmq_client fedmq_client_t;
typedef struct fedmq_hosted_job fedmq_hosted_job_t;
typedef struct fedmq_upstream fedmq_upstream_t;
typedef TAILQ_HEAD(, fedmq_client) fedmq_client_queue_t;

struct fedmq_broker {
    fedmq_host_t host;                  /* first, so that a pointer to it converts to the broker */
    struct fedmq_tunnel_server *tunnel; /* nullptr unless it is configured */
    fedmq_upstream_t *upstream;         /* nullptr unless the broker is a leaf */
    char *audit_path;
    fedmq_work_queue_t roster_queue;
    struct {
        fedmq_roster_versions_t roster_versions; /* the event loop's copy of the store's */
        uint64_t unknown_roster_version;         /* the highest from any client, or 0 */
        uint64_t broadcast_roster_version, next_broadcast_ms;
        uint32_t process_id; /* random */
    } receipts;

    zhashx_t *jobs_by_name;
    TAILQ_HEAD(, fedmq_hosted_job) jobs, pending_jobs;
    fedmq_client_queue_t join_queue, admins;
    fedmq_client_queue_t ended_clients; /* sent "end", and still connected */
    bool is_join_queue_pending;
    uint64_t next_join_scan_ms;

    uint64_t monotonic_ms;          /* fedmq_get_time_ms when host.now_ms was set */
    uint64_t reconnect_deadline_ms; /* until then a site may reconnect to receive "end" */
    int stop_fd;
    bool is_stopping;
    fedmq_error_t shutdown_failure; /* of a checkpoint write */

    fedmq_http_t *http;
    fedmq_stats_registry_t *stats; /* nullptr without `http` */
    uint64_t next_stats_ms;
};

/* A job of the core, of which this is the `owner`, with the state that only the host has. */
struct fedmq_hosted_job {
    fedmq_broker_t *broker;
    fedmq_job_t *core;
    const fedmq_job_info_t *info;
    TAILQ_ENTRY(fedmq_hosted_job) link, pending_link;
    bool is_pending;

    fedmq_name_t workflow; /* empty unless it is built in */
    json_t *allowed_sites; /* as keys; nullptr for all */
    uint64_t planned_rounds, min_sites;
    /* At a leaf */
    enum { FEDMQ_OWNER_UNKNOWN, FEDMQ_OWNER_ADMIN, FEDMQ_OWNER_OTHER } upstream_owner;

    uint64_t ended_ms;    /* 0 if it has not ended since the broker started */
    double inherited_rho; /* spent by earlier broker processes */

    fedmq_client_t *controller;
    struct fedmq_workflow_thread *workflow_thread;
    fedmq_requester_t *abort_requester; /* a reference, until the reply at the job's end */
    uint64_t abort_request;
    uint64_t *last_contact_ms; /* by site index, as of the site's last disconnection; or 0 */
    size_t last_contact_capacity;

    LIST_HEAD(, fedmq_pending_checkpoint) checkpoint_queue;
    uint64_t saved_round, next_save_ms;
    bool has_saved;

    fedmq_history_t *history;
    bool has_unread_history;
    fedmq_client_queue_t subscribers;

    fedmq_stats_entry_t *stats; /* nullptr without monitoring */
};

typedef enum { FEDMQ_WORKER, FEDMQ_CONTROLLER, FEDMQ_ADMIN } fedmq_client_kind_t;

/* The owner of a session, which it does not outlive. */
struct fedmq_client {
    fedmq_broker_t *broker;
    fedmq_session_t *session;
    fedmq_requester_t *requester;
    fedmq_client_kind_t kind;
    bool is_leaf;
    uint64_t instance, collective_id;
    bool was_denied, has_requested_key; /* each is written to the audit log only once */

    fedmq_client_queue_t *queue; /* or nullptr */
    TAILQ_ENTRY(fedmq_client) link;
    fedmq_hosted_job_t *job; /* nullptr unless the client is attached */
    fedmq_job_site_t *site;  /* of an attached worker */

    fedmq_name_t requested_job;
    char *accepted_jobs; /* patterns, or nullptr */
    bool is_rejoining;
    bool is_job_unnamed; /* by the user: `requested_job`, if any, is from an earlier "joined" */
    bool is_distributed; /* its process is one rank of several, as under torchrun */
    uint64_t process_id; /* random; 0 if the client sent none */
    char *wait_message;  /* the last text sent, or nullptr */
    uint64_t arrived_ms, ping_ms, pong_ms;

    bool stores_receipts;
    fedmq_receipt_t *budget_receipts; /* from "hello", with a valid MAC */
    size_t budget_receipt_count;

    struct {
        fedmq_chunk_receiver_t *receiver;
        fedmq_snapshot_t model;
        uint64_t request;
    } put;
    struct {
        uint64_t request, offset, skip_bytes;
        bool accepts_fragments; /* of a line */
    } history;
};

/* Handles a request. On failure the caller sends `err` as the reply. */
typedef bool fedmq_handler_fn(fedmq_client_t *client, fedmq_value_t fields, fedmq_error_t *err);

static inline fedmq_broker_t *fedmq_work_get_broker(const fedmq_async_work_t *work)
{
    return (fedmq_broker_t *)work->host;
}

static inline fedmq_hosted_job_t *fedmq_get_hosted_job(const fedmq_job_t *core)
{
    return fedmq_job_get_info(core)->owner;
}

/* nullptr unless `site` is connected. */
static inline fedmq_client_t *fedmq_get_site_client(const fedmq_job_site_t *site)
{
    return fedmq_job_site_get_info(site)->connection.owner;
}

/* broker.c: the parts of an iteration that follow from events, and from the time */
void fedmq_broker_advance(fedmq_broker_t *self);
void fedmq_broker_tick(fedmq_broker_t *self);

/* registry.c */
extern const fedmq_reducer_t *const fedmq_reducers[];
const fedmq_driver_t *fedmq_find_driver(const char *name);

/* dispatch.c */
fedmq_transport_events_t fedmq_get_transport_events(fedmq_broker_t *broker);

/* client.c */
const char *fedmq_client_get_name(const fedmq_client_t *self);
void fedmq_client_set_queue(fedmq_client_t *self, fedmq_client_queue_t *queue);
void fedmq_client_attach_site(fedmq_client_t *self, fedmq_job_site_t *site);
void fedmq_client_attach_controller(fedmq_client_t *self, fedmq_hosted_job_t *job);
void fedmq_client_detach(fedmq_client_t *self, bool is_permanent);
/* Detaches the client at once, and closes its session. */
void fedmq_client_close(fedmq_client_t *self, const fedmq_error_t *error);
/* A client in another process then reconnects. */
void fedmq_client_close_for_shutdown(fedmq_client_t *self);
/* `failure` is nullptr if the job finished. */
void fedmq_client_send_job_end(fedmq_client_t *self, const fedmq_error_t *failure);
/* As fedmq_async_work_new, for the request in `fields`. */
void *fedmq_client_create_work(const fedmq_client_t *self, fedmq_value_t fields, size_t bytes,
                               fedmq_work_run_fn *run, fedmq_work_done_fn *done);

/* audit.c; `denial` is nullptr if the action was allowed */
void fedmq_write_audit(const fedmq_broker_t *broker, const char *identity, const char *action,
                       const char *subject, const fedmq_error_t *denial);

/* job_table.c */
bool fedmq_check_job_addable(fedmq_broker_t *broker, const char *name, fedmq_error_t *err);
fedmq_hosted_job_t *fedmq_add_job(fedmq_broker_t *broker, fedmq_job_record_t record,
                                  fedmq_job_lifecycle_t lifecycle);
void fedmq_remove_job(fedmq_hosted_job_t *job);
void fedmq_set_job_pending(fedmq_hosted_job_t *job, bool is_pending);

/* job_events.c */
void fedmq_handle_job_event(const fedmq_job_event_t *event);
/* Returns free model buffers, and the heap that chunks in flight have used, to the kernel. */
void fedmq_release_free_memory(fedmq_broker_t *broker);

/* job_access.c */
bool fedmq_is_job_listed(const fedmq_hosted_job_t *job);
/* A researcher has access only to its own jobs, and a site only to those that allow it. */
bool fedmq_has_job_access(const fedmq_client_t *client, const fedmq_hosted_job_t *job);
bool fedmq_check_job_access(const fedmq_client_t *client, const fedmq_hosted_job_t *job,
                            fedmq_error_t *err);
fedmq_hosted_job_t *fedmq_find_job(const fedmq_client_t *client, const char *name,
                                   fedmq_error_t *err);
bool fedmq_is_job_admin_owned(const fedmq_hosted_job_t *job);
/* Aborts a running job whose owner is not enrolled, and returns true in that case. */
bool fedmq_abort_orphaned_job(fedmq_hosted_job_t *job);
/* Makes `client` the owner of an ended job whose owner is not enrolled. */
void fedmq_adopt_orphaned_job(fedmq_hosted_job_t *job, const fedmq_client_t *client);

/* join_queue.c */
void fedmq_join_queue_add(fedmq_client_t *client);
void fedmq_join_queue_advance(fedmq_broker_t *broker);

/* job_requests.c, identity_requests.c, model_transfers.c and model_requests.c */
fedmq_handler_fn fedmq_on_check, fedmq_on_submit, fedmq_on_abort, fedmq_on_resume, fedmq_on_delete;
fedmq_handler_fn fedmq_on_enrol, fedmq_on_invite, fedmq_on_rekey, fedmq_on_revoke, fedmq_on_roster;
fedmq_handler_fn fedmq_on_confirm_roster, fedmq_on_put, fedmq_on_get;
fedmq_handler_fn fedmq_on_select, fedmq_on_merge, fedmq_on_control, fedmq_on_apply;
void fedmq_enrol_identity_keys(fedmq_broker_t *broker, const fedmq_identity_t *identity);
void fedmq_clear_put(fedmq_client_t *client);

/* status.c */
fedmq_handler_fn fedmq_on_status;
const char *fedmq_get_job_state(const fedmq_hosted_job_t *job);
fedmq_phase_t fedmq_get_site_phase(const fedmq_job_site_t *site); /* even if it is disconnected */

/* checkpoint_queue.c */
fedmq_handler_fn fedmq_on_save, fedmq_on_load;
void fedmq_checkpoint_queue_advance(fedmq_hosted_job_t *job);
void fedmq_checkpoint_queue_flush(fedmq_hosted_job_t *job);
void fedmq_checkpoint_queue_clear(fedmq_hosted_job_t *job);

/* job_history.c */
fedmq_handler_fn fedmq_on_history;
/* At a run's first task: drops the lines of the rounds and tasks that are about to be repeated. */
bool fedmq_job_history_rewind(fedmq_broker_task_t *task, fedmq_error_t *err);
void fedmq_job_history_append(fedmq_hosted_job_t *job, const fedmq_task_info_t *task);
void fedmq_job_history_notify(fedmq_hosted_job_t *job);
json_t *fedmq_job_history_read_last(fedmq_hosted_job_t *job);

/* monitoring.c */
bool fedmq_monitoring_start(fedmq_broker_t *broker, const fedmq_broker_settings_t *settings,
                            fedmq_error_t *err);
void fedmq_monitoring_tick(fedmq_broker_t *broker);
void fedmq_monitoring_update_site(const fedmq_job_site_t *site);
void fedmq_monitoring_handle_event(const fedmq_hosted_job_t *job, const fedmq_job_event_t *event);

/* receipts.c */
void fedmq_receipts_init(fedmq_broker_t *broker);
/* Verifies the receipts in `hello`, and sends the roster receipt. Call after "welcome". */
void fedmq_receipts_handle_hello(fedmq_client_t *client, fedmq_value_t hello);
/* Raises a running job's privacy spend to that in the receipts of a joining `client`. */
void fedmq_receipts_restore_spend(const fedmq_client_t *client, fedmq_hosted_job_t *job);
/* Sends the job's durable privacy spend. `client` may be nullptr. */
void fedmq_receipts_send_budget(const fedmq_client_t *client, const fedmq_hosted_job_t *job);
/* Only from the `done` of roster work: copies the store's roster versions, and sends the receipt
 * to `work->requester` if `stores_receipts`. */
void fedmq_receipts_reload_roster(const fedmq_async_work_t *work, bool stores_receipts);
/* Sends the roster's receipt to all workers and controllers, once for each version. */
void fedmq_receipts_broadcast_roster(fedmq_broker_t *broker);
/* Broadcasts at most once a second, so that enrolling many sites does not cost quadratic time. */
void fedmq_receipts_tick(fedmq_broker_t *broker);
/* Fails with FEDMQ_DENIED while the roster is stale. */
bool fedmq_check_roster_current(const fedmq_broker_t *broker, fedmq_error_t *err);

/* workflow_thread.c */
void fedmq_workflow_thread_start(fedmq_hosted_job_t *job);
void fedmq_workflow_thread_reap(fedmq_hosted_job_t *job);
void fedmq_workflow_thread_stop(fedmq_hosted_job_t *job);

/* upstream.c. The first four also accept the nullptr of a broker that is not a leaf. */
void fedmq_upstream_destroy(fedmq_upstream_t **self_p);
int fedmq_upstream_get_wakeup_fd(const fedmq_upstream_t *self);
void fedmq_upstream_advance(fedmq_upstream_t *self); /* at each tick, and at each wakeup */
/* True at a restarted leaf until the parent has reported the owner of each running job. */
bool fedmq_upstream_is_owner_pending(const fedmq_upstream_t *self);
bool fedmq_upstream_open(fedmq_broker_t *broker, const char *kit_path, fedmq_error_t *err);
bool fedmq_upstream_rejoin_jobs(fedmq_upstream_t *self, fedmq_error_t *err);
/* Requests the job of a site in the join queue. Call it repeatedly while the site waits. */
bool fedmq_upstream_request_job(const fedmq_client_t *site, fedmq_error_t *err);
/* The parent's "waiting" text for the job of `site`, or nullptr. The caller frees the text. */
char *fedmq_upstream_format_wait_message(const fedmq_client_t *site);
