/* The transport's callbacks: admits clients, checks their permissions, and routes messages. */
#include "broker/server/internal.h"

enum {
    WORKERS = 1 << FEDMQ_WORKER,
    CONTROLLERS = 1 << FEDMQ_CONTROLLER,
    /* On a connection of kind "admin", by the role of the kit */
    ADMINS = 1 << FEDMQ_ADMIN,
    RESEARCHERS = ADMINS << 1,
    SITES = ADMINS << 2,
    INVITED = ADMINS << 3,
    MANAGERS = ADMINS | RESEARCHERS,

    AUDITED = ADMINS << 4, /* if the sender is in MANAGERS */
    NEEDS_CURRENT_ROSTER = ADMINS << 5,
    ROOT_ONLY = ADMINS << 6,
};

static const char *const kind_names[] = {
    [FEDMQ_WORKER] = "worker", [FEDMQ_CONTROLLER] = "controller", [FEDMQ_ADMIN] = "admin"};

static bool forward_to_job(fedmq_client_t *client, fedmq_value_t fields, fedmq_error_t *err)
{
    return fedmq_job_handle_message(client->job->core, client->site, fields, err);
}

static const struct route {
    const char *type;
    fedmq_handler_fn *handle;
    unsigned flags;
} routes[] = {
    {"update", forward_to_job, WORKERS},
    {"idle", forward_to_job, WORKERS},
    {"secure", forward_to_job, WORKERS},
    {"census", forward_to_job, WORKERS},
    {"call", forward_to_job, WORKERS},
    {"configured", forward_to_job, WORKERS},
    {"started", forward_to_job, WORKERS},
    {"done", forward_to_job, WORKERS},
    {"start", forward_to_job, CONTROLLERS},
    {"save", fedmq_on_save, CONTROLLERS},
    {"review", forward_to_job, CONTROLLERS},
    {"cancel", forward_to_job, CONTROLLERS},
    {"finish", forward_to_job, CONTROLLERS},
    {"select", fedmq_on_select, CONTROLLERS},
    {"merge", fedmq_on_merge, CONTROLLERS},
    {"control", fedmq_on_control, CONTROLLERS},
    {"apply", fedmq_on_apply, CONTROLLERS},
    {"load", fedmq_on_load, CONTROLLERS | MANAGERS | AUDITED | NEEDS_CURRENT_ROSTER},
    {"put", fedmq_on_put, CONTROLLERS | MANAGERS},
    {"get", fedmq_on_get, CONTROLLERS | MANAGERS | NEEDS_CURRENT_ROSTER},
    {"status", fedmq_on_status, MANAGERS | SITES},
    {"history", fedmq_on_history, MANAGERS},
    {"check", fedmq_on_check, MANAGERS | ROOT_ONLY},
    {"submit", fedmq_on_submit, MANAGERS | ROOT_ONLY},
    {"abort", fedmq_on_abort, MANAGERS | AUDITED | ROOT_ONLY},
    {"resume", fedmq_on_resume, MANAGERS | AUDITED | ROOT_ONLY},
    {"delete", fedmq_on_delete, MANAGERS | AUDITED},
    {"roster", fedmq_on_roster, ADMINS},
    {"enrol", fedmq_on_enrol, ADMINS},
    {"invite", fedmq_on_invite, ADMINS},
    {"revoke", fedmq_on_revoke, ADMINS},
    {"confirm_roster", fedmq_on_confirm_roster, ADMINS},
    {"rekey", fedmq_on_rekey, MANAGERS | SITES | INVITED},
};

static bool deny_role(const char *subject, bool needs_site, fedmq_session_info_t info,
                      fedmq_error_t *err)
{
    return fedmq_fail(err, FEDMQ_DENIED, "%s needs %s kit, and %s is %s %s: use %s", subject,
                      needs_site ? "a site's" : "an admin's", info.name,
                      info.role == FEDMQ_ROLE_ADMIN     ? "an"
                      : info.role == FEDMQ_ROLE_INVITED ? "only"
                                                        : "a",
                      fedmq_get_role_name(info.role),
                      needs_site ? "a kit from the directory sites/ that `fedmq init` created"
                                 : "the admin.kit that `fedmq init` created");
}

static bool check_is_root(const fedmq_broker_t *broker, fedmq_error_t *err)
{
    return !broker->upstream ||
           fedmq_fail(err, FEDMQ_DENIED,
                      "this broker is a leaf: jobs are started and stopped at its root");
}

static bool check_role(const fedmq_client_t *client, fedmq_error_t *err)
{
    fedmq_session_info_t info = fedmq_session_get_info(client->session);
    if (client->kind == FEDMQ_WORKER && !fedmq_role_is_site(info.role))
        return deny_role("a worker", true, info, err);
    if (client->kind == FEDMQ_CONTROLLER && !fedmq_role_manages_jobs(info.role))
        return deny_role("a controller", false, info, err);
    if (client->is_leaf && info.role != FEDMQ_ROLE_LEAF)
        return fedmq_fail(err, FEDMQ_DENIED, "%s is not enrolled as a leaf", info.name);
    return client->kind != FEDMQ_CONTROLLER || check_is_root(client->broker, err);
}

