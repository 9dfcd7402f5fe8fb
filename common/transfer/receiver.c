#include "common/transfer/receiver.h"

#include "common/alloc.h"

#include <sodium.h>

enum {
    /* At low latency, small enough for chunks to stay in cache between sealing and opening. */
    DEFAULT_WINDOW_BYTES = 4 << 20,
    /* The target duration of a chunk, since control messages and heartbeats queue behind it. */
    CHUNK_US = 20000,
    MIN_SAMPLE_US = 2000,
    /* Credit is renewed at half a window, so a window of two round trips only just fills a link. */
    WINDOW_ROUND_TRIPS = 4,
    /* This much of a round trip may be CPU time, for which a larger window does not help. */
    TURNAROUND_US = 4000,
    /* The interval of credits on a slow link, where the sender's heartbeats queue behind its chunks
     * and so get no replies. */
    REPORT_US = 50000,
};

static uint64_t round_to_tiles(uint64_t bytes)
{
    return FEDMQ_MAX(bytes / FEDMQ_TILE_BYTES, 1) * FEDMQ_TILE_BYTES;
}

static uint64_t choose_window_bytes(const fedmq_receiver_t *self, const fedmq_link_estimate_t *link)
{
    uint64_t latency_us = link->round_trip_us - FEDMQ_MIN(link->round_trip_us, TURNAROUND_US);
    double target_bytes = WINDOW_ROUND_TRIPS * link->bytes_per_us * (double)latency_us;
    uint64_t bytes =
        (uint64_t)FEDMQ_MIN(FEDMQ_MAX(target_bytes, DEFAULT_WINDOW_BYTES), FEDMQ_MAX_WINDOW_BYTES);
    return round_to_tiles(FEDMQ_MIN(bytes, self->window_bytes));
}

static void put_credit(fedmq_receiver_t *self, const fedmq_link_estimate_t *link,
                       fedmq_message_builder_t *builder)
{
    uint64_t window_bytes = choose_window_bytes(self, link);
    uint64_t chunk_bytes =
        (uint64_t)FEDMQ_MIN(link->bytes_per_us * CHUNK_US, FEDMQ_MAX_CHUNK_BYTES);
    uint64_t limit = FEDMQ_MIN(self->received_bytes + window_bytes, self->total_bytes);
    self->limit = FEDMQ_MAX(self->limit, limit); /* granted bytes may be in flight */
    self->granted_us = self->progress_us;
    fedmq_put_uint(builder, "stream", self->next.stream);
    fedmq_put_uint(builder, "received", self->received_bytes);
    fedmq_put_uint(builder, "limit", self->limit);
    fedmq_put_uint(builder, "chunk", round_to_tiles(FEDMQ_MIN(chunk_bytes, window_bytes / 2)));
}

fedmq_receiver_t fedmq_make_receiver(uint64_t transfer, uint64_t total_bytes, uint64_t window_bytes)
{
    return (fedmq_receiver_t){
        .transfer = transfer, .total_bytes = total_bytes, .window_bytes = window_bytes};
}

fedmq_message_builder_t fedmq_receiver_pull(fedmq_receiver_t *self, fedmq_link_estimate_t *link,
                                            uint64_t now_us)
{
    self->next = (fedmq_chunk_t){
        .cipher = link->cipher, .stream = ++link->last_stream, .offset = self->received_bytes};
    randombytes_buf(self->next.key, sizeof self->next.key);
    self->progress_us = self->sample_us = now_us;
    self->sample_offset = self->limit = self->received_bytes;

    fedmq_message_builder_t pull = fedmq_begin_message("pull");
    fedmq_put_uint(&pull, "transfer", self->transfer);
    fedmq_put_bytes(&pull, "key", self->next.key, sizeof self->next.key);
    put_credit(self, link, &pull);
    return pull;
}

/* The rate rises at once and decays slowly, since a pause says little about the link. */
static void update_link_estimate(fedmq_receiver_t *self, fedmq_link_estimate_t *link,
                                 uint64_t now_us)
{
    uint64_t elapsed_us = FEDMQ_MAX(now_us - self->sample_us, 1);
    if (self->next.serial == 1 && (link->round_trip_us == 0 || elapsed_us < link->round_trip_us))
        link->round_trip_us = elapsed_us;
    if (elapsed_us < FEDMQ_MAX(link->round_trip_us, MIN_SAMPLE_US) &&
        self->next.offset < self->total_bytes)
        return;
    double rate = (double)(self->next.offset - self->sample_offset) / (double)elapsed_us;
    link->bytes_per_us = FEDMQ_MAX(rate, 0.75 * link->bytes_per_us);
    self->sample_us = now_us;
    self->sample_offset = self->next.offset;
}

fedmq_chunk_status_t fedmq_receiver_admit(fedmq_receiver_t *self, fedmq_link_estimate_t *link,
                                          const uint8_t *frame, size_t frame_bytes, uint64_t now_us,
                                          fedmq_chunk_t *chunk)
{
    fedmq_chunk_t header = {.cipher = link->cipher};
    if (!fedmq_chunk_read_header(&header, frame, frame_bytes) || header.stream == 0 ||
        header.stream > link->last_stream)
        return FEDMQ_CHUNK_BAD;
    if (!self)
        return FEDMQ_CHUNK_STALE;
    if (header.stream != self->next.stream) {
        self->progress_us = now_us; /* the current stream is queued behind it */
        return FEDMQ_CHUNK_STALE;
    }
    uint64_t end = self->next.offset + header.bytes;
    if (header.offset != self->next.offset || end > self->limit ||
        (end % FEDMQ_TILE_BYTES != 0 && end != self->total_bytes))
        return FEDMQ_CHUNK_BAD;

    *chunk = self->next;
    chunk->bytes = header.bytes;
    self->next.offset = end;
    self->next.serial++;
    self->progress_us = now_us;
    update_link_estimate(self, link, now_us);
    return FEDMQ_CHUNK_NEXT;
}

bool fedmq_receiver_confirm(fedmq_receiver_t *self, const fedmq_link_estimate_t *link, size_t bytes,
                            fedmq_message_builder_t *credit)
{
    self->received_bytes += bytes;
    if (!fedmq_receiver_is_pulling(self) || fedmq_receiver_is_done(self))
        return false;
    bool is_credit_low = self->limit < self->total_bytes &&
                         self->limit - self->received_bytes <= choose_window_bytes(self, link) / 2;
    if (!is_credit_low && self->progress_us < self->granted_us + REPORT_US)
        return false;
    *credit = fedmq_begin_message("credit");
    put_credit(self, link, credit);
    return true;
}

void fedmq_receiver_stop_stream(fedmq_receiver_t *self)
{
    sodium_memzero(&self->next, sizeof self->next);
}
