/* Requests that read or change the roster. A change is durable before the transport gets it. Work
 * in `roster_queue` runs one item at a time, so an invitation cannot be used twice. */
#include "broker/server/internal.h"

typedef struct roster_work roster_work_t;

/* Applies the change to `after`, which starts as a copy of `before`. */
typedef bool edit_fn(roster_work_t *self, fedmq_error_t *err);

struct roster_work {
    fedmq_async_work_t work; /* work.name names the identity to change */
    const char *action;      /* for the audit log */
    struct {
        fedmq_name_t name;
        uint8_t key[FEDMQ_KEY_BYTES];
        bool is_in_process, stores_receipts;
    } sender;
    uint64_t unknown_version; /* of "confirm_roster"; the rest is of a change */
    edit_fn *edit;
    uint8_t key[FEDMQ_KEY_BYTES];
    fedmq_role_t role;
    uint64_t expires_s;
    fedmq_identity_t before, after; /* without keys if there is no identity of that name */
};

static bool are_keys_equal(const uint8_t *key, const uint8_t *other)
{
    return memcmp(key, other, FEDMQ_KEY_BYTES) == 0;
}

/* Also cancels an open invitation, which could replace the new key. */
static bool set_key(roster_work_t *self)
{
    memcpy(self->after.public_key, self->key, sizeof self->key);
    memset(self->after.invitation_key, 0, sizeof self->after.invitation_key);
    self->after.invited_until_s = 0;
    return true;
}

static bool add_identity(roster_work_t *self, fedmq_error_t *err)
{
    if (fedmq_is_key(self->before.public_key))
        return fedmq_fail(
            err, FEDMQ_EXISTS,
            "%s is enrolled already. To give it a new key, invite it, or revoke it first",
            self->work.name);
    self->after.role = self->role;
    return set_key(self);
}

/* The identity's `public_key` stays valid until the invitation is used. */
static bool invite_identity(roster_work_t *self, fedmq_error_t *err)
{
    if (fedmq_is_key(self->before.public_key) && self->before.role != self->role)
        return fedmq_fail(err, FEDMQ_EXISTS,
                          "%s is enrolled with the role %s: give that --role, or revoke it first",
                          self->before.name, fedmq_get_role_name(self->before.role));
    self->after.role = self->role;
    memcpy(self->after.invitation_key, self->key, sizeof self->key);
    self->after.invited_until_s = self->expires_s;
    return true;
}

static bool replace_key(roster_work_t *self, fedmq_error_t *err)
{
    if (are_keys_equal(self->sender.key, self->before.public_key))
        return set_key(self);
    if (!are_keys_equal(self->sender.key, self->before.invitation_key))
        return fedmq_fail(err, FEDMQ_DENIED, "this key has already been used or replaced");
    if ((uint64_t)time(nullptr) >= self->before.invited_until_s)
        return fedmq_fail(err, FEDMQ_DENIED,
                          "the invitation has expired: request a new one from an admin");
    return set_key(self);
}

static bool revoke_identity(roster_work_t *self, fedmq_error_t *err)
{
    if (!fedmq_is_key(self->before.public_key) && !fedmq_is_key(self->before.invitation_key))
        return fedmq_fail(err, FEDMQ_NOT_FOUND, "no identity is enrolled as %s", self->before.name);
    if (strcmp(self->sender.name, self->before.name) == 0)
        return fedmq_reject(err, "an admin cannot revoke itself, since no admin might remain");
    return set_key(self); /* `key` is zero */
}

/* A change may have been queued behind the rotation or revocation of its sender's key. */
static bool check_sender_key(const roster_work_t *self, fedmq_error_t *err)
{
    fedmq_identity_t sender = fedmq_store_find_identity(self->work.host->store, self->sender.name);
    return self->edit == replace_key || self->sender.is_in_process ||
           are_keys_equal(sender.public_key, self->sender.key) ||
           fedmq_fail(err, FEDMQ_DENIED, "this key has been revoked or replaced");
}

static bool write_change(fedmq_async_work_t *work, fedmq_error_t *err)
{
    auto self = (roster_work_t *)work;
    self->before = self->after = fedmq_store_find_identity(work->host->store, work->name);
    if (check_sender_key(self, err) && self->edit(self, err))
        return fedmq_store_put_identity(work->host->store, &self->after, err);
    self->after = self->before;
    return false;
}

