#include "tests/unit/core_fixture.h"

#include "common/alloc.h"

#include <stdio.h>
#include <string.h>

core_fixture_t fixture;

static char trace[4096], previous_trace[sizeof trace];
static STAILQ_HEAD(, fedmq_work) submitted_work = STAILQ_HEAD_INITIALIZER(submitted_work);
static bool is_job_pending;
static uint8_t model_id[FEDMQ_ID_BYTES] = {7};

void append_trace(const char *format, ...)
{
    char entry[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(entry, sizeof entry, format, arguments);
    va_end(arguments);
    size_t length = strlen(trace);
    assert_true(length + strlen(entry) + strlen("; ") < sizeof trace);
    stpcpy(stpcpy(trace + length, entry), "; ");
}

const char *take_trace(void)
{
    memcpy(previous_trace, trace, sizeof trace);
    trace[0] = '\0';
    return previous_trace;
}

static void trace_message(fedmq_session_t *session, const void *bytes, size_t byte_count)
{
    fedmq_message_t message;
    assert_true(fedmq_message_open(&message, bytes, byte_count, &(fedmq_error_t){}));
    const char *text = fedmq_get_text(message.fields, "text");
    session->task_count += strcmp(message.type, "task") == 0;
    append_trace("%s<-%s%s%s", session->name, message.type, text ? " " : "", text ? text : "");
    fedmq_message_close(&message);
}

static void send_message(fedmq_session_t *session, fedmq_message_builder_t *message)
{
    fedmq_finish_message(message);
    trace_message(session, message->bytes.data, message->bytes.size);
    free(message->bytes.data);
}

static void send_frame(fedmq_session_t *session, zmq_msg_t *frame)
{
    trace_message(session, zmq_msg_data(frame), zmq_msg_size(frame));
}

static void offer_stream(fedmq_session_t *, uint64_t, fedmq_payload_stream_t *, uint64_t)
{
}

static uint64_t get_window_bytes(const fedmq_transport_t *, size_t)
{
    return 1 << 20;
}

static fedmq_chunk_receiver_t *create_receiver(fedmq_transport_t *, const fedmq_payload_t *,
                                               fedmq_payload_stream_t *,
                                               fedmq_completion_t completion)
{
    fixture.receiver = fedmq_alloc(1, sizeof *fixture.receiver);
    fixture.receiver->completion = completion;
    return fixture.receiver;
}

static void attach_receiver(fedmq_chunk_receiver_t *receiver, fedmq_session_t *session)
{
    receiver->session = session;
    append_trace("%s<-pull", session->name);
}

static void destroy_receiver(fedmq_chunk_receiver_t **receiver_p)
{
    if (*receiver_p == fixture.receiver)
        fixture.receiver = nullptr;
    free(*receiver_p);
    *receiver_p = nullptr;
}

static void submit_work(fedmq_pool_t *, fedmq_work_t *work)
{
    STAILQ_INSERT_TAIL(&submitted_work, work, link);
}

static bool save_record(fedmq_store_t *, const fedmq_job_record_t *record, fedmq_error_t *err)
{
    if (fixture.is_disk_full)
        return fedmq_fail(err, FEDMQ_SYSTEM, "disk full");
    fixture.durable_state = record->state;
    return true;
}

static bool admit_task(fedmq_broker_task_t *, fedmq_error_t *)
{
    return true;
}

static void trace_result(const fedmq_task_info_t *task)
{
    const fedmq_task_result_t *result = &task->result;
    append_trace("task %s, %zu accepted", fedmq_status_name(result->status), task->accepted_count);
    for (size_t i = 0; i < result->metric_count; i++)
        append_trace("%s=%g", result->metrics[i].name, result->metrics[i].value);
    if (result->cause)
        append_trace("%s", result->cause);
}

static void handle_host_event(const fedmq_job_event_t *event)
{
    is_job_pending |= event->kind == FEDMQ_ON_JOB_PENDING;
    if (event->kind == FEDMQ_ON_JOB_STARTED)
        append_trace("started");
    if (event->kind == FEDMQ_ON_JOB_ENDED)
        append_trace("ended");
    if (event->kind == FEDMQ_ON_TASK_INTERRUPTED)
        append_trace("interrupted");
    if (event->kind == FEDMQ_ON_TASK_ENDED)
        trace_result(fedmq_task_get_info(event->task));
}

static void *create_driver_state(fedmq_job_t *)
{
    return nullptr;
}

static void handle_driver_event(void *, const fedmq_job_event_t *)
{
}

static void advance_job(void)
{
    while (is_job_pending) {
        is_job_pending = false;
        fedmq_job_advance(fixture.job);
    }
}

bool complete_work(void)
{
    advance_job();
    fedmq_work_t *work = STAILQ_FIRST(&submitted_work);
    if (!work)
        return false;
    STAILQ_REMOVE_HEAD(&submitted_work, link);
    work->run(work->user);
    work->done(work->user);
    advance_job();
    return true;
}

void advance_time(uint64_t duration_ms)
{
    fixture.host.now_ms += duration_ms;
    fedmq_job_tick(fixture.job);
    advance_job();
}

void create_job(const fedmq_reducer_t *const *reducers)
{
    static const fedmq_driver_t driver = {.create_state = create_driver_state,
                                          .handle_event = handle_driver_event,
                                          .destroy_state = free};
    fixture =
        (core_fixture_t){.host = {.now_ms = 1000,
                                  .thread_count = 1,
                                  .reducers = reducers,
                                  .transport_ops = {.send = send_message,
                                                    .send_shared = send_frame,
                                                    .offer = offer_stream,
                                                    .get_window_bytes = get_window_bytes,
                                                    .create_receiver = create_receiver,
                                                    .attach_receiver = attach_receiver,
                                                    .destroy_receiver = destroy_receiver},
                                  .submit_work = submit_work,
                                  .save_record = save_record,
                                  .admit_task = admit_task,
                                  .handle_event = handle_host_event,
                                  .empty_params = fedmq_params_new(nullptr, 0, &(fedmq_error_t){})},
                         .durable_state = FEDMQ_STATE_ABORTED};
    fixture.job = fedmq_job_new(&fixture.host, (fedmq_job_record_t){.name = "job"}, FEDMQ_JOB_ENDED,
                                &driver, nullptr);
    take_trace();
}

fedmq_job_site_t *get_site(size_t index)
{
    return fedmq_job_find_or_add_site(fixture.job, fixture.sessions[index].name);
}

void connect_site(size_t index)
{
    fedmq_job_site_connect(get_site(index),
                           (fedmq_site_connection_t){.session = &fixture.sessions[index]});
    advance_job();
}

void start_job(const fedmq_reducer_t *const *reducers, size_t site_count)
{
    create_job(reducers);
    fedmq_job_open(fixture.job, nullptr, 0);
    complete_work();
    fedmq_job_begin_run(fixture.job, nullptr);
    for (size_t i = 0; i < site_count; i++) {
        snprintf(fixture.sessions[i].name, sizeof fixture.sessions[i].name, "s%zu", i);
        connect_site(i);
    }
    fixture.session_count = site_count;
    take_trace();
}

int destroy_job(void **)
{
    fedmq_job_end_run(fixture.job);
    for (size_t i = 0; i < fixture.session_count; i++)
        if (fedmq_job_site_get_info(get_site(i))->connection.session)
            fedmq_job_site_disconnect(get_site(i), true);
    while (complete_work())
        continue;
    fedmq_job_destroy(&fixture.job);
    fedmq_params_release(&fixture.host.empty_params);
    return 0;
}

fedmq_broker_task_t *open_broadcast(fedmq_task_spec_t spec)
{
    fedmq_site_t targets[MAX_FIXTURE_SITES];
    for (size_t i = 0; i < fixture.session_count; i++)
        targets[i] = i;
    spec.options.id = 1;
    spec.options.targets = targets;
    spec.options.target_count = fixture.session_count;
    spec.name = "train";
    spec.max_weight = 100;
    spec.input.model.params = fixture.host.empty_params;
    memcpy(spec.input.model.id, model_id, sizeof model_id);
    fedmq_broker_task_t *task = fedmq_task_open(fixture.job, &spec, &(fedmq_error_t){});
    assert_non_null(task);
    advance_job();
    return task;
}

fedmq_message_builder_t begin_update(double weight, double loss)
{
    auto update = fedmq_begin_message("update");
    fedmq_put_uint(&update, "run", fedmq_job_get_info(fixture.job)->run);
    fedmq_put_uint(&update, "assignment", 1);
    fedmq_put_bytes(&update, "model", model_id, sizeof model_id);
    fedmq_put_number(&update, "weight", weight);
    fedmq_put_metrics(&update, "metrics", &(fedmq_metric_t){"loss", loss}, 1);
    return update;
}

void deliver_message(size_t index, fedmq_message_builder_t builder)
{
    fedmq_finish_message(&builder);
    fedmq_message_t message;
    fedmq_error_t err;
    assert_true(fedmq_message_open(&message, builder.bytes.data, builder.bytes.size, &err));
    assert_true(fedmq_job_handle_message(fixture.job, get_site(index), message.fields, &err));
    fedmq_message_close(&message);
    free(builder.bytes.data);
    advance_job();
}
