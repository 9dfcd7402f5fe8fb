/* The collective API: blocking calls over a rank's state machine. */
#include "common/alloc.h"
#include "worker/worker.h"

#include <stdio.h>

enum { POLL_INTERVAL_MS = 500 };

/* Fails with the job's result once the job has ended. */
static bool check_running(const fedmq_site_protocol_t *protocol, fedmq_error_t *err)
{
    if (!protocol->has_job_ended)
        return true;
    *err = protocol->job_result;
    return err->code == FEDMQ_OK && fedmq_fail(err, FEDMQ_JOB_FAILED, "the job has finished");
}

/* The connection closes when the job ends. A disconnected rank cannot receive that message, so it
 * fails after `site_timeout_ms`, as the broker would. */
static bool wait_until(fedmq_site_protocol_t *protocol, bool (*is_satisfied)(void *),
                       fedmq_error_t *err)
{
    fedmq_client_connection_t *connection = &protocol->connection;
    fedmq_wait_t wait = {is_satisfied, protocol, .timeout_ms = POLL_INTERVAL_MS};
    for (uint64_t disconnected_ms = 0; !fedmq_client_connection_wait(connection, wait, err);) {
        if (!check_running(protocol, err) || err->code != FEDMQ_TIMED_OUT)
            return false;
        disconnected_ms =
            connection->state == FEDMQ_CONNECTION_UP ? 0 : disconnected_ms + POLL_INTERVAL_MS;
        if (protocol->rank.site_timeout_ms && disconnected_ms > protocol->rank.site_timeout_ms) {
            fedmq_fail(err, FEDMQ_UNREACHABLE,
                       "the broker has been unreachable for %g s (site_timeout)",
                       (double)protocol->rank.site_timeout_ms / 1000);
            fedmq_client_connection_close(connection, err);
        }
    }
    return true;
}

static bool is_job_kind_known(void *subject)
{
    const fedmq_site_protocol_t *protocol = subject;
    return protocol->rank.is_started || protocol->incoming.task_header || protocol->task_header;
}

const fedmq_place_t *fedmq_worker_place(fedmq_worker_t *self, fedmq_error_t *err)
{
    fedmq_site_protocol_t *protocol = &self->protocol;
    FEDMQ_AUTO_UNLOCK auto connection = fedmq_client_connection_lock(&protocol->connection, err);
    if (!connection)
        return nullptr;
    if (!protocol->rank.is_started && wait_until(protocol, is_job_kind_known, err) &&
        !protocol->rank.is_started)
        fedmq_reject(err, "job %s has tasks; ranks need `workflow: collective`", connection->job);
    return protocol->rank.is_started ? &protocol->rank.place : nullptr;
}

bool fedmq_worker_check(fedmq_worker_t *self, fedmq_error_t *err)
{
    fedmq_site_protocol_t *protocol = &self->protocol;
    FEDMQ_AUTO_UNLOCK auto connection = fedmq_client_connection_lock(&protocol->connection, err);
    if (connection && connection->state == FEDMQ_CONNECTION_CLOSED && check_running(protocol, err))
        *err = connection->failure;
    return connection && connection->state != FEDMQ_CONNECTION_CLOSED;
}

void fedmq_worker_hook(fedmq_worker_t *self, const fedmq_collective_hooks_t *hooks)
{
    self->protocol.rank.hooks = *hooks;
}

static bool build_call(const fedmq_collective_t *request, fedmq_collective_call_t *call,
                       fedmq_error_t *err)
{
    bool takes_any_count = request->count == FEDMQ_ANY_COUNT;
    *call = (fedmq_collective_call_t){
        .rank = request->rank,
        .sequence = request->sequence,
        .operation = request->operation,
        .reduction = request->operation == FEDMQ_ALL_REDUCE ? request->reduction : 0,
        .root = request->operation == FEDMQ_BROADCAST_VALUES ? request->root : 0,
        .dtype = request->dtype,
        .count = takes_any_count ? 0 : request->count,
        .takes_any_count = takes_any_count};
    const char *label = request->label ? request->label : "";
    if (strlen(label) > FEDMQ_MAX_LABEL_BYTES || !fedmq_text_is_valid(label, strlen(label)))
        return fedmq_reject(err, "a label must be UTF-8, of at most %d bytes",
                            FEDMQ_MAX_LABEL_BYTES);
    snprintf(call->label, sizeof call->label, "%s", label);
    if (!fedmq_collective_call_check(call, err))
        return false;
    if (!request->values && fedmq_collective_call_get_bytes(call) > 0)
        return fedmq_reject(err, "`values` is NULL");
    return !request->result || !(takes_any_count || call->operation == FEDMQ_ALL_GATHER_V) ||
           fedmq_reject(err, "the result's length is not known: leave `result` NULL");
}

static bool do_ranges_overlap(const void *a, size_t a_bytes, const void *b, size_t b_bytes)
{
    return a && b && (uintptr_t)a < (uintptr_t)b + b_bytes && (uintptr_t)b < (uintptr_t)a + a_bytes;
}

static bool has_result(void *subject)
{
    const fedmq_site_protocol_t *protocol = subject;
    return fedmq_rank_has_result(&protocol->rank);
}

/* A corrupt chunk overwrites its destination. So values that may have to be sent again are copied
 * if the result overlaps them. */
