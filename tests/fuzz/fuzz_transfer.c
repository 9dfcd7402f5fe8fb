/* Fuzzes chunks, pulls and credits. Lines with 's' go to a sender, and lines with 'r' or 'x' to a
 * receiver ('x' flips a bit). Any other line makes the receiver pull. */
#include "common/transfer/receiver.h"
#include "common/transfer/sender.h"
#include "tests/fuzz/script.h"

#include <assert.h>
#include <sodium.h>

enum { TRANSFER = 1, TOTAL_BYTES = 5 * FEDMQ_TILE_BYTES + 7, WINDOW_BYTES = 2 * FEDMQ_TILE_BYTES };

static void deliver_to_sender(fedmq_sender_t *sender, const fedmq_cipher_t *cipher,
                              const void *bytes, size_t count, bool is_valid)
{
    fedmq_message_t message;
    fedmq_error_t err;
    if (!fedmq_message_open(&message, bytes, count, &err))
        return;
    bool is_pull = strcmp(message.type, "pull") == 0;
    bool is_accepted = is_pull ? fedmq_sender_pull(sender, cipher, message.fields, &err)
                               : fedmq_sender_credit(sender, message.fields, &err);
    assert(is_accepted || !is_valid);
    fedmq_message_close(&message);
    for (fedmq_chunk_t chunk; fedmq_sender_take_chunk(sender, &chunk);) {
        assert(chunk.bytes > 0 && chunk.bytes <= FEDMQ_MAX_CHUNK_BYTES);
        assert(chunk.offset < TOTAL_BYTES && chunk.offset + chunk.bytes <= TOTAL_BYTES);
        assert(chunk.offset + chunk.bytes <= sender->received_bytes + WINDOW_BYTES);
    }
}

typedef struct {
    fedmq_link_estimate_t link_estimate;
    fedmq_receiver_t receiver;
    fedmq_sender_t peer; /* must accept every message of `receiver` */
    uint64_t now_us;
} receiver_state_t;

static void deliver_to_peer(receiver_state_t *self, fedmq_message_builder_t builder)
{
    fedmq_finish_message(&builder);
    deliver_to_sender(&self->peer, self->link_estimate.cipher, builder.bytes.data,
                      builder.bytes.size, true);
    free(builder.bytes.data);
}

static void receive_chunk(receiver_state_t *self, uint8_t *frame, size_t frame_bytes,
                          bool is_corrupt)
{
    static uint8_t payload[TOTAL_BYTES];
    if (is_corrupt && frame_bytes > 0)
        frame[self->now_us % frame_bytes] ^= 1;
    fedmq_chunk_t chunk;
    if (fedmq_receiver_admit(&self->receiver, &self->link_estimate, frame, frame_bytes,
                             self->now_us, &chunk) != FEDMQ_CHUNK_NEXT)
        return;
    assert(chunk.offset == self->receiver.received_bytes);
    assert(chunk.bytes <= WINDOW_BYTES && chunk.offset + chunk.bytes <= TOTAL_BYTES);
    if (!fedmq_chunk_open(&chunk, frame, payload + chunk.offset)) {
        fedmq_receiver_stop_stream(&self->receiver);
        return;
    }
    assert(!is_corrupt && sodium_is_zero(payload + chunk.offset, chunk.bytes));
    fedmq_message_builder_t credit;
    if (fedmq_receiver_confirm(&self->receiver, &self->link_estimate, chunk.bytes, &credit))
        deliver_to_peer(self, credit);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    script_fix_randomness();
    fedmq_sender_t sender = fedmq_make_sender(TRANSFER, TOTAL_BYTES, WINDOW_BYTES);
    receiver_state_t state = {.link_estimate.cipher = fedmq_find_cipher(SCRIPT_CIPHER),
                              .receiver = fedmq_make_receiver(TRANSFER, TOTAL_BYTES, WINDOW_BYTES),
                              .peer = sender};
    script_t script = {data, data + bytes};
    zmq_msg_t frame;
    zmq_msg_init(&frame);
    for (char target; script_read_frame(&script, &target, &frame);) {
        state.now_us += (uint64_t)(script.end - script.cursor);
        if (target == 's')
            deliver_to_sender(&sender, state.link_estimate.cipher, zmq_msg_data(&frame),
                              zmq_msg_size(&frame), false);
        else if (target == 'r' || target == 'x')
            receive_chunk(&state, zmq_msg_data(&frame), zmq_msg_size(&frame), target == 'x');
        else
            deliver_to_peer(
                &state, fedmq_receiver_pull(&state.receiver, &state.link_estimate, state.now_us));
    }
    zmq_msg_close(&frame);
    return 0;
}
