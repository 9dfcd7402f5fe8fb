#include "worker/connection/transfer_manager.h"

#include "common/alloc.h"
#include "common/clock.h"
#include "worker/connection/client_connection.h"

enum { CHUNKS_PER_STEP = 16 };

void fedmq_transfer_manager_init(fedmq_transfer_manager_t *self,
                                 fedmq_client_connection_t *connection)
{
    *self = (fedmq_transfer_manager_t){.connection = connection,
                                       .channel.connection = connection,
                                       .frame_pool = fedmq_buffer_pool_new()};
    for (size_t i = 0; i < FEDMQ_COUNT(self->pinned_frames); i++)
        zmq_msg_init(&self->pinned_frames[i]);
}

void fedmq_transfer_manager_destroy(fedmq_transfer_manager_t *self)
{
    fedmq_transfer_manager_reset(self);
    fedmq_buffer_pool_destroy(&self->frame_pool);
    for (size_t i = 0; i < FEDMQ_COUNT(self->pinned_frames); i++)
        zmq_msg_close(&self->pinned_frames[i]);
}

void fedmq_transfer_manager_start(fedmq_transfer_manager_t *self, const fedmq_cipher_t *cipher,
                                  bool has_bulk_channel)
{
    self->link = (fedmq_link_estimate_t){.cipher = cipher};
    fedmq_channel_selector_reset(&self->channel, has_bulk_channel);
}

void fedmq_transfer_manager_reset(fedmq_transfer_manager_t *self)
{
    fedmq_transfer_manager_end_download(self);
    fedmq_transfer_manager_end_upload(self);
    fedmq_channel_selector_reset(&self->channel, false);
}

static void report_progress(const fedmq_transfer_manager_t *self, uint64_t done_bytes,
                            uint64_t total_bytes)
{
    const fedmq_options_t *options = &self->connection->options;
    if (options->progress)
        options->progress(done_bytes, total_bytes, options->user);
}

static void begin_transfer(fedmq_transfer_manager_t *self)
{
    if (!self->incoming && !self->outgoing)
        fedmq_channel_selector_retry_bulk(&self->channel, fedmq_get_time_ms());
    fedmq_client_connection_wake(self->connection);
}

void fedmq_transfer_manager_download(fedmq_transfer_manager_t *self, const fedmq_payload_t *offer,
                                     fedmq_payload_stream_t *stream, uint64_t received_bytes)
{
    fedmq_transfer_manager_end_download(self);
    begin_transfer(self);
    zmq_msg_move(&self->pinned_frames[1], &self->pinned_frames[0]);
    self->incoming = stream;
    self->receiver = fedmq_make_receiver(offer->transfer, stream->byte_count, offer->window_bytes);
    self->receiver.received_bytes = received_bytes;
}

void fedmq_transfer_manager_end_download(fedmq_transfer_manager_t *self)
{
    fedmq_receiver_stop_stream(&self->receiver);
    fedmq_payload_stream_release(&self->incoming);
}

static void put_values(fedmq_transfer_manager_t *self, fedmq_message_builder_t *builder,
                       fedmq_payload_stream_t *stream, uint64_t transfer)
{
    fedmq_buffer_t values = fedmq_buffer_borrow(stream->memory, stream->byte_count);
    FEDMQ_AUTO_FREE uint8_t *scratch = nullptr;
    fedmq_error_t err;
    if (!values.data && fedmq_is_inline(values.bytes) && values.bytes > 0) {
        scratch = fedmq_alloc_uninitialized(values.bytes);
        values.data =
            (uint8_t *)stream->ops->read(stream, (fedmq_range_t){0, values.bytes}, scratch, &err);
    }
    if (scratch && !values.data)
        fedmq_client_connection_close(self->connection, &err);
    else
        fedmq_put_values(builder, &values, transfer, FEDMQ_MAX_WINDOW_BYTES);
}

void fedmq_transfer_manager_offer(fedmq_transfer_manager_t *self, fedmq_message_builder_t *builder,
                                  fedmq_payload_stream_t *stream, uint64_t transfer)
{
    put_values(self, builder, stream, transfer);
    fedmq_transfer_manager_end_upload(self);
    if (fedmq_is_inline(stream->byte_count) || self->connection->state != FEDMQ_CONNECTION_UP) {
        fedmq_payload_stream_release(&stream);
        return;
    }
    begin_transfer(self);
    self->outgoing = stream;
    self->sender = fedmq_make_sender(transfer, stream->byte_count, FEDMQ_MAX_WINDOW_BYTES);
    self->expects_pull = true;
}

