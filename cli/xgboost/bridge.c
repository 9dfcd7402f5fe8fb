/* Single-threaded, so that a call needs no thread switch: while a call waits for the broker, the
 * library's `interrupted` callback serves the connections. */
#include "cli/xgboost/bridge.h"

#include "cli/child.h"
#include "cli/xgboost/federated.h"
#include "common/alloc.h"
#include "common/clock.h"
#include "common/file.h"
#include "common/log.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

enum {
    MAX_CLIENTS = 16,
    READ_BYTES = 256 << 10,
    POLL_TIMEOUT_MS = 20,
    GRACE_PERIOD_MS = 3000, /* for XGBoost to exit after a failure, and again after each signal */
    NEXT_CALL_TIMEOUT_MS = 20000,
    RUNNING = -1,
};

typedef struct {
    int descriptor;     /* -1 once closed */
    fedmq_grpc_t *grpc; /* nullptr if this entry is unused */
    const uint8_t *unsent;
    size_t unsent_bytes;
    uint64_t last_read_ms;
} client_t;

typedef struct {
    int listener;
    fedmq_worker_t *worker;
    client_t clients[MAX_CLIENTS];
    client_t *trainer; /* the only connection whose calls are forwarded */
    bool is_calling, has_sent_failure;
    uint64_t next_sequence, call_count;
    bool has_child;
    char *config_path;
    int exit_code;
    fedmq_error_t failure; /* FEDMQ_OK while calls can be forwarded */
    uint8_t input[READ_BYTES];
} bridge_t;

static void flush_output(client_t *client)
{
    while (client->descriptor >= 0) {
        if (client->unsent_bytes == 0)
            client->unsent_bytes = fedmq_grpc_get_output(client->grpc, &client->unsent);
        if (client->unsent_bytes == 0)
            return;
        ssize_t count =
            send(client->descriptor, client->unsent, client->unsent_bytes, MSG_NOSIGNAL);
        if (count < 0) {
            if (errno != EAGAIN)
                fedmq_close_descriptor(&client->descriptor);
            return;
        }
        client->unsent += count;
        client->unsent_bytes -= (size_t)count;
    }
}

static void read_input(bridge_t *self, client_t *client)
{
    ssize_t count = read(client->descriptor, self->input, sizeof self->input);
    if (count < 0 ? errno != EAGAIN
                  : count == 0 || !fedmq_grpc_receive(client->grpc, self->input, (size_t)count))
        fedmq_close_descriptor(&client->descriptor);
    client->last_read_ms = fedmq_get_time_ms();
}

static void remove_client(bridge_t *self, client_t *client)
{
    fedmq_close_descriptor(&client->descriptor);
    fedmq_grpc_destroy(&client->grpc);
    *client = (client_t){.descriptor = -1};
    if (client != self->trainer)
        return;
    self->trainer = nullptr;
    if (!self->has_child && self->exit_code == RUNNING)
        self->exit_code = 0;
}

/* Uses a free entry, or else evicts the longest idle client other than the trainer. */
static void accept_client(bridge_t *self)
{
    fedmq_peer_t peer;
    int descriptor = fedmq_accept(self->listener, &peer);
    if (descriptor < 0)
        return;
    if (!fedmq_peer_is_own_user(self->listener, &peer)) {
        fedmq_log_rate_limited(FEDMQ_LOG_WARNING,
                               "closed a connection that no process of this user "
                               "owns; run XGBoost as the same user");
        close(descriptor);
        return;
    }
    client_t *oldest = &self->clients[self->trainer == self->clients];
    for (client_t *client = oldest; client < self->clients + MAX_CLIENTS; client++)
        if (client != self->trainer && client->last_read_ms < oldest->last_read_ms)
            oldest = client;
    remove_client(self, oldest);
    *oldest = (client_t){descriptor, fedmq_grpc_new(), .last_read_ms = fedmq_get_time_ms()};
}

/* Reads and writes sockets, but starts no call. */
static void process_io(bridge_t *self, int timeout_ms)
{
    struct pollfd poll_fds[MAX_CLIENTS + 1] = {[MAX_CLIENTS] = {self->listener, POLLIN, 0}};
    for (size_t i = 0; i < MAX_CLIENTS; i++) {
        const client_t *client = &self->clients[i];
        poll_fds[i] =
            (struct pollfd){client->descriptor, client->unsent_bytes ? POLLOUT : POLLIN, 0};
    }
    bool is_idle = poll(poll_fds, FEDMQ_COUNT(poll_fds), timeout_ms) <= 0;
    for (size_t i = 0; i < MAX_CLIENTS; i++) {
        if (poll_fds[i].revents & ~POLLOUT)
            read_input(self, &self->clients[i]);
        if (poll_fds[i].revents)
            flush_output(&self->clients[i]);
    }
    if (poll_fds[MAX_CLIENTS].revents)
        accept_client(self);
    if (is_idle && self->has_child && self->exit_code == RUNNING)
        fedmq_child_has_ended(&self->exit_code);
}

