/* Transfers a connection's large payloads: one download and one upload at a time. */
#pragma once

#include "common/transfer/receiver.h"
#include "common/transfer/sender.h"
#include "common/wire/tensors.h"
#include "worker/connection/channel_selector.h"

typedef struct {
    fedmq_client_connection_t *connection;
    fedmq_channel_selector_t channel;
    fedmq_link_estimate_t link;
    fedmq_buffer_pool_t *frame_pool;

    fedmq_payload_stream_t *incoming; /* nullptr unless a download is active */
    fedmq_receiver_t receiver;
    zmq_msg_t pinned_frames[2]; /* of this download and the previous download */

    fedmq_payload_stream_t *outgoing;
    fedmq_sender_t sender;
    bool expects_pull;
} fedmq_transfer_manager_t;

/* Receives `offer` into `stream`, which already has the first `received_bytes`, and takes the
 * reference. If the connection is lost, the download ends, and `receiver` keeps its progress. */
void fedmq_transfer_manager_download(fedmq_transfer_manager_t *self, const fedmq_payload_t *offer,
                                     fedmq_payload_stream_t *stream, uint64_t received_bytes);
void fedmq_transfer_manager_end_download(fedmq_transfer_manager_t *self);

/* Notifies the broker that `transfer` is not needed. */
void fedmq_transfer_manager_decline(fedmq_transfer_manager_t *self, uint64_t transfer);

/* Puts the bytes of `stream` in `builder`, or an offer that is valid until the upload ends or the
 * connection is lost. Takes the reference. Offering the same `transfer` again resumes it. */
void fedmq_transfer_manager_offer(fedmq_transfer_manager_t *self, fedmq_message_builder_t *builder,
                                  fedmq_payload_stream_t *stream, uint64_t transfer);
void fedmq_transfer_manager_end_upload(fedmq_transfer_manager_t *self);

/* For the connection */

void fedmq_transfer_manager_init(fedmq_transfer_manager_t *self,
                                 fedmq_client_connection_t *connection);
void fedmq_transfer_manager_destroy(fedmq_transfer_manager_t *self);

/* Called when a connection is established, and when it is lost. */
void fedmq_transfer_manager_start(fedmq_transfer_manager_t *self, const fedmq_cipher_t *cipher,
                                  bool has_bulk_channel);
void fedmq_transfer_manager_reset(fedmq_transfer_manager_t *self);

bool fedmq_transfer_manager_handles_message(const fedmq_message_t *message);
bool fedmq_transfer_manager_on_message(fedmq_transfer_manager_t *self, fedmq_message_t *message,
                                       fedmq_error_t *err);

/* False if the chunk is invalid. */
bool fedmq_transfer_manager_on_chunk(fedmq_transfer_manager_t *self, zmq_msg_t *frame);

/* Resets the stall timeout, although no chunk is complete. */
void fedmq_transfer_manager_record_activity(fedmq_transfer_manager_t *self);

void fedmq_transfer_manager_step(fedmq_transfer_manager_t *self, uint64_t now_ms);
uint64_t fedmq_transfer_manager_get_deadline_ms(const fedmq_transfer_manager_t *self);