void fedmq_transfer_manager_end_upload(fedmq_transfer_manager_t *self)
{
    fedmq_sender_stop_stream(&self->sender);
    self->sender.transfer = 0;
    fedmq_payload_stream_release(&self->outgoing);
}

static void send_transfer_message(fedmq_transfer_manager_t *self, const char *type,
                                  uint64_t transfer)
{
    auto builder = fedmq_begin_message(type);
    fedmq_put_uint(&builder, "transfer", transfer);
    fedmq_client_connection_send(self->connection, &builder);
}

void fedmq_transfer_manager_decline(fedmq_transfer_manager_t *self, uint64_t transfer)
{
    send_transfer_message(self, "received", transfer);
}

/* Chunks in flight are lost with the bulk connection, so both transfers start new streams. */
static void restart_streams(fedmq_transfer_manager_t *self, uint64_t now_ms)
{
    fedmq_channel_selector_abandon(&self->channel, now_ms);
    fedmq_receiver_stop_stream(&self->receiver);
    if (fedmq_sender_has_begun(&self->sender)) {
        fedmq_sender_stop_stream(&self->sender);
        self->expects_pull = true;
        send_transfer_message(self, "offer", self->sender.transfer);
    }
}

bool fedmq_transfer_manager_handles_message(const fedmq_message_t *message)
{
    return strcmp(message->type, "credit") == 0 || strcmp(message->type, "pull") == 0 ||
           strcmp(message->type, "ticket") == 0 || strcmp(message->type, "wait") == 0;
}

static bool on_pull(fedmq_transfer_manager_t *self, fedmq_value_t fields, fedmq_error_t *err)
{
    if (!self->outgoing || fedmq_get_uint(fields, "transfer") != self->sender.transfer)
        return true;
    if (!self->expects_pull && self->channel.state == FEDMQ_CHANNEL_BULK) {
        /* An unexpected "pull" means that the broker's receive timeout expired. */
        fedmq_sender_stop_stream(&self->sender);
        restart_streams(self, fedmq_get_time_ms());
    }
    self->expects_pull = false;
    return fedmq_sender_pull(&self->sender, self->link.cipher, fields, err);
}

void fedmq_transfer_manager_record_activity(fedmq_transfer_manager_t *self)
{
    self->receiver.progress_us = fedmq_get_time_us();
}

bool fedmq_transfer_manager_on_message(fedmq_transfer_manager_t *self, fedmq_message_t *message,
                                       fedmq_error_t *err)
{
    if (strcmp(message->type, "ticket") == 0) {
        fedmq_channel_selector_on_ticket(&self->channel, message->fields, fedmq_get_time_ms());
        return fedmq_message_check(message, err);
    }
    if (strcmp(message->type, "wait") == 0) {
        fedmq_transfer_manager_record_activity(self);
        return true;
    }
    uint64_t previous_bytes = self->sender.received_bytes;
    bool is_valid = strcmp(message->type, "pull") == 0
                        ? on_pull(self, message->fields, err)
                        : fedmq_sender_credit(&self->sender, message->fields, err);
    if (self->sender.received_bytes > previous_bytes) {
        fedmq_channel_selector_record_progress(&self->channel, fedmq_get_time_ms());
        report_progress(self, self->sender.received_bytes, self->sender.total_bytes);
    }
    return is_valid;
}

bool fedmq_transfer_manager_on_chunk(fedmq_transfer_manager_t *self, zmq_msg_t *frame)
{
    fedmq_chunk_t chunk;
    uint64_t now_us = fedmq_get_time_us();
    fedmq_chunk_status_t status = fedmq_receiver_admit(
        &self->receiver, &self->link, zmq_msg_data(frame), zmq_msg_size(frame), now_us, &chunk);
    if (status != FEDMQ_CHUNK_NEXT)
        return status == FEDMQ_CHUNK_STALE;
    fedmq_payload_stream_t *stream = self->incoming;
    const uint8_t *plaintext = fedmq_chunk_open_into(&chunk, zmq_msg_data(frame), stream);
    if (!plaintext)
        return false;
    fedmq_error_t err;
    if (stream->ops->write &&
        !stream->ops->write(stream, (fedmq_range_t){chunk.offset, chunk.bytes}, plaintext, &err)) {
        fedmq_client_connection_close(self->connection, &err);
        return true;
    }
    self->connection->last_receive_ms = now_us / 1000;
    fedmq_channel_selector_record_progress(&self->channel, now_us / 1000);
    fedmq_message_builder_t credit;
    if (fedmq_receiver_confirm(&self->receiver, &self->link, chunk.bytes, &credit))
        fedmq_client_connection_send(self->connection, &credit);
    report_progress(self, self->receiver.received_bytes, self->receiver.total_bytes);
    if (fedmq_receiver_is_done(&self->receiver)) {
        send_transfer_message(self, "received", self->receiver.transfer);
        fedmq_transfer_manager_end_download(self);
    }
    return true;
}

