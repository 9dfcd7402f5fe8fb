#include "broker/scheduler/collective_state.h"

#include "common/alloc.h"

#include <inttypes.h>
#include <string.h>

typedef enum { CONFIGURING, STARTING, CALLING, COMBINING, ENDED } phase_t;

typedef struct {
    char *name; /* as in "site b (rank 1)" */
    uint64_t call_count;
    uint64_t active_ms, disconnected_ms;
    bool is_configured, is_started, is_disconnected, is_done;
} rank_t;

struct fedmq_collective_state {
    fedmq_collective_state_timeouts_t timeouts;
    phase_t phase;
    uint64_t sequence; /* of the current operation */
    uint64_t progress_ms;
    size_t configured_count, started_count, caller_count, done_count;
    fedmq_collective_call_t
        reference_call; /* what later calls must match, while caller_count > 0 */
    fedmq_error_t result;
    size_t world_size;
    rank_t ranks[];
};

fedmq_collective_state_t *fedmq_collective_state_new(const char *const *sites, size_t world_size,
                                                     fedmq_collective_state_timeouts_t timeouts,
                                                     uint64_t now_ms)
{
    fedmq_collective_state_t *self = fedmq_alloc(1, sizeof *self + world_size * sizeof(rank_t));
    self->timeouts = timeouts;
    self->progress_ms = now_ms;
    self->world_size = world_size;
    for (size_t rank = 0; rank < world_size; rank++)
        self->ranks[rank].name = fedmq_format("site %s (rank %zu)", sites[rank], rank);
    return self;
}

void fedmq_collective_state_destroy(fedmq_collective_state_t **self_p)
{
    fedmq_collective_state_t *self = *self_p;
    *self_p = nullptr;
    for (size_t rank = 0; self && rank < self->world_size; rank++)
        free(self->ranks[rank].name);
    free(self);
}

static fedmq_collective_action_t end_job(fedmq_collective_state_t *self)
{
    self->phase = ENDED;
    return FEDMQ_COLLECTIVE_END;
}

/* Ends the job with an error that begins with the name of `rank`. */
#define FAIL_RANK(self, rank, code, format, ...)                                                   \
    (fedmq_fail(&(self)->result, FEDMQ_##code, "%s " format,                                       \
                (self)->ranks[rank].name __VA_OPT__(, ) __VA_ARGS__),                              \
     end_job(self))

static bool is_waiting(const fedmq_collective_state_t *self, size_t rank)
{
    return self->ranks[rank].call_count > self->sequence;
}

fedmq_collective_action_t fedmq_collective_state_on_configured(fedmq_collective_state_t *self,
                                                               size_t rank, uint64_t call_count,
                                                               uint64_t now_ms)
{
    rank_t *state = &self->ranks[rank];
    if (self->phase == ENDED)
        return FEDMQ_COLLECTIVE_WAIT;
    if (call_count < state->call_count)
        return state->is_done
                   ? FEDMQ_COLLECTIVE_REJECT
                   : FAIL_RANK(self, rank, SITE_FAILED, "was restarted, and lost its state");
    state->is_disconnected = false;
    if (self->phase != CONFIGURING)
        return FEDMQ_COLLECTIVE_START_ONE;
    self->configured_count += !state->is_configured;
    state->is_configured = true;
    if (self->configured_count < self->world_size)
        return FEDMQ_COLLECTIVE_WAIT;
    self->phase = STARTING;
    self->progress_ms = now_ms;
    return FEDMQ_COLLECTIVE_START_ALL;
}

fedmq_collective_action_t fedmq_collective_state_on_started(fedmq_collective_state_t *self,
                                                            size_t rank, uint64_t now_ms)
{
    rank_t *state = &self->ranks[rank];
    if (self->phase != STARTING || state->is_started)
        return FEDMQ_COLLECTIVE_WAIT;
    state->is_started = true;
    state->active_ms = now_ms;
    if (++self->started_count == self->world_size) {
        self->phase = CALLING;
        self->progress_ms = now_ms;
    }
    return FEDMQ_COLLECTIVE_WAIT;
}

static bool is_matching_call(const fedmq_collective_call_t *a, const fedmq_collective_call_t *b)
{
    bool compares_counts =
        a->operation != FEDMQ_ALL_GATHER_V && !a->takes_any_count && !b->takes_any_count;
    return a->operation == b->operation && a->reduction == b->reduction && a->root == b->root &&
           a->dtype == b->dtype && strcmp(a->label, b->label) == 0 &&
           (!compares_counts || a->count == b->count);
}