static bool is_interrupted(void *user)
{
    bridge_t *self = user;
    if (self->is_calling) {
        process_io(self, 0);
        if (self->trainer->descriptor < 0 || fedmq_grpc_is_cancelled(self->trainer->grpc))
            return true;
    }
    return fedmq_child_get_stop_signal() != 0;
}

static bool forward_call(bridge_t *self, fedmq_federated_call_t *call, fedmq_error_t *err)
{
    /* The sequence restarts at 0 for each communicator that the program opens. */
    if (call->sequence != self->next_sequence && call->sequence != 0)
        return fedmq_reject(err, "XGBoost sent call %" PRIu64 ", expected %" PRIu64, call->sequence,
                            self->next_sequence);
    self->next_sequence = call->sequence + 1;
    self->call_count++;
    self->is_calling = true;
    bool ok = fedmq_worker_perform(self->worker, &call->collective, err);
    self->is_calling = false;
    if (!ok && err->code == FEDMQ_INTERRUPTED)
        fedmq_fail(err, FEDMQ_INTERRUPTED, "XGBoost disconnected in the middle of a call");
    return ok && fedmq_federated_respond(self->trainer->grpc, &call->collective, err);
}

static void handle_call(bridge_t *self, client_t *client, const fedmq_grpc_call_t *request)
{
    FEDMQ_AUTO(fedmq_federated_clear) fedmq_federated_call_t call;
    fedmq_error_t err;
    bool is_valid = fedmq_federated_parse(&call, request, &err);
    if (!is_valid && err.code == FEDMQ_NOT_FOUND) {
        fedmq_log_rate_limited(FEDMQ_LOG_WARNING, "%s", err.text);
        fedmq_grpc_reject(client->grpc, FEDMQ_GRPC_UNIMPLEMENTED, err.text);
    } else if (self->trainer && self->trainer != client) {
        fedmq_grpc_reject(client->grpc, FEDMQ_GRPC_FAILED_PRECONDITION,
                          "another process holds this site's rank");
    } else if (self->failure.code != FEDMQ_OK) {
        fedmq_grpc_reject(client->grpc, FEDMQ_GRPC_ABORTED, self->failure.text);
    } else if (!is_valid) {
        fedmq_grpc_reject(client->grpc, FEDMQ_GRPC_INVALID_ARGUMENT, err.text);
        if (self->trainer)
            self->failure = err;
    } else {
        self->trainer = client;
        if (!forward_call(self, &call, &err)) {
            self->failure = err;
            fedmq_grpc_reject(client->grpc, FEDMQ_GRPC_ABORTED, err.text);
        }
    }
    self->has_sent_failure |= client == self->trainer && self->failure.code != FEDMQ_OK;
    flush_output(client);
}

static void run_iteration(bridge_t *self)
{
    process_io(self, POLL_TIMEOUT_MS);
    for (client_t *client = self->clients; client < self->clients + MAX_CLIENTS; client++) {
        fedmq_grpc_call_t request;
        if (client->descriptor >= 0 && fedmq_grpc_get_call(client->grpc, &request))
            handle_call(self, client, &request);
        if (client->descriptor < 0 && client->grpc)
            remove_client(self, client);
    }
}

static bool start_child(bridge_t *self, char *const *command, const fedmq_address_t *address,
                        const fedmq_place_t *assignment)
{
    self->config_path = fedmq_child_write_config(assignment->config,
                                                 fedmq_get_temporary_directory(), &self->failure);
    if (!self->config_path)
        return false;
    char *variables[] = {
        fedmq_format("FEDERATED_SERVER_ADDRESS=%s:%d", address->host, address->port),
        fedmq_format("FEDERATED_WORLD_SIZE=%zu", assignment->world_size),
        fedmq_format("FEDERATED_RANK=%zu", assignment->rank),
        fedmq_format("FEDMQ_SITE=%s", fedmq_worker_site(self->worker)),
        fedmq_child_format_config_variable(assignment->config),
        fedmq_format("FEDMQ_CONFIG_FILE=%s", self->config_path),
        /* gRPC would send even loopback calls, unencrypted, to the site's $https_proxy. */
        fedmq_format("no_grpc_proxy=%s", address->host),
        nullptr,
    };
    self->has_child = fedmq_child_start(command, variables, &self->failure);
    return self->has_child;
}

