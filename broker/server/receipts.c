/* Detects a restore from a backup, by the receipts (common/wire/receipt.h) that clients return. */
#include "broker/reducers/privacy.h"
#include "broker/rules/privacy.h"
#include "broker/server/internal.h"

#include <sodium.h>

enum { BROADCAST_INTERVAL_MS = 1000 };

static void compute_mac(const fedmq_broker_t *broker, const fedmq_receipt_t *receipt,
                        uint8_t mac[static sizeof receipt->mac])
{
    uint8_t key[crypto_generichash_KEYBYTES];
    crypto_kdf_derive_from_key(key, sizeof key, 1, "receipts",
                               fedmq_store_get_broker_kit(broker->host.store)->secret_key);
    crypto_generichash(mac, sizeof receipt->mac, (const uint8_t *)receipt,
                       offsetof(fedmq_receipt_t, mac), key, sizeof key);
    sodium_memzero(key, sizeof key);
}

static bool is_authentic(const fedmq_broker_t *broker, const fedmq_receipt_t *receipt)
{
    uint8_t expected[sizeof receipt->mac];
    compute_mac(broker, receipt, expected);
    return sodium_memcmp(expected, receipt->mac, sizeof expected) == 0;
}

static void send_receipt(const fedmq_broker_t *broker, const fedmq_requester_t *recipient,
                         fedmq_receipt_t receipt)
{
    if (receipt.sequence == 0)
        return;
    receipt.version = FEDMQ_RECEIPT_VERSION;
    memcpy(receipt.broker_key_prefix, fedmq_store_get_broker_kit(broker->host.store)->public_key,
           sizeof receipt.broker_key_prefix);
    receipt.issued_s = (uint32_t)time(nullptr);
    receipt.process_id = broker->receipts.process_id;
    compute_mac(broker, &receipt, receipt.mac);
    fedmq_message_builder_t message = fedmq_begin_message("receipt");
    fedmq_put_bytes(&message, "receipt", &receipt, sizeof receipt);
    fedmq_requester_send(recipient, &message);
}

void fedmq_receipts_send_budget(const fedmq_client_t *client, const fedmq_hosted_job_t *job)
{
    if (client && client->stores_receipts)
        send_receipt(client->broker, client->requester,
                     (fedmq_receipt_t){.kind = FEDMQ_RECEIPT_BUDGET,
                                       .job_id = job->info->record.id,
                                       .rho = job->info->durable_rho,
                                       .delta = job->info->record.privacy.delta});
}

static fedmq_receipt_t get_roster_receipt(const fedmq_broker_t *broker)
{
    uint64_t version = fedmq_roster_versions_get_latest(&broker->receipts.roster_versions);
    return (fedmq_receipt_t){.kind = FEDMQ_RECEIPT_ROSTER, .sequence = version};
}

static void send_roster_receipt(const fedmq_client_t *client)
{
    if (client && client->stores_receipts)
        send_receipt(client->broker, client->requester, get_roster_receipt(client->broker));
}

void fedmq_receipts_broadcast_roster(fedmq_broker_t *broker)
{
    uint64_t version = get_roster_receipt(broker).sequence;
    if (version == broker->receipts.broadcast_roster_version)
        return;
    broker->receipts.broadcast_roster_version = version;
    broker->receipts.next_broadcast_ms = broker->host.now_ms + BROADCAST_INTERVAL_MS;
    const fedmq_client_t *client;
    TAILQ_FOREACH (client, &broker->join_queue, link)
        send_roster_receipt(client);
    const fedmq_hosted_job_t *job;
    TAILQ_FOREACH (job, &broker->jobs, link) {
        send_roster_receipt(job->controller);
        for (size_t i = 0; i < job->info->site_count; i++)
            send_roster_receipt(fedmq_get_site_client(job->info->sites[i]));
    }
}

void fedmq_receipts_tick(fedmq_broker_t *broker)
{
    if (broker->host.now_ms >= broker->receipts.next_broadcast_ms)
        fedmq_receipts_broadcast_roster(broker);
}

void fedmq_receipts_reload_roster(const fedmq_async_work_t *work, bool stores_receipts)
{
    fedmq_broker_t *broker = fedmq_work_get_broker(work);
    broker->receipts.roster_versions = *fedmq_store_get_roster_versions(broker->host.store);
    if (stores_receipts)
        send_receipt(broker, work->requester, get_roster_receipt(broker));
}

bool fedmq_check_roster_current(const fedmq_broker_t *broker, fedmq_error_t *err)
{
    const fedmq_roster_versions_t *versions = &broker->receipts.roster_versions;
    return (!versions->is_stale &&
            fedmq_roster_versions_contain(versions, broker->receipts.unknown_roster_version)) ||
           fedmq_fail(err, FEDMQ_DENIED,
                      "the broker's roster is stale: it was restored from a backup and may admit "
                      "revoked keys, so no model is served. An admin checks `fedmq site list`, "
                      "repeats the lost revocations, and runs `fedmq site confirm`");
}

void fedmq_receipts_init(fedmq_broker_t *broker)
{
    broker->receipts.process_id = arc4random();
    broker->receipts.roster_versions = *fedmq_store_get_roster_versions(broker->host.store);
    fedmq_error_t err;
    if (!fedmq_check_roster_current(broker, &err))
        fedmq_log(FEDMQ_LOG_ERROR, "%s", err.text);
}