/* `call` is nullptr if `rank` is done. */
static fedmq_collective_action_t report_mismatch(fedmq_collective_state_t *self, size_t rank,
                                                 const fedmq_collective_call_t *call)
{
    char *call_text = call ? fedmq_collective_call_describe(call) : nullptr;
    char *reference_text = fedmq_collective_call_describe(&self->reference_call);
    FAIL_RANK(self, rank, RANKS_DISAGREE, "%s%s, but %s calls %s", call_text ? "calls " : "is done",
              call_text ? call_text : "", self->ranks[self->reference_call.rank].name,
              reference_text);
    fedmq_wrap(&self->result, "the ranks disagree on operation %" PRIu64, self->sequence);
    free(call_text);
    free(reference_text);
    return FEDMQ_COLLECTIVE_END;
}

static fedmq_collective_action_t count_call(fedmq_collective_state_t *self, size_t rank,
                                            const fedmq_collective_call_t *call)
{
    if (self->caller_count > 0 && !is_matching_call(call, &self->reference_call))
        return report_mismatch(self, rank, call);
    if (self->caller_count == 0 || self->reference_call.takes_any_count)
        self->reference_call = *call;
    for (size_t other = 0; self->done_count > 0; other++)
        if (self->ranks[other].is_done)
            return report_mismatch(self, other, nullptr);
    self->ranks[rank].call_count++;
    if (++self->caller_count < self->world_size)
        return FEDMQ_COLLECTIVE_KEEP;
    self->phase = COMBINING;
    return FEDMQ_COLLECTIVE_COMBINE;
}

fedmq_collective_action_t fedmq_collective_state_on_call(fedmq_collective_state_t *self,
                                                         size_t rank,
                                                         const fedmq_collective_call_t *call)
{
    const rank_t *state = &self->ranks[rank];
    if (self->phase == ENDED)
        return FEDMQ_COLLECTIVE_WAIT;
    if (call->rank != rank)
        return FAIL_RANK(self, rank, INVALID_RANK, "calls with the invalid rank %" PRId64,
                         (int64_t)call->rank);
    if (call->root >= self->world_size)
        return FAIL_RANK(self, rank, NO_SUCH_RANK,
                         "names rank %" PRId64 " as root, which is out of range",
                         (int64_t)call->root);
    if (state->call_count > 0 && call->sequence == state->call_count - 1)
        return is_waiting(self, rank) && self->phase != COMBINING ? FEDMQ_COLLECTIVE_WAIT
                                                                  : FEDMQ_COLLECTIVE_RESUME;
    if (!state->is_started || is_waiting(self, rank) || call->sequence != self->sequence)
        return FAIL_RANK(self, rank, RANKS_DISAGREE, "makes call %" PRIu64 " out of sequence",
                         call->sequence);
    return count_call(self, rank, call);
}

void fedmq_collective_state_on_combined(fedmq_collective_state_t *self, uint64_t now_ms)
{
    if (self->phase != COMBINING)
        return;
    self->phase = CALLING;
    self->sequence++;
    self->caller_count = 0;
    self->progress_ms = now_ms;
    for (size_t rank = 0; rank < self->world_size; rank++)
        self->ranks[rank].active_ms = now_ms;
}

void fedmq_collective_state_on_receiving(fedmq_collective_state_t *self, size_t rank,
                                         uint64_t now_ms)
{
    self->ranks[rank].active_ms = now_ms;
}

fedmq_collective_action_t fedmq_collective_state_on_done(fedmq_collective_state_t *self,
                                                         size_t rank, uint64_t exit_code)
{
    if (self->phase == ENDED || self->ranks[rank].is_done)
        return FEDMQ_COLLECTIVE_WAIT;
    if (exit_code != 0)
        return FAIL_RANK(self, rank, SITE_FAILED, "%s with exit code %" PRIu64,
                         exit_code == FEDMQ_COULD_NOT_START ? "could not start," : "failed",
                         exit_code);
    if (is_waiting(self, rank))
        return FAIL_RANK(self, rank, SITE_FAILED, "exited during operation %" PRIu64,
                         self->sequence);
    if (self->caller_count > 0)
        return report_mismatch(self, rank, nullptr);
    self->ranks[rank].is_done = true;
    if (++self->done_count < self->world_size)
        return FEDMQ_COLLECTIVE_WAIT;
    return end_job(self);
}

