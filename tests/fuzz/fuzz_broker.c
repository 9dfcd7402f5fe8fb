/* Fuzzes a complete broker above its sockets. Lines that start with 'a' or 'b' come from that site,
 * and lines with 'c' or 'd' from an admin. An uppercase letter disconnects the peer first, and 't'
 * advances the clock. The linker wraps the routers' send and drop functions with this file's. */
#include "broker/server/internal.h"
#include "broker/store/paths.h"
#include "broker/transport/state.h"
#include "tests/fuzz/script.h"

#include <poll.h>

enum { PEER_COUNT = 4, TIME_STEP_MS = 4000 };

static const char *const users[PEER_COUNT] = {"a", "b", "admin", "admin"};
static fedmq_connection_t peers[PEER_COUNT];
static fedmq_broker_t *broker;
static char directory[] = "/dev/shm/fedmq-fuzz-XXXXXX";

typeof(fedmq_connection_send) __real_fedmq_connection_send;
typeof(fedmq_connection_drop) __real_fedmq_connection_drop;

static bool is_peer(const fedmq_connection_t *connection)
{
    return connection->router == &broker->host.transport->control;
}

/* For any input, every message that the broker sends must parse at a client. */
bool __wrap_fedmq_connection_send(fedmq_connection_t *connection, zmq_msg_t *frame)
{
    if (!is_peer(connection))
        return __real_fedmq_connection_send(connection, frame);
    if (!fedmq_is_chunk(zmq_msg_data(frame), zmq_msg_size(frame))) {
        fedmq_message_t message;
        fedmq_error_t err;
        bool is_open = fedmq_message_open(&message, zmq_msg_data(frame), zmq_msg_size(frame), &err);
        assert(is_open);
        fedmq_get_success(message.fields, &err);
        assert(fedmq_message_check(&message, &err));
        fedmq_message_close(&message);
    }
    zmq_msg_close(frame);
    return true;
}

void __wrap_fedmq_connection_drop(fedmq_connection_t *connection, uint64_t grace_ms)
{
    if (is_peer(connection))
        connection->owner = nullptr;
    else
        __real_fedmq_connection_drop(connection, grace_ms);
}

static bool finish_work(fedmq_pool_t *pool)
{
    if (fedmq_pool_is_idle(pool))
        return false;
    poll(&(struct pollfd){fedmq_pool_get_descriptor(pool), POLLIN, 0}, 1, -1);
    fedmq_pool_collect(pool);
    return true;
}

static void run_until_idle(void)
{
    do {
        fedmq_transport_process_events(broker->host.transport, broker->host.now_ms);
        fedmq_broker_advance(broker);
    } while (finish_work(broker->host.pool) || finish_work(broker->host.disk_pool) ||
             fedmq_transport_is_pending(broker->host.transport));
}

static void disconnect_peer(fedmq_connection_t *peer)
{
    if (peer->owner)
        fedmq_on_connection_closed(peer->owner, peer);
    peer->owner = nullptr;
}

static void remove_jobs(void)
{
    for (fedmq_hosted_job_t *job; (job = TAILQ_FIRST(&broker->jobs));) {
        fedmq_job_end(job->core, FEDMQ_STATE_ABORTED, nullptr);
        run_until_idle();
        assert(job->info->lifecycle == FEDMQ_JOB_ENDED);
        bool is_deleted =
            fedmq_store_delete_job(broker->host.store, job->info->record.name, &(fedmq_error_t){});
        assert(is_deleted);
        fedmq_remove_job(job);
    }
}

static void remove_broker(void)
{
    fedmq_broker_destroy(&broker);
    store_remove(directory, &(fedmq_error_t){});
}

int LLVMFuzzerInitialize(void)
{
    /* Port 0 selects an ephemeral port, to which no client connects. */
    fedmq_broker_settings_t settings = {.directory = mkdtemp(directory),
                                        .listen.host = "127.0.0.1",
                                        .threads = 1,
                                        .one_port = true};
    fedmq_address_t advertised_address = {.host = "127.0.0.1", .port = FEDMQ_DEFAULT_PORT};
    fedmq_error_t err;
    if (fedmq_store_create(directory, &advertised_address, users, 2, 0, &err))
        broker = fedmq_broker_new(&settings, &err);
    assert(broker);
    atexit(remove_broker);
    for (size_t i = 0; i < PEER_COUNT; i++) {
        peers[i].router = &broker->host.transport->control;
        fedmq_identity_t identity = fedmq_store_find_identity(broker->host.store, users[i]);
        zmq_z85_encode(peers[i].user, identity.public_key, FEDMQ_KEY_BYTES);
        /* Frames from an unknown key are dropped unparsed, so the fuzzer would test nothing. */
        assert(zhashx_lookup(broker->host.transport->accounts_by_key, peers[i].user));
    }
    script_fix_randomness();
    stderr = fopen("/dev/null", "w"); /* discards the log, but not the sanitizer reports */
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    broker->host.last_transfer = 0;
    script_t script = {data, data + bytes};
    zmq_msg_t frame;
    zmq_msg_init(&frame);
    for (char sender; script_read_frame(&script, &sender, &frame); run_until_idle()) {
        fedmq_connection_t *peer = &peers[(unsigned)(sender - 1) % PEER_COUNT];
        if (sender == 't') {
            broker->host.now_ms += TIME_STEP_MS;
            fedmq_broker_tick(broker);
            continue;
        }
        if (sender < 'a')
            disconnect_peer(peer);
        fedmq_on_control_frame(broker->host.transport, peer, &frame);
    }
    zmq_msg_close(&frame);
    for (size_t i = 0; i < PEER_COUNT; i++)
        disconnect_peer(&peers[i]);
    run_until_idle();
    remove_jobs();
    return 0;
}
