/* Fuzzes libfedmq with arbitrary broker messages. The first input byte selects a worker, a
 * controller or an admin. After it, lines that start with 'b' arrive on the bulk channel, and all
 * others on the control channel. The linker substitutes this file for the sockets and the clock. */
#include "tests/fuzz/script.h"
#include "worker/connection/client_connection.h"
#include "worker/secure/unmask_log.h"

#include <poll.h>
#include <stdatomic.h>

enum { CLOCK_STEP_US = 5000 };

/* Guarded by the connection's lock. */
static struct {
    script_t script;
    const fedmq_socket_t *control;
    zmq_msg_t bulk_frame;
    fedmq_cohort_t cohort;
    bool has_bulk_frame, is_pausing;
} wire;

uint64_t __wrap_fedmq_get_time_us(void)
{
    static atomic_uint_least64_t now_us = UINT64_C(1) << 50; /* later than the real clock */
    return atomic_fetch_add(&now_us, CLOCK_STEP_US);
}

int __wrap_poll(struct pollfd *, nfds_t, int)
{
    return 0;
}

bool __wrap_fedmq_connect_attempt_open_in_process(fedmq_connect_attempt_t *self, fedmq_error_t *)
{
    wire.control = &self->socket;
    return true;
}

bool __wrap_fedmq_connect_attempt_open_bulk(fedmq_connect_attempt_t *, const fedmq_target_t *,
                                            const uint8_t *, fedmq_error_t *)
{
    return true;
}

bool __wrap_fedmq_socket_send(fedmq_socket_t *, zmq_msg_t *frame, bool)
{
    return zmq_msg_close(frame) == 0;
}

static bool receive_bulk_frame(zmq_msg_t *frame)
{
    bool has_frame = wire.has_bulk_frame;
    wire.has_bulk_frame = false;
    return has_frame && zmq_msg_move(frame, &wire.bulk_frame) == 0;
}

/* Returns false after each frame, so that the calling code runs between frames. */
bool __wrap_fedmq_socket_receive(fedmq_socket_t *self, zmq_msg_t *frame)
{
    static const uint8_t close_message[] = " {\"type\": \"close\", \"code\": 10, \"text\": \"\"}";
    if (self != wire.control)
        return receive_bulk_frame(frame);
    if ((wire.is_pausing = !wire.is_pausing))
        return false;
    char channel;
    if (!script_read_frame(&wire.script, &channel, frame))
        script_read_frame(&(script_t){close_message, close_message + sizeof close_message - 1},
                          &channel, frame);
    if (channel != 'b')
        return true;
    wire.has_bulk_frame = zmq_msg_move(&wire.bulk_frame, frame) == 0;
    return false;
}

bool __wrap_fedmq_unmask_log_read(fedmq_unmask_log_t, fedmq_cohort_t *cohort, fedmq_error_t *)
{
    *cohort = wire.cohort;
    return true;
}

bool __wrap_fedmq_unmask_log_write(fedmq_unmask_log_t, const fedmq_cohort_t *cohort,
                                   fedmq_error_t *)
{
    wire.cohort = *cohort;
    return true;
}

static void run_worker(const fedmq_options_t *options)
{
    fedmq_error_t err;
    fedmq_worker_t *worker = fedmq_worker_new(options, &err);
    for (fedmq_task_t *task; worker && (task = fedmq_worker_next(worker, &err));) {
        double weight = fedmq_task_config_number(task, "weight", 1);
        if (weight > 0)
            fedmq_task_reply(task, &(fedmq_reply_t){task->params, .weight = weight}, &err);
    }
    fedmq_worker_destroy(&worker);
}

static void on_event(fedmq_event_t *event, void *)
{
    if (event->result && event->result->weight == 0)
        snprintf(event->refusal, sizeof event->refusal, "%.60s", event->result->site);
}

static bool run_flow(fedmq_controller_t *controller, void *, fedmq_error_t *err)
{
    fedmq_sites_t *sites = fedmq_sample_sites(controller, 2, 0, err);
    fedmq_sites_destroy(&sites);
    fedmq_model_t *model = fedmq_load_model(controller, nullptr, err);
    fedmq_request_t request = fedmq_request(nullptr, model);
    fedmq_outcome_t *outcome = fedmq_broadcast_model(controller, &request, err);
    fedmq_params_t *params = model ? fedmq_model_params(model, err) : nullptr;
    bool is_saved = outcome && fedmq_save_model(controller, outcome->model, nullptr, err);
    fedmq_params_release(&params);
    fedmq_outcome_destroy(&outcome);
    fedmq_model_release(&model);
    return is_saved;
}

static void run_admin(const fedmq_options_t *options)
{
    fedmq_error_t err = {};
    fedmq_admin_t *admin = fedmq_admin_new(options, &err);
    if (!admin)
        return;
    free(fedmq_admin_status(admin, nullptr, &err));
    fedmq_admin_history(admin, "job", true, nullptr, nullptr, &err);
    fedmq_named_params_t model = {"model", fedmq_admin_fetch(admin, "job", nullptr, &err)};
    fedmq_admin_submit(admin, "{}", &model, model.params != nullptr, &err);
    fedmq_params_release(&model.params);
    fedmq_admin_destroy(&admin);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    if (bytes == 0)
        return 0;
    script_fix_randomness();
    setenv("FEDMQ_SENT_LOG", "/dev/null", true);
    wire = (typeof(wire)){.script = {data + 1, data + bytes}};
    zmq_msg_init(&wire.bulk_frame);
    fedmq_options_t options = {.kit = FEDMQ_KIT_IN_PROCESS, .job = "job"};
    fedmq_flow_t flow = {run_flow, on_event, .events = data[0] == 'C' ? ~0U : 0};
    if (data[0] == 'c' || data[0] == 'C')
        fedmq_controller_run(&options, &flow, &(fedmq_error_t){});
    else if (data[0] == 'a')
        run_admin(&options);
    else
        run_worker(&options);
    zmq_msg_close(&wire.bulk_frame);
    return 0;
}
