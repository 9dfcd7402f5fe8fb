/* The job core alone: it links no transport, aggregation or server. */
#include "tests/unit/core_fixture.h"

#include <math.h>
#include <string.h>

static const fedmq_reducer_t *const no_reducers[] = {nullptr};

static void send_update(size_t index, double weight, double loss)
{
    deliver_message(index, begin_update(weight, loss));
}

/* ---- Jobs ------------------------------------------------------------------------------------ */

static void test_reports_start_and_end_only_when_durable(void **)
{
    create_job(no_reducers);
    fedmq_job_open(fixture.job, nullptr, 0);
    advance_time(1);
    assert_trace("");
    complete_work();
    assert_int_equal(fixture.durable_state, FEDMQ_STATE_RUNNING);
    assert_trace("started; ");

    fedmq_job_end(fixture.job, FEDMQ_STATE_FINISHED, nullptr);
    advance_time(1);
    assert_trace("");
    complete_work();
    assert_int_equal(fixture.durable_state, FEDMQ_STATE_FINISHED);
    assert_trace("ended; ");
}

static void test_fails_job_whose_record_cannot_be_saved(void **)
{
    create_job(no_reducers);
    fixture.is_disk_full = true;
    fedmq_job_open(fixture.job, nullptr, 0);
    complete_work();
    assert_trace("ended; ");
    fedmq_error_t error;
    assert_non_null(strstr(fedmq_job_get_failure(fixture.job, false, &error)->text, "disk full"));
}

static void fail_last_checkpoint(fedmq_async_work_t *work, const fedmq_error_t *)
{
    fedmq_job_end(work->job, FEDMQ_STATE_FAILED, "no checkpoint");
}

static void test_finishing_job_waits_for_its_work_and_can_still_fail(void **)
{
    start_job(no_reducers, 0);
    fedmq_job_enqueue_work(fixture.job, fedmq_async_work_new(sizeof(fedmq_async_work_t), nullptr,
                                                             fail_last_checkpoint));
    fedmq_job_end(fixture.job, FEDMQ_STATE_FINISHED, nullptr);
    complete_work();
    assert_trace("");
    complete_work();
    assert_trace("ended; ");
    assert_int_equal(fixture.durable_state, FEDMQ_STATE_FAILED);
}

static void test_hides_one_sites_error_from_other_sites(void **)
{
    start_job(no_reducers, 2);
    open_broadcast((fedmq_task_spec_t){});
    auto update = begin_update(1, 0);
    fedmq_put_text(&update, "error", "patient 17");
    deliver_message(0, update);
    complete_work();
    fedmq_error_t error;
    assert_string_equal(fedmq_job_get_failure(fixture.job, true, &error)->text,
                        "job job failed: round 1: a site failed");
    assert_string_equal(fedmq_job_get_failure(fixture.job, false, &error)->text,
                        "job job failed: round 1: a site failed; left out s0: patient 17");
}

/* ---- Tasks ----------------------------------------------------------------------------------- */

static void test_averages_finite_metrics_by_weight(void **)
{
    start_job(no_reducers, 3);
    open_broadcast((fedmq_task_spec_t){});
    assert_trace("s0<-task; s1<-task; s2<-task; ");
    send_update(0, 1, 10);
    send_update(1, 3, 2);
    send_update(2, 50, NAN);
    assert_trace("s0<-verdict; s1<-verdict; s2<-verdict; task ok, 3 accepted; loss=4; ");
}

static void test_counts_repeated_update_once(void **)
{
    start_job(no_reducers, 2);
    open_broadcast((fedmq_task_spec_t){});
    take_trace();
    send_update(0, 1, 10);
    send_update(0, 99, 99);
    assert_trace("s0<-verdict; s0<-verdict; ");
    send_update(1, 1, 20);
    assert_trace("s1<-verdict; task ok, 2 accepted; loss=15; ");
}

static void test_rejects_late_update_and_fails_below_quorum(void **)
{
    start_job(no_reducers, 2);
    open_broadcast((fedmq_task_spec_t){.options.timeout_ms = 100, .quorum = 2});
    send_update(0, 1, 10);
    advance_time(99);
    take_trace();
    advance_time(1);
    assert_trace("s1<-withdraw; task timeout, 1 accepted; loss=10; "
                 "1 of 2 results were accepted, fewer than the quorum of 2; ");
    send_update(1, 1, 20);
    assert_trace("s1<-verdict late: the task has continued without this result; ");
}

static void test_limits_broadcast_until_sites_respond_or_are_slow(void **)
{
    start_job(no_reducers, 64);
    open_broadcast((fedmq_task_spec_t){});
    assert_int_equal(fixture.sessions[47].task_count, 1);
    assert_int_equal(fixture.sessions[48].task_count, 0);
    send_update(0, 1, 0);
    assert_int_equal(fixture.sessions[48].task_count, 1);
    assert_int_equal(fixture.sessions[49].task_count, 0);
    advance_time(25);
    assert_int_equal(fixture.sessions[63].task_count, 1);
}

/* ---- Reducers -------------------------------------------------------------------------------- */