static bool transfer_values(fedmq_site_protocol_t *protocol, fedmq_collective_t *call,
                            fedmq_error_t *err)
{
    fedmq_rank_t *rank = &protocol->rank;
    size_t value_bytes = fedmq_dtype_bytes(call->dtype),
           bytes = fedmq_collective_call_get_bytes(&rank->call);
    size_t result_bytes = rank->call.count * value_bytes *
                          (call->operation == FEDMQ_ALL_GATHER ? rank->place.world_size : 1);
    const fedmq_buffer_t *owned = rank->owned_result;
    bool is_overwritten =
        call->result ? do_ranges_overlap(call->values, bytes, call->result, result_bytes)
                     : owned && do_ranges_overlap(call->values, bytes, owned->data, owned->bytes);
    FEDMQ_AUTO(fedmq_buffer_release) fedmq_buffer_t *copy = nullptr;
    if (is_overwritten && fedmq_collective_call_needs_result(&rank->call)) {
        if (!(copy = fedmq_buffer_new(rank->buffer_pool, bytes, err)))
            return false;
        memcpy(copy->data, call->values, bytes);
    }
    fedmq_rank_begin_call(rank, copy ? copy->data : call->values, call->result, result_bytes);
    bool ok = wait_until(protocol, has_result, err);
    fedmq_rank_end_call(rank);
    if (!ok)
        return false;
    if (fedmq_collective_call_needs_result(&rank->call)) {
        call->result = rank->result.data;
        call->result_count = rank->result.bytes / value_bytes;
        return true;
    }
    if (!call->result)
        call->result = (void *)call->values;
    else if (call->result != call->values && bytes > 0)
        memmove(call->result, call->values, bytes);
    call->result_count = call->count;
    return true;
}

bool fedmq_worker_perform(fedmq_worker_t *self, fedmq_collective_t *call, fedmq_error_t *err)
{
    const fedmq_place_t *place = fedmq_worker_place(self, err);
    if (!place)
        return false;
    fedmq_site_protocol_t *protocol = &self->protocol;
    const fedmq_collective_hooks_t *hooks = &protocol->rank.hooks;
    call->sequence = protocol->rank.call_count;
    if (!call->claims_rank)
        call->rank = place->rank;
    if (hooks->before && !hooks->before(call, hooks->user, err))
        return false;
    fedmq_client_connection_lock(&protocol->connection, err);
    bool ok = check_running(protocol, err) &&
              (protocol->rank.state == FEDMQ_RANK_IDLE ||
               fedmq_reject(err, "this rank is done, or abandoned an earlier operation")) &&
              build_call(call, &protocol->rank.call, err) &&
              fedmq_sent_log_add_call(&self->sent_log, &protocol->rank.call, err) &&
              transfer_values(protocol, call, err);
    fedmq_client_connection_unlock(&protocol->connection);
    return ok && (!hooks->after || hooks->after(call, hooks->user, err));
}

bool fedmq_all_reduce(fedmq_worker_t *self, const void *values, void *result, size_t count,
                      fedmq_dtype_t dtype, fedmq_reduction_t reduction, fedmq_error_t *err)
{
    fedmq_collective_t call = {FEDMQ_ALL_REDUCE,      dtype, values, count, result,
                               .reduction = reduction};
    return fedmq_worker_perform(self, &call, err);
}

bool fedmq_all_gather(fedmq_worker_t *self, const void *values, void *result, size_t count,
                      fedmq_dtype_t dtype, fedmq_error_t *err)
{
    fedmq_collective_t call = {FEDMQ_ALL_GATHER, dtype, values, count, .result = result};
    return fedmq_worker_perform(self, &call, err);
}

void *fedmq_all_gather_v(fedmq_worker_t *self, const void *values, size_t count,
                         fedmq_dtype_t dtype, size_t *result_count, fedmq_error_t *err)
{
    fedmq_collective_t call = {FEDMQ_ALL_GATHER_V, dtype, values, .count = count};
    bool ok = fedmq_worker_perform(self, &call, err);
    *result_count = call.result_count;
    return ok ? call.result : nullptr;
}

bool fedmq_broadcast(fedmq_worker_t *self, void *values, size_t count, fedmq_dtype_t dtype,
                     size_t root, fedmq_error_t *err)
{
    fedmq_collective_t call = {FEDMQ_BROADCAST_VALUES, dtype, values, count, values, .root = root};
    return fedmq_worker_perform(self, &call, err);
}

static bool is_exit_acknowledged(void *subject)
{
    const fedmq_site_protocol_t *protocol = subject;
    return protocol->rank.state == FEDMQ_RANK_DONE ||
           (protocol->has_job_ended && protocol->job_result.code == FEDMQ_OK);
}

bool fedmq_worker_done(fedmq_worker_t *self, unsigned exit_code, fedmq_error_t *err)
{
    fedmq_site_protocol_t *protocol = &self->protocol;
    FEDMQ_AUTO_UNLOCK auto connection = fedmq_client_connection_lock(&protocol->connection, err);
    if (!connection)
        return false;
    fedmq_rank_t *rank = &protocol->rank;
    if (rank->is_started && rank->state < FEDMQ_RANK_LEAVING)
        fedmq_rank_leave(rank, exit_code);
    return !rank->is_started || wait_until(protocol, is_exit_acknowledged, err);
}