/* The clients reconnect and wait in the join queue. A job without a controller has no timeouts. */
static void suspend_jobs(fedmq_broker_t *broker)
{
    static const fedmq_error_t cause = {FEDMQ_RESTARTED, "its roster is stale"};
    const fedmq_hosted_job_t *job;
    TAILQ_FOREACH (job, &broker->jobs, link) {
        if (job->info->lifecycle != FEDMQ_JOB_RUNNING)
            continue;
        if (job->controller)
            fedmq_client_close(job->controller, &cause);
        for (size_t i = 0; i < job->info->site_count; i++)
            if (fedmq_get_site_client(job->info->sites[i]))
                fedmq_client_close(fedmq_get_site_client(job->info->sites[i]), &cause);
    }
}

typedef struct {
    fedmq_async_work_t work;
    uint64_t unknown_version;
} stale_mark_t;

static bool write_stale_mark(fedmq_async_work_t *work, fedmq_error_t *err)
{
    return fedmq_store_mark_roster_stale(work->host->store, ((stale_mark_t *)work)->unknown_version,
                                         err);
}

static void on_stale_mark_written(fedmq_async_work_t *work, const fedmq_error_t *failure)
{
    if (failure)
        fedmq_log(FEDMQ_LOG_ERROR, "cannot record that the roster is stale: %s", failure->text);
    fedmq_receipts_reload_roster(work, false);
}

static void check_roster_version(const fedmq_client_t *client, uint64_t version)
{
    fedmq_broker_t *broker = client->broker;
    if (fedmq_roster_versions_contain(&broker->receipts.roster_versions, version))
        return;
    fedmq_error_t err;
    bool was_current = fedmq_check_roster_current(broker, &err);
    uint64_t *highest_version = &broker->receipts.unknown_roster_version;
    *highest_version = was_current ? version : FEDMQ_MAX(*highest_version, version);
    if (!was_current)
        return;
    fedmq_check_roster_current(broker, &err);
    fedmq_log(FEDMQ_LOG_ERROR, "%s has a receipt for a lost roster change; %s",
              fedmq_client_get_name(client), err.text);
    fedmq_write_audit(broker, fedmq_client_get_name(client), "stale_roster", "", nullptr);
    suspend_jobs(broker);
    stale_mark_t *mark =
        fedmq_async_work_new(sizeof *mark, write_stale_mark, on_stale_mark_written);
    mark->unknown_version = version;
    fedmq_async_work_enqueue(&mark->work, &broker->host, &broker->roster_queue);
}

/* A receipt that is malformed or fails its MAC is ignored: it may be from another federation. */
void fedmq_receipts_handle_hello(fedmq_client_t *client, fedmq_value_t hello)
{
    fedmq_value_t list = fedmq_get_field(hello, "receipts");
    size_t count = FEDMQ_MIN(fedmq_as_count(list), FEDMQ_MAX_RECEIPTS);
    client->stores_receipts = list.object != nullptr;
    client->budget_receipts = fedmq_alloc(count, sizeof *client->budget_receipts);
    for (size_t i = 0; i < count; i++) {
        fedmq_receipt_t receipt;
        auto bytes = fedmq_get_required_bytes(fedmq_get_item(list, i), "receipt", sizeof receipt);
        if (!bytes || !is_authentic(client->broker, memcpy(&receipt, bytes, sizeof receipt)))
            continue;
        if (receipt.kind == FEDMQ_RECEIPT_ROSTER)
            check_roster_version(client, receipt.sequence);
        else if (receipt.kind == FEDMQ_RECEIPT_BUDGET)
            client->budget_receipts[client->budget_receipt_count++] = receipt;
    }
    send_roster_receipt(client);
}

void fedmq_receipts_restore_spend(const fedmq_client_t *client, fedmq_hosted_job_t *job)
{
    static const fedmq_error_t overdrawn = {FEDMQ_RESTARTED,
                                            "the open tasks exceed the corrected privacy budget"};
    const fedmq_job_record_t *record = &job->info->record;
    for (size_t i = 0; i < client->budget_receipt_count; i++) {
        const fedmq_receipt_t *receipt = &client->budget_receipts[i];
        if (receipt->job_id != record->id || receipt->rho <= job->inherited_rho ||
            receipt->process_id == job->broker->receipts.process_id)
            continue;
        /* This process's spend is in no earlier process's receipt, so it counts in addition. */
        double rho = receipt->rho + (record->privacy.rho - job->inherited_rho);
        double delta = record->privacy.delta == 0 ? receipt->delta : record->privacy.delta;
        job->inherited_rho = receipt->rho;
        fedmq_job_save_privacy_spend(job->core, rho, delta, nullptr);
        fedmq_log(
            FEDMQ_LOG_WARNING,
            "job %s: %s has a receipt for privacy spend that a restore lost; epsilon is now %.4g",
            record->name, fedmq_client_get_name(client), fedmq_compute_epsilon(rho, delta));
        /* The controller starts its tasks again, and the privacy reducer rejects them. */
        if (job->controller && fedmq_privacy_is_overdrawn(job->core))
            fedmq_client_close(job->controller, &overdrawn);
    }
}
