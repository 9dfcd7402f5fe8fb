#include "tunnel/packet.h"

#include "common/alloc.h"

#include <endian.h>
#include <string.h>

#define MAGIC "fedmq"

/* Numbers are little-endian. */
typedef struct {
    char magic[sizeof MAGIC - 1];
    uint8_t version, verb, reply;
    uint8_t id[FEDMQ_TUNNEL_ID_BYTES];
    uint64_t sequence, acked_sequence;
    uint32_t bytes, max_bytes;
} wire_header_t;

static_assert(sizeof(wire_header_t) == FEDMQ_HEADER_BYTES, "a header has no padding");

void fedmq_segment_write_header(fedmq_segment_t *segment, const fedmq_header_t *header)
{
    wire_header_t wire = {.version = FEDMQ_TUNNEL_VERSION,
                          .verb = (uint8_t)header->verb,
                          .reply = (uint8_t)header->reply,
                          .sequence = htole64(header->sequence),
                          .acked_sequence = htole64(header->acked_sequence),
                          .bytes = htole32((uint32_t)segment->bytes),
                          .max_bytes = htole32(header->max_bytes)};
    memcpy(wire.magic, MAGIC, sizeof wire.magic);
    memcpy(wire.id, header->id, sizeof wire.id);
    memcpy(segment->header, &wire, sizeof wire);
}

static fedmq_packet_state_t read_header(const uint8_t *bytes, fedmq_header_t *header)
{
    wire_header_t wire;
    memcpy(&wire, bytes, sizeof wire);
    if (memcmp(wire.magic, MAGIC, sizeof wire.magic) != 0 || wire.version >= ' ')
        return FEDMQ_PACKET_BAD_MAGIC; /* a web page may start with "fedmq" too */
    header->version = wire.version;
    if (wire.version != FEDMQ_TUNNEL_VERSION)
        return FEDMQ_PACKET_OTHER_VERSION;
    if (wire.verb > FEDMQ_VERB_CLOSE || wire.reply > FEDMQ_REPLY_GONE ||
        le32toh(wire.bytes) > FEDMQ_MAX_SEGMENT_BYTES)
        return FEDMQ_PACKET_MALFORMED;
    header->verb = wire.verb;
    header->reply = wire.reply;
    memcpy(header->id, wire.id, sizeof wire.id);
    header->sequence = le64toh(wire.sequence);
    header->acked_sequence = le64toh(wire.acked_sequence);
    header->bytes = le32toh(wire.bytes);
    header->max_bytes = le32toh(wire.max_bytes);
    bool has_data = header->verb == FEDMQ_VERB_SEND
                        ? header->reply == FEDMQ_REPLY_NONE
                        : header->verb == FEDMQ_VERB_POLL && header->reply == FEDMQ_REPLY_DONE;
    return has_data == (header->bytes > 0) ? FEDMQ_PACKET_NEEDS_BODY : FEDMQ_PACKET_MALFORMED;
}

void fedmq_packet_feed(fedmq_packet_t *self, const void *bytes, size_t count,
                       bool (*should_store)(void *user), void *user)
{
    const uint8_t *rest = bytes;
    if (self->state == FEDMQ_PACKET_NEEDS_HEADER) {
        size_t used_bytes = FEDMQ_MIN(count, FEDMQ_HEADER_BYTES - self->received_bytes);
        memcpy(self->header_bytes + self->received_bytes, rest, used_bytes);
        self->received_bytes += used_bytes;
        rest += used_bytes;
        count -= used_bytes;
        if (self->received_bytes < FEDMQ_HEADER_BYTES)
            return;
        self->state = read_header(self->header_bytes, &self->header);
        if (self->state == FEDMQ_PACKET_NEEDS_BODY && (!should_store || should_store(user)))
            self->segment = fedmq_segment_new(self->header.bytes);
    }
    if (self->state > FEDMQ_PACKET_COMPLETE)
        return;
    size_t missing_bytes = FEDMQ_HEADER_BYTES + self->header.bytes - self->received_bytes;
    if (count > missing_bytes) {
        self->state = FEDMQ_PACKET_MALFORMED;
        return;
    }
    if (self->segment) {
        memcpy(self->segment->data + self->segment->bytes, rest, count);
        self->segment->bytes += count;
    }
    self->received_bytes += count;
    if (count == missing_bytes)
        self->state = FEDMQ_PACKET_COMPLETE;
}