static bool is_trainer_alive(const bridge_t *self)
{
    return self->exit_code == RUNNING && (self->has_child || self->trainer);
}

static void wait_for_trainer(bridge_t *self, uint64_t duration_ms)
{
    for (uint64_t deadline_ms = fedmq_get_time_ms() + duration_ms;
         is_trainer_alive(self) && fedmq_get_time_ms() < deadline_ms;)
        run_iteration(self);
}

/* XGBoost waits forever at a closed port, so a trainer that is not our child gets time to make the
 * call that returns the failure. */
static void stop_trainer(bridge_t *self)
{
    for (uint64_t deadline_ms = fedmq_get_time_ms() + NEXT_CALL_TIMEOUT_MS;
         !self->has_child && self->trainer && !self->has_sent_failure &&
         !fedmq_child_get_stop_signal() && fedmq_get_time_ms() < deadline_ms;)
        run_iteration(self);
    wait_for_trainer(self, GRACE_PERIOD_MS);
    if (!self->has_child)
        return;
    fedmq_child_signal(SIGTERM);
    wait_for_trainer(self, GRACE_PERIOD_MS);
    fedmq_child_signal(SIGKILL);
    wait_for_trainer(self, GRACE_PERIOD_MS);
}

static bool serve_calls(bridge_t *self, fedmq_error_t *err)
{
    while (self->exit_code == RUNNING && self->failure.code == FEDMQ_OK &&
           !fedmq_child_get_stop_signal() && fedmq_worker_check(self->worker, &self->failure))
        run_iteration(self);
    if (fedmq_child_get_stop_signal()) {
        fedmq_fail(&self->failure, FEDMQ_INTERRUPTED, "stopped by a signal (%s)",
                   strsignal(fedmq_child_get_stop_signal()));
    } else if (self->failure.code == FEDMQ_OK) {
        if (self->exit_code == 0 && self->call_count == 0)
            fedmq_log(FEDMQ_LOG_WARNING, "the command made no call: did it open a "
                                         "CommunicatorContext(dmlc_communicator=\"federated\")?");
        return fedmq_worker_done(self->worker, (unsigned)self->exit_code, err) &&
               !fedmq_worker_next(self->worker, err) && err->code == FEDMQ_OK;
    } else if (self->failure.code == FEDMQ_INTERRUPTED && self->has_child) {
        wait_for_trainer(self, GRACE_PERIOD_MS); /* for its exit code, the most useful cause */
    }
    fedmq_worker_done(self->worker, self->exit_code > 0 ? (unsigned)self->exit_code : 1, err);
    stop_trainer(self);
    *err = self->failure;
    return false;
}

bool fedmq_bridge_run(int listener, const fedmq_address_t *address, fedmq_options_t options,
                      char *const *command, fedmq_error_t *err)
{
    bridge_t *self = fedmq_alloc(1, sizeof *self);
    self->listener = listener;
    self->exit_code = RUNNING;
    for (size_t i = 0; i < MAX_CLIENTS; i++)
        self->clients[i].descriptor = -1;
    options.interrupted = is_interrupted;
    options.user = self;
    self->worker = fedmq_worker_new(&options, err);
    if (self->worker)
        fedmq_log(FEDMQ_LOG_INFO, "waiting for the other sites");
    const fedmq_place_t *assignment =
        self->worker ? fedmq_worker_place(self->worker, err) : nullptr;
    if (assignment)
        fedmq_log(FEDMQ_LOG_INFO, "rank %zu of %zu, at %s:%d", assignment->rank,
                  assignment->world_size, address->host, address->port);
    if (assignment && command && !start_child(self, command, address, assignment))
        self->exit_code = FEDMQ_COULD_NOT_START;
    bool ok = assignment && serve_calls(self, err);
    if (ok)
        fedmq_log(FEDMQ_LOG_INFO, "the job has finished, after %" PRIu64 " operations",
                  self->call_count);
    for (size_t i = 0; i < MAX_CLIENTS; i++)
        remove_client(self, &self->clients[i]);
    if (self->config_path)
        unlink(self->config_path);
    free(self->config_path);
    fedmq_worker_destroy(&self->worker);
    free(self);
    return ok;
}