fedmq_collective_action_t fedmq_collective_state_on_disconnect(fedmq_collective_state_t *self,
                                                               size_t rank, bool is_graceful,
                                                               uint64_t now_ms)
{
    rank_t *state = &self->ranks[rank];
    if (self->phase == ENDED || state->is_done)
        return FEDMQ_COLLECTIVE_WAIT;
    if (is_graceful)
        return FAIL_RANK(self, rank, SITE_FAILED, "left before it was done");
    if (!state->is_disconnected)
        state->disconnected_ms = now_ms;
    state->is_disconnected = true;
    return FEDMQ_COLLECTIVE_WAIT;
}

static bool is_expired(uint64_t since_ms, uint64_t timeout_ms, uint64_t now_ms)
{
    return timeout_ms > 0 && now_ms >= since_ms + timeout_ms;
}

static double convert_to_seconds(uint64_t ms)
{
    return (double)ms / 1000;
}

static fedmq_collective_action_t check_rank(fedmq_collective_state_t *self, size_t rank,
                                            uint64_t now_ms)
{
    const rank_t *state = &self->ranks[rank];
    const fedmq_collective_state_timeouts_t *timeouts = &self->timeouts;
    if (state->is_done)
        return FEDMQ_COLLECTIVE_WAIT;
    if (state->is_disconnected && is_expired(state->disconnected_ms, timeouts->site_ms, now_ms))
        return FAIL_RANK(self, rank, SITE_FAILED, "has been disconnected for %g s (site_timeout)",
                         convert_to_seconds(timeouts->site_ms));
    bool is_step_pending = self->phase == CONFIGURING ? !state->is_configured : !state->is_started;
    if (is_step_pending && is_expired(self->progress_ms, timeouts->step_ms, now_ms))
        return FAIL_RANK(self, rank, SITE_FAILED, "was not %s within %g s (start_timeout)",
                         self->phase == CONFIGURING ? "configured" : "started",
                         convert_to_seconds(timeouts->step_ms));
    if (state->is_started && !is_waiting(self, rank) &&
        is_expired(state->active_ms, timeouts->call_ms, now_ms))
        return FAIL_RANK(self, rank, SITE_FAILED, "has made no call for %g s (max_call_interval)",
                         convert_to_seconds(timeouts->call_ms));
    return FEDMQ_COLLECTIVE_WAIT;
}

/* Returns the first disconnected rank, or else the first that has not called, or else nullptr. */
static const rank_t *find_blocking_rank(const fedmq_collective_state_t *self)
{
    const rank_t *found = nullptr;
    for (size_t rank = 0; rank < self->world_size; rank++) {
        const rank_t *state = &self->ranks[rank];
        if (!state->is_done && state->is_disconnected)
            return state;
        if (!found && !state->is_done && !is_waiting(self, rank))
            found = state;
    }
    return found;
}

fedmq_collective_action_t fedmq_collective_state_tick(fedmq_collective_state_t *self,
                                                      uint64_t now_ms)
{
    if (self->phase == ENDED)
        return FEDMQ_COLLECTIVE_WAIT;
    for (size_t rank = 0; rank < self->world_size; rank++)
        if (check_rank(self, rank, now_ms) == FEDMQ_COLLECTIVE_END)
            return FEDMQ_COLLECTIVE_END;
    if (self->phase < CALLING || !is_expired(self->progress_ms, self->timeouts.progress_ms, now_ms))
        return FEDMQ_COLLECTIVE_WAIT;
    const rank_t *blocking = find_blocking_rank(self);
    fedmq_fail(&self->result, blocking ? FEDMQ_SITE_FAILED : FEDMQ_JOB_FAILED,
               "no operation has finished for %g s (progress_timeout), waiting for %s",
               convert_to_seconds(self->timeouts.progress_ms),
               blocking ? blocking->name : "values in transit");
    return end_job(self);
}

const fedmq_error_t *fedmq_collective_state_get_result(const fedmq_collective_state_t *self)
{
    return &self->result;
}

uint64_t fedmq_collective_state_count_operations(const fedmq_collective_state_t *self)
{
    return self->sequence;
}

const char *fedmq_collective_state_get_phase(const fedmq_collective_state_t *self, size_t rank)
{
    if (self->ranks[rank].is_done)
        return "done";
    if (!self->ranks[rank].is_started)
        return "starting";
    return is_waiting(self, rank) ? "waiting" : "working";
}