static void *use_task_as_state(fedmq_broker_task_t *task, fedmq_task_info_t *, fedmq_error_t *)
{
    return task;
}

static bool open_large_stream(void *, fedmq_incoming_update_t *update, fedmq_error_t *err)
{
    fedmq_buffer_t *buffer = fedmq_buffer_new(nullptr, FEDMQ_INLINE_BYTES + 1, err);
    update->stream = fedmq_memory_stream_new(buffer);
    fedmq_buffer_release(&buffer);
    return true;
}

static bool defer_ack(void *task, fedmq_incoming_update_t *update, fedmq_error_t *)
{
    update->deferred_state = task;
    return true;
}

static void complete_slow_step(fedmq_async_work_t *work, const fedmq_error_t *failure)
{
    append_trace(work->task ? "slow step" : "slow step without a task");
    if (work->task)
        fedmq_task_complete_step(work->task, nullptr, failure);
}

static void start_slow_step(void *task)
{
    fedmq_async_work_t *work = fedmq_async_work_new(sizeof *work, nullptr, complete_slow_step);
    fedmq_task_bind_work(task, work);
    fedmq_async_work_submit(work, &fixture.host);
}

static void run_quick_step(void *task)
{
    append_trace("quick step");
    fedmq_task_complete_step(task, nullptr, nullptr);
}

#define DEFINE_REDUCER(name, ...)                                                                  \
    static const fedmq_reducer_t name = {.create_state = use_task_as_state, __VA_ARGS__}

DEFINE_REDUCER(streaming_reducer, .open_update = open_large_stream);
DEFINE_REDUCER(deferring_reducer, .open_update = defer_ack);
DEFINE_REDUCER(slow_reducer, .order = 1, .compute_result = start_slow_step);
DEFINE_REDUCER(quick_reducer, .order = 2, .compute_result = run_quick_step);

static const fedmq_reducer_t *const two_steps[] = {&quick_reducer, &slow_reducer, nullptr};

static void test_runs_steps_in_reducer_order(void **)
{
    start_job(two_steps, 1);
    open_broadcast((fedmq_task_spec_t){});
    send_update(0, 1, 5);
    assert_trace("s0<-task; s0<-verdict; ");
    complete_work();
    assert_trace("slow step; quick step; task ok, 1 accepted; loss=5; ");
}

static void test_unbinds_work_when_run_ends(void **)
{
    start_job(two_steps, 1);
    open_broadcast((fedmq_task_spec_t){});
    send_update(0, 1, 5);
    take_trace();
    fedmq_job_end_run(fixture.job);
    complete_work();
    assert_trace("interrupted; slow step without a task; ");
}

static void test_counts_resumed_upload_only_when_complete(void **)
{
    static const fedmq_reducer_t *const reducers[] = {&streaming_reducer, nullptr};
    start_job(reducers, 1);
    open_broadcast((fedmq_task_spec_t){});
    send_update(0, 1, 5);
    assert_trace("s0<-task; s0<-pull; ");
    const fedmq_chunk_receiver_t *receiver = fixture.receiver;

    fedmq_job_site_disconnect(get_site(0), false);
    connect_site(0);
    send_update(0, 1, 5);
    assert_trace("s0<-task; s0<-pull; ");
    assert_ptr_equal(fixture.receiver, receiver);

    receiver->completion.run(receiver->completion.owner, nullptr);
    advance_time(1);
    assert_trace("s0<-verdict; task ok, 1 accepted; loss=5; ");
}

static void test_sends_deferred_ack_once_released(void **)
{
    static const fedmq_reducer_t *const reducers[] = {&deferring_reducer, nullptr};
    start_job(reducers, 2);
    open_broadcast((fedmq_task_spec_t){});
    take_trace();
    send_update(0, 1, 5);
    send_update(0, 1, 5);
    assert_trace("");
    fedmq_job_site_send_deferred_ack(get_site(0), "dropped", false);
    send_update(0, 1, 5);
    assert_trace("s0<-verdict dropped; s0<-verdict dropped; ");
}

#define CORE_TEST(name) cmocka_unit_test_teardown(name, destroy_job)

int main(void)
{
    const struct CMUnitTest tests[] = {
        CORE_TEST(test_reports_start_and_end_only_when_durable),
        CORE_TEST(test_fails_job_whose_record_cannot_be_saved),
        CORE_TEST(test_finishing_job_waits_for_its_work_and_can_still_fail),
        CORE_TEST(test_hides_one_sites_error_from_other_sites),
        CORE_TEST(test_averages_finite_metrics_by_weight),
        CORE_TEST(test_counts_repeated_update_once),
        CORE_TEST(test_rejects_late_update_and_fails_below_quorum),
        CORE_TEST(test_limits_broadcast_until_sites_respond_or_are_slow),
        CORE_TEST(test_runs_steps_in_reducer_order),
        CORE_TEST(test_unbinds_work_when_run_ends),
        CORE_TEST(test_counts_resumed_upload_only_when_complete),
        CORE_TEST(test_sends_deferred_ack_once_released),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