/* libzmq allocates each chunk with malloc, which trims a free top of the heap and then faults it in
 * again. The trim threshold belongs to the host program, so the highest frame is kept instead. */
static void pin_highest_frame(fedmq_transfer_manager_t *self, zmq_msg_t *frame)
{
    zmq_msg_t *pinned = &self->pinned_frames[0];
    if (zmq_msg_size(pinned) == 0 ||
        (uintptr_t)zmq_msg_data(frame) > (uintptr_t)zmq_msg_data(pinned))
        zmq_msg_move(pinned, frame);
}

static bool receive_chunks(fedmq_transfer_manager_t *self, uint64_t now_ms)
{
    bool is_valid = true;
    FEDMQ_AUTO(zmq_msg_close) zmq_msg_t frame;
    zmq_msg_init(&frame);
    for (size_t count = 0; is_valid && count < CHUNKS_PER_STEP; count++) {
        if (!fedmq_channel_selector_receive(&self->channel, &frame, now_ms))
            break;
        is_valid = fedmq_transfer_manager_on_chunk(self, &frame);
        pin_highest_frame(self, &frame);
    }
    if (!is_valid)
        fedmq_client_connection_warn(self->connection,
                                     "rejected a corrupt chunk; requesting it again");
    return is_valid;
}

static void release_frame(void *, void *user)
{
    fedmq_buffer_release(&(fedmq_buffer_t *){user});
}

static void send_chunks(fedmq_transfer_manager_t *self)
{
    for (fedmq_chunk_t chunk; fedmq_sender_take_chunk(&self->sender, &chunk);) {
        fedmq_error_t err;
        fedmq_buffer_t *sealed = fedmq_buffer_new(self->frame_pool, FEDMQ_MAX_FRAME_BYTES, &err);
        if (!sealed || !fedmq_chunk_seal_from(&chunk, self->outgoing, sealed->data, &err)) {
            fedmq_buffer_release(&sealed);
            fedmq_client_connection_close(self->connection, &err);
            return;
        }
        zmq_msg_t frame;
        fedmq_init_borrowed_frame(&frame, sealed->data, fedmq_chunk_get_frame_bytes(&chunk),
                                  release_frame, sealed);
        fedmq_channel_selector_send(&self->channel, &frame);
    }
}

static uint64_t get_stall_deadline_ms(const fedmq_transfer_manager_t *self)
{
    return fedmq_receiver_is_pulling(&self->receiver)
               ? self->receiver.progress_us / 1000 +
                     fedmq_client_connection_get_timeout_ms(self->connection)
               : FEDMQ_FOREVER;
}

void fedmq_transfer_manager_step(fedmq_transfer_manager_t *self, uint64_t now_ms)
{
    if (!receive_chunks(self, now_ms) ||
        !fedmq_channel_selector_is_healthy(&self->channel, now_ms) ||
        now_ms >= get_stall_deadline_ms(self))
        restart_streams(self, now_ms);
    if ((!self->incoming && !self->outgoing) ||
        !fedmq_channel_selector_prepare(&self->channel, now_ms))
        return;
    if (self->incoming && !fedmq_receiver_is_pulling(&self->receiver)) {
        auto pull = fedmq_receiver_pull(&self->receiver, &self->link, fedmq_get_time_us());
        fedmq_put_flag(&pull, "bulk", self->channel.state == FEDMQ_CHANNEL_BULK);
        fedmq_client_connection_send(self->connection, &pull);
    }
    send_chunks(self);
}

uint64_t fedmq_transfer_manager_get_deadline_ms(const fedmq_transfer_manager_t *self)
{
    uint64_t channel_ms =
        self->channel.attempt.socket.zmq ? self->channel.deadline_ms : FEDMQ_FOREVER;
    return FEDMQ_MIN(channel_ms, get_stall_deadline_ms(self));
}