void fedmq_enrol_identity_keys(fedmq_broker_t *broker, const fedmq_identity_t *identity)
{
    fedmq_transport_t *transport = broker->host.transport;
    if (fedmq_is_key(identity->public_key))
        fedmq_transport_enrol(transport, identity->name, identity->role, identity->public_key);
    if (fedmq_is_key(identity->invitation_key))
        fedmq_transport_enrol(transport, identity->name, FEDMQ_ROLE_INVITED,
                              identity->invitation_key);
}

static void revoke_in_jobs(fedmq_broker_t *broker, const char *name)
{
    fedmq_hosted_job_t *job;
    TAILQ_FOREACH (job, &broker->jobs, link) {
        fedmq_job_site_t *site = fedmq_job_find_site(job->core, name);
        fedmq_client_t *client = site ? fedmq_get_site_client(site) : nullptr;
        if (client)
            fedmq_client_close(client, nullptr);
        if (site)
            fedmq_job_site_revoke(site);
        fedmq_abort_orphaned_job(job);
    }
}

static void revoke_old_keys(const roster_work_t *self)
{
    static const fedmq_error_t revoked = {FEDMQ_DENIED, "this kit has been revoked"};
    static const fedmq_error_t replaced = {FEDMQ_RESTARTED, "this kit's key has been replaced"};
    static const fedmq_error_t invalid = {FEDMQ_DENIED, "this invitation is no longer valid"};
    fedmq_transport_t *transport = self->work.host->transport;
    bool is_revoked = !fedmq_is_key(self->after.public_key);
    if (!are_keys_equal(self->before.invitation_key, self->after.invitation_key))
        fedmq_transport_revoke(transport, self->before.invitation_key, &invalid);
    if (are_keys_equal(self->before.public_key, self->after.public_key))
        return;
    fedmq_transport_revoke(transport, self->before.public_key, is_revoked ? &revoked : &replaced);
    if (is_revoked)
        revoke_in_jobs(fedmq_work_get_broker(&self->work), self->before.name);
}

static void audit_roster_write(const roster_work_t *self, const fedmq_error_t *failure)
{
    fedmq_write_audit(fedmq_work_get_broker(&self->work), self->sender.name, self->action,
                      self->work.name, failure);
    fedmq_receipts_reload_roster(&self->work, self->sender.stores_receipts);
}

static void on_change_written(fedmq_async_work_t *work, const fedmq_error_t *failure)
{
    auto self = (const roster_work_t *)work;
    bool is_key_kept = are_keys_equal(self->before.public_key, self->after.public_key);
    audit_roster_write(self, failure);
    /* The removal of a key is broadcast at once, and other changes by fedmq_receipts_tick. */
    if (fedmq_is_key(self->before.public_key) && !is_key_kept)
        fedmq_receipts_broadcast_roster(fedmq_work_get_broker(work));
    fedmq_requester_reply(work->requester, work->request, failure);
    /* A full disk must not keep a revoked site connected, though the admin has to retry. */
    if (!failure || self->edit == revoke_identity)
        revoke_old_keys(self);
    fedmq_identity_t added = self->after;
    if (is_key_kept)
        memset(added.public_key, 0, sizeof added.public_key);
    if (are_keys_equal(added.invitation_key, self->before.invitation_key))
        memset(added.invitation_key, 0, sizeof added.invitation_key);
    if (!failure)
        fedmq_enrol_identity_keys(fedmq_work_get_broker(work), &added);
}

static roster_work_t *create_roster_work(const fedmq_client_t *client, fedmq_value_t fields,
                                         fedmq_work_run_fn *run, fedmq_work_done_fn *done)
{
    roster_work_t *self = fedmq_client_create_work(client, fields, sizeof *self, run, done);
    fedmq_session_info_t sender = fedmq_session_get_info(client->session);
    snprintf(self->sender.name, sizeof self->sender.name, "%s", sender.name);
    memcpy(self->sender.key, sender.public_key, sizeof self->sender.key);
    self->sender.is_in_process = sender.is_in_process;
    self->sender.stores_receipts = client->stores_receipts;
    return self;
}

