/* One job on a fake host, with no socket, thread, clock or file. Tests call complete_work to run
 * its work items, and compare a trace of its messages and events. */
#pragma once

#include "broker/core/driver.h"
#include "broker/core/reducer.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

enum { MAX_FIXTURE_SITES = 64 };

struct fedmq_session {
    fedmq_name_t name;
    size_t task_count;
};

struct fedmq_chunk_receiver {
    fedmq_session_t *session;
    fedmq_completion_t completion;
};

typedef struct {
    fedmq_host_t host;
    fedmq_job_t *job;
    fedmq_session_t sessions[MAX_FIXTURE_SITES];
    size_t session_count;
    fedmq_chunk_receiver_t *receiver; /* the latest, until it is destroyed */
    fedmq_job_state_t durable_state;
    bool is_disk_full;
} core_fixture_t;

extern core_fixture_t fixture;

/* Replaces the fixture with an ended job. `reducers` ends with nullptr. */
void create_job(const fedmq_reducer_t *const *reducers);

/* As create_job, but the job has begun a run and has connected sites named s0, s1 and so on. */
void start_job(const fedmq_reducer_t *const *reducers, size_t site_count);
int destroy_job(void **state);

fedmq_job_site_t *get_site(size_t index);
void connect_site(size_t index);

/* Opens a broadcast to all sites. Sets the id, name, targets, model and max_weight of `spec`. */
fedmq_broker_task_t *open_broadcast(fedmq_task_spec_t spec);

/* An "update" for the first assignment, with the task's model id and the metric "loss". */
fedmq_message_builder_t begin_update(double weight, double loss);
void deliver_message(size_t index, fedmq_message_builder_t builder);

void advance_time(uint64_t duration_ms);

/* Completes the oldest submitted work. False if there is none. */
bool complete_work(void);

[[gnu::format(printf, 1, 2)]] void append_trace(const char *format, ...);

/* Compares the trace since the last call, whose entries end with "; ". */
#define assert_trace(expected) assert_string_equal(take_trace(), expected)
const char *take_trace(void);
