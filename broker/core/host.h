/* The core's environment: the server in production, a fake in unit tests. The core has no socket,
 * clock, thread or file of its own, and runs on the host's event loop. */
#pragma once

#include "broker/core/event.h"
#include "broker/store/store.h"
#include "common/pool.h"
#include "common/wire/tensors.h"

#include <zmq.h>

typedef struct fedmq_chunk_receiver fedmq_chunk_receiver_t;
typedef struct fedmq_reducer fedmq_reducer_t;
typedef struct fedmq_session fedmq_session_t;
typedef struct fedmq_transport fedmq_transport_t;

/* The functions of broker/transport/transport.h that the core, reducers and drivers call. */
typedef struct {
    void (*send)(fedmq_session_t *session, fedmq_message_builder_t *message);
    void (*send_shared)(fedmq_session_t *session, zmq_msg_t *frame);
    void (*offer)(fedmq_session_t *session, uint64_t transfer, fedmq_payload_stream_t *stream,
                  uint64_t window_bytes);
    bool (*is_enrolled)(const fedmq_transport_t *transport, const char *name);
    uint64_t (*get_window_bytes)(const fedmq_transport_t *transport, size_t transfer_count);
    fedmq_chunk_receiver_t *(*create_receiver)(fedmq_transport_t *transport,
                                               const fedmq_payload_t *offer,
                                               fedmq_payload_stream_t *stream,
                                               fedmq_completion_t completion);
    void (*attach_receiver)(fedmq_chunk_receiver_t *receiver, fedmq_session_t *session);
    uint64_t (*get_received_bytes)(const fedmq_chunk_receiver_t *receiver);
    void (*destroy_receiver)(fedmq_chunk_receiver_t **receiver_p);
} fedmq_transport_ops_t;

typedef struct {
    uint64_t now_ms; /* omits suspensions, so it is not comparable with fedmq_get_time_ms */
    uint64_t last_transfer;
    size_t thread_count;                    /* of `pool` */
    const fedmq_reducer_t *const *reducers; /* ends with nullptr */

    fedmq_transport_ops_t transport_ops;
    void (*submit_work)(fedmq_pool_t *pool, fedmq_work_t *work);
    bool (*save_record)(fedmq_store_t *store, const fedmq_job_record_t *record, fedmq_error_t *err);
    /* The last check before a task is scheduled. */
    bool (*admit_task)(fedmq_broker_task_t *task, fedmq_error_t *err);
    void (*handle_event)(const fedmq_job_event_t *event);

    /* The core only passes these on, to the callbacks above, to reducers and to drivers. */
    fedmq_transport_t *transport;
    fedmq_store_t *store;
    fedmq_pool_t *pool, *disk_pool;
    struct fedmq_memory_budget *memory_budget;
    fedmq_buffer_pool_t *buffer_pool;
    fedmq_buffer_pool_t *state_pool; /* moments and residuals, whose sizes would evict models */
    fedmq_params_t *empty_params;
    uint64_t max_update_bytes; /* of an update whose tensors the site chooses */
} fedmq_host_t;