static bool enqueue_change(fedmq_client_t *client, fedmq_value_t fields, edit_fn *edit,
                           const char *action, fedmq_error_t *err)
{
    fedmq_role_t role = FEDMQ_ROLE_SITE;
    const char *name = edit == replace_key ? fedmq_client_get_name(client)
                                           : fedmq_get_required_text(fields, "name");
    const char *role_name = fedmq_get_text(fields, "role");
    bool has_key = edit != revoke_identity;
    auto key = has_key ? fedmq_get_required_bytes(fields, "key", FEDMQ_KEY_BYTES) : nullptr;
    uint64_t lifetime_s = fedmq_get_choice(fields, "lifetime_s", UINT32_MAX);
    if (!fedmq_message_check(fields.message, err) || !fedmq_name_check(name, "the name", err))
        return false;
    if (role_name && (!fedmq_role_parse(role_name, &role) || !fedmq_role_can_be_enrolled(role)))
        return fedmq_reject(err, "the role must be site, leaf, researcher or admin");
    if (key && !fedmq_is_key(key))
        return fedmq_reject(err, "\"key\" must not be all zeros");
    if (edit == replace_key && client->has_requested_key)
        return fedmq_fail(err, FEDMQ_DENIED, "a connection may request a new key only once");
    client->has_requested_key |= edit == replace_key;

    roster_work_t *self = create_roster_work(client, fields, write_change, on_change_written);
    snprintf(self->work.name, sizeof self->work.name, "%s", name);
    self->edit = edit;
    self->action = action;
    self->role = role;
    self->expires_s = (uint64_t)time(nullptr) + lifetime_s;
    if (key)
        memcpy(self->key, key, sizeof self->key);
    fedmq_async_work_enqueue(&self->work, &client->broker->host, &client->broker->roster_queue);
    return true;
}

bool fedmq_on_enrol(fedmq_client_t *client, fedmq_value_t fields, fedmq_error_t *err)
{
    return enqueue_change(client, fields, add_identity, "add", err);
}

bool fedmq_on_invite(fedmq_client_t *client, fedmq_value_t fields, fedmq_error_t *err)
{
    return enqueue_change(client, fields, invite_identity, "invite", err);
}

bool fedmq_on_revoke(fedmq_client_t *client, fedmq_value_t fields, fedmq_error_t *err)
{
    return enqueue_change(client, fields, revoke_identity, "revoke", err);
}

bool fedmq_on_rekey(fedmq_client_t *client, fedmq_value_t fields, fedmq_error_t *err)
{
    bool is_invited = fedmq_session_get_info(client->session).role == FEDMQ_ROLE_INVITED;
    return enqueue_change(client, fields, replace_key, is_invited ? "join" : "rotate", err);
}

/* Reading the store is safe, since the next change starts only after this call returns. */
static void send_roster(fedmq_async_work_t *work, const fedmq_error_t *)
{
    size_t count;
    const fedmq_identity_t *roster = fedmq_store_get_identities(work->host->store, &count);
    fedmq_message_builder_t reply = fedmq_begin_reply(work->request);
    fedmq_error_t stale_error;
    if (!fedmq_check_roster_current(fedmq_work_get_broker(work), &stale_error))
        fedmq_put_text(&reply, "warning", stale_error.text);
    fedmq_put_list(&reply, "identities");
    for (size_t i = 0; i < count; i++) {
        fedmq_put_map(&reply, nullptr);
        fedmq_put_text(&reply, "name", roster[i].name);
        fedmq_put_text(&reply, "role", fedmq_get_role_name(roster[i].role));
        fedmq_put_flag(&reply, "enrolled", fedmq_is_key(roster[i].public_key));
        fedmq_put_uint(&reply, "connections",
                       fedmq_transport_count_sessions(work->host->transport, roster[i].public_key));
        fedmq_put_uint(&reply, "invited_until_s", roster[i].invited_until_s);
        fedmq_put_end(&reply);
    }
    fedmq_put_end(&reply);
    fedmq_requester_send(work->requester, &reply);
}

bool fedmq_on_roster(fedmq_client_t *client, fedmq_value_t fields, fedmq_error_t *)
{
    roster_work_t *self = create_roster_work(client, fields, nullptr, send_roster);
    fedmq_async_work_enqueue(&self->work, &client->broker->host, &client->broker->roster_queue);
    return true;
}

static bool write_confirmation(fedmq_async_work_t *work, fedmq_error_t *err)
{
    auto self = (const roster_work_t *)work;
    return fedmq_store_confirm_roster(work->host->store, self->unknown_version, err);
}

static void on_confirmed(fedmq_async_work_t *work, const fedmq_error_t *failure)
{
    audit_roster_write((roster_work_t *)work, failure);
    fedmq_requester_reply(work->requester, work->request, failure);
    fedmq_work_get_broker(work)->is_join_queue_pending = true;
}

bool fedmq_on_confirm_roster(fedmq_client_t *client, fedmq_value_t fields, fedmq_error_t *)
{
    roster_work_t *self = create_roster_work(client, fields, write_confirmation, on_confirmed);
    self->action = "confirm";
    self->unknown_version = client->broker->receipts.unknown_roster_version;
    fedmq_async_work_enqueue(&self->work, &client->broker->host, &client->broker->roster_queue);
    return true;
}