static bool on_hello(void *broker, fedmq_session_t *session, fedmq_value_t hello,
                     fedmq_error_t *err)
{
    const char *kind = fedmq_get_required_text(hello, "kind"), *job = fedmq_get_text(hello, "job");
    const char *accepted_jobs = fedmq_get_text(hello, "accepts");
    fedmq_client_t client = {.broker = broker,
                             .session = session,
                             .is_leaf = fedmq_get_flag(hello, "leaf"),
                             .instance = fedmq_get_uint(hello, "instance"),
                             .collective_id = fedmq_get_uint(hello, "group"),
                             .process_id = fedmq_get_uint(hello, "process"),
                             .is_distributed = fedmq_get_flag(hello, "distributed"),
                             .is_job_unnamed = !job || fedmq_get_flag(hello, "unnamed"),
                             .is_rejoining = fedmq_get_flag(hello, "rejoining")};
    if (!fedmq_message_check(hello.message, err) ||
        (job && !fedmq_name_check(job, "job name", err)))
        return false;
    while (strcmp(kind, kind_names[client.kind]) != 0)
        if (client.kind++ == FEDMQ_ADMIN)
            return fedmq_reject(err, "\"kind\" must be worker, controller or admin");
    if (!check_role(&client, err))
        return false;
    if (client.kind == FEDMQ_CONTROLLER && !job)
        return fedmq_reject(err, "a controller needs the name of its job");
    snprintf(client.requested_job, sizeof client.requested_job, "%s", job ? job : "");

    fedmq_client_t *self = memcpy(fedmq_alloc(1, sizeof client), &client, sizeof client);
    self->requester = fedmq_requester_new(&self->broker->host, session);
    self->accepted_jobs = accepted_jobs ? fedmq_format("%.255s", accepted_jobs) : nullptr;
    fedmq_session_welcome(session, self);
    fedmq_receipts_handle_hello(self, hello);
    if (self->kind == FEDMQ_ADMIN)
        fedmq_client_set_queue(self, &self->broker->admins);
    else
        fedmq_join_queue_add(self);
    return true;
}

static unsigned get_sender_flag(fedmq_client_kind_t kind, fedmq_role_t role)
{
    if (kind != FEDMQ_ADMIN || role == FEDMQ_ROLE_ADMIN)
        return 1U << kind;
    return role == FEDMQ_ROLE_RESEARCHER ? RESEARCHERS : fedmq_role_is_site(role) ? SITES : INVITED;
}

static bool deny_message(fedmq_client_t *self, const struct route *route, fedmq_error_t *err)
{
    fedmq_session_info_t info = fedmq_session_get_info(self->session);
    if (info.role != FEDMQ_ROLE_ADMIN && !(route->flags & WORKERS))
        deny_role("this request", false, info, err);
    else
        fedmq_fail(err, FEDMQ_DENIED, "%s may not send \"%s\" on a connection of kind \"%s\"",
                   info.name, route->type, kind_names[self->kind]);
    if (!self->was_denied)
        fedmq_write_audit(self->broker, info.name, route->type, "", err);
    self->was_denied = true;
    return false;
}

static bool call_handler(fedmq_client_t *self, const struct route *route, fedmq_value_t fields,
                         fedmq_error_t *err)
{
    fedmq_session_info_t info = fedmq_session_get_info(self->session);
    unsigned sender = get_sender_flag(self->kind, info.role);
    if (!(route->flags & sender))
        return deny_message(self, route, err);
    /* Without a running job the client gets "end", which completes all of its requests. */
    if (self->kind != FEDMQ_ADMIN &&
        (!self->job || self->job->info->lifecycle != FEDMQ_JOB_RUNNING))
        return true;
    bool needs_current_roster = route->flags & NEEDS_CURRENT_ROSTER && !info.is_in_process;
    bool is_handled = (!(route->flags & ROOT_ONLY) || check_is_root(self->broker, err)) &&
                      (!needs_current_roster || fedmq_check_roster_current(self->broker, err)) &&
                      route->handle(self, fields, err);
    if (route->flags & AUDITED && sender & MANAGERS && (is_handled || err->code == FEDMQ_DENIED))
        fedmq_write_audit(self->broker, info.name, route->type,
                          fedmq_get_required_text(fields, "job"), is_handled ? nullptr : err);
    return is_handled;
}

static bool route_message(fedmq_client_t *self, const fedmq_message_t *message, fedmq_error_t *err)
{
    for (size_t i = 0; i < FEDMQ_COUNT(routes); i++)
        if (strcmp(routes[i].type, message->type) == 0)
            return call_handler(self, &routes[i], message->fields, err);
    return fedmq_reject(err, "unknown message type \"%.40s\"", message->type);
}

static bool on_message(void *owner, fedmq_message_t *message, fedmq_error_t *err)
{
    fedmq_client_t *self = owner;
    fedmq_requester_release_handles(self->requester, message->fields);
    if (strcmp(message->type, "pong") == 0) {
        self->pong_ms = self->broker->host.now_ms;
    } else if (strcmp(message->type, "bye") == 0) {
        fedmq_client_detach(self, true);
        fedmq_session_close(self->session, nullptr);
    } else if (strcmp(message->type, "release") != 0 && !route_message(self, message, err)) {
        uint64_t request = fedmq_get_uint(message->fields, "request");
        if (request == 0)
            return false;
        fedmq_requester_reply(self->requester, request, err);
    }
    return true;
}

static void on_pulled(void *owner)
{
    const fedmq_client_t *self = owner;
    if (self->site)
        fedmq_monitoring_update_site(self->site);
}

static void on_close(void *owner)
{
    fedmq_client_t *self = owner;
    if (self->site && !self->broker->is_stopping)
        fedmq_log_rate_limited(FEDMQ_LOG_WARNING, "job %s: lost the connection of %s",
                               self->job->info->record.name,
                               fedmq_job_site_get_info(self->site)->name);
    fedmq_client_detach(self, false);
    fedmq_clear_put(self);
    fedmq_requester_close(&self->requester);
    free(self->accepted_jobs);
    free(self->wait_message);
    free(self->budget_receipts);
    free(self);
}

fedmq_transport_events_t fedmq_get_transport_events(fedmq_broker_t *broker)
{
    return (fedmq_transport_events_t){on_hello, on_message, on_pulled, on_close, broker};
}
